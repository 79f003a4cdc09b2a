//! Halts a rollout: the VMs that have not begun stay as they are, in its group and in those after it.

use super::group_order::GroupOrder;
use crate::server::prelude::*;

/// For a queued replace whose scratch VM has failed, or cannot be planned.
pub fn halt_without_disks(records: &Records, at: &GuestRecord, failure: Failure) -> Vec<Change> {
    let message = format!("its new disks could not be made: {failure}");
    halt(records, at, &Failure { message, ..failure }, None)
}

/// `skip` is a record that the caller stores itself.
pub fn halt(records: &Records, at: &GuestRecord, why: &Failure, skip: Option<&Uid>) -> Vec<Change> {
    let Some(vm) = at.vm() else { return Vec::new() };
    let (order, halted) = (GroupOrder::of(records), vm.group_key());
    let is_affected = |group| group == halted || order.earlier(group).contains(&halted);
    let mut left = Vec::from_iter(records.guests.values().filter(|it| it.queued.is_some()));
    left.retain(|it| {
        Some(&it.uid) != skip && it.vm().map(VmRole::group_key).is_some_and(is_affected)
    });
    let Some(mut fleet) = records.fleets.get(&vm.fleet).cloned() else { return Vec::new() };
    let untouched = match left.len() {
        0 => return Vec::new(),
        1 => "1 VM is".to_owned(),
        count => format!("{count} VMs are"),
    };
    let message = format!(
        "the rollout of {}/{} halted at {}, and {untouched} untouched: {why}",
        vm.fleet, vm.group, at.name
    );
    let hint = "apply the old file to go back, or a corrected one to go on";
    fleet.halts.push(Failure::new(why.reason(), message, hint));
    let event = format!("left untouched, because the rollout halted at {}", at.name);
    let mut changes = vec![Change::PutFleet(fleet)];
    for record in left {
        changes.push(Change::log(&record.uid, &event));
        changes.push(GuestRecord { queued: None, ..record.clone() }.into());
    }
    changes
}
