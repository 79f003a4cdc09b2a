//! The planner: a pure function of the fleet file, the records and the nodes' inventories.
//!
//! ```text
//! cluster/ ─▶ diff/ ─▶ allocate/ ─▶ for each cluster, in planner.rs:
//!               │                     to adopt   adopt.rs
//!               │                     existing   update/ ─▶ replace/, erasure/
//!               │                     new        sources/ ─▶ placement/ ─▶ create.rs
//!               └─ removed from the file ─▶ erasure/
//! ```
//!
//! `model/` has the input and output, and `guest_spec/` writes what an agent is told to build.
//! `recover/` is a second entry point, which rebuilds lost records from the VMs' markers, and `moves/`
//! a third, for the commands that move VMs without a file. `rules.rs` says which placement rules are broken.
//!
//! `scaling.rs` first chooses the VMs of a group with bounds, and `bakes.rs` adds those that bake. `expiry.rs` comes last, and `quota.rs` judges the result.
//!
//! Every stage continues after an error, so that one run reports them all. Groups are planned in
//! the order of their names, so their order in the file decides nothing.

mod adopt;
mod allocate;
mod amendments;
pub(crate) mod bakes;
mod cluster;
mod context;
mod create;
mod diff;
mod erasure;
pub(crate) mod expiry;
mod firewall;
mod guest_spec;
mod model;
pub(crate) mod moves;
mod namesakes;
mod placement;
mod planner;
pub(crate) mod quota;
mod recover;
mod replace;
mod replication;
pub(crate) mod rules;
pub(crate) mod scaling;
mod sources;
mod startable;
#[cfg(test)]
mod tests;
mod update;
mod windows_names;

pub use allocate::another_vmid;
pub(crate) use amendments::add_clause;
pub use cluster::{Joined, UnreadGuests};
pub use erasure::{Erasure, Refusal, Snapshots, check_old_agent_power, protected, protection_of};
pub use erasure::{delete_action, delete_now, retry_erasure, retry_may_erase, volumes_of};
pub use model::{ImageFacts, ImageLookups, Input, Inventories, Plan, SecretKey, action};
pub use model::{NodePolicy, Policy, Ratio};
pub use moves::{MoveInput, MovePlan, drain};
pub use placement::reserved_memory;
pub(crate) use planner::plan_part;
pub use planner::{plan, plan_with, plan_within};
pub use recover::{Recovered, Recovery, recover};
pub(crate) use replace::replacements;
pub use replace::{follow_vm, replace_now, replacement};
pub use sources::users_of;
pub(crate) use startable::options_to_try;

// Former names, kept for users of the library.
pub use {UnreadGuests as Unseen, reserved_memory as promised_memory};
