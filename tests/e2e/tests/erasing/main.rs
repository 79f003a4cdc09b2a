//! No sequence of commands erases a disk that no consented plan named.
//!
//! Each test asserts on what the disks hold before it asserts on what a command printed.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod added_disks;
mod cancels;
mod consent;
mod first_boot;
mod identity;
mod journals;
mod lab;
mod protection;
mod replaces;
mod restores;
mod unseen;
