//! Finds the marked guests that can be recovered, and warns of those that cannot.

use std::collections::BTreeMap;

use drover_proto::pb::action::Kind;
use drover_proto::{Uid, Version, Vmid, pb};

use super::copy_records::{copy_record, identify_base};
use super::recoverable::{Recoverable, Recovery};
use crate::fleet::{Group, Span, Vm};
use crate::plan::cluster::{Cluster, Node, UnrecordedGuest, is_ca_live, unrecorded_guests};
use crate::plan::diff::Diff;
use crate::plan::guest_spec::is_from_image;
use crate::plan::model::{Input, Plan, Problems, action, list};
use crate::store::GuestRecord;

/// The first release whose agents show and replace another coordinator's markers.
const MIN_AGENT: Version = Version::new(0, 2, 0);
const REMOVE_MARKER: &str = "remove drover's line from its notes";

#[derive(Debug, Default)]
pub struct Recovered {
    pub plan: Plan,
    /// Records whose VM is gone, and whose name a recovered one takes.
    pub forgotten: Vec<Uid>,
    /// Marked guests that are not recovered, each with a warning.
    pub left: Vec<u32>,
}

/// The search on one cluster.
pub struct Search<'a, 'b> {
    pub input: &'b Input<'a>,
    pub recovery: &'b Recovery<'b>,
    pub cluster: &'a Cluster<'a>,
    pub problems: &'b mut Problems,
    pub recovered: &'b mut Recovered,
}

