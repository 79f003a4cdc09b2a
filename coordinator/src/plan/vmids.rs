//! Hands out VMIDs. Each cluster has its own.

use std::collections::{BTreeMap, HashSet};

use drover_proto::{Uid, Vmid, VmidRange, pb};

use super::diff::Build;
use super::problems::Problems;
use super::view::{Cluster, describe_guest, is_marked_as, target_of};
use super::words::count;
use super::{Input, Inventories};
use crate::store::{GuestRecord, Records};

/// The lowest free VMID of a record's range, for when its own turned out to be taken.
pub fn another_vmid(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
) -> Option<Vmid> {
    let range = record.vmids?;
    let cluster = Cluster::new(&record.cluster, records, inventories);
    let mut vmids = Vmids::new(&cluster, &HashSet::new());
    vmids.given.insert(record.vmid);
    let bases = cluster.records.iter().find(|other| other.vm().is_none());
    let bases = bases.and_then(|base| base.vmids).filter(|_| record.vm().is_some());
    vmids.lowest(range, bases)
}

pub struct Vmids<'a> {
    cluster: &'a Cluster<'a>,
    recorded: BTreeMap<Vmid, &'a GuestRecord>,
    /// Destroying a VM erases every volume named for its VMID, so one with leftovers is not free.
    volumes: BTreeMap<u32, &'a str>,
    given: HashSet<Vmid>,
    /// Where the search of each range goes on.
    cursors: BTreeMap<(VmidRange, Option<VmidRange>), Vmid>,
}

impl<'a> Vmids<'a> {
    pub fn new(cluster: &'a Cluster<'a>, replanned: &HashSet<&Uid>) -> Self {
        let recorded = cluster.records.iter().filter(|record| !replanned.contains(&record.uid));
        let volumes = cluster.storages().into_iter().flat_map(|(_, storage)| &storage.volumes);
        Self {
            cluster,
            recorded: recorded.map(|record| (record.vmid, *record)).collect(),
            volumes: volumes.map(|volume| (volume.vmid, volume.id.as_str())).collect(),
            given: HashSet::new(),
            cursors: BTreeMap::new(),
        }
    }

    fn is_free(&self, vmid: Vmid) -> bool {
        !self.recorded.contains_key(&vmid) && !self.given.contains(&vmid) && self.is_vacant(vmid)
    }

    fn is_vacant(&self, vmid: Vmid) -> bool {
        self.cluster.node_of(vmid.get()).is_none() && !self.volumes.contains_key(&vmid.get())
    }

    /// Whether a guest that is built again can have its old VMID. An unmarked stub there may be
    /// from its last try, which only its agent can tell.
    pub fn is_still_its_own(&self, record: &GuestRecord) -> bool {
        let collided = record.failure().is_some_and(|f| f.reason() == pb::Reason::VmidTaken);
        let own = self.cluster.guests.get(&record.vmid.get()).is_some_and(|guest| {
            let stub = guest.mark.is_none() && matches!(&*guest.lock, "create" | "clone");
            is_marked_as(record, guest) || (stub && !collided)
        });
        let contested =
            self.recorded.get(&record.vmid).is_some_and(|other| other.uid != record.uid);
        !contested && !self.given.contains(&record.vmid) && (own || self.is_vacant(record.vmid))
    }

    pub fn lowest(&mut self, range: VmidRange, except: Option<VmidRange>) -> Option<Vmid> {
        let mut vmid = self.cursors.get(&(range, except)).copied().unwrap_or(range.first());
        let found = loop {
            let passed = match except.filter(|except| except.contains(vmid)) {
                Some(except) => except.last(),
                None if self.is_free(vmid) => break Some(vmid),
                None => vmid,
            };
            match passed.checked_add(1).filter(|next| range.contains(*next)) {
                Some(next) => vmid = next,
                None => break None,
            }
        };
        self.cursors.insert((range, except), vmid);
        self.given.extend(found);
        found
    }

