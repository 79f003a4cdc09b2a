//! Plans the commands that move VMs without a file, as pure functions of the records and inventories.
//!
//! `mover` says whether a VM can move at all, and `route` how it gets to one node. `relocate` chooses nodes
//! with the solver that places new VMs, and `balance` chooses the moves of a rebalance. `output` writes the plan.

mod balance;
mod commands;
mod lost;
mod mover;
mod output;
mod rebalance;
mod relocate;
mod replica;
mod route;
mod volumes;

pub use commands::{bring_back, drain, move_vms};
pub use lost::recover_from;
pub use mover::{Blocked, Mover, working_node};
pub use output::{MoveInput, MovePlan, queue_move};
pub use rebalance::rebalance;
pub use route::{Route, StorageChange};
pub use volumes::free_command;
