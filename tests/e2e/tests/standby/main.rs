//! Two coordinators on one PostgreSQL, and moving a store.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod failover;
mod images;
mod moving;
mod pair;
#[allow(dead_code, reason = "written for other tests, which use the rest")]
#[path = "../inputs/web.rs"]
mod web;
