//! What a guest waits for: the template it is cloned from, and the groups that its `after` names.

use std::collections::HashMap;

use drover_proto::Condition;

use crate::server::prelude::*;

/// The VMs of one group that are meant to exist and are neither ready nor stopped, or have `after_` hooks to run.
#[derive(Default)]
pub struct UnreadyVms<'a> {
    pub vms: Vec<&'a GuestRecord>,
    /// The first of them that never will be.
    pub failed: Option<&'a GuestRecord>,
}

pub struct UnreadyGroups<'a>(HashMap<GroupKey<'a>, UnreadyVms<'a>>);

impl<'a> UnreadyGroups<'a> {
    pub fn of(records: &'a Records) -> Self {
        let mut groups: HashMap<_, UnreadyVms> = HashMap::new();
        for (record, vm) in records.restless().filter_map(|it| Some((it, it.vm()?))) {
            // Unlike one that is being deleted, a VM that is being released is still waited for.
            let has_failed_hook = record.hooks.failure.is_some();
            let owes_hook = has_failed_hook
                || (record.hooks_in_turn().is_none() && record.next_hook().is_some());
            if record.goal != Goal::Absent && (!record.has_succeeded() || owes_hook) {
                let group = groups.entry(vm.group_key()).or_default();
                group.vms.push(record);
                group.failed =
                    group.failed.or((record.is_lost_cause() || has_failed_hook).then_some(record));
            }
        }
        Self(groups)
    }

    /// The groups that keep this VM from starting, each with its unready VMs.
    pub fn blocking(
        &self,
        record: &'a GuestRecord,
    ) -> impl Iterator<Item = (&'a GroupName, &UnreadyVms<'a>)> {
        let vm = record.vm().filter(|vm| !vm.after.is_empty() && record.recipe.start);
        let vm = vm.filter(|_| record.is_being_built() && !record.has_reached(Condition::Started));
        vm.into_iter().flat_map(|vm| {
            vm.after.iter().filter_map(|group| Some((group, self.0.get(&(&*vm.fleet, &**group))?)))
        })
    }
}

/// The base or replica that an unmade guest is still waiting for.
pub fn pending_source<'a>(records: &'a Records, record: &GuestRecord) -> Option<&'a GuestRecord> {
    let uid = record.source_uid().filter(|_| record.is_being_built() && !record.was_made())?;
    records.guest(uid).filter(|source| source.lifecycle().end() != Some(EndState::Ready))
}

/// Why waiting for the guest `uid` is pointless, if it is. `gone` is for one that left no failure to pass on.
pub fn failure_of(records: &Records, uid: &str, gone: fn() -> Failure) -> Option<Failure> {
    match records.guest(uid).filter(|guest| guest.goal != Goal::Absent) {
        Some(guest) => guest.is_lost_cause().then(|| guest.failure().cloned().unwrap_or_else(gone)),
        None => Some(gone()),
    }
}
