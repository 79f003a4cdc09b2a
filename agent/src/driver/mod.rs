//! One driver per guest. It brings the guest to each revision once, then only observes it.
//!
//! ```text
//! lifecycle, observe   revisions and retries; the guest at rest
//! step_loop            one step: decide, queue, run, roll back on failure, decide again
//! rollback/            undoes or repairs what an interrupted command left
//! executor/            reads facts, records intent, passes the erase gate, follows commands
//! steps/               what each step needs, as pure functions of what was seen
//! guest, order, ...    the state that they all work on
//! ```
//!
//! Each layer uses only those below it. After a crash the same code runs from the top and finds its place;
//! only a command that was under way needs a rollback first.

mod error;
mod executor;
mod guest;
mod lifecycle;
mod observe;
mod order;
mod ownership;
mod rollback;
mod step_loop;
mod steps;
#[cfg(test)]
mod tests;

use drover_proto::pb::report::{State, Wait};
use drover_proto::pb::{Failure, Goal, Reason};

use self::error::{Halt, Result, fail, invalid, retry};
use self::guest::{Condition, Guest};
pub use self::lifecycle::run;
pub use self::order::Order;
use self::order::{OperationKind, Power};
use self::ownership::{Presence, marker_lost};
use crate::journal::{OpenStep, Step};
