//! Ends every wait that can no longer succeed, and work that nobody waits for any more.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::dependencies::{GroupKey, UnreadyGroups, failure_of, group_key};
use crate::server::prelude::*;

/// This many failures with one reason are a fault of the group, not of its VMs.
const GROUP_FAILURE_THRESHOLD: usize = 5;

/// Only the groups in `new_failures` are checked for having failed as a whole.
pub fn changes(records: &Records, new_failures: &BTreeSet<(FleetName, GroupName)>) -> Vec<Change> {
    let guests = || records.guests.values();
    let unready = UnreadyGroups::of(records);
    let failed_groups = failed_groups(records, new_failures);
    let referenced: HashSet<&str> = guests().filter_map(GuestRecord::source_uid).collect();
    let awaited: HashSet<&str> = (guests().filter(|record| record.is_being_built()))
        .flat_map(|record| record.source_uid().into_iter().chain(record.preset_uid()))
        .collect();
    let change = |record: &GuestRecord| {
        let verdict = match &record.role {
            Role::Base { .. } | Role::Replica { .. } | Role::Preset { .. } => {
                return template_goal(record, &awaited, &referenced).map(|it| record.revised(it));
            }
            _ if !record.is_being_built() => None,
            Role::Scratch { .. } if record.was_made() => None,
            Role::Scratch { .. } => source_failure(records, record),
            Role::Vm(_) if record.was_made() => dependency_failure(&unready, record),
            Role::Vm(vm) => source_failure(records, record)
                .or_else(|| failed_groups.get(&group_key(vm)).cloned())
                .or_else(|| dependency_failure(&unready, record)),
        };
        verdict.map(|verdict| record.given_up(verdict))
    };
    guests().filter_map(change).collect()
}

/// The new goal of a template that nobody waits for, or that has failed and is of no more use.
fn template_goal(
    template: &GuestRecord,
    awaited: &HashSet<&str>,
    referenced: &HashSet<&str>,
) -> Option<Goal> {
    if template.is_being_built() && !awaited.contains(template.uid.as_str()) {
        return Some(Goal::Cancelled);
    }
    // The VMs of a failed preset are cloned from its base instead.
    let is_useless = matches!(template.role, Role::Preset { .. }) && !template.was_completed()
        || !template.was_made() && !referenced.contains(template.uid.as_str());
    (template.goal != Goal::Absent && template.is_lost_cause() && is_useless)
        .then_some(Goal::Absent)
}

fn source_failure(records: &Records, record: &GuestRecord) -> Option<Failure> {
    failure_of(records, record.source_uid()?, || {
        let message = "the template it was to be cloned from is gone";
        Failure::new(Reason::ImageUnavailable, message, "apply again, which makes a new one")
    })
}

fn dependency_failure<'a>(unready: &UnreadyGroups<'a>, vm: &'a GuestRecord) -> Option<Failure> {
    let (group, failed) =
        unready.blocking(vm).find_map(|(it, vms)| Some((it, &vms.failed?.name)))?;
    let message =
        format!("not started, because {failed} of group {group} is not going to be ready");
    let hint = format!("fix {failed}, then run `drover retry {}`", vm.fleet()?);
    Some(Failure::new(Reason::DependencyFailed, message, hint))
}

fn failed_groups<'a>(
    records: &'a Records,
    candidates: &'a BTreeSet<(FleetName, GroupName)>,
) -> BTreeMap<GroupKey<'a>, Failure> {
    let mut groups: BTreeMap<GroupKey, _> =
        candidates.iter().map(|(fleet, group)| ((&**fleet, &**group), Vec::new())).collect();
    for (record, vm) in records.vms() {
        groups.entry(group_key(vm)).and_modify(|members| members.push(record));
    }
    groups.into_iter().filter_map(|(key, vms)| Some((key, group_failure(key.1, &vms)?))).collect()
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
