//! Which queued moves may begin: within their group's rollout, a few per node, and never against a rule.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use drover_proto::pb::Destination;
use drover_proto::pb::errand::{Kind, Power};

use super::Rollouts;
use super::whose_turn::{begin_turn, donor_failure, hooks_first, max_down};
use crate::plan::rules::{Layout, PlacedVm};
use crate::server::prelude::*;

enum Turn {
    Now,
    Later,
    /// The move is dropped for this reason.
    Never(String),
}

/// `limit` is how many moves one node takes part in at once.
pub fn advance_moves(
    records: &Records,
    is_connected: impl Fn(&NodeId) -> bool,
    limit: usize,
) -> Vec<Change> {
    if !records.restless().any(|record| record.queued_move().is_some()) {
        return Vec::new();
    }
    let rollouts = Rollouts::of(records);
    let layout =
        LazyCell::new(|| {
            let vms = records.guests.values().filter_map(PlacedVm::of);
            Layout::new(vms.flat_map(|vm| {
                vm.at_both_ends(vm.record.move_under_way().map(|to| to.node.as_str()))
            }))
        });
    let mut busy: HashMap<NodeId, usize> = HashMap::new();
    for record in records.restless().filter(|it| is_connected(&it.driver_id())) {
        record
            .move_under_way()
            .into_iter()
            .flat_map(|to| ends(record, to))
            .for_each(|node| *busy.entry(node).or_default() += 1);
    }
    let (mut changes, mut dropped) = (Vec::new(), Vec::new());
    for (key, group) in &rollouts.groups {
        let (mut down, mut queued) = (group.in_turn.len(), group.moves.clone());
        queued.sort_by_key(|vm| vm.vm().map(|role| role.index));
        for vm in queued
            .into_iter()
            .filter(|vm| !vm.is_underway() || vm.queued_move().is_some_and(|to| to.lost))
        {
            let Some((change, to)) = vm.queued.as_deref().zip(vm.queued_move()) else { continue };
            let has_slots = || {
                ends(vm, to).all(|node| {
                    is_connected(&node) && busy.get(&node).is_none_or(|moves| *moves < limit)
                })
            };
            // Only a change of the file rolls through the groups in the order of `after`.
            let is_due = || match vm.hooks_in_turn() {
                Some(hooks) => hooks.is_empty(),
                None => {
                    down < max_down(change)
                        && !vm.settling
                        && vm.next_hook().is_none()
                        && (change.errand.kind() == Kind::Move || rollouts.ahead_of(*key).is_none())
                }
            };
            let target = records.node_of(vm, &to.node);
            let turn = match () {
                () if target.is_none_or(|it| it.lost) => {
                    Turn::Never("that node is gone".to_owned())
                }
                () if to.lost => recovery_turn(records, vm, to, &is_connected),
                () if !has_slots() || !is_due() => Turn::Later,
                () => move_turn(records, vm, to, &layout),
            };
            match turn {
                Turn::Later => {}
                Turn::Never(why) => {
                    dropped.push((vm, format!("was not moved to {}: {why}", to.node)))
                }
                Turn::Now if let Some(next) = hooks_first(vm) => {
                    down += 1;
                    changes.push(next.into());
                }
                Turn::Now => {
                    down += usize::from(vm.hooks_in_turn().is_none());
                    ends(vm, to).for_each(|node| *busy.entry(node).or_default() += 1);
                    changes.push(Change::log(&vm.uid, "its turn to move has come"));
                    changes.push(begin_move(records, vm, to).into());
                }
            }
        }
    }
    let mut fleets = HashMap::new();
    for (vm, why) in dropped {
        if let Some(fleet) = vm.fleet().and_then(|name| records.fleets.get(name)) {
            let halt = Failure::new(
                Reason::Halted,
                format!("{} {why}", vm.name),
                "run the command again, which plans anew",
            );
            fleets.entry(&fleet.name).or_insert_with(|| fleet.clone()).halts.push(halt);
        }
        changes.push(Change::log(&vm.uid, why));
        changes.push(GuestRecord { queued: None, ..vm.clone() }.into());
    }
    changes.extend(fleets.into_values().map(Change::PutFleet));
    changes
}

/// The nodes that a move keeps busy. A recovery copies nothing.
fn ends<'a>(vm: &'a GuestRecord, to: &'a Destination) -> impl Iterator<Item = NodeId> {
    let nodes = [Some(&to.node), (to.from != to.node).then_some(&to.from)].into_iter().flatten();
    nodes.filter(|_| !to.lost).filter_map(|name| vm.node_id(name))
}

