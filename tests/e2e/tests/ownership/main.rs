//! Nothing that drover did not make is changed, stopped, unlocked or deleted.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod amnesia;
mod disks;
mod hands;
mod scene;
mod vmids;
