//! The status of all VMs of a target: at one moment, or as a stream of what has changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_proto::pb::Phase;
use futures_util::{Stream, stream};

use super::{Activity, describe, hints};
use crate::plan::rules::{BrokenRule, broken_rules};
use crate::server::prelude::*;
use crate::server::reconcile::dependencies::pending_source;
use crate::server::target::Target;

pub fn snapshot(coordinator: &Coordinator, target: &Target) -> pb::StatusReply {
    let state = coordinator.read();
    let (activity, records) = (Activity::of(&state), &state.records);
    let members = target.vms(records);
    let mut vms: Vec<_> = members.iter().map(|vm| describe::vm_status(&activity, vm)).collect();
    warn_of_shared_addresses(records, target, &mut vms);
    warn_of_broken_rules(records, &members, &mut vms);

    let is_theirs = |record: &&GuestRecord| match &record.role {
        Role::Scratch { vm } => records.guest(vm).is_some_and(|vm| target.contains(vm)),
        _ => false,
    };
    let scratches: Vec<&GuestRecord> = records.restless().filter(is_theirs).collect();
    let guests = || members.iter().chain(&scratches);
    // A cancelled import is not over until it has been rolled back.
    let used = members.iter().flat_map(|vm| [vm.source_uid(), vm.preset_uid()]);
    let cancelled =
        used.filter_map(|uid| records.guest(uid?)).filter(|it| it.goal == Goal::Cancelled);
    let rolling_back = cancelled.filter(|source| activity.is_active(source));
    let awaited = guests().filter_map(|record| pending_source(records, record));
    let sources: BTreeMap<_, _> = awaited.chain(rolling_back).map(|it| (&it.uid, it)).collect();
    // Bases that wait for one download share its line.
    let transfers = sources.values().map(|it| describe::transfer(&coordinator.images, &state, it));
    let transfers: BTreeMap<_, _> = transfers.map(|it| (it.id.clone(), it)).collect();
    let mut transfers: Vec<pb::Transfer> = transfers.into_values().collect();
    transfers.sort_by(|a, b| (&a.name, &a.node).cmp(&(&b.name, &b.node)));

    // A scratch VM that has given its disks is about to be removed, which is part of the work.
    let is_spent = |it: &&GuestRecord| it.goal != Goal::Absent && !activity.rollouts.needs(it);
    let settled = !sources.values().any(|it| it.goal == Goal::Cancelled && activity.is_active(it))
        && !scratches.iter().any(is_spent)
        && !guests().any(|record| activity.is_active(record));
    let fleets: BTreeSet<_> = members.iter().filter_map(|vm| vm.fleet()).collect();
    let fleets = (records.fleets.values())
        .filter(|it| fleets.contains(&it.name) || target.has_fleet(&it.name));
    let halts = fleets.flat_map(|fleet| fleet.troubles().map(hints::for_fleet)).collect();
    pb::StatusReply { vms, removed: Vec::new(), transfers, settled, halts }
}

/// `vms` are the status of `members`.
pub(super) fn warn_of_broken_rules(
    records: &Records,
    members: &[&GuestRecord],
    vms: &mut [pb::VmStatus],
) {
    let fleets = BTreeSet::from_iter(members.iter().filter_map(|vm| vm.fleet()));
    let broken = broken_rules(fleets.iter().flat_map(|fleet| records.of_fleet(fleet)));
    for (record, vm) in members.iter().zip(vms) {
        for BrokenRule { key, clause } in broken.get(&record.uid).into_iter().flatten() {
            vm.broken_rules.push(key.to_string());
            vm.warnings.push(format!("it is {clause}; `drover rebalance` mends that"));
        }
    }
}