/// What the plan rested on may have changed while the move waited.
fn move_turn<'a>(
    records: &'a Records,
    vm: &'a GuestRecord,
    to: &'a Destination,
    layout: &Layout<'a>,
) -> Turn {
    let Some(placed) = PlacedVm::of(vm) else { return Turn::Never("it is missing".to_owned()) };
    if placed.node == to.node {
        return Turn::Now;
    }
    if placed.node != to.from {
        return Turn::Never(format!("it has since been moved to {}", placed.node));
    }
    if records.node_of(vm, &to.node).is_none_or(|node| node.cordoned) {
        return Turn::Never("that node has since been cordoned".to_owned());
    }
    let ahead = to.after.iter().filter_map(|uid| records.guest(uid));
    if let Some(other) =
        ahead.clone().find(|it| it.node() == to.node && it.pending_move().is_none())
    {
        // The fleet's operators may not be allowed to see other fleets.
        let name = if other.fleet() == vm.fleet() { &other.name } else { "a VM of another fleet" };
        return Turn::Never(format!("{name} has not made room there"));
    }
    if ahead.clone().any(|other| other.pending_move().is_some()) {
        return Turn::Later;
    }
    match layout.broken_by(&PlacedVm { node: &to.node, ..placed }).first().filter(|_| !to.relaxed) {
        Some(rule) => Turn::Never(format!("it would now be {}", rule.clause)),
        None => Turn::Now,
    }
}

fn recovery_turn(
    records: &Records,
    vm: &GuestRecord,
    to: &Destination,
    is_connected: impl Fn(&NodeId) -> bool,
) -> Turn {
    let donor = vm.queued.as_ref().and_then(|queued| records.guest(&queued.errand.donor_uid));
    if is_connected(&vm.driver_id()) {
        Turn::Never(format!("the agent on {} is connected", vm.driver))
    } else if let Some(failure) = donor_failure(records, vm) {
        Turn::Never(format!("its new disks could not be made: {failure}"))
    } else if donor.is_some_and(GuestRecord::is_underway)
        || !vm.node_id(&to.node).is_some_and(|it| is_connected(&it))
    {
        Turn::Later
    } else {
        Turn::Now
    }
}

fn begin_move(records: &Records, vm: &GuestRecord, to: &Destination) -> GuestRecord {
    let mut next = begin_turn(records, vm.clone());
    if let Some(node) = vm.node_id(&to.node).filter(|_| to.lost) {
        // Its old disks went with their node, so there is no version to go back to.
        (next.driver, next.previous) = (node.name, vm.previous.clone());
    } else if next.errand.kind() == Kind::Move && vm.lifecycle().end() == Some(EndState::Stopped) {
        // Someone has stopped it since the plan.
        next.errand.set_power(Power::Keep);
    }
    next
}

/// Ends the recovery of a VM that is still, or again, in the hands of the node that was taken for lost.
/// The caller stores `vm`.
pub fn give_up_recovery(records: &Records, vm: &mut GuestRecord) -> Vec<Change> {
    let Some(to) = vm.errand.recovering().filter(|to| to.from == *vm.driver).cloned() else {
        return Vec::new();
    };
    let failure = vm.report.as_mut().and_then(|report| report.failure.take());
    let failure = failure.unwrap_or_else(|| {
        Failure::new(Reason::NotOurs, format!("it is still on {}", to.from), "see `drover nodes`")
    });
    vm.errand = pb::Errand { kind: Kind::Power.into(), ..Default::default() };
    match vm.goal {
        Goal::Absent => vm.revise_with(Goal::Absent, vm.consent.clone().unwrap_or_default()),
        _ => vm.revise(Goal::Present),
    }
    let mut changes = vec![Change::log(&vm.uid, format!("not recovered: {failure}"))];
    if let Some(mut fleet) = vm.fleet().and_then(|name| records.fleets.get(name)).cloned() {
        fleet.halts.push(Failure {
            message: format!("{} was not recovered: {failure}", vm.name),
            ..failure
        });
        changes.push(Change::PutFleet(fleet));
    }
    changes
}

/// Drops the evictions of VMs that are their node's own again: they have returned, or were never recovered.
pub fn end_evictions(records: &Records, is_connected: impl Fn(&NodeId) -> bool) -> Vec<Change> {
    let nodes =
        records.nodes.values().filter(|it| !it.evictions.is_empty() && is_connected(&it.id));
    let without_own = |node: &NodeRecord| {
        let is_own = |it: &&GuestRecord| {
            it.driver == node.id.name
                && it.cluster == node.id.cluster
                && it.pending_move().is_none()
        };
        let own = HashSet::<u32>::from_iter(
            records.guests.values().filter(is_own).map(|it| it.vmid.get()),
        );
        let mut next = node.clone();
        next.evictions.retain(|it| !own.contains(&it.vmid));
        (next.evictions.len() < node.evictions.len()).then_some(Change::PutNode(next))
    };
    nodes.filter_map(without_own).collect()
}
