//! Which VMs a group with `count: {min, max}` has. Those that exist stay, whatever gaps lie between them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::fleet::{Bounds, Fleet, Group};
use crate::store::{GuestRecord, Records};

/// The fleet with the members of each such group chosen. A group that `sizes` leaves out keeps the
/// size that was last set, and any VM above that whose deletion has not happened. The VMs named in `remove` are no members.
pub fn with_members<'a>(
    fleet: &'a Fleet,
    records: &Records,
    sizes: &BTreeMap<String, u32>,
    remove: &[String],
) -> Cow<'a, Fleet> {
    if fleet.groups.iter().all(|group| group.bounds.is_none()) {
        return Cow::Borrowed(fleet);
    }

    let recorded: HashMap<&str, &GuestRecord> =
        records.of_fleet(&fleet.name).map(|record| (record.name.as_str(), record)).collect();
    let (remembered, mut fleet) = (records.fleets.get(&fleet.name.value), fleet.clone());
    for group in &mut fleet.groups {
        let Some(bounds) = group.bounds else { continue };
        let last = remembered.and_then(|it| it.scaled.get(&group.name.value)).map(|it| it.size);
        let size = |existing: u32| {
            sizes.get(group.name.as_str()).copied().unwrap_or(existing.max(last.unwrap_or(0)))
        };
        let members = members(group, bounds, size, &recorded, remove);
        group.choose_vms(|vm| members.contains(&vm.index));
    }
    Cow::Owned(fleet)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Exists,
    Free,
    /// The planner refuses to make it again so soon, and says why.
    Leaving,
}

fn members(
    group: &Group,
    Bounds { min, max }: Bounds,
    size: impl Fn(u32) -> u32,
    recorded: &HashMap<&str, &GuestRecord>,
    remove: &[String],
) -> BTreeSet<u32> {
    let vms = group.possible_vms().filter(|vm| !remove.iter().any(|name| name == vm.name.as_str()));
    let mut ranked = Vec::from_iter(vms.filter_map(|vm| match recorded.get(vm.name.as_str()) {
        Some(record) if !record.is_to_leave() => Some((Claim::Exists, vm.index)),
        _ if vm.index >= max => None,
        Some(_) => Some((Claim::Leaving, vm.index)),
        None => Some((Claim::Free, vm.index)),
    }));
    ranked.sort();
    let existing = ranked.partition_point(|(claim, _)| *claim == Claim::Exists);
    let size = size(existing.try_into().unwrap_or(max)).clamp(min, max);
    ranked.into_iter().take(size as usize).map(|(_, index)| index).collect()
}

/// One more than the highest index that a VM of the group has.
pub fn reach(records: &Records, fleet: &str, group: &str) -> u32 {
    let vms = records.of_fleet(fleet).filter_map(GuestRecord::vm).filter(|vm| *vm.group == *group);
    vms.map(|vm| vm.index.saturating_add(1)).max().unwrap_or(0)
}
