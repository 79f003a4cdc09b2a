//! The keys that describe a VM in a fleet file, in one table.
//!
//! Parsing, the JSON Schema, the planner's diff, the class of a change, the agent's `qm set` and drift
//! all read that table. `docs/architecture.md` says how to add a setting.

mod row;
mod table;
mod value;

pub use row::{Effect, Level, Setting};
pub use table::{Key, MAX_VMS, Plain};
pub use value::{Shape, Value};
