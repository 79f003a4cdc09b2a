//! What has come of each command, and when that is final: once none of its VMs has work of it left.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::stint::Outcome;

use super::stages::elapsed;
use crate::server::prelude::*;
use crate::server::state::{count, ended};

/// The time of the command that the VM still has work of.
fn working_for(vm: &GuestRecord) -> Option<i64> {
    vm.stints.last().filter(|_| vm.is_busy()).map(|part| part.at_ms)
}

/// One of the VM's timelines, as it stands now.
pub(super) fn part_now(vm: &GuestRecord, part: &pb::Stint, now_ms: i64) -> pb::Stint {
    let goes_on = match part.outcome() {
        Outcome::Underway => true,
        Outcome::Done => vm.next_hook().is_some(),
        Outcome::Failed => vm.awaits_vmid(),
        Outcome::CalledOff => false,
    };
    if !goes_on || working_for(vm) != Some(part.at_ms) {
        return ended(part);
    }
    let outcome = Outcome::Underway.into();
    pb::Stint { took_ms: elapsed(part, now_ms), outcome, ..part.clone() }
}

/// The outcomes of a fleet's open commands by their times, with every VM counted.
fn outcomes_now(state: &State, fleet: &str) -> BTreeMap<i64, pb::CommandOutcome> {
    let mut outcomes = BTreeMap::from_iter(state.open_commands.of_fleet(fleet).map(|entry| {
        let departed = entry.outcome.clone().unwrap_or_default();
        (entry.at_ms, pb::CommandOutcome { underway: false, ..departed })
    }));
    let now_ms = now_ms();
    for vm in state.records.of_fleet(fleet) {
        for part in &vm.stints {
            let Some(outcome) = outcomes.get_mut(&part.at_ms) else { continue };
            outcome.underway |= working_for(vm) == Some(part.at_ms);
            count(outcome, &vm.name, &part_now(vm, part, now_ms));
        }
    }
    outcomes
}

/// Brings the entries of open commands up to date.
pub fn fill_in(state: &State, entries: &mut [pb::HistoryEntry]) {
    let mut by_fleet = BTreeMap::new();
    for entry in entries {
        if state.open_commands.get(&entry.fleet, entry.at_ms).is_some() {
            let of_fleet = || outcomes_now(state, &entry.fleet);
            let outcomes = by_fleet.entry(entry.fleet.clone()).or_insert_with(of_fleet);
            entry.outcome = outcomes.get(&entry.at_ms).cloned();
        }
    }
}

/// Stores the outcome of each command that has ended.
pub fn conclude(state: &State) -> Vec<Change> {
    if state.open_commands.all().next().is_none() {
        return Vec::new();
    }
    let awaited =
        state.records.restless().filter_map(|vm| Some((vm.fleet_name(), working_for(vm)?)));
    let awaited = BTreeSet::from_iter(awaited);
    let has_ended = |it: &&pb::HistoryEntry| !awaited.contains(&(it.fleet.as_str(), it.at_ms));
    let mut entries = Vec::from_iter(state.open_commands.all().filter(has_ended).cloned());
    fill_in(state, &mut entries);
    entries.into_iter().map(Change::Outcome).collect()
}
