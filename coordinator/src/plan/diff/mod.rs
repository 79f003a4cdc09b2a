//! Compares the fleet file with the records: which VMs are new, exist, are adopted or are deleted.

mod adoption;
pub mod applied_config;
mod config_changes;
mod existing_vm;
mod field;
mod pairing;

pub use adoption::Adoption;
pub use applied_config::*;
pub use config_changes::{ConfigChange, OTHER_CREDENTIALS, config_changes};
pub use existing_vm::{ExistingVm, VmStatus};
pub use field::Field;
pub use pairing::{Diff, NewVm, Part, diff_fleet};
