//! The commands whose outcome is not final yet.
//!
//! A VM's part in a command is in its record, until the record goes or drops that timeline. The part is
//! then added to the command's entry in the history, in the same commit, so it is counted once whatever dies.

use std::collections::{BTreeMap, HashSet};

use drover_proto::pb::{self, HistoryEntry};

use crate::store::{Change, Records};

/// By fleet and time. Each outcome counts only the parts that no record holds any more.
#[derive(Default)]
pub struct OpenCommands(BTreeMap<String, BTreeMap<i64, HistoryEntry>>);

impl OpenCommands {
    /// Takes an entry as the store now has it.
    pub fn note(&mut self, entry: &HistoryEntry) {
        let open = self.0.entry(entry.fleet.clone()).or_default();
        if entry.outcome.as_ref().is_some_and(|outcome| outcome.underway) {
            open.insert(entry.at_ms, entry.clone());
        } else {
            open.remove(&entry.at_ms);
        }
        if open.is_empty() {
            self.0.remove(&entry.fleet);
        }
    }

    pub fn get(&self, fleet: &str, at_ms: i64) -> Option<&HistoryEntry> {
        self.0.get(fleet)?.get(&at_ms)
    }

    pub fn of_fleet(&self, fleet: &str) -> impl Iterator<Item = &HistoryEntry> {
        self.0.get(fleet).into_iter().flat_map(BTreeMap::values)
    }

    pub fn all(&self) -> impl Iterator<Item = &HistoryEntry> {
        self.0.values().flat_map(BTreeMap::values)
    }

    /// What must be stored along with `changes`, which the records have yet to take.
    pub fn departures(&self, records: &Records, changes: &[Change]) -> Vec<Change> {
        let (mut seen, mut changed) = (HashSet::new(), BTreeMap::new());
        // Backwards, so that each record counts as it ends up.
        for change in changes.iter().rev().take_while(|_| !self.0.is_empty()) {
            let (uid, kept) = match change {
                Change::PutGuest(record) => (&record.uid, &record.stints[..]),
                Change::DropGuest(uid) => (uid, &[][..]),
                _ => continue,
            };
            let Some(held) = records.guest(uid).filter(|_| seen.insert(uid)) else { continue };
            for part in held.stints.iter().filter(|old| kept.iter().all(|it| it.at_ms != old.at_ms))
            {
                let Some(open) = self.get(held.fleet_name(), part.at_ms) else { continue };
                let entry =
                    changed.entry((&open.fleet, open.at_ms)).or_insert_with(|| open.clone());
                count(entry.outcome.get_or_insert_default(), &held.name, &ended(part));
            }
        }
        changed.into_values().map(Change::Outcome).collect()
    }
}

const MAX_FAILED_NAMES: usize = 5;

/// A part on which no more work will be done.
pub fn ended(part: &pb::Stint) -> pb::Stint {
    let mut part = part.clone();
    if part.outcome() == pb::stint::Outcome::Underway {
        part.set_outcome(pb::stint::Outcome::CalledOff);
    }
    part
}

/// Adds one VM's part to a command's outcome. The order of the parts makes no difference.
pub fn count(outcome: &mut pb::CommandOutcome, vm: &str, part: &pb::Stint) {
    outcome.vms += 1;
    outcome.took_ms = outcome.took_ms.max(part.took_ms);
    match part.outcome() {
        pb::stint::Outcome::Done => {}
        pb::stint::Outcome::Underway => outcome.unfinished += 1,
        pb::stint::Outcome::CalledOff => outcome.called_off += 1,
        pb::stint::Outcome::Failed => {
            outcome.failed += 1;
            outcome.failed_names.push(vm.to_owned());
            outcome.failed_names.sort();
            outcome.failed_names.truncate(MAX_FAILED_NAMES);
        }
    }
    for (leg, ms) in part.spans().filter(|(_, ms)| *ms > 0) {
        match outcome.spent.iter_mut().find(|it| it.stage == leg.stage) {
            Some(spent) => spent.ms += u64::from(ms),
            None => {
                outcome.spent.push(pb::Spent { stage: leg.stage, ms: ms.into() });
                outcome
                    .spent
                    .sort_by_key(|it| pb::Stage::ALL.iter().position(|s| *s == it.stage()));
            }
        }
    }
}
