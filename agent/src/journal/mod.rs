//! What the agent has done and is in the middle of. Whatever a recovery needs is on disk before its effect begins.

mod entry;
mod files;
mod step;

pub use self::entry::{CallRecord, Entry, Footprint, OpenStep, Target};
pub use self::files::{Journal, Line};
pub use self::step::Step;
