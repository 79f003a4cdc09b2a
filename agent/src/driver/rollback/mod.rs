//! Closes an open step: whatever its command left half made is undone or repaired, and nothing else.
//! `plan` decides without I/O; the other modules carry it out, through the erase gate.

pub mod plan;
pub mod reopen;

mod close;
mod leftovers;
mod migration_log;
mod moves;
mod remove;
mod repair;

pub use self::close::{close, recover};
