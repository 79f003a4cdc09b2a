//! What the end of one VM's work means for the rest of its group: a canary has passed, or the rollout halts.

use std::time::Duration;

use drover_proto::pb::report;

use super::halt::halt;
use crate::fleet::Rollout;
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
        vm.settling = vm.next_hook().is_some() || pause_after(records, vm).is_some();
        if vm.settling { Vec::new() } else { pass_canary(records, vm) }
    } else if vm.hooks_in_turn().is_some() {
        // A later command has taken the place of this work, and only waits for hooks.
        Vec::new()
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

pub(super) fn pass_canary(records: &Records, vm: &GuestRecord) -> Vec<Change> {
    let others = queued_in_group(records, vm).filter(|other| other.uid != vm.uid);
    others.filter_map(with_one_canary_fewer).collect()
}

/// The pause of the VM's group, if any other VM of its fleet waits for a turn.
pub(super) fn pause_after(records: &Records, vm: &GuestRecord) -> Option<Duration> {
    let seconds =
        Some(records.rollout_of(vm.vm()?).pause_seconds).filter(|seconds| *seconds > 0)?;
    let is_waiting = |it: &GuestRecord| it.queued.is_some() && it.hooks_in_turn().is_none();
    let mut others = records.of_fleet(vm.fleet_name()).filter(|it| it.uid != vm.uid);
    others.any(is_waiting).then(|| Duration::from_secs(seconds.into()))
}

fn queued_in_group<'a>(
    records: &'a Records,
    vm: &'a GuestRecord,
) -> impl Iterator<Item = &'a GuestRecord> {
    let queued = records.restless().filter(|other| other.queued.is_some());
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
    let rollout = Rollout { canary, max_unavailable, ..Rollout::default() };
    vm.queued = Some(Box::new(QueuedChange::new(version, errand, consent, rollout)));
    true
}
