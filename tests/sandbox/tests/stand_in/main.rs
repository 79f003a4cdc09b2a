//! The simulated nodes, driven from outside as an administrator or agent would.
#![allow(clippy::unwrap_used)]

mod bed;
mod cluster;
mod commands;
mod faults;
mod guests;
mod ha;
mod identities;
mod lifecycle;
mod migrations;
mod moves;
mod options;
mod outages;
mod pending;
mod recordings;
mod replication;
mod snapshots;
mod starts;
mod storages;
