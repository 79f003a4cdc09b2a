//! The binaries of release 0.2.0 run together with today's. See `releases/README.md`.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod credentials;
mod ordinary;
mod refusals;
mod scene;
