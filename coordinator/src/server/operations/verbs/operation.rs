//! What every verb defines, and the parts that several share.

use crate::period::Period;
use crate::plan::{self, Policy, Refusal, Snapshots};
use crate::server::prelude::*;
use crate::server::target::full_name;

pub struct Operation {
    /// A pure function, with one decision per VM. An action names the consents that it needs and the volumes that it erases.
    pub decide: fn(&[&GuestRecord], &Context) -> Vec<Decision>,
    /// Whether deciding on this VM takes fresh inventories, as everything that may erase does.
    pub needs_inventories: fn(&GuestRecord) -> bool,
}

pub struct Context<'a> {
    pub records: &'a Records,
    /// Empty unless a VM of the target needs them.
    pub inventories: &'a Inventories,
    pub policy: &'a Policy,
    pub snapshots: Snapshots,
    /// Seeds the ids of new guests.
    pub nonce: [u8; 16],
    /// For `extend`.
    pub extension: Period,
}

/// The action to show for one VM and the records to store, or nothing if the verb does not apply to it.
pub type Decision = Result<Option<(pb::Action, Vec<GuestRecord>)>, Refusal>;

/// For a verb whose decisions do not depend on each other.
pub fn each(vms: &[&GuestRecord], decide: impl Fn(&GuestRecord) -> Decision) -> Vec<Decision> {
    vms.iter().map(|vm| decide(vm)).collect()
}

/// For a verb that changes no address, and so lists none.
pub fn action(vm: &GuestRecord, kind: pb::action::Kind, why: impl Into<String>) -> pb::Action {
    pb::Action { ips: Vec::new(), ..plan::action(kind, vm, why.into()) }
}

/// The record with a new revision, and nothing queued.
pub fn revised(record: &GuestRecord, goal: Goal) -> GuestRecord {
    let mut record = GuestRecord { collisions: 0, queued: None, ..record.clone() };
    record.revise(goal);
    record
}

/// For a verb whose operation would take the place of one that is under way or queued.
pub fn expect_idle(vm: &GuestRecord) -> Result<(), Failure> {
    if !vm.is_busy() {
        return Ok(());
    }
    let fleet = vm.fleet_name();
    let hint = format!("`drover watch {fleet}` waits for that; `drover cancel {fleet}` ends it");
    Err(Failure::new(Reason::Locked, format!("{} is still being worked on", vm.name), hint))
}

pub fn mid_replace(vm: &GuestRecord) -> Refusal {
    let message = format!("the disks of {} are in the middle of being replaced", vm.name);
    let hint = format!(
        "`drover retry {}` or the new file finishes that; applying the old file goes back",
        full_name(vm)
    );
    Failure::new(Reason::Locked, message, hint).into()
}
