//! Where the time of each command goes. In the protocol, one guest's part in one command is a `Stint`,
//! and its time in one stage a `Leg`.

mod counters;
mod stages;
mod summary;

pub use counters::{COUNTERS, Labels};
pub use stages::{begin, note_hook, note_report};
pub use summary::summarise;
