//! Hands out what must be unique: VMIDs, uids and static addresses.

mod addresses;
mod ids;
mod unverified_addresses;
mod vmids;

pub use addresses::{Addresses, assign_addresses, pools_of};
pub use ids::IdAllocator;
pub use vmids::{VmidAllocator, another_vmid};
