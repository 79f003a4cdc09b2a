//! Where the time of each command goes, and what comes of it. In the protocol, one guest's part in one
//! command is a `Stint`, and its time in one stage a `Leg`.

mod counters;
mod outcomes;
mod stages;
mod summary;
#[cfg(test)]
mod tests;

pub use counters::{COUNTERS, Labels};
pub use outcomes::{conclude, fill_in};
pub use stages::{begin, note_hook, note_report};
pub use summary::summarise;
