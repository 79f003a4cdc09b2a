//! Plans what becomes of each VM that exists and that the file still names.
//!
//! `vm_diff` finds what differs, `classify` and `drift` what each difference takes, and `updater`
//! checks and reserves it. `operation` says what the agent does, `consent` what the operator must
//! allow, and `action` writes both into the plan.

mod action;
mod change_set;
mod classify;
mod consent;
mod drift;
mod first_boot;
mod moves;
mod next_version;
mod operation;
mod protection;
mod replicas;
mod rule_checks;
mod source_changes;
mod updater;
mod vm_diff;
mod warnings;

pub use rule_checks::check_rules;
pub use updater::update_vms;