fn warn_of_shared_addresses(records: &Records, target: &Target, vms: &mut [pb::VmStatus]) {
    let ips = vms
        .iter()
        .flat_map(|vm| vm.ips.iter().map(|ip| ((vm.cluster.as_str(), ip.as_str()), Vec::new())));
    let mut holders: HashMap<(&str, &str), Vec<&GuestRecord>> = ips.collect();
    let clusters = BTreeSet::from_iter(holders.keys().map(|(cluster, _)| *cluster));
    let names = clusters.into_iter().filter_map(|name| name.parse::<ClusterName>().ok());
    let neighbours = names.flat_map(|name| records.of_cluster(&name));
    for record in neighbours.filter(|it| it.lifecycle().end() == Some(EndState::Ready)) {
        for ip in record.report.iter().flat_map(|report| &report.ips) {
            holders.entry((&record.cluster, ip)).and_modify(|all| all.push(record));
        }
    }
    let warning = |vm: &pb::VmStatus| {
        let (ip, other) = vm.ips.iter().filter(|_| vm.phase() == Phase::Ready).find_map(|ip| {
            let holders = holders.get(&(vm.cluster.as_str(), ip.as_str()))?;
            Some((ip, *holders.iter().find(|other| *other.uid != *vm.uid)?))
        })?;
        let cause = "clones that share /etc/machine-id get one DHCP lease, so empty that file in the template";
        // Whoever asks may not be allowed to see other fleets.
        let may_name = target.contains(other) || other.fleet_name() == vm.fleet;
        let other = if may_name { other.name.as_str() } else { "a VM of another fleet" };
        let (first, second) = (other.min(&vm.name), other.max(&vm.name));
        Some(format!("{first} and {second} both have the address {ip}; {cause}"))
    };
    let warnings = Vec::from_iter(vms.iter().map(warning));
    vms.iter_mut().zip(warnings).for_each(|(vm, warning)| vm.warnings.extend(warning));
}

const MIN_PAUSE: Duration = Duration::from_millis(50);
/// A watcher of many VMs pauses this many times as long as its last snapshot took, up to `MAX_PAUSE`.
const PAUSE_FACTOR: u32 = 8;
/// It also pauses so long for each VM in progress, or watching would cost the square of their number.
const PAUSE_PER_VM: Duration = Duration::from_millis(4);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// Downloads and disconnected nodes change the status without a report.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const FEW_VMS: usize = 16;

/// An update is worked out only when the last has been taken, so nothing piles up for a slow watcher.
pub fn watch(
    coordinator: Arc<Coordinator>,
    target: Target,
) -> impl Stream<Item = Result<pb::StatusReply>> {
    let watcher = (coordinator.wake.watchers.subscribe(), coordinator, target, None, MIN_PAUSE);
    stream::unfold(watcher, |(mut changes, coordinator, target, sent, mut pause)| async move {
        loop {
            if let Some(sent) = &sent {
                let next_change = async {
                    tokio::time::sleep(pause).await;
                    _ = tokio::time::timeout(POLL_INTERVAL, changes.changed()).await;
                };
                tokio::select! { () = next_change => {}, () = last_vms_end(&coordinator, sent) => {} }
            }
            let began = Instant::now();
            let now = snapshot(&coordinator, &target);
            let by_work = PAUSE_PER_VM.mul_f64(in_progress(&now).count() as f64);
            pause = (began.elapsed() * PAUSE_FACTOR).max(by_work).clamp(MIN_PAUSE, MAX_PAUSE);
            if sent.as_ref() != Some(&now) {
                let update = difference(&sent.unwrap_or_default(), &now);
                return Some((Ok(update), (changes, coordinator, target, Some(now), pause)));
            }
        }
    })
}

fn in_progress(status: &pb::StatusReply) -> impl Iterator<Item = &pb::VmStatus> {
    use Phase::{Deleting, Pending, Provisioning, Updating};
    status
        .vms
        .iter()
        .filter(|vm| matches!(vm.phase(), Pending | Provisioning | Updating | Deleting))
}

/// Returns as soon as the last few VMs that were being worked on are done, so that no command waits out a pause.
async fn last_vms_end(coordinator: &Coordinator, sent: &pb::StatusReply) {
    let last = Vec::from_iter(in_progress(sent).take(FEW_VMS + 1));
    if !(1..=FEW_VMS).contains(&last.len()) {
        return std::future::pending().await;
    }
    let mut changes = coordinator.wake.watchers.subscribe();
    let is_busy = |vm: &&pb::VmStatus| {
        coordinator.read().records.guest(&vm.uid).is_some_and(GuestRecord::is_busy)
    };
    while last.iter().any(is_busy) && changes.changed().await.is_ok() {}
}

fn difference(sent: &pb::StatusReply, now: &pb::StatusReply) -> pb::StatusReply {
    let mut before: HashMap<&str, &pb::VmStatus> =
        sent.vms.iter().map(|vm| (vm.uid.as_str(), vm)).collect();
    let vms =
        now.vms.iter().filter(|vm| before.remove(vm.uid.as_str()) != Some(vm)).cloned().collect();
    pb::StatusReply {
        vms,
        removed: before.into_keys().map(str::to_owned).collect(),
        transfers: now.transfers.clone(),
        settled: now.settled,
        halts: now.halts.clone(),
    }
}
