//! Takes queued restarts, replaces and moves in turn. All its state is in the records, so it resumes after any restart.

mod after_turn;
mod halt;
mod moves;
mod queue;
mod settle;
mod whose_turn;

pub use after_turn::after_turn;
pub use halt::{halt_at_hook, halt_without_disks};
pub use moves::{advance_moves, end_evictions, give_up_recovery};
pub use queue::Rollouts;
pub use settle::{Settled, settle};
pub use whose_turn::advance;
