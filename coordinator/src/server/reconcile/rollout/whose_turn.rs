//! Which queued VMs may go down next, within `canary`, `max_unavailable` and `after`.

use drover_proto::pb::errand::{Kind, Power};

use super::{Rollouts, halt_without_disks};
use crate::server::prelude::*;
use crate::server::reconcile::dependencies::failure_of;

/// Gives VMs their turn, and removes scratch VMs that nobody needs.
pub fn advance(records: &Records, is_connected: impl Fn(&NodeId) -> bool) -> Vec<Change> {
    let rollouts = Rollouts::of(records);
    let scratches = records.restless().filter(|it| matches!(it.role, Role::Scratch { .. }));
    let unneeded = scratches.filter(|it| it.goal != Goal::Absent && !rollouts.needs(it));
    let mut changes: Vec<Change> = unneeded.map(|it| it.revised(Goal::Absent)).collect();
    changes.extend(rollouts.released.iter().map(|vm| begin_turn(records, (*vm).clone()).into()));
    for (key, group) in &rollouts.groups {
        let failed = group.queued.iter().find_map(|vm| Some((vm, donor_failure(records, vm)?)));
        if let Some((vm, failure)) = failed {
            changes.extend(halt_without_disks(records, vm, failure));
            // A halt reaches into later groups, so those are looked at in the next pass.
            break;
        }
        if !group.unmade_donors.is_empty() || rollouts.ahead_of(*key).is_some() {
            continue;
        }
        let mut next = group.queued.clone();
        next.retain(|vm| {
            !vm.is_underway()
                && !vm.settling
                && vm.next_hook().is_none()
                && is_connected(&vm.driver_id())
        });
        next.retain(|vm| !vm.needs_another_donor(records));
        // A VM that is down already goes first, since that costs nothing more.
        next.sort_by_key(|vm| (!vm.is_lost_cause(), vm.vm().map(|role| role.index)));
        for (down, vm) in (group.in_turn.len()..).zip(next) {
            if vm.queued.as_deref().is_some_and(|queued| down < max_down(queued)) {
                changes.push(Change::log(&vm.uid, "its turn in the rollout has come"));
                changes.push(
                    hooks_first(vm).unwrap_or_else(|| begin_turn(records, vm.clone())).into(),
                );
            }
        }
    }
    changes
}

/// How many VMs of the group may be down at once.
pub(super) fn max_down(&QueuedChange { canary, max_unavailable, .. }: &QueuedChange) -> usize {
    let most = if canary > 0 { canary.min(max_unavailable) } else { max_unavailable };
    most.max(1) as usize
}

pub(super) fn donor_failure(records: &Records, vm: &GuestRecord) -> Option<Failure> {
    let uid = Some(&vm.queued.as_ref()?.errand.donor_uid).filter(|uid| !uid.is_empty())?;
    failure_of(records, uid, || {
        Failure::new(Reason::TaskFailed, "the scratch VM that held them is gone", "apply again")
    })
}

/// The record of a VM whose turn has come, if hooks must pass before its change begins.
pub(super) fn hooks_first(vm: &GuestRecord) -> Option<GuestRecord> {
    let queued = vm.queued.as_ref().filter(|queued| queued.hooks.is_none())?;
    let calls = Some(vm.hooks_before(&queued.errand)).filter(|calls| !calls.is_empty())?;
    let mut vm = vm.clone();
    vm.run_hooks_first(calls);
    Some(vm)
}

/// Makes the queued change the VM's next revision.
pub(super) fn begin_turn(records: &Records, mut vm: GuestRecord) -> GuestRecord {
    let (Some(queued), Some(role)) = (vm.queued.take(), vm.vm()) else { return vm };
    let before = vm.version(role);
    vm.hooks.drained |= queued.hooks.is_some();
    if queued.deletes {
        vm.revise_with(Goal::Absent, queued.consent.unwrap_or_default());
        return vm;
    }
    vm.install(queued.version);
    vm.note_shrinking(&before.promise);
    vm.errand = queued.errand;
    if vm.errand.kind() == Kind::Power && vm.errand.power() == Power::Off {
        // `drover stop` holds only from when it is carried out.
        vm.held_running = vm.recipe.start.then_some(false);
    }
    if let Some(donor) = records.guest(&vm.errand.donor_uid) {
        vm.errand.donor_vmid = donor.vmid.get();
        // After a replace that failed, the disks to go back to are still those from before it.
        vm.previous.get_or_insert(Box::new(before));
    }
    vm.revise(Goal::Present);
    vm.consent = queued.consent;
    vm
}
