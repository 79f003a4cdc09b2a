//! An operator's quota, over all the fleets that it may use. A VM counts from its plan until it is gone.

use std::collections::{BTreeSet, HashSet};

use drover_proto::{Size, pb};

use super::cluster::cluster_guests;
use super::diff::applied_config::TEMPLATE_CONTENT;
use super::model::{Inventories, list, settings_of};
use crate::store::{GuestRecord, Records, Reservation, Scope};

/// A VM whose change is queued or has yet to succeed counts with the larger of its sizes, and a replicated one once per holder.
fn of_vm(record: &GuestRecord) -> pb::QuotaUse {
    let queued = record.queued.iter().map(|it| (&it.version.promise, &it.version.recipe));
    let held = record.shrinks_from.as_deref().into_iter().chain([&record.promise]);
    let versions = queued.chain(held.map(|it| (it, &record.recipe)));
    let disk = |(held, spec): (&Reservation, &pb::Recipe)| {
        let holders = settings_of(spec).replication.as_ref().map_or(1, |it| it.nodes.len().max(1));
        held.disk_bytes().saturating_mul(holders as u64)
    };
    let memory_bytes = versions.clone().map(|(held, _)| held.memory.0).max().unwrap_or(0);
    pb::QuotaUse { vms: 1, memory_bytes, disk_bytes: versions.map(disk).max().unwrap_or(0) }
}

fn total<'a>(records: impl Iterator<Item = &'a GuestRecord>, scope: &Scope) -> pb::QuotaUse {
    let vms = records.filter(|it| it.fleet().is_some_and(|fleet| scope.covers(fleet))).map(of_vm);
    vms.fold(pb::QuotaUse::default(), |sum, vm| pb::QuotaUse {
        vms: sum.vms + vm.vms,
        memory_bytes: sum.memory_bytes.saturating_add(vm.memory_bytes),
        disk_bytes: sum.disk_bytes.saturating_add(vm.disk_bytes),
    })
}

pub fn used(records: &Records, scope: &Scope) -> pb::QuotaUse {
    total(records.guests.values(), scope)
}

/// Every limit that storing these records would pass. What does not add to an excess is allowed.
pub fn check(
    quota: &pb::Quota,
    scope: &Scope,
    planned: &[GuestRecord],
    records: &Records,
    inventories: &Inventories,
) -> Vec<pb::Failure> {
    let changed = HashSet::<_>::from_iter(planned.iter().map(|it| &it.uid));
    let others = records.guests.values().filter(|it| !changed.contains(&it.uid));
    let (before, after) = (used(records, scope), total(others.chain(planned), scope));
    let [count, size]: [fn(u64) -> String; 2] = [|it| it.to_string(), |it| Size(it).to_string()];
    let limits = [
        ("VMs", quota.vms, before.vms, after.vms, count),
        ("memory", quota.memory_bytes, before.memory_bytes, after.memory_bytes, size),
        ("disk space", quota.disk_bytes, before.disk_bytes, after.disk_bytes, size),
    ];
    let refuse =
        |message: String, hint: &str| pb::Failure::new(pb::Reason::QuotaExceeded, message, hint);
    let mut failures =
        Vec::from_iter(limits.into_iter().filter_map(|(what, limit, before, after, show)| {
            let limit = limit.filter(|limit| after > *limit && after > before)?;
            let [limit, more, before] = [limit, after - before, before].map(show);
            let message = format!(
                "your quota of {what} is {limit}, with {before} in use, and this needs {more} more"
            );
            Some(refuse(
                message,
                "ask for less, or first destroy some VMs; they count until they are gone",
            ))
        }));

    let vms = || planned.iter().filter(|it| it.vm().is_some() && !it.is_leaving());
    let is_unsized = |it: &&GuestRecord| {
        it.promise.disks.values().all(|size| size.0 == 0) && it.source_uid().is_some()
    };
    if let Some(vm) = vms().filter(|_| quota.disk_bytes.is_some()).find(is_unsized) {
        let message = format!(
            "the size of the disk of {} is not known, so it cannot be held against your quota",
            vm.name
        );
        let hint = if vm.baked_image().is_some() { "set `disk` in `bake`" } else { "set `disk`" };
        failures.push(refuse(message, hint));
    }
    let gained = vms()
        .filter(|_| !quota.bridges.is_empty())
        .flat_map(|vm| new_bridges(vm, records, inventories));
    let forbidden = BTreeSet::from_iter(gained.filter(|it| !quota.bridges.contains(it)));
    if !forbidden.is_empty() {
        let message = format!(
            "your quota allows the bridges {}, and this uses {}",
            list(&quota.bridges),
            list(forbidden)
        );
        failures.push(refuse(
            message,
            "give each group `networks`, and each `bake` a `network`, on those bridges",
        ));
    }
    failures
}

/// The bridges that the VM is not on yet. A new VM without `networks` gets those of its template.
fn new_bridges<'a>(
    vm: &'a GuestRecord,
    records: &'a Records,
    inventories: &'a Inventories,
) -> Vec<&'a String> {
    let named =
        |vm: &'a GuestRecord| vm.recipes().flat_map(pb::Recipe::nics).map(|nic| &nic.bridge);
    let held = records.guest(&vm.uid).filter(|held| held.was_made() == vm.was_made());
    let version = vm
        .vm()
        .and_then(|role| role.asked.get(TEMPLATE_CONTENT))
        .filter(|_| held.is_none() && settings_of(&vm.recipe).nics.is_none());
    let template = version.and_then(|it| it.split_once('@')?.0.parse::<u32>().ok());
    let template =
        template.and_then(|vmid| cluster_guests(vm, inventories).find(|it| it.vmid == vmid));
    let all = named(vm).chain(template.into_iter().flat_map(|it| &it.bridges));
    all.filter(|bridge| !held.into_iter().flat_map(named).any(|it| it == *bridge)).collect()
}
