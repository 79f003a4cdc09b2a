//! A VM that is both in the file and on record, and the state it is in.

use drover_proto::pb::action::Kind;
use drover_proto::{Condition, pb};

use super::applied_config::AppliedConfig;
use crate::fleet::{Group, Vm};
use crate::plan::erasure::protection_of;
use crate::plan::model::{is_settled, is_working};
use crate::store::{GuestRecord, VmRole};

pub struct ExistingVm<'a> {
    pub group: &'a Group,
    pub vm: &'a Vm,
    pub record: &'a GuestRecord,
    pub role: &'a VmRole,
    /// Unset while it is being built, or when no agent describes it.
    pub guest: Option<&'a pb::Guest>,
    /// What the file asks for now.
    pub desired: AppliedConfig,
    pub status: VmStatus,
    /// False if the plan covers only other VMs, and this one just takes up its room and addresses.
    pub is_covered: bool,
}

pub enum VmStatus {
    /// Nothing is known of the VM while this node is disconnected.
    Disconnected(String),
    MarkerLost,
    /// It has to be built again, with this action and reason. Never that of an `ExistingVm`.
    Absent(Kind, String),
    /// Its last operation failed or was cancelled, for this reason.
    Stuck(String),
    Normal,
}

impl<'a> ExistingVm<'a> {
    pub fn protection(&self) -> pb::Protection {
        protection_of(self.record, self.guest)
    }

    /// `protect` is set on record or in the file, as lifting it takes an apply of its own.
    pub fn is_protected(&self) -> bool {
        self.protection().protect || self.vm.spec.protect
    }

    pub fn is_running(&self) -> bool {
        self.guest.is_some_and(|guest| guest.running)
    }

    pub fn should_run(&self) -> bool {
        self.record.held_running.unwrap_or(self.vm.spec.start)
    }

    pub fn is_stuck(&self) -> bool {
        matches!(self.status, VmStatus::Stuck(_))
    }

    pub fn is_unreachable(&self) -> bool {
        matches!(self.status, VmStatus::Disconnected(_) | VmStatus::MarkerLost)
    }

    /// The operation that the VM has yet to finish.
    pub fn unfinished_operation(&self) -> Option<&pb::Errand> {
        let record = self.record;
        // A destroy or release that has failed since hides whether earlier work was finished.
        let open = if record.is_leaving() {
            !is_settled(record) || record.previous.is_some()
        } else {
            self.is_stuck() || is_working(record)
        };
        open.then_some(&record.errand)
    }

    pub fn was_configured(&self) -> bool {
        let report = self.record.report.as_ref();
        is_settled(self.record) || report.is_some_and(|report| report.is(Condition::Configured))
    }
}
