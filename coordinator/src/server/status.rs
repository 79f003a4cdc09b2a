//! The records as operators see them, once or as they change.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_proto::pb::report::State as Said;
use drover_proto::pb::{Goal, Phase};
use drover_proto::{FleetName, GroupName, NodeId, pb};
use futures_util::Stream;
use tonic::Status;

use super::hub::{Hub, State};
use super::rollout::Rollouts;
use super::rules::{Unready, pending_source};
use super::supply;
use super::target::Target;
use crate::store::{GuestRecord, ImageRecord, ImageSource, Role};

/// The least time between a watcher's updates, each of which holds only what has changed.
const UPDATE_GAP: Duration = Duration::from_millis(50);
/// A watcher of many VMs rests this many times as long as its last look took, up to `LONGEST_GAP`.
const REST_PER_LOOK: u32 = 8;
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// Downloads and nodes that stay away change the picture without a report.
const IDLE_GAP: Duration = Duration::from_millis(500);

/// What is the same for all that wait for one group, worked out once.
#[derive(Default)]
struct ByGroup<T>(RefCell<HashMap<(FleetName, GroupName), T>>);

impl<T: Clone + Default> ByGroup<T> {
    /// While `work` runs, the group's answer is the default, which ends any cycle.
    fn get(&self, fleet: &FleetName, group: &GroupName, work: impl FnOnce() -> T) -> T {
        let key = (fleet.clone(), group.clone());
        if let Some(known) = self.0.borrow().get(&key) {
            return known.clone();
        }
        self.0.borrow_mut().insert(key.clone(), T::default());
        let answer = work();
        self.0.borrow_mut().insert(key, answer.clone());
        answer
    }
}

/// Tells work that can go on from work that hangs on a silent node.
pub struct Activity<'a> {
    state: &'a State,
    unready: Unready<'a>,
    rollouts: Rollouts<'a>,
    /// While no node has stayed away, which is nearly always, there is nothing to trace.
    any_silent: bool,
    silences: ByGroup<Option<NodeId>>,
    moving: ByGroup<bool>,
}

impl<'a> Activity<'a> {
    pub fn of(state: &'a State) -> Self {
        Self {
            state,
            unready: Unready::of(&state.records),
            rollouts: Rollouts::of(&state.records),
            any_silent: !state.records.nodes.keys().all(|node| state.is_expected(node)),
            silences: ByGroup::default(),
            moving: ByGroup::default(),
        }
    }

    pub fn is_active(&self, record: &'a GuestRecord) -> bool {
        if let Some(vm) = record.vm().filter(|_| record.queued.is_some() && !record.is_underway()) {
            // Its turn comes only if all that its group waits for can go on.
            let moving = || self.rollouts.awaited(record).into_iter().all(|it| self.is_active(it));
            return self.state.is_expected(&record.driver_id())
                && self.moving.get(&vm.fleet, &vm.group, moving);
        }
        (record.is_underway() || record.awaits_protection())
            && self.silent_node(record).is_none()
            && self.held_by_silence(record).is_none()
    }

    /// The node that it needs, directly or for its template and image, and that has stayed away.
    fn silent_node(&self, record: &GuestRecord) -> Option<NodeId> {
        let records = &self.state.records;
        let source = pending_source(records, record);
        let image_node = source.and_then(|source| match (&source.role, source.current_report()) {
            (Role::Base { image, .. }, None) => match &records.images.get(image)?.source {
                ImageSource::Volume { node, .. } => Some(node.clone()),
                _ => None,
            },
            _ => None,
        });
        let mut needed = [Some(record.driver_id()), source.map(GuestRecord::driver_id), image_node]
            .into_iter()
            .flatten();
        needed.find(|node| !self.state.is_expected(node))
    }

    /// The silent node that a group it must start after is waiting for.
    fn held_by_silence(&self, record: &'a GuestRecord) -> Option<NodeId> {
        let fleet = &record.vm().filter(|_| self.any_silent)?.fleet;
        self.unready.before(record).find_map(|(group, laggards)| {
            self.silences.get(fleet, group, || {
                let mut vms = laggards.vms.iter().copied();
                vms.find_map(|vm| self.silent_node(vm).or_else(|| self.held_by_silence(vm)))
            })
        })
    }

