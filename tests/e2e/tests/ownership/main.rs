//! Nothing that drover did not make is changed, stopped, unlocked or deleted.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod amnesia;
mod backups;
mod credentials;
mod disks;
mod hands;
mod lost_store;
mod recovery;
mod releases;
mod scene;
mod versions;
mod vmids;
