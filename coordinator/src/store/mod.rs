//! What the coordinator remembers.

mod records;

pub use records::*;