    pub fn describe(&self, record: &'a GuestRecord) -> pb::VmStatus {
        let nothing = pb::Report::default();
        let last = record.report.as_ref().unwrap_or(&nothing);
        let now = record.current_report().unwrap_or(&nothing);
        let phase = phase(self.state, record);
        let silent = || self.silent_node(record).or_else(|| self.held_by_silence(record));
        let detail = match pending_source(&self.state.records, record) {
            _ if phase == Phase::Unknown => {
                format!("the agent on {} is not connected", record.driver)
            }
            _ if record.is_underway()
                && let Some(node) = silent() =>
            {
                format!("waiting for {}, whose agent is not connected", node.name)
            }
            _ if record.awaits_vmid() => format!("VMID {} was taken; getting another", record.vmid),
            Some(source) => {
                format!("waiting for {} on {}", self.name_of(source), source.recipe.node)
            }
            None if record.queued.is_some() && !record.is_underway() => {
                self.rollouts.wait_of(record)
            }
            None => now.detail.clone(),
        };
        let planned = || record.recipe.addresses().map(str::to_owned).collect();
        let vm = record.vm();
        pb::VmStatus {
            uid: record.uid.to_string(),
            fleet: vm.map(|vm| vm.fleet.to_string()).unwrap_or_default(),
            group: vm.map(|vm| vm.group.to_string()).unwrap_or_default(),
            index: vm.map_or(0, |vm| vm.index),
            name: record.name.to_string(),
            cluster: record.cluster.to_string(),
            node: record.node().to_owned(),
            vmid: record.vmid.get(),
            phase: phase.into(),
            failure: record.failure().filter(|_| phase == Phase::Failed).cloned(),
            step: now.step.clone(),
            detail,
            progress: now.progress,
            ips: if last.ips.is_empty() { planned() } else { last.ips.clone() },
            warnings: last.warnings.clone(),
            conditions: last.conditions.clone(),
            drift: last.drift.clone(),
            tags: record.recipe.settings.iter().flat_map(|it| it.tags.clone()).collect(),
            user: (record.recipe.settings.as_ref())
                .and_then(|it| it.cloud_init.as_ref()?.user.clone())
                .unwrap_or_default(),
        }
    }

    fn image_of(&self, base: &GuestRecord) -> Option<&'a ImageRecord> {
        let Role::Base { image, .. } = &base.role else { return None };
        self.state.records.images.get(image)
    }

    fn name_of(&self, source: &GuestRecord) -> String {
        match &source.role {
            Role::Replica { template, .. } => format!("the copy of template {template}"),
            _ => format!(
                "the import of {}",
                self.image_of(source).map_or(source.name.as_str(), |image| &image.name)
            ),
        }
    }

    fn transfer(&self, hub: &Hub, source: &GuestRecord) -> pb::Transfer {
        let image = self.image_of(source);
        let name = match &source.role {
            Role::Replica { template, .. } => format!("template {template}"),
            _ => image.map_or(source.name.to_string(), |image| image.name.clone()),
        };
        let unsupplied = image.filter(|image| {
            supply::for_base(hub, &self.state.records, source, &image.key).is_none()
        });
        if let Some((key, acquisition)) =
            unsupplied.and_then(|image| self.state.acquisitions.get_key_value(&image.key))
        {
            let activity = if acquisition.from.is_some() {
                "sending to the coordinator"
            } else {
                "downloading"
            };
            let node =
                acquisition.from.as_ref().map(|node| node.name.to_string()).unwrap_or_default();
            return pb::Transfer {
                id: key.to_string(),
                name,
                node,
                activity: activity.into(),
                progress: Some(*acquisition.progress.borrow()),
            };
        }
        let now = source.current_report().cloned().unwrap_or_default();
        let activity = if now.detail.is_empty() { "waiting".to_owned() } else { now.detail };
        pb::Transfer {
            id: format!("{}/{}", source.uid, now.step),
            name,
            node: source.driver.to_string(),
            activity,
            progress: now.progress,
        }
    }
}

pub fn phase(state: &State, record: &GuestRecord) -> Phase {
    let begun =
        record.current_report().is_some() && pending_source(&state.records, record).is_none();
    match record.state() {
        _ if !state.links.contains_key(&record.driver_id()) => Phase::Unknown,
        _ if record.is_underway() && record.goal == Goal::Absent => Phase::Deleting,
        _ if record.queued.is_some() || (record.is_underway() && record.goal == Goal::Released) => {
            Phase::Updating
        }
        _ if record.is_underway() && record.errand.kind() != pb::errand::Kind::Build => {
            Phase::Updating
        }
        _ if record.is_underway() && (begun || record.was_made()) => Phase::Provisioning,
        _ if record.is_underway() => Phase::Pending,
        Said::Ready => Phase::Ready,
        Said::Stopped => Phase::Stopped,
        Said::Missing => Phase::Missing,
        _ => Phase::Failed,
    }
}

