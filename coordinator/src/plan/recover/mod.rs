//! Puts guests on record again from their markers, after the store is lost or set back.
//!
//! It is an adoption in which the marker says which VM is meant. What the marker cannot hold is
//! taken from the file, so a VM that differs from the file shows as drift in the next plan.

mod copy_records;
mod planner;
mod recoverable;
mod search;
mod vm_records;

pub use planner::recover;
pub use recoverable::Recovery;
pub use search::Recovered;
