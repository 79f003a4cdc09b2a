//! A driver's I/O: reads the facts that steps ask for, passes their commands through the erase gate,
//! records each in the journal, and runs and follows it.

pub mod bake;
pub mod claim;
pub mod command;
pub mod erase_gate;
pub mod facts;
pub mod firewall;
pub mod image;
pub mod readiness;
pub mod result;

mod crash_point;
mod find_task;
mod follow;
mod state;

pub use self::crash_point::crash_point;
pub use self::facts::decide;
pub use self::find_task::SILENT_START_MS;
pub use self::result::{CommandResult, Outcome};
pub use self::state::{Executor, Orders};
