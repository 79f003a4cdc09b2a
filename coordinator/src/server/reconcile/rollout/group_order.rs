//! Which groups roll before which, by `after`.

use std::collections::{BTreeMap, BTreeSet};

use crate::server::prelude::*;

pub struct GroupOrder<'a>(BTreeMap<GroupKey<'a>, &'a [GroupName]>);

impl<'a> GroupOrder<'a> {
    /// The `after` of a queued change overrides the one last applied.
    pub fn of(records: &'a Records) -> Self {
        let applied = records.vms().map(|(_, vm)| vm).filter(|vm| !vm.after.is_empty());
        let queued =
            records.guests.values().filter_map(|it| Some(&it.queued.as_ref()?.version.role));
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
