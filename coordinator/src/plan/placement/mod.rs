//! Chooses a node for each new VM, and says why.
//!
//! `node_fit` checks a spec against a node, and `candidates` keeps the nodes that pass. `scheduler`
//! turns those and the free `capacity` into numbers for `solver`, and `explain` words its result.

mod agent_fit;
mod availability;
mod candidates;
mod capacity;
mod explain;
mod forecast;
mod load;
mod node_fit;
mod occupancy;
mod ranking;
mod scheduler;
mod solver;

pub use candidates::allowed_nodes;
pub use capacity::{Capacity, Need};
pub use explain::{describe_shortage, no_room};
pub use forecast::{Forecast, LoadChanges};
pub use load::{Load, reserved_memory};
pub use node_fit::{NodeFit, data_storage, disk_of_option, fit_changes, fit_on_node};
pub use occupancy::{Batch, Blocker, Occupancy, Offer, SpreadRules};
pub use scheduler::{Placement, place_vms};
pub use solver::solve;
