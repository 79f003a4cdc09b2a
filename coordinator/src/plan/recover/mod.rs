//! Puts guests on record again from their markers, after the store is lost or set back.
//!
//! It is an adoption in which the marker says which VM is meant. What the marker cannot hold is
//! taken from the file, so a VM that differs from the file shows as drift in the next plan.

mod copies;
pub(super) mod strays;
mod vm;

use std::collections::BTreeMap;

use drover_proto::pb::action::Kind;
use drover_proto::{Uid, Version, Vmid, pb};

use self::strays::Stray;
use super::adopt::{self, Adoption};
use super::model::action;
use super::problems::Problems;
use super::view::{self, Cluster, Node};
use super::words::list;
use super::{Input, Plan, addresses, asked, diff};
use crate::fleet::{Group, Place, Vm};
use crate::store::GuestRecord;

/// The first whose agents show and replace another coordinator's markers.
const TAKES_OVER: Version = Version::new(0, 2, 0);

pub struct Recovery<'a> {
    /// The CAs of lost coordinators, whose guests are taken too.
    pub from: &'a [String],
    pub now_ms: i64,
}

#[derive(Debug, Default)]
pub struct Recovered {
    pub plan: Plan,
    /// Records whose VM is gone, and whose name a recovered one takes.
    pub forgotten: Vec<Uid>,
    /// Marked guests that are not taken, each with a warning.
    pub left: Vec<u32>,
}

/// A stray that can be taken.
#[derive(Clone)]
struct Find<'a> {
    stray: Stray<'a>,
    node: &'a Node<'a>,
    uid: Uid,
    vmid: Vmid,
}

pub fn recover(input: &Input, recovery: &Recovery) -> Result<Recovered, Vec<pb::Problem>> {
    let clusters = view::clusters(input.records, input.inventories);
    let mut search =
        Search { input, recovery, problems: Problems::default(), done: Recovered::default() };
    // The rest of the file is planned only for its addresses, which cloud-init documents may name.
    let mut unheeded = Problems::default();
    let mut diff = diff::diff(input, &clusters, &mut Plan::default(), &mut unheeded);
    if diff.groups.len() < input.fleet.groups.len() {
        // A group's cluster is not known, and these say so.
        return unheeded.finish().map(|_| Recovered::default());
    }
    let (others, mut finds, mut parents) = (diff.adoptions.len(), Vec::new(), Vec::new());
    for cluster in clusters.values().filter(|cluster| diff.clusters.contains(cluster.name)) {
        search.check_cluster(cluster);
        let groups = diff.groups.iter().filter(|(_, name)| *name == cluster.name);
        for (find, group, vm) in search.vms(cluster, groups.map(|(group, _)| *group).collect()) {
            diff.adoptions.push(Adoption {
                cluster: cluster.name,
                group,
                vm,
                vmid: find.vmid,
                guest: find.stray.guest,
                node: find.node,
                asked: asked::of_vm(&asked::of_spec(input, cluster, group, &vm.spec), vm),
                previous: None,
            });
            finds.push((cluster, find));
        }
        parents.extend(search.copies(cluster));
    }

    let addresses = addresses::assign(input, &clusters, &diff, &mut unheeded);
    let Search { mut problems, mut done, .. } = search;
    let adoptions = diff.adoptions.iter().zip(&addresses.of_adoptions).skip(others);
    for ((adoption, ips), (cluster, find)) in adoptions.zip(finds) {
        let mut adopted = Plan::default();
        adopt::plan(input, adoption, &addresses, ips, &mut adopted, &mut problems);
        done.plan.secrets.append(&mut adopted.secrets);
        for mut record in adopted.guests {
            let mut why = vec![find.claim(&mut record, recovery)];
            why.extend(vm::complete(
                &mut record,
                input,
                cluster,
                adoption,
                &parents,
                &mut problems,
            ));
            done.plan.add(action(Kind::Adopt, &record, why.join("; ")), record);
        }
    }
    for ca in recovery.from {
        let mut guests = clusters.values().flat_map(|cluster| cluster.guests.values());
        if !guests.any(|guest| guest.other_ca == *ca) {
            let message = format!("no guest has a marker of CA {}", ca.escape_debug());
            let hint = "without --from, this command names the CAs that it finds";
            problems.warnings.add(Place::default().problem(message).hint(hint));
        }
    }
    done.plan.warnings = problems.finish()?;
    Ok(done)
}

impl Find<'_> {
    /// Makes `record` that of this very guest, and says what happens to the guest.
    fn claim(&self, record: &mut GuestRecord, recovery: &Recovery) -> String {
        // The old id keeps the salt of its password, and tells its linked clones.
        record.uid = self.uid.clone();
        // Above any revision that its node's journal may still hold, which would outrank this order.
        record.revision = recovery.now_ms.unsigned_abs();
        record.errand = pb::Errand {
            kind: pb::errand::Kind::Adopt.into(),
            former_ca: self.stray.other_ca.unwrap_or_default().to_owned(),
            ..Default::default()
        };
        record.placement = format!("It was on {} when it was recovered.", self.node.name());
        let configured =
            pb::Condition { r#type: "Configured".into(), status: true, since_ms: recovery.now_ms };
        record.report.get_or_insert_default().conditions.push(configured);
        match self.stray.other_ca {
            None => "has this coordinator's marker, and is not touched".to_owned(),
            Some(ca) => format!("its marker of CA {ca} gives way to this coordinator's"),
        }
    }
}

