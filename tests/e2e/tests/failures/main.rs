//! Every VM ends ready, or failed with a reason and a remedy.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod cluster;
mod kinds;
mod laggards;
mod operators;
mod remedies;
#[path = "../ownership/scene.rs"]
mod scene;
mod stalls;
