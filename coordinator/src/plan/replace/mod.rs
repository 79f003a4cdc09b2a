//! A replace gives a VM new system disks under the same VMID, by way of a scratch clone.

mod checks;
mod from_record;
mod recorded_source;
mod scratch;

pub use checks::{blocked_by_protection_flag, blocked_by_snapshots, check_slots, describe_losses};
pub(crate) use from_record::replacements;
pub use from_record::{follow_vm, replace_now, replacement};
pub use recorded_source::{RecordedSource, resources_for_replace};
pub use scratch::{scratch_needs, scratch_vm};