struct Search<'a, 'b> {
    input: &'b Input<'a>,
    recovery: &'b Recovery<'b>,
    problems: Problems,
    done: Recovered,
}

impl<'a> Search<'a, '_> {
    fn check_cluster(&mut self, cluster: &Cluster) {
        let nowhere = Place::default();
        if cluster.nodes.is_empty() {
            let message = format!("no agent of cluster {} answers", cluster.name);
            self.problems.errors.add(nowhere.problem(message).hint("see `drover nodes`"));
        } else if !cluster.quorate {
            self.problems
                .errors
                .add(super::checks::no_quorum(&format!("cluster {}", cluster.name)));
        }
        for ca in self.recovery.from.iter().filter(|ca| strays::is_live(cluster, ca)) {
            let message = format!(
                "the coordinator of CA {ca} is not lost: an agent on cluster {} is connected to it",
                cluster.name
            );
            let hint = "`drover release` the VMs there and `drover adopt` them here, or stop that coordinator for good";
            self.problems
                .errors
                .add(nowhere.problem(message).because(pb::Reason::NotOurs).hint(hint));
        }
        let old = cluster.nodes.iter().filter(|node| !node.inventory.agent_is_at_least(TAKES_OVER));
        let old: Vec<_> = old.map(Node::name).collect();
        if !old.is_empty() {
            let message = format!(
                "the agent of {} is older than {TAKES_OVER}, and shows no other coordinator's markers",
                list(old)
            );
            let problem =
                nowhere.problem(message).because(pb::Reason::NotSupported).hint("upgrade it");
            let Problems { errors, warnings } = &mut self.problems;
            let findings = if self.recovery.from.is_empty() { warnings } else { errors };
            findings.add(problem);
        }
    }

    fn is_granted(&self, stray: &Stray) -> bool {
        stray.other_ca.is_none_or(|ca| self.recovery.from.iter().any(|from| from == ca))
    }

    fn leave<T>(&mut self, stray: &Stray, cause: &str, why: &str, hint: &str) -> Option<T> {
        self.done.left.push(stray.guest.vmid);
        self.problems.warnings.of_vm("", &stray.guest.vmid.to_string(), cause, || {
            let message = format!("{}, but is left as it is: {why}", stray.describe());
            Place::default().problem(message).hint(hint)
        });
        None
    }

    fn reach(&mut self, cluster: &'a Cluster<'a>, stray: Stray<'a>) -> Option<Find<'a>> {
        let guest = stray.guest;
        let (Ok(uid), Ok(vmid)) = (stray.mark.uid.parse::<Uid>(), Vmid::try_from(guest.vmid))
        else {
            return self.leave(
                &stray,
                "id",
                "the id in its marker is damaged",
                "remove drover's line from its notes, then `drover adopt` it",
            );
        };
        let Some(node) = cluster.node(&guest.node).filter(|node| !cluster.is_cut_off(node)) else {
            let why = "its node has no connected agent, or no quorum";
            return self.leave(
                &stray,
                "node",
                why,
                "run this again when `drover nodes` shows it connected",
            );
        };
        if guest.container {
            return self.leave(
                &stray,
                "container",
                "it is a container",
                "remove drover's line from its notes",
            );
        }
        if !guest.lock.is_empty() {
            let why = format!("it is locked ({})", guest.lock);
            return self.leave(
                &stray,
                &why,
                &why,
                "run this again when that work has ended; `drover doctor` lists stale locks",
            );
        }
        let holder = self.input.records.guests.get(&uid);
        if holder.is_some_and(|record| record.is_underway()) {
            // Its recovery has begun, or its node has yet to say what became of it.
            return None;
        }
        let own = holder.is_some_and(|it| it.cluster == *cluster.name && it.vmid == vmid);
        if holder.is_some_and(|record| !own && !record.is_lost_cause()) {
            return self.leave(
                &stray,
                "copy",
                "another guest is on record under its id",
                "remove drover's line from the notes of the copy",
            );
        }
        Some(Find { stray, node, uid, vmid })
    }

    /// Pairs the file's VMs on one cluster with the guests that are marked as them.
    fn vms(
        &mut self,
        cluster: &'a Cluster<'a>,
        groups: Vec<&'a Group>,
    ) -> Vec<(Find<'a>, &'a Group, &'a Vm)> {
        let (fleet, records) = (self.input.fleet, self.input.records);
        let mut marked: BTreeMap<&str, Vec<Stray>> = BTreeMap::new();
        for stray in strays::on(cluster, records) {
            if stray.mark.fleet == fleet.name.as_str() {
                marked.entry(&stray.mark.name).or_default().push(stray);
            }
        }
        let of_fleet =
            |record: &&GuestRecord| record.vm().is_some_and(|vm| vm.fleet == *fleet.name);
        let held: BTreeMap<&str, &GuestRecord> =
            records.guests.values().filter(of_fleet).map(|it| (it.name.as_str(), it)).collect();

        let mut finds = Vec::new();
        for (group, vm) in groups.into_iter().flat_map(|it| it.vms.iter().map(move |vm| (it, vm))) {
            let (strays, held) = (marked.remove(vm.name.as_str()), held.get(vm.name.as_str()));
            match self.choose(cluster, (group, vm), strays.unwrap_or_default(), held.copied()) {
                Some(find) => finds.push((find, group, vm)),
                None => self.done.plan.unchanged += u32::from(held.is_some()),
            }
        }
        for stray in marked.into_values().flatten() {
            if self.is_granted(&stray) {
                let hint = "add it to the file, or raise its group's count with --count GROUP=N";
                self.leave::<()>(
                    &stray,
                    "unnamed",
                    "the file has no such VM on this cluster",
                    hint,
                );
            }
        }
        finds
    }

    fn choose(
        &mut self,
        cluster: &'a Cluster<'a>,
        (group, vm): (&Group, &Vm),
        strays: Vec<Stray<'a>>,
        held: Option<&GuestRecord>,
    ) -> Option<Find<'a>> {
        let (granted, others): (Vec<_>, Vec<_>) =
            strays.into_iter().partition(|stray| self.is_granted(stray));
        let is_gone = |record: &GuestRecord| {
            record.is_lost_cause()
                && record.cluster == *cluster.name
                && cluster.guest_of(record).is_none()
        };
        let in_use = held.filter(|record| !is_gone(record));
        if let Some(other) = others.iter().find(|stray| !stray.is_tended(cluster))
            && granted.is_empty()
            && in_use.is_none()
        {
            let cause = other.other_ca.unwrap_or_default();
            self.problems.errors.of_vm(&group.name, &vm.name, cause, || other.refusal(group));
        }
        let (fitting, misplaced): (Vec<_>, Vec<_>) = granted
            .into_iter()
            .partition(|stray| vm.vmid.as_ref().is_none_or(|vmid| vmid.get() == stray.guest.vmid));
        for stray in &misplaced {
            self.leave::<()>(stray, "vmid", "the file gives it another VMID", "correct `vmid`");
        }
        let [stray] = fitting[..] else {
            let hint = "choose one by its `vmid` under `overrides`, or remove drover's line from the other's notes";
            for stray in &fitting {
                self.leave::<()>(stray, "twins", "another guest is marked alike", hint);
            }
            return None;
        };
        let find = self.reach(cluster, stray)?;
        if let Some(record) = in_use {
            let why = format!("VM {} is on record under that name", record.vmid);
            return self.leave(
                &stray,
                "held",
                &why,
                "`drover release` that one, if it is the wrong one",
            );
        }
        if stray.guest.template {
            return self.leave(
                &stray,
                "template",
                "it has become a template",
                "remove drover's line from its notes",
            );
        }
        // The clone sets the marker, and only the `set` after it adds this drive.
        let configured =
            stray.guest.disks.iter().any(|disk| disk.kind() == pb::disk::Kind::CloudInit);
        if super::recipe::is_from_image(&vm.spec) && !configured && !stray.guest.running {
            let hint = format!(
                "if it was never started, run `qm destroy {}` there and apply again; else start it and run this again",
                find.vmid
            );
            return self.leave(&stray, &hint, "it has no cloud-init drive, as if half made", &hint);
        }
        self.done
            .forgotten
            .extend(held.map(|record| record.uid.clone()).filter(|uid| *uid != find.uid));
        Some(find)
    }

    /// Takes the cluster's bases and replicas, which fleets share. Gives all that it then has on record.
    fn copies(&mut self, cluster: &'a Cluster<'a>) -> Vec<GuestRecord> {
        let input = self.input;
        let mut all: BTreeMap<Uid, GuestRecord> = BTreeMap::new();
        for record in cluster.copies.values() {
            let mut record = (*record).clone();
            if copies::identify_base(&mut record, input, cluster) {
                let why = format!("turns out to hold {}", record.source);
                self.done.plan.add(action(Kind::Amend, &record, why), record.clone());
            }
            all.insert(record.uid.clone(), record);
        }
        let mut strays = strays::on(cluster, input.records);
        // Bases before their presets.
        strays.sort_by_key(|stray| &stray.mark.name);
        for stray in strays {
            if !stray.mark.fleet.is_empty() || !self.is_granted(&stray) {
                continue;
            }
            let Some(find) = self.reach(cluster, stray) else { continue };
            let Some(mut record) = copies::record(input, cluster, &find, all.values()) else {
                let hint = format!(
                    "work was cut short on it; unless a VM lacks its disks, run `qm destroy {}` there",
                    find.vmid
                );
                self.leave::<()>(&stray, &hint, "it is no finished base or replica", &hint);
                continue;
            };
            let why =
                format!("{}; {}", record.source.clone(), find.claim(&mut record, self.recovery));
            self.done.plan.add(action(Kind::Adopt, &record, why), record.clone());
            all.insert(record.uid.clone(), record);
        }
        all.into_values().collect()
    }
}
