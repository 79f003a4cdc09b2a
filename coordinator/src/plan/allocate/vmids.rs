//! Hands out VMIDs. Each cluster has its own.

use std::collections::{BTreeMap, HashSet};

use drover_proto::{Uid, Vmid, VmidRange, pb};

use crate::plan::cluster::{Cluster, is_marked_as};
use crate::plan::diff::NewVm;
use crate::plan::model::{Input, Inventories, Problems, count};
use crate::store::{GuestRecord, Records};

/// The lowest free VMID of a record's range, for when its own turned out to be taken.
pub fn another_vmid(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
) -> Option<Vmid> {
    let range = record.vmids?;
    let cluster = Cluster::new(&record.cluster, records, inventories);
    let mut vmids = VmidAllocator::new(&cluster, &HashSet::new());
    vmids.given.insert(record.vmid);
    let bases = cluster.records.iter().find(|other| other.vm().is_none());
    let bases = bases
        .and_then(|base| base.vmids)
        .filter(|_| record.vm().is_some() && record.baked_image().is_none());
    vmids.lowest(range, bases)
}

pub struct VmidAllocator<'a> {
    pub cluster: &'a Cluster<'a>,
    recorded: BTreeMap<Vmid, &'a GuestRecord>,
    /// Destroying a VM erases every volume named for its VMID, so one with leftovers is not free.
    volumes: BTreeMap<u32, &'a str>,
    given: HashSet<Vmid>,
    /// Where the search of each range resumes.
    cursors: BTreeMap<(VmidRange, Option<VmidRange>), Vmid>,
}

impl<'a> VmidAllocator<'a> {
    pub fn new(cluster: &'a Cluster<'a>, recreated: &HashSet<&Uid>) -> Self {
        let recorded = cluster.records.iter().filter(|record| !recreated.contains(&record.uid));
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
    /// from its last attempt, which only its agent can tell.
    pub fn can_reuse(&self, record: &GuestRecord) -> bool {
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

    /// A VMID for each new VM but those that bake: fixed ones first, then those that VMs had before, then the lowest free.
    pub fn assign(
        &mut self,
        input: &Input,
        new_vms: &[&NewVm<'a>],
        problems: &mut Problems,
    ) -> Vec<Option<Vmid>> {
        let (range, bases) = (self.range(input), input.base_vmids());
        let cluster = self.cluster.name;
        let previous_of = |new: &NewVm<'a>| new.previous.filter(|it| it.cluster == *cluster);
        let mut vmids = vec![None; new_vms.len()];
        for (new, slot) in new_vms.iter().zip(&mut vmids) {
            let Some(fixed) = &new.vm.vmid else { continue };
            let previous = previous_of(new).filter(|record| record.vmid == fixed.value);
            if self.is_free(fixed.value) || previous.is_some_and(|r| self.can_reuse(r)) {
                self.given.insert(fixed.value);
                *slot = Some(fixed.value);
                continue;
            }
            problems.errors.of_vm(new.group, new.vm, "vmid", || {
                let (holder, remedy) = self.holder(fixed.value);
                let message = format!("VMID {} for {} is taken by {holder}", **fixed, *new.vm.name);
                let hint = "choose another `vmid`, or leave it out to get a free one".to_owned();
                fixed.place.problem(message).because(pb::Reason::VmidTaken).hint(hint + &remedy)
            });
        }
        for (new, slot) in new_vms.iter().zip(&mut vmids).filter(|(b, _)| b.vm.vmid.is_none()) {
            let previous = previous_of(new).filter(|record| range.contains(record.vmid));
            *slot = previous.filter(|record| self.can_reuse(record)).map(|record| record.vmid);
            self.given.extend(*slot);
        }
        let mut short = 0;
        for (new, slot) in new_vms.iter().zip(&mut vmids) {
            if slot.is_none() && new.vm.vmid.is_none() && new.vm.spec.bakes.is_none() {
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
                let note = format!("{bases} is kept for bases and replicas (`base_vmids`)");
                problem.notes.push(note);
            }
            let problem = problem.because(pb::Reason::VmidTaken);
            problems.errors.add(problem.hint("give `vmids` a wider range"));
        }
        vmids
    }

    /// The fleet's range, or else the cluster's.
    pub fn range(&self, input: &Input) -> VmidRange {
        let of_cluster = || {
            let pb::Inventory { first_vmid, last_vmid, .. } =
                *self.cluster.nodes.first()?.inventory;
            VmidRange::new(first_vmid.try_into().ok()?, last_vmid.try_into().ok()?)
        };
        let stated = input.fleet.vmids.as_deref().copied().or_else(of_cluster);
        stated.or(VmidRange::new(Vmid::MIN, Vmid::MAX)).unwrap_or(VmidRange::BASES)
    }

    /// What holds a VMID, and the clause that says how to free it.
    fn holder(&self, vmid: Vmid) -> (String, String) {
        let number = vmid.get();
        if let Some(record) = self.recorded.get(&vmid) {
            let target = self.cluster.target_of(record);
            let own = record.vm().filter(|vm| !self.cluster.hides(&vm.fleet));
            let remedy = own.map(|_| format!(", or first run `drover destroy {target}`"));
            (format!("{target} on {}", record.node()), remedy.unwrap_or_default())
        } else if let Some(guest) = self.cluster.guests.get(&number) {
            (self.cluster.describe(guest), String::new())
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