pub fn snapshot(hub: &Hub, target: &Target) -> pb::StatusReply {
    let state = hub.look();
    let (activity, records) = (Activity::of(&state), target.vms(&state.records));
    let mut vms: Vec<pb::VmStatus> =
        records.iter().map(|record| activity.describe(record)).collect();
    warn_of_shared_addresses(&state, target, &mut vms);
    let is_theirs = |record: &&GuestRecord| match &record.role {
        Role::Scratch { vm } => state.records.guests.get(vm).is_some_and(|vm| target.holds(vm)),
        _ => false,
    };
    let scratches: Vec<&GuestRecord> = state.records.guests.values().filter(is_theirs).collect();
    let waiting = records
        .iter()
        .chain(&scratches)
        .filter_map(|record| pending_source(&state.records, record));
    let mut sources: BTreeMap<_, _> = waiting.map(|source| (&source.uid, source)).collect();
    // A cancelled import is not over until it has been rolled back.
    let used = records.iter().flat_map(|record| [record.source_uid(), record.preset_uid()]);
    let used = used.filter_map(|uid| state.records.guests.get(uid?));
    sources.extend(
        used.filter(|source| source.goal == Goal::Cancelled && activity.is_active(source))
            .map(|source| (&source.uid, source)),
    );
    let transfers: BTreeMap<String, pb::Transfer> = sources
        .values()
        .map(|source| activity.transfer(hub, source))
        .map(|transfer| (transfer.id.clone(), transfer))
        .collect();
    let mut transfers: Vec<pb::Transfer> = transfers.into_values().collect();
    transfers.sort_by(|a, b| (&a.name, &a.node).cmp(&(&b.name, &b.node)));
    let rolling_back =
        sources.values().any(|source| source.goal == Goal::Cancelled && activity.is_active(source));
    // A scratch VM that has given its disks is about to be removed, which is part of the work.
    let spent =
        |scratch: &&GuestRecord| scratch.goal != Goal::Absent && !activity.rollouts.needs(scratch);
    let settled = !rolling_back
        && !scratches.iter().any(spent)
        && !records.iter().chain(&scratches).any(|record| activity.is_active(record));
    let fleets: BTreeSet<_> =
        records.iter().filter_map(|record| Some(&record.vm()?.fleet)).collect();
    let halts = fleets
        .into_iter()
        .filter_map(|fleet| state.records.fleets.get(fleet))
        .flat_map(|fleet| fleet.halts.clone())
        .collect();
    pb::StatusReply { vms, removed: Vec::new(), transfers, settled, halts }
}

fn warn_of_shared_addresses(state: &State, target: &Target, vms: &mut [pb::VmStatus]) {
    let mut holders: HashMap<(&str, &str), Vec<&GuestRecord>> = HashMap::new();
    for record in state.records.guests.values().filter(|record| record.state() == Said::Ready) {
        for ip in record.report.iter().flat_map(|report| &report.ips) {
            holders.entry((&record.cluster, ip)).or_default().push(record);
        }
    }
    for vm in vms.iter_mut().filter(|vm| vm.phase() == Phase::Ready) {
        let other = |ip: &String| {
            Some((
                ip.clone(),
                *holders
                    .get(&(vm.cluster.as_str(), ip.as_str()))?
                    .iter()
                    .find(|other| *other.uid != *vm.uid.as_str())?,
            ))
        };
        if let Some((ip, other)) = vm.ips.iter().find_map(other) {
            let cause = "clones that share /etc/machine-id get one DHCP lease, so empty that file in the template";
            // Whoever asks may not be allowed to see other fleets.
            let is_known =
                target.holds(other) || other.vm().is_some_and(|it| *it.fleet == *vm.fleet);
            let names = [
                vm.name.as_str(),
                if is_known { other.name.as_str() } else { "a VM of another fleet" },
            ];
            let (first, second) = (names[0].min(names[1]), names[0].max(names[1]));
            vm.warnings.push(format!("{first} and {second} both have the address {ip}; {cause}"));
        }
    }
}

/// An update is worked out only when the last has been taken, so nothing piles up for a slow watcher.
pub fn watch(hub: Arc<Hub>, target: Target) -> impl Stream<Item = Result<pb::StatusReply, Status>> {
    let watcher = (hub.news.subscribe(), hub, target, None::<pb::StatusReply>, UPDATE_GAP);
    futures_util::stream::unfold(watcher, |(mut news, hub, target, sent, mut gap)| async move {
        loop {
            if sent.is_some() {
                tokio::time::sleep(gap).await;
                _ = tokio::time::timeout(IDLE_GAP, news.changed()).await;
            }
            let began = Instant::now();
            let now = snapshot(&hub, &target);
            gap = (began.elapsed() * REST_PER_LOOK).clamp(UPDATE_GAP, LONGEST_GAP);
            if sent.as_ref() != Some(&now) {
                let update = difference(&sent.unwrap_or_default(), &now);
                return Some((Ok(update), (news, hub, target, Some(now), gap)));
            }
        }
    })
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
