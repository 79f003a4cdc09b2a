//! Runs the administrator's hooks. Every call is in its VM's record from before it runs until it has
//! ended, so another coordinator runs it again under the same id.
//!
//! ```text
//! a command ─▶ gate ─▶ queued, with its `before_` hooks ─▶ runner ─▶ outcome ─▶ the next revision
//! a report  ─▶ owed `after_` hooks ────────────────────────┘
//! ```

pub mod gate;
mod outcome;
mod process;
mod request;
pub mod runner;
