//! What follows from the records alone: who waits for whom, and when waiting has become pointless.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use drover_proto::pb::report::State;
use drover_proto::pb::{Failure, Goal, Reason};
use drover_proto::{FleetName, GroupName};

use crate::store::{Change, GuestRecord, Records, Role};

/// So many failures of one kind are a fault of the group, not of its VMs.
const ALIKE: usize = 5;

fn has_started(record: &GuestRecord) -> bool {
    record.report.iter().flat_map(|it| &it.conditions).any(|it| it.r#type == "Started")
}

/// The VMs of one group that are meant to exist and have yet to be ready.
#[derive(Default)]
pub struct Laggards<'a> {
    pub vms: Vec<&'a GuestRecord>,
    /// The first of them that never will be.
    lost: Option<&'a GuestRecord>,
}

/// By fleet and group.
pub struct Unready<'a>(HashMap<(&'a str, &'a str), Laggards<'a>>);

impl<'a> Unready<'a> {
    pub fn of(records: &'a Records) -> Self {
        let mut groups: HashMap<_, Laggards> = HashMap::new();
        for record in records.guests.values().filter(|record| record.goal != Goal::Absent) {
            if let Some(vm) =
                record.vm().filter(|_| !matches!(record.state(), State::Ready | State::Stopped))
            {
                let group = groups.entry((vm.fleet.as_str(), vm.group.as_str())).or_default();
                group.vms.push(record);
                group.lost = group.lost.or(record.is_lost_cause().then_some(record));
            }
        }
        Self(groups)
    }

    /// The groups that keep this VM from starting, each with its unready VMs.
    pub fn before(
        &self,
        record: &'a GuestRecord,
    ) -> impl Iterator<Item = (&'a GroupName, &Laggards<'a>)> {
        let vm = record.vm().filter(|vm| !vm.after.is_empty());
        let vm =
            vm.filter(|_| record.recipe.start && record.is_being_built() && !has_started(record));
        vm.into_iter().flat_map(|vm| {
            vm.after.iter().filter_map(|group| {
                Some((group, self.0.get(&(vm.fleet.as_str(), group.as_str()))?))
            })
        })
    }
}

/// The base or replica that an unmade guest is still waiting for.
pub fn pending_source<'a>(records: &'a Records, record: &GuestRecord) -> Option<&'a GuestRecord> {
    let uid = record.source_uid().filter(|_| record.is_being_built() && !record.was_made())?;
    records.guests.get(uid).filter(|source| source.state() != State::Ready)
}

/// Ends every wait that can no longer end well, and work that nobody waits for any more.
pub fn consequences(records: &Records, troubled: &BTreeSet<(FleetName, GroupName)>) -> Vec<Change> {
    let unready = Unready::of(records);
    let halts = halts(records, troubled);
    let referenced: HashSet<&str> =
        records.guests.values().filter_map(GuestRecord::source_uid).collect();
    let awaited: HashSet<&str> = records
        .guests
        .values()
        .filter(|record| record.is_being_built())
        .flat_map(|record| record.source_uid().into_iter().chain(record.preset_uid()))
        .collect();
    let consequence = |record: &GuestRecord| {
        if matches!(record.role, Role::Scratch { .. }) {
            let unmade = record.is_being_built() && !record.was_made();
            return source_failure(records, record)
                .filter(|_| unmade)
                .map(|verdict| record.given_up(verdict));
        }
        let Some(vm) = record.vm() else {
            return match record.goal {
                _ if record.is_being_built() && !awaited.contains(record.uid.as_str()) => {
                    Some(record.revised(Goal::Cancelled))
                }
                Goal::Absent => None,
                // Its VMs are cloned from the base instead.
                _ if matches!(record.role, Role::Preset { .. })
                    && record.is_lost_cause()
                    && record.report.as_ref().is_none_or(|report| report.settled_revision == 0) =>
                {
                    Some(record.revised(Goal::Absent))
                }
                _ if record.is_lost_cause()
                    && !record.was_made()
                    && !referenced.contains(record.uid.as_str()) =>
                {
                    Some(record.revised(Goal::Absent))
                }
                _ => None,
            };
        };
        if !record.is_being_built() {
            return None;
        }
        let halted = || halts.get(&(&vm.fleet, &vm.group)).cloned();
        let failed_before = || {
            let (group, failed) = unready
                .before(record)
                .find_map(|(group, laggards)| Some((group, laggards.lost?)))?;
            let message = format!(
                "not started, because {} of group {group} is not going to be ready",
                failed.name
            );
            Some(Failure::new(
                Reason::DependencyFailed,
                message,
                format!("mend that one, then `drover retry {}`", vm.fleet),
            ))
        };
        let unmade = (!record.was_made()).then(|| source_failure(records, record).or_else(halted));
        let verdict = unmade.flatten().or_else(failed_before);
        verdict.map(|verdict| record.given_up(verdict))
    };
    records.guests.values().filter_map(consequence).collect()
}

fn source_failure(records: &Records, record: &GuestRecord) -> Option<Failure> {
    let gone = Failure::new(
        Reason::ImageUnavailable,
        "the template it was to be cloned from is gone",
        "apply again, which makes a new one",
    );
    match records.guests.get(record.source_uid()?).filter(|source| source.goal != Goal::Absent) {
        Some(source) if source.is_lost_cause() => Some(source.failure().cloned().unwrap_or(gone)),
        Some(_) => None,
        None => Some(gone),
    }
}

/// Those of the troubled groups that are not worth going on with.
fn halts<'a>(
    records: &'a Records,
    troubled: &'a BTreeSet<(FleetName, GroupName)>,
) -> BTreeMap<(&'a FleetName, &'a GroupName), Failure> {
    let mut groups: BTreeMap<_, _> =
        troubled.iter().map(|(fleet, group)| ((fleet, group), Vec::new())).collect();
    for record in records.guests.values() {
        if let Some(members) = record.vm().and_then(|vm| groups.get_mut(&(&vm.fleet, &vm.group))) {
            members.push(record);
        }
    }
    groups.into_iter().filter_map(|(key, members)| Some((key, halt(key.1, &members)?))).collect()
}

fn halt(group: &GroupName, members: &[&GuestRecord]) -> Option<Failure> {
    let members = || members.iter().copied();
    let mut kinds: BTreeMap<Reason, Vec<&Failure>> = BTreeMap::new();
    for failure in members()
        .filter(|record| record.goal == Goal::Present && record.is_lost_cause())
        .filter_map(GuestRecord::failure)
    {
        kinds.entry(failure.reason()).or_default().push(failure);
    }
    let well =
        members().filter(|record| matches!(record.state(), State::Ready | State::Stopped)).count();
    let (reason, alike) =
        kinds.into_iter().find(|(_, alike)| alike.len() >= ALIKE && alike.len() > well)?;
    let message =
        format!("not built, because {ALIKE} or more of group {group} failed alike ({reason})");
    Some(Failure::new(Reason::Halted, message, alike.first()?.hint.clone()))
}
