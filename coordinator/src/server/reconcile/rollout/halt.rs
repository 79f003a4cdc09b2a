//! Halts a rollout: the VMs whose turn has not come stay as they are, and the fleet's record says why.

use super::queue::GroupOrder;
use crate::server::prelude::*;

/// A command on many VMs may have a hook fail for each.
const MAX_HOOK_HALTS: usize = 20;

/// For a `before_` hook that has failed. The caller stores `at`.
pub fn halt_at_hook(
    records: &Records,
    at: &GuestRecord,
    why: &Failure,
    is_rollout: bool,
) -> Vec<Change> {
    let changes = if is_rollout { halt(records, at, why, Some(&at.uid)) } else { Vec::new() };
    let fleet = at.fleet().and_then(|name| records.fleets.get(name));
    let Some(mut fleet) =
        fleet.filter(|it| changes.is_empty() && it.halts.len() < MAX_HOOK_HALTS).cloned()
    else {
        return changes;
    };
    fleet
        .halts
        .push(Failure { message: format!("{} is untouched: {why}", at.name), ..why.clone() });
    vec![Change::PutFleet(fleet)]
}

/// For a queued replace whose scratch VM has failed, or cannot be planned.
pub fn halt_without_disks(records: &Records, at: &GuestRecord, failure: Failure) -> Vec<Change> {
    let message = format!("its new disks could not be made: {failure}");
    halt(records, at, &Failure { message, ..failure }, None)
}

/// The VMs that have not begun stay as they are, in the group of `at` and in those after it.
/// `skip` is a record that the caller stores itself.
pub(super) fn halt(
    records: &Records,
    at: &GuestRecord,
    why: &Failure,
    skip: Option<&Uid>,
) -> Vec<Change> {
    let Some(vm) = at.vm() else { return Vec::new() };
    let (order, halted) = (GroupOrder::of(records, [&*vm.fleet].into()), vm.group_key());
    let is_affected = |group| group == halted || order.earlier(group).contains(&halted);
    let mut left = Vec::from_iter(records.restless().filter(|it| it.queued.is_some()));
    left.retain(|it| {
        Some(&it.uid) != skip
            && it.hooks_in_turn().is_none()
            && !it.queued_move().is_some_and(|to| to.lost)
            && it.vm().map(VmRole::group_key).is_some_and(is_affected)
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
    let hint = match at.errand.kind() {
        _ if why.reason() == Reason::HookFailed => &why.hint,
        pb::errand::Kind::Restart => "fix that VM, and then run the command again",
        pb::errand::Kind::Move => "run the command again when the cause is gone",
        _ => "apply the old file to go back, or a corrected one to go on",
    };
    fleet.halts.push(Failure::new(why.reason(), message, hint));
    let event = format!("left untouched, because the rollout halted at {}", at.name);
    let mut changes = vec![Change::PutFleet(fleet)];
    for record in left {
        changes.push(Change::log(&record.uid, &event));
        changes.push(GuestRecord { queued: None, ..record.clone() }.into());
    }
    changes
}