    /// For each build: fixed VMIDs first, then those that VMs had before, then the lowest free.
    pub fn assign(
        &mut self,
        input: &Input,
        builds: &[&Build],
        problems: &mut Problems,
    ) -> Vec<Option<Vmid>> {
        let (range, bases) = (self.range(input), input.base_vmids());
        let cluster = self.cluster.name;
        let mut vmids = vec![None; builds.len()];
        for (build, slot) in builds.iter().zip(&mut vmids) {
            let Some(fixed) = &build.vm.vmid else { continue };
            let previous =
                build.previous.filter(|r| r.cluster == *cluster && r.vmid == fixed.value);
            if self.is_free(fixed.value) || previous.is_some_and(|r| self.is_still_its_own(r)) {
                self.given.insert(fixed.value);
                *slot = Some(fixed.value);
                continue;
            }
            problems.errors.of_vm(&build.group.name, &build.vm.name, "vmid", || {
                let (holder, remedy) = self.holder(fixed.value);
                let message = format!(
                    "VMID {} for {} is taken by {holder}",
                    fixed.value, build.vm.name.value
                );
                (fixed.place.problem(message).because(pb::Reason::VmidTaken)).hint(format!(
                    "choose another `vmid`, or leave it out to get a free one{remedy}"
                ))
            });
        }
        for (build, slot) in builds.iter().zip(&mut vmids).filter(|(b, _)| b.vm.vmid.is_none()) {
            let previous =
                build.previous.filter(|r| r.cluster == *cluster && range.contains(r.vmid));
            *slot =
                previous.filter(|record| self.is_still_its_own(record)).map(|record| record.vmid);
            self.given.extend(*slot);
        }
        let mut short = 0;
        for (build, slot) in builds.iter().zip(&mut vmids) {
            if slot.is_none() && build.vm.vmid.is_none() {
                *slot = self.lowest(range, Some(bases));
                short += usize::from(slot.is_none());
            }
        }
        if short > 0 {
            let fleet = input.fleet;
            let place = fleet.vmids.as_ref().map_or(&fleet.name.place, |range| &range.place);
            let short = count(short, "free VMID");
            let mut problem =
                place.problem(format!("{range} is {short} short on cluster {cluster}"));
            if bases.first() <= range.last() && range.first() <= bases.last() {
                problem
                    .notes
                    .push(format!("{bases} is kept for bases and replicas (`base_vmids`)"));
            }
            problems
                .errors
                .add(problem.because(pb::Reason::VmidTaken).hint("give `vmids` a wider range"));
        }
        vmids
    }

    /// The fleet's range, or else the cluster's.
    pub fn range(&self, input: &Input) -> VmidRange {
        let of_cluster = || {
            let inventory = self.cluster.nodes.first()?.inventory;
            VmidRange::new(
                inventory.first_vmid.try_into().ok()?,
                inventory.last_vmid.try_into().ok()?,
            )
        };
        let stated = input.fleet.vmids.as_deref().copied().or_else(of_cluster);
        stated.or(VmidRange::new(Vmid::MIN, Vmid::MAX)).unwrap_or(VmidRange::BASES)
    }

    fn holder(&self, vmid: Vmid) -> (String, String) {
        let number = vmid.get();
        if let Some(record) = self.recorded.get(&vmid) {
            let target = target_of(record);
            let remedy = record.vm().map(|_| format!(", or first run `drover destroy {target}`"));
            (format!("{target} on {}", record.node()), remedy.unwrap_or_default())
        } else if let Some(guest) = self.cluster.guests.get(&number) {
            (describe_guest(guest), String::new())
        } else if let Some(node) = self.cluster.node_of(number) {
            (format!("a guest on {node}"), String::new())
        } else if let Some(volume) = self.volumes.get(&number) {
            let remedy = format!(", or run `pvesm free {volume}` if nobody needs that disk");
            (format!("the leftover volume {volume}"), remedy)
        } else {
            ("another VM of this file".to_owned(), String::new())
        }
    }
}
