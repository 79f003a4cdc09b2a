//! Ends every wait that can no longer succeed, and work that nobody waits for any more.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::dependencies::{UnreadyGroups, failure_of};
use crate::server::prelude::*;

/// This many failures with one reason are a fault of the group, not of its VMs.
const GROUP_FAILURE_THRESHOLD: usize = 5;

/// Only the groups in `new_failures` are checked for having failed as a whole.
pub fn changes(records: &Records, new_failures: &BTreeSet<(FleetName, GroupName)>) -> Vec<Change> {
    let guests = || records.restless();
    let unready = UnreadyGroups::of(records);
    let failed_groups = failed_groups(records, new_failures);
    let referenced =
        LazyCell::new(|| records.guests.values().filter_map(GuestRecord::source_uid).collect());
    let awaited: HashSet<&str> = (guests().filter(|record| record.is_being_built()))
        .flat_map(|record| record.source_uid().into_iter().chain(record.preset_uid()))
        .collect();
    let change = |record: &GuestRecord| {
        let verdict = match &record.role {
            Role::Vm(_) | Role::Scratch { .. } if !record.is_being_built() => None,
            Role::Vm(_) if record.was_made() => dependency_failure(&unready, record),
            Role::Vm(vm) => source_failure(records, record)
                .or_else(|| failed_groups.get(&vm.group_key()).cloned())
                .or_else(|| dependency_failure(&unready, record)),
            Role::Scratch { .. } => source_failure(records, record).filter(|_| !record.was_made()),
            // The rest are templates.
            _ if record.is_being_built() && !awaited.contains(record.uid.as_str()) => {
                return Some(record.revised(Goal::Cancelled));
            }
            _ if record.goal == Goal::Absent || !record.is_lost_cause() => None,
            _ => return is_useless(record, &referenced).then(|| record.revised(Goal::Absent)),
        };
        verdict.map(|verdict| record.given_up(verdict))
    };
    guests().filter_map(change).collect()
}

/// Whether a failed template can go, which is not so while a retry of its VMs could make it again.
fn is_useless(template: &GuestRecord, referenced: &HashSet<&str>) -> bool {
    // The VMs of a failed preset are cloned from its base instead.
    matches!(template.role, Role::Preset { .. }) && !template.was_completed()
        || !template.was_made() && !referenced.contains(template.uid.as_str())
}

fn source_failure(records: &Records, record: &GuestRecord) -> Option<Failure> {
    failure_of(records, record.source_uid()?, || {
        let message = "the template it was to be cloned from is gone";
        Failure::new(Reason::ImageUnavailable, message, "apply again, which makes a new one")
    })
}

fn dependency_failure<'a>(unready: &UnreadyGroups<'a>, vm: &'a GuestRecord) -> Option<Failure> {
    let (group, name) = unready.blocking(vm).find_map(|(it, vms)| Some((it, &vms.failed?.name)))?;
    let message = format!("not started, because {name} of group {group} is not going to be ready");
    let hint = format!("fix {name}, then run `drover retry {}`", vm.fleet_name());
    Some(Failure::new(Reason::DependencyFailed, message, hint))
}

fn failed_groups<'a>(
    records: &'a Records,
    candidates: &'a BTreeSet<(FleetName, GroupName)>,
) -> BTreeMap<GroupKey<'a>, Failure> {
    let failure = |(fleet, group): &'a (FleetName, GroupName)| {
        let members =
            records.of_fleet(fleet).filter(|it| it.vm().is_some_and(|vm| vm.group == *group));
        Some(((&**fleet, &**group), group_failure(group, &Vec::from_iter(members))?))
    };
    candidates.iter().filter_map(failure).collect()
}

/// Set if enough VMs have failed for one reason, and more than have succeeded.
fn group_failure(group: &str, vms: &[&GuestRecord]) -> Option<Failure> {
    let mut by_reason: BTreeMap<Reason, Vec<&Failure>> = BTreeMap::new();
    let failed = vms.iter().filter(|vm| vm.goal == Goal::Present && vm.is_lost_cause());
    for failure in failed.filter_map(|vm| vm.failure()) {
        by_reason.entry(failure.reason()).or_default().push(failure);
    }
    let succeeded = vms.iter().filter(|vm| vm.has_succeeded()).count();
    let least = GROUP_FAILURE_THRESHOLD.max(succeeded + 1);
    let (reason, alike) = by_reason.into_iter().find(|(_, alike)| alike.len() >= least)?;
    let message = format!(
        "not built, because {GROUP_FAILURE_THRESHOLD} or more of group {group} failed alike ({reason})"
    );
    Some(Failure::new(Reason::Halted, message, alike.first()?.hint.clone()))
}
