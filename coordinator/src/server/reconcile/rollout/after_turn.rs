//! What the end of one VM's work means for the rest of its group: a canary has passed, or the rollout halts.

use drover_proto::pb::report;

use super::queue::GroupOrder;
use crate::server::prelude::*;

/// `vm` has just taken a report. The caller stores it along with the changes to other records.
pub fn after_turn(records: &Records, vm: &mut GuestRecord) -> Vec<Change> {
    if vm.current_report().is_none() {
        return Vec::new();
    }
    let own_swap = vm.swap().filter(|swap| swap.donor_uid == vm.errand.donor_uid);
    let old_disks_are_erased = own_swap.is_some_and(|swap| swap.finished);
    if old_disks_are_erased || (vm.has_succeeded() && vm.open_swap().is_none()) {
        vm.previous = None;
    }
    let (moves, recovers) = (vm.errand.moving().is_some(), vm.errand.recovering().is_some());
    if vm.has_succeeded() {
        vm.errand.destination = None;
        vm.home.take_if(|home| *home == vm.driver && vm.queued.is_none());
    }
    if vm.goal == Goal::Cancelled
        && vm.errand.kind() == pb::errand::Kind::Move
        && vm.is_lost_cause()
    {
        // It is whole wherever it is, so nothing is left to finish.
        vm.abandon_move();
        Vec::new()
    } else if vm.is_leaving() || recovers || !(vm.errand.may_restart || moves) {
        Vec::new()
    } else if vm.lifecycle().end() == Some(EndState::Ready) {
        // A stopped VM is no canary: it shows nothing of whether the change works.
        let others = queued_in_group(records, vm).filter(|other| other.uid != vm.uid);
        others.filter_map(with_one_canary_fewer).collect()
    } else if requeue_if_stranded(records, vm) {
        vec![Change::log(&vm.uid, "waits for new disks on the node it has moved to")]
    } else if vm.is_lost_cause() {
        let gone = Failure::new(Reason::TaskFailed, "it is no longer there", "apply again");
        let cause = vm.failure().cloned().unwrap_or(gone);
        vm.queued = None;
        if vm.goal == Goal::Cancelled && vm.abandon_replace() {
            // Its driver starts it again if it had shut it down.
            vm.revise(Goal::Present);
        }
        halt(records, vm, &cause, Some(&vm.uid))
    } else {
        Vec::new()
    }
}

fn queued_in_group<'a>(
    records: &'a Records,
    vm: &'a GuestRecord,
) -> impl Iterator<Item = &'a GuestRecord> {
    let queued = records.guests.values().filter(|other| other.queued.is_some());
    queued.filter(|other| other.vm().map(VmRole::group_key) == vm.vm().map(VmRole::group_key))
}

fn with_one_canary_fewer(vm: &GuestRecord) -> Option<Change> {
    let canary = vm.queued.as_ref()?.canary.checked_sub(1)?;
    let mut vm = vm.clone();
    vm.queued.as_mut()?.canary = canary;
    Some(vm.into())
}

/// Queues a replace again if it failed, with no disk touched, because the VM had left its new disks behind.
fn requeue_if_stranded(records: &Records, vm: &mut GuestRecord) -> bool {
    let stranded = vm.goal == Goal::Present && vm.has_left_donor(&vm.errand, records);
    let failed = vm.state() == report::State::Failed;
    let Some(role) = vm.vm().filter(|_| stranded && failed) else { return false };
    let other = queued_in_group(records, vm).find_map(|other| other.queued.as_deref());
    let (canary, max_unavailable) = other.map_or((0, 1), |it| (it.canary, it.max_unavailable));
    let (version, errand, consent) = (vm.version(role), vm.errand.clone(), vm.consent.clone());
    if !vm.abandon_replace() {
        return false;
    }
    vm.revise(Goal::Present);
    vm.queued = Some(Box::new(QueuedChange { version, errand, canary, max_unavailable, consent }));
    true
}

/// For a queued replace whose scratch VM has failed, or cannot be planned.
pub fn halt_without_disks(records: &Records, at: &GuestRecord, failure: Failure) -> Vec<Change> {
    let message = format!("its new disks could not be made: {failure}");
    halt(records, at, &Failure { message, ..failure }, None)
}

/// The VMs that have not begun stay as they are, in the group of `at` and in those after it.
/// `skip` is a record that the caller stores itself.
fn halt(records: &Records, at: &GuestRecord, why: &Failure, skip: Option<&Uid>) -> Vec<Change> {
    let Some(vm) = at.vm() else { return Vec::new() };
    let (order, halted) = (GroupOrder::of(records), vm.group_key());
    let is_affected = |group| group == halted || order.earlier(group).contains(&halted);
    let mut left = Vec::from_iter(records.guests.values().filter(|it| it.queued.is_some()));
    left.retain(|it| {
        Some(&it.uid) != skip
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