impl<'a> Search<'a, '_> {
    pub fn check_cluster(&mut self) {
        let (cluster, nowhere) = (self.cluster, Span::default());
        if cluster.nodes.is_empty() {
            self.problems.errors.add(cluster.no_agent().hint("see `drover nodes`"));
        } else if !cluster.quorate {
            self.problems.errors.add(cluster.no_quorum());
        }
        for ca in self.recovery.from.iter().filter(|ca| is_ca_live(cluster, ca)) {
            let message = format!(
                "the coordinator of CA {ca} is not lost: an agent on cluster {} is connected to it",
                cluster.name
            );
            let hint = "`drover release` the VMs there and `drover adopt` them here, or stop that coordinator for good";
            let problem = nowhere.problem(message).because(pb::Reason::NotOurs);
            self.problems.errors.add(problem.hint(hint));
        }
        let old = cluster.nodes.iter().filter(|node| !node.inventory.agent_is_at_least(MIN_AGENT));
        let old: Vec<_> = old.map(Node::name).collect();
        if !old.is_empty() {
            let message = format!(
                "the agent of {} is older than {MIN_AGENT}, and shows no other coordinator's markers",
                list(old)
            );
            let problem =
                nowhere.problem(message).because(pb::Reason::NotSupported).hint("upgrade it");
            let Problems { errors, warnings } = &mut *self.problems;
            let severity = if self.recovery.from.is_empty() { warnings } else { errors };
            severity.add(problem);
        }
    }

    /// The marker is this coordinator's, or that of one named by `--from`.
    fn is_granted(&self, marked: &UnrecordedGuest) -> bool {
        marked.other_ca.is_none_or(|ca| self.recovery.from.iter().any(|from| from == ca))
    }

    /// Leaves a guest as it is. Guests with the same `cause` share one warning.
    fn skip<T>(&mut self, it: &UnrecordedGuest, cause: &str, why: &str, hint: &str) -> Option<T> {
        self.recovered.left.push(it.guest.vmid);
        self.problems.warnings.of_guest("", &it.guest.vmid.to_string(), cause, || {
            let message = format!("{}, but is left as it is: {why}", it.describe());
            Span::default().problem(message).hint(hint)
        });
        None
    }

    fn check_guest(&mut self, marked: UnrecordedGuest<'a>) -> Option<Recoverable<'a>> {
        let (cluster, guest) = (self.cluster, marked.guest);
        let (Ok(uid), Ok(vmid)) = (marked.mark.uid.parse::<Uid>(), Vmid::try_from(guest.vmid))
        else {
            let hint = "remove drover's line from its notes, then `drover adopt` it";
            return self.skip(&marked, "id", "the id in its marker is damaged", hint);
        };
        let Some(node) = cluster.usable_node(&guest.node) else {
            let why = "its node has no connected agent, or no quorum";
            let hint = "run this again when `drover nodes` shows it connected";
            return self.skip(&marked, "node", why, hint);
        };
        if guest.container {
            return self.skip(&marked, "container", "it is a container", REMOVE_MARKER);
        }
        if !guest.lock.is_empty() {
            let why = format!("it is locked ({})", guest.lock);
            let hint = "run this again when that work has ended; `drover doctor` lists stale locks";
            return self.skip(&marked, &why, &why, hint);
        }
        let holder = self.input.records.guests.get(&uid);
        if holder.is_some_and(|record| record.is_underway()) {
            // Its recovery has begun, or its node has yet to say what became of it.
            return None;
        }
        let own = holder.is_some_and(|it| it.cluster == *cluster.name && it.vmid == vmid);
        if holder.is_some_and(|record| !own && !record.is_lost_cause()) {
            let hint = "remove drover's line from the notes of the copy";
            return self.skip(&marked, "copy", "another guest is on record under its id", hint);
        }
        Some(Recoverable { marked, node, uid, vmid })
    }

    /// Pairs the file's VMs with the guests that are marked as them.
    pub fn find_vms(&mut self, diff: &Diff<'a>) -> Vec<(Recoverable<'a>, &'a Group, &'a Vm)> {
        let (fleet, records) = (self.input.fleet, self.input.records);
        let mut by_name: BTreeMap<&str, Vec<UnrecordedGuest>> = BTreeMap::new();
        for marked in unrecorded_guests(self.cluster, records) {
            if marked.mark.fleet == fleet.name.as_str() {
                by_name.entry(&marked.mark.name).or_default().push(marked);
            }
        }
        let of_fleet =
            |record: &&GuestRecord| record.vm().is_some_and(|vm| vm.fleet == *fleet.name);
        let recorded: BTreeMap<&str, &GuestRecord> =
            records.guests.values().filter(of_fleet).map(|it| (it.name.as_str(), it)).collect();

        let mut all_found = Vec::new();
        let groups = diff.groups.iter().filter(|(_, name)| *name == self.cluster.name);
        for (group, vm) in groups.flat_map(|(it, _)| it.vms.iter().map(move |vm| (*it, vm))) {
            let candidates = by_name.remove(vm.name.as_str()).unwrap_or_default();
            let recorded = recorded.get(vm.name.as_str()).copied();
            match self.choose(group, vm, candidates, recorded) {
                Some(found) => all_found.push((found, group, vm)),
                None => self.recovered.plan.unchanged += u32::from(recorded.is_some()),
            }
        }
        for marked in by_name.into_values().flatten() {
            if self.is_granted(&marked) {
                let hint = "add it to the file, or raise its group's count with --count GROUP=N";
                let why = "the file has no such VM on this cluster";
                self.skip::<()>(&marked, "unnamed", why, hint);
            }
        }
        all_found
    }

    /// The one guest to recover as `vm`, among those that are marked with its name.
    fn choose(
        &mut self,
        group: &Group,
        vm: &Vm,
        unrecorded: Vec<UnrecordedGuest<'a>>,
        recorded: Option<&GuestRecord>,
    ) -> Option<Recoverable<'a>> {
        let (granted, others): (Vec<_>, Vec<_>) =
            unrecorded.into_iter().partition(|marked| self.is_granted(marked));
        let is_gone = |record: &GuestRecord| {
            record.is_lost_cause()
                && record.cluster == *self.cluster.name
                && self.cluster.guest_of(record).is_none()
        };
        let in_use = recorded.filter(|record| !is_gone(record));
        if let Some(other) = others.iter().find(|marked| !marked.has_live_owner(self.cluster))
            && granted.is_empty()
            && in_use.is_none()
        {
            let cause = other.other_ca.unwrap_or_default();
            self.problems.errors.of_vm(group, vm, cause, || other.refusal(group));
        }
        let fits =
            |it: &UnrecordedGuest| vm.vmid.as_ref().is_none_or(|id| id.get() == it.guest.vmid);
        let (fitting, misplaced): (Vec<_>, Vec<_>) = granted.into_iter().partition(fits);
        for marked in &misplaced {
            self.skip::<()>(marked, "vmid", "the file gives it another VMID", "correct `vmid`");
        }
        let [marked] = fitting[..] else {
            let hint = "choose one by its `vmid` under `overrides`, or remove drover's line from the other's notes";
            for marked in &fitting {
                self.skip::<()>(marked, "twins", "another guest is marked alike", hint);
            }
            return None;
        };
        let found = self.check_guest(marked)?;
        if let Some(record) = in_use {
            let why = format!("VM {} is on record under that name", record.vmid);
            let hint = "`drover release` that one, if it is the wrong one";
            return self.skip(&marked, "held", &why, hint);
        }
        if marked.guest.template {
            return self.skip(&marked, "template", "it has become a template", REMOVE_MARKER);
        }
        // The clone sets the marker, and only the `set` after it adds this drive.
        let configured =
            marked.guest.disks.iter().any(|disk| disk.kind() == pb::disk::Kind::CloudInit);
        if is_from_image(&vm.spec) && !configured && !marked.guest.running {
            let hint = format!(
                "if it was never started, run `qm destroy {}` there and apply again; else start it and run this again",
                found.vmid
            );
            return self.skip(&marked, &hint, "it has no cloud-init drive, as if half made", &hint);
        }
        let replaced = recorded.map(|record| record.uid.clone()).filter(|uid| *uid != found.uid);
        self.recovered.forgotten.extend(replaced);
        Some(found)
    }

    /// Recovers the cluster's bases and replicas, which fleets share. Returns all that are then on record.
    pub fn recover_copies(&mut self) -> Vec<GuestRecord> {
        let Self { input, cluster, .. } = *self;
        let mut all: BTreeMap<Uid, GuestRecord> = BTreeMap::new();
        for record in cluster.copies.values() {
            let mut record = (*record).clone();
            if identify_base(&mut record, input, cluster) {
                let why = format!("turns out to hold {}", record.source);
                self.recovered.plan.add(action(Kind::Amend, &record, why), record.clone());
            }
            all.insert(record.uid.clone(), record);
        }
        let mut unrecorded = unrecorded_guests(cluster, input.records);
        // By name, bases come before their presets.
        unrecorded.sort_by_key(|marked| &marked.mark.name);
        for marked in unrecorded {
            if !marked.mark.fleet.is_empty() || !self.is_granted(&marked) {
                continue;
            }
            let Some(found) = self.check_guest(marked) else { continue };
            let Some(mut record) = copy_record(input, cluster, &found, all.values()) else {
                let hint = format!(
                    "work was cut short on it; unless a VM lacks its disks, run `qm destroy {}` there",
                    found.vmid
                );
                self.skip::<()>(&marked, &hint, "it is no finished base or replica", &hint);
                continue;
            };
            let fate = found.take_over(&mut record, self.recovery);
            let why = format!("{}; {fate}", record.source);
            self.recovered.plan.add(action(Kind::Adopt, &record, why), record.clone());
            all.insert(record.uid.clone(), record);
        }
        all.into_values().collect()
    }
}
