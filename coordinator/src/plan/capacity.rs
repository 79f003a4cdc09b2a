//! What each node and storage of a cluster has promised, and how much more it may.

use std::collections::{BTreeMap, HashSet};

use drover_proto::pb::report::State;
use drover_proto::{NodeId, Size, Uid, pb};

use super::view::{Cluster, is_guest_of, is_settled};
use super::{Inventories, Policy};
use crate::store::{GuestRecord, Promise, Role};

/// An index into `Ledger::resources`, and how much of it.
pub type Need = (usize, u64);

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Memory,
    Cpu,
    Storage(&'a pb::Storage),
    Pci(&'a str),
}

pub struct Resource<'a> {
    pub kind: Kind<'a>,
    pub limit: u64,
    /// Below zero when more was promised than the policy allows.
    pub room: i128,
}

/// What guests hold of a node.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub memory: u64,
    pub vcpus: u32,
    pub guests: u32,
}

impl Load {
    pub fn promised(record: &GuestRecord) -> Self {
        let guests = record.vm().is_some().into();
        Self { memory: record.promise.memory.0, vcpus: record.promise.vcpus, guests }
    }

    fn configured(guest: &pb::Guest) -> Self {
        let vcpus = guest.cores.saturating_mul(guest.sockets.max(1));
        Self { memory: Size::from_mib(guest.memory_mib).0, vcpus, guests: 1 }
    }

    /// A stranger's guest holds memory while it runs or would at the next boot.
    fn of_stranger(guest: &pb::Guest) -> Option<Self> {
        (!guest.template && (guest.running || guest.onboot)).then(|| Self::configured(guest))
    }

    /// The promise stands for a guest until it is built; from then on its config does, with
    /// whatever a change that is not yet made would add.
    pub fn of_record(record: &GuestRecord, guest: Option<&pb::Guest>) -> Option<Self> {
        match guest {
            Some(guest) if guest.template => None,
            Some(guest) if is_settled(record) => {
                Some(coming(record).fold(Self::configured(guest), Self::at_least))
            }
            Some(_) => Some(Self::promised(record)),
            None => is_expected(record).then(|| Self::promised(record)),
        }
    }

    fn at_least(self, promise: &Promise) -> Self {
        let (memory, vcpus) = (self.memory.max(promise.memory.0), self.vcpus.max(promise.vcpus));
        Self { memory, vcpus, ..self }
    }

    pub fn add(&mut self, other: Self) {
        self.memory = self.memory.saturating_add(other.memory);
        self.vcpus = self.vcpus.saturating_add(other.vcpus);
        self.guests = self.guests.saturating_add(other.guests);
    }

    pub fn subtract(&mut self, other: Self) {
        self.memory = self.memory.saturating_sub(other.memory);
        self.vcpus = self.vcpus.saturating_sub(other.vcpus);
        self.guests = self.guests.saturating_sub(other.guests);
    }
}

/// The promises of changes that are under way or wait for their turn.
fn coming(record: &GuestRecord) -> impl Iterator<Item = &Promise> {
    let under_way = record.goal == pb::Goal::Present && record.state() == State::Working;
    let queued = record.queued.iter().map(|queued| &queued.version.promise);
    under_way.then_some(&record.promise).into_iter().chain(queued)
}

fn is_expected(record: &GuestRecord) -> bool {
    record.goal != pb::Goal::Absent && !matches!(record.state(), State::Missing | State::Gone)
}

/// The memory that a node's guests hold or are about to. `records` are those of its cluster.
pub fn promised_memory(node: &NodeId, records: &[&GuestRecord], inventories: &Inventories) -> Size {
    let name = node.name.as_str();
    let own = inventories.get(node);
    // A silent node's guests may be in a neighbour's inventory.
    let neighbours = inventories.iter().filter(|(id, _)| id.cluster == node.cluster);
    let sources: Vec<_> = own.map_or_else(|| neighbours.map(|(_, i)| i).collect(), |own| vec![own]);
    let here = sources.iter().flat_map(|inventory| &inventory.guests).filter(|g| g.node == name);
    let mut strangers: BTreeMap<_, _> = here.map(|guest| (guest.vmid, guest)).collect();

    let mut load = Load::default();
    for record in records {
        let vmid = record.vmid.get();
        let guest = strangers.get(&vmid).copied().filter(|guest| is_guest_of(record, guest));
        let lives_here = match guest {
            Some(_) => is_settled(record) || record.node() == name,
            None if record.node() != name => false,
            None => {
                let listed = own.and_then(|inventory| inventory.vmids.get(&vmid));
                !is_settled(record) || listed.is_none_or(|holder| holder == name)
            }
        };
        if guest.is_some() {
            strangers.remove(&vmid);
        }
        if lives_here {
            load.add(Load::of_record(record, guest).unwrap_or_default());
        }
    }
    strangers.into_values().filter_map(Load::of_stranger).for_each(|guest| load.add(guest));
    Size(load.memory)
}

