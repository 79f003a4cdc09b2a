//! Takes queued restarts and replaces in turn. All its state is in the records, so it resumes after any restart.

mod after_turn;
mod group_order;
mod halt;
mod queue;
mod whose_turn;

pub use after_turn::after_turn;
pub use halt::halt_without_disks;
pub use queue::Rollouts;
pub use whose_turn::advance;
