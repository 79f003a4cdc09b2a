//! The rollouts under way: which VMs of each group are queued, and what they wait for.

use std::collections::{BTreeMap, BTreeSet};

use crate::server::prelude::*;

#[derive(Default)]
pub(super) struct GroupRollout<'a> {
    pub queued: Vec<&'a GuestRecord>,
    /// Queued too, and given their turn by other rules.
    pub moves: Vec<&'a GuestRecord>,
    /// The VMs whose turn it is: they are down, may go down, or have only just come back.
    pub in_turn: Vec<&'a GuestRecord>,
    /// Scratch VMs that are not made yet. No VM is stopped before all are.
    pub unmade_donors: Vec<&'a GuestRecord>,
}

pub struct Rollouts<'a> {
    pub(super) groups: BTreeMap<GroupKey<'a>, GroupRollout<'a>>,
    needed_donors: BTreeSet<&'a str>,
    /// The VMs whose `before_` hooks have passed, but for those that are to move.
    pub(super) released: Vec<&'a GuestRecord>,
    order: GroupOrder<'a>,
}

impl<'a> Rollouts<'a> {
    pub fn of(records: &'a Records) -> Self {
        let (mut groups, mut needed_donors) = (BTreeMap::<_, GroupRollout>::new(), BTreeSet::new());
        let mut released = Vec::new();
        for (record, vm) in records.restless().filter_map(|it| Some((it, it.vm()?))) {
            if record.still_needs_donor() {
                needed_donors.insert(record.errand.donor_uid.as_str());
            }
            let disturbs = record.errand.may_restart || record.errand.moving().is_some();
            let has_turn = record.settling || record.hooks_in_turn().is_some();
            if (has_turn || (disturbs && record.is_underway())) && !record.is_to_leave() {
                groups.entry(vm.group_key()).or_default().in_turn.push(record);
            }
            if let Some(queued) = &record.queued {
                needed_donors.insert(&queued.errand.donor_uid);
                if let Some(hooks) =
                    queued.hooks.as_ref().filter(|_| record.queued_move().is_none())
                {
                    released.extend(hooks.is_empty().then_some(record));
                    continue;
                }
                let group = groups.entry(vm.group_key()).or_default();
                if record.queued_move().is_some() {
                    group.moves.push(record);
                    continue;
                }
                group.queued.push(record);
                let donor = records.guest(&queued.errand.donor_uid);
                group.unmade_donors.extend(donor.filter(|donor| donor.is_underway()));
            }
        }
        let order = GroupOrder::of(records, groups.keys().map(|(fleet, _)| *fleet).collect());
        Self { groups, needed_donors, released, order }
    }

    pub fn needs(&self, scratch: &GuestRecord) -> bool {
        self.needed_donors.contains(scratch.uid.as_str())
    }

    fn group_of(&self, record: &'a GuestRecord) -> Option<&GroupRollout<'a>> {
        self.groups.get(&record.vm()?.group_key())
    }

    /// A group that has to finish before this one begins. Records from two files may form a cycle, which is ignored.
    pub(super) fn ahead_of(&self, key: GroupKey<'a>) -> Option<(GroupKey<'a>, &GroupRollout<'a>)> {
        let earlier = self.order.earlier(key).into_iter();
        let mut rolling = earlier.filter_map(|other| Some((other, self.groups.get(&other)?)));
        rolling.find(|(other, _)| !self.order.earlier(*other).contains(&key))
    }

    /// The guests whose work stands between a queued VM and its turn.
    pub fn awaited_by(&self, record: &'a GuestRecord) -> Vec<&'a GuestRecord> {
        let own = self.group_of(record).into_iter().flat_map(|it| [&it.unmade_donors, &it.in_turn]);
        let ahead = record.vm().and_then(|vm| self.ahead_of(vm.group_key()));
        let ahead = ahead.into_iter().flat_map(|(_, it)| [&it.queued, &it.moves, &it.in_turn]);
        own.chain(ahead).flatten().copied().collect()
    }

    /// The VMs of its group that are down or moving, and so may stand between a queued move and its turn.
    pub fn in_turn_beside(&self, record: &'a GuestRecord) -> &[&'a GuestRecord] {
        self.group_of(record).map_or(&[], |group| &group.in_turn)
    }

    pub fn describe_wait(&self, record: &'a GuestRecord) -> String {
        if let Some(to) = record.queued_move() {
            let place = if to.node == to.from { &to.storage } else { &to.node };
            let is_rebuilt =
                record.queued.as_ref().is_some_and(|it| !it.errand.donor_uid.is_empty());
            if is_rebuilt {
                format!("waiting for its new disks on {place}")
            } else {
                format!("queued to move to {place}")
            }
        } else if let Some(((_, group), _)) =
            record.vm().and_then(|vm| self.ahead_of(vm.group_key()))
        {
            format!("untouched until group {group} is done")
        } else if self.group_of(record).is_some_and(|group| !group.unmade_donors.is_empty()) {
            "untouched until the new disks are made".to_owned()
        } else if let Some(vm) =
            self.in_turn_beside(record).iter().find(|it| it.settling && it.next_hook().is_none())
        {
            format!("untouched during the pause after {}", vm.name)
        } else if record.queued.as_ref().is_some_and(|queued| queued.canary > 0) {
            "untouched until the canary is ready".to_owned()
        } else {
            "queued in its group's rollout".to_owned()
        }
    }
}

/// Which groups roll before which, by `after`.
pub struct GroupOrder<'a>(BTreeMap<GroupKey<'a>, &'a [GroupName]>);

impl<'a> GroupOrder<'a> {
    /// The `after` of a queued change overrides the one last applied.
    pub fn of(records: &'a Records, fleets: BTreeSet<&str>) -> Self {
        let vms = || fleets.iter().flat_map(|fleet| records.of_fleet(fleet));
        let applied = vms().filter_map(GuestRecord::vm).filter(|vm| !vm.after.is_empty());
        let queued = vms().filter_map(|it| Some(&it.queued.as_ref()?.version.role));
        Self(applied.chain(queued).map(|vm| (vm.group_key(), &vm.after[..])).collect())
    }

    /// The groups before this one, through any number of groups in between.
    pub fn earlier(&self, group: GroupKey<'a>) -> BTreeSet<GroupKey<'a>> {
        let (mut found, mut next) = (BTreeSet::new(), vec![group]);
        while let Some(later) = next.pop() {
            let named = self.0.get(&later).copied().unwrap_or_default().iter();
            next.extend(named.map(|name| (group.0, name.as_str())).filter(|it| found.insert(*it)));
        }
        found
    }
}