pub struct Ledger<'a> {
    pub resources: Vec<Resource<'a>>,
    /// By node, before the plan.
    pub loads: Vec<Load>,
    /// By node, or by none when shared.
    storages: BTreeMap<(Option<usize>, &'a str), usize>,
    /// With the shares that a whole device takes.
    pci: BTreeMap<(usize, &'a str), Need>,
}

impl<'a> Ledger<'a> {
    /// Leaves out the records in `replanned`, whose guests do not exist and are placed anew.
    pub fn new(cluster: &'a Cluster<'a>, policy: &Policy, replanned: &HashSet<&Uid>) -> Self {
        let mut ledger = Self {
            resources: Vec::new(),
            loads: vec![Load::default(); cluster.nodes.len()],
            storages: BTreeMap::new(),
            pci: BTreeMap::new(),
        };
        let limits: Vec<_> = cluster.nodes.iter().map(|node| policy.on(node.id)).collect();
        for (node, limits) in cluster.nodes.iter().zip(&limits) {
            let memory = node.inventory.memory_bytes.saturating_sub(limits.memory_reserve.0);
            ledger.open(Kind::Memory, limits.memory.of(memory));
            ledger.open(Kind::Cpu, limits.cpu.of(node.inventory.cores.into()));
        }
        for (node, limits) in cluster.nodes.iter().zip(&limits) {
            for mapping in &node.inventory.pci {
                let shares = if mapping.mdev { u64::from(limits.mdevs) } else { 1 };
                let index =
                    ledger.open(Kind::Pci(&mapping.id), u64::from(mapping.devices) * shares);
                ledger.pci.insert((node.index, &mapping.id), (index, shares));
            }
        }
        ledger
            .open_storages(cluster, |node| node.map_or(policy.thin_overcommit, |n| limits[n].thin));

        let mut strangers = cluster.guests.clone();
        for record in cluster.records.iter().filter(|record| !replanned.contains(&record.uid)) {
            if cluster.guest_of(record).is_some() {
                strangers.remove(&record.vmid.get());
            }
            ledger.count_record(cluster, record);
        }
        for guest in strangers.into_values().filter(|guest| !guest.template) {
            let Some(node) = cluster.node(&guest.node) else { continue };
            ledger.count(node.index, Load::of_stranger(guest).unwrap_or_default());
            ledger.count_pci(node.index, guest.pci_mappings.iter().map(|id| (id.as_str(), true)));
        }
        ledger
    }

    pub fn memory(node: usize) -> usize {
        node * 2
    }

    pub fn cpu(node: usize) -> usize {
        node * 2 + 1
    }

    pub fn storage(&self, node: Option<usize>, id: &str) -> Option<usize> {
        self.storages.get(&(node, id)).or_else(|| self.storages.get(&(None, id))).copied()
    }

    pub fn pci(&self, node: usize, mapping: &str, mediated: bool) -> Option<Need> {
        let (index, whole) = *self.pci.get(&(node, mapping))?;
        Some((index, if mediated { 1 } else { whole }))
    }

    fn open(&mut self, kind: Kind<'a>, limit: u64) -> usize {
        self.resources.push(Resource { kind, limit, room: limit.into() });
        self.resources.len() - 1
    }

    /// Takes all of `needs`, or names one that there is no room for and takes nothing.
    pub fn reserve(&mut self, needs: impl IntoIterator<Item = Need>) -> Result<(), Need> {
        let mut sums: BTreeMap<usize, u64> = BTreeMap::new();
        for (resource, amount) in needs.into_iter().filter(|(_, amount)| *amount > 0) {
            let sum = sums.entry(resource).or_default();
            *sum = sum.saturating_add(amount);
        }
        let lacking = |(resource, amount): &Need| self.resources[*resource].room < (*amount).into();
        if let Some(need) = sums.clone().into_iter().find(lacking) {
            return Err(need);
        }
        sums.into_iter().for_each(|need| self.take(need));
        Ok(())
    }

    fn take(&mut self, (resource, amount): Need) {
        self.resources[resource].room -= i128::from(amount);
    }

    /// A thick storage has its free space. A thin one may promise a multiple of its size, but no
    /// more than that multiple of what is still free, since backups and ISOs fill it too.
    fn open_storages(
        &mut self,
        cluster: &'a Cluster<'a>,
        thin: impl Fn(Option<usize>) -> super::Ratio,
    ) {
        let mut volumes = Vec::new();
        let mut ceilings = Vec::new();
        for (node, storage) in cluster.storages() {
            let node = node.map(|node| node.index);
            let ratio = if storage.thin { thin(node) } else { super::Ratio::percent(100) };
            let index = self.open(Kind::Storage(storage), ratio.of(storage.total_bytes));
            self.storages.insert((node, &storage.id), index);
            volumes.extend(storage.volumes.iter().map(|v| (index, v.id.as_str(), v.bytes)));
            ceilings.push((index, i128::from(ratio.of(storage.free_bytes()))));
        }
        for guest in cluster.guests.values() {
            let node = cluster.node(&guest.node).map(|node| node.index);
            volumes.extend(guest.disks.iter().filter_map(|disk| {
                Some((self.storage(node, &disk.storage)?, disk.volume.as_str(), disk.bytes))
            }));
        }
        let mut seen = HashSet::new();
        for (index, id, bytes) in volumes {
            if bytes > 0 && seen.insert((index, id)) {
                self.take((index, bytes));
            }
        }
        for (index, ceiling) in ceilings {
            self.resources[index].room = self.resources[index].room.min(ceiling);
        }
    }

    fn count(&mut self, node: usize, load: Load) {
        self.loads[node].add(load);
        self.take((Self::memory(node), load.memory));
        self.take((Self::cpu(node), load.vcpus.into()));
    }

    fn count_pci(&mut self, node: usize, devices: impl Iterator<Item = (&'a str, bool)>) {
        for (mapping, mediated) in devices {
            if let Some(need) = self.pci(node, mapping, mediated) {
                self.take(need);
            }
        }
    }

    fn count_record(&mut self, cluster: &'a Cluster<'a>, record: &'a GuestRecord) {
        let guest = cluster.guest_of(record);
        let node = cluster.node(cluster.home_of(record)).map(|node| node.index);
        let promise =
            if is_settled(record) { coming(record).last() } else { Some(&record.promise) };
        if let Some(promise) = promise.filter(|_| is_expected(record)) {
            // The disks it has so far were counted with their storage.
            let arrived = guest.filter(|guest| guest.node == cluster.home_of(record));
            for (storage, promised) in &promise.disks {
                let Some(index) = self.storage(node, storage) else { continue };
                let shared = self.storage(None, storage).is_some();
                let disks = if shared { guest } else { arrived }.into_iter().flat_map(|g| &g.disks);
                let disks = disks.filter(|disk| disk.storage == storage.as_str());
                self.take((index, disks.fold(promised.0, |left, d| left.saturating_sub(d.bytes))));
            }
        }
        let (Some(node), Some(load)) = (node, Load::of_record(record, guest)) else { return };
        self.count(node, load);

        let asked = record.recipe.settings.as_ref().map_or(&[][..], |settings| &settings.pci);
        match guest.filter(|_| is_settled(record)) {
            Some(guest) => {
                let whole = |id: &str| asked.iter().any(|d| d.mapping == id && d.mdev.is_none());
                self.count_pci(node, guest.pci_mappings.iter().map(|id| (id.as_str(), !whole(id))));
                let queued = record.queued.iter().flat_map(|it| &it.version.recipe.settings);
                let coming = queued.last().map_or(asked, |settings| &settings.pci);
                let added = coming.iter().filter(|it| !guest.pci_mappings.contains(&it.mapping));
                self.count_pci(node, devices(None, added));
            }
            None if record.vm().is_some() => {
                self.count_pci(node, devices(template_of(cluster, record), asked));
            }
            None => {}
        }
    }
}

/// The mappings a clone has, each with whether it may be a mediated device.
pub fn devices<'a>(
    template: Option<&'a pb::Guest>,
    asked: impl IntoIterator<Item = &'a pb::PciDevice>,
) -> impl Iterator<Item = (&'a str, bool)> {
    let inherited = template.into_iter().flat_map(|template| &template.pci_mappings);
    let asked = asked.into_iter().map(|device| (device.mapping.as_str(), device.mdev.is_some()));
    inherited.map(|mapping| (mapping.as_str(), true)).chain(asked)
}

/// The user's template that a VM descends from, directly or through a replica.
pub fn template_of<'a>(cluster: &Cluster<'a>, record: &GuestRecord) -> Option<&'a pb::Guest> {
    let vmid = match record.source_uid() {
        None => record.recipe.from_template()?.vmid,
        Some(uid) => match cluster.copies.get(uid)?.role {
            Role::Replica { template, .. } => template.get(),
            _ => return None,
        },
    };
    cluster.guests.get(&vmid).copied()
}
