//! Compares the fleet file with the records: which VMs are new, exist, are adopted or are deleted.

mod adoption;
pub mod applied_config;
mod existing_vm;
mod pairing;

pub use adoption::Adoption;
pub use applied_config::{AppliedConfig, ConfigChange, IMAGE_CONTENT, IMAGE_CREDENTIALS};
pub use applied_config::{
    OTHER_CREDENTIALS, SOURCE_KEYS, TEMPLATE_CONTENT, config_changes, span_of,
};
pub use existing_vm::{ExistingVm, VmStatus};
pub use pairing::{Diff, NewVm, diff_fleet};
