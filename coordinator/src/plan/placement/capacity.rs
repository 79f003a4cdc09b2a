//! How much of each node and storage of a cluster is reserved, and how much is left.

use std::collections::{BTreeMap, HashSet};

use drover_proto::{Uid, pb};

use super::load::{Load, is_expected, pending_reservations};
use crate::plan::cluster::{Cluster, SizedDisk};
use crate::plan::model::{Policy, Ratio, is_settled, settings_of};
use crate::store::GuestRecord;

/// An amount of one resource.
#[derive(Clone, Copy)]
pub struct Need {
    /// An index into `Capacity::resources`.
    pub resource: usize,
    pub amount: u64,
}

#[derive(Clone, Copy)]
pub enum ResourceKind<'a> {
    Memory,
    Cpu,
    Storage(&'a pb::Storage),
    Pci(&'a str),
}

pub struct Resource<'a> {
    pub kind: ResourceKind<'a>,
    pub limit: u64,
    /// Below zero when more is reserved than the policy allows.
    pub free: i128,
}

pub struct Capacity<'a> {
    pub cluster: &'a Cluster<'a>,
    pub resources: Vec<Resource<'a>>,
    /// By node, before the plan.
    pub loads: Vec<Load>,
    /// By node and id. A shared storage has no node.
    storages: BTreeMap<(Option<usize>, &'a str), usize>,
    /// By node and mapping: what a whole device takes of its resource.
    pci: BTreeMap<(usize, &'a str), Need>,
}

impl<'a> Capacity<'a> {
    /// Leaves out the records in `recreated`, whose guests do not exist and are placed again.
    pub fn new(cluster: &'a Cluster<'a>, policy: &Policy, recreated: &HashSet<&Uid>) -> Self {
        let mut capacity = Self {
            cluster,
            resources: Vec::new(),
            loads: vec![Load::default(); cluster.nodes.len()],
            storages: BTreeMap::new(),
            pci: BTreeMap::new(),
        };
        let limits: Vec<_> = cluster.nodes.iter().map(|node| policy.limits_on(node.id)).collect();
        for (node, limits) in cluster.nodes.iter().zip(&limits) {
            let memory = node.inventory.memory_bytes.saturating_sub(limits.memory_reserve.0);
            capacity.add_resource(ResourceKind::Memory, limits.memory.of(memory));
            capacity.add_resource(ResourceKind::Cpu, limits.cpu.of(node.inventory.cores.into()));
        }
        for (node, limits) in cluster.nodes.iter().zip(&limits) {
            for mapping in &node.inventory.pci {
                let amount = if mapping.mdev { u64::from(limits.mdevs) } else { 1 };
                let limit = u64::from(mapping.devices) * amount;
                let resource = capacity.add_resource(ResourceKind::Pci(&mapping.id), limit);
                capacity.pci.insert((node.index, &mapping.id), Need { resource, amount });
            }
        }
        capacity.add_storages(|node| node.map_or(policy.thin_overcommit, |n| limits[n].thin));

        let mut foreign = cluster.guests.clone();
        for record in cluster.records.iter().filter(|record| !recreated.contains(&record.uid)) {
            if cluster.guest_of(record).is_some() {
                foreign.remove(&record.vmid.get());
            }
            capacity.count_record(record);
            capacity.count_move(record);
        }
        for guest in foreign.into_values().filter(|guest| !guest.template) {
            let Some(node) = cluster.node(&guest.node) else { continue };
            capacity.count(node.index, Load::of_foreign_guest(guest).unwrap_or_default());
            capacity.count_pci(node.index, guest.pci_mappings.iter().map(|id| (id.as_str(), true)));
        }
        capacity
    }

    pub fn memory(node: usize) -> usize {
        node * 2
    }

    fn cpu(node: usize) -> usize {
        node * 2 + 1
    }

    /// The memory and the vCPUs of a load, in that order.
    pub fn compute_needs(node: usize, memory: u64, vcpus: u32) -> [Need; 2] {
        let memory = Need { resource: Self::memory(node), amount: memory };
        [memory, Need { resource: Self::cpu(node), amount: vcpus.into() }]
    }

    fn storage(&self, node: Option<usize>, id: &str) -> Option<usize> {
        self.storages.get(&(node, id)).or_else(|| self.storages.get(&(None, id))).copied()
    }

    /// Space on a storage, unless the node lacks that storage.
    pub fn space(&self, node: usize, storage: &str, amount: u64) -> Option<Need> {
        Some(Need { resource: self.storage(Some(node), storage)?, amount })
    }

    pub fn space_for(&self, node: usize, disks: &[SizedDisk]) -> impl Iterator<Item = Need> {
        disks.iter().filter_map(move |(storage, bytes)| self.space(node, &storage.id, *bytes))
    }

    pub fn pci(&self, node: usize, mapping: &str, mediated: bool) -> Option<Need> {
        let whole = *self.pci.get(&(node, mapping))?;
        Some(if mediated { Need { amount: 1, ..whole } } else { whole })
    }

    fn add_resource(&mut self, kind: ResourceKind<'a>, limit: u64) -> usize {
        self.resources.push(Resource { kind, limit, free: limit.into() });
        self.resources.len() - 1
    }

    /// Reserves all of `needs`, or else nothing and returns the first that does not fit.
    pub fn reserve(&mut self, needs: impl IntoIterator<Item = Need>) -> Result<(), Need> {
        let mut sums: BTreeMap<usize, u64> = BTreeMap::new();
        for Need { resource, amount } in needs.into_iter().filter(|need| need.amount > 0) {
            let sum = sums.entry(resource).or_default();
            *sum = sum.saturating_add(amount);
        }
        for (&resource, &amount) in &sums {
            if self.resources[resource].free < amount.into() {
                return Err(Need { resource, amount });
            }
        }
        sums.into_iter().for_each(|(resource, amount)| self.take(resource, amount));
        Ok(())
    }

    fn take(&mut self, resource: usize, amount: u64) {
        self.resources[resource].free -= i128::from(amount);
    }

    /// A thick storage has its free space. A thin one may be overcommitted to a multiple of its size,
    /// but no more than that multiple of what is still free, since backups and ISOs fill it too.
    fn add_storages(&mut self, thin: impl Fn(Option<usize>) -> Ratio) {
        let cluster = self.cluster;
        let mut volumes = Vec::new();
        let mut ceilings = Vec::new();
        for (node, storage) in cluster.storages() {
            let node = node.map(|node| node.index);
            let ratio = if storage.thin { thin(node) } else { Ratio::percent(100) };
            let index =
                self.add_resource(ResourceKind::Storage(storage), ratio.of(storage.total_bytes));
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
                self.take(index, bytes);
            }
        }
        for (index, ceiling) in ceilings {
            self.resources[index].free = self.resources[index].free.min(ceiling);
        }
    }

    fn count(&mut self, node: usize, load: Load) {
        self.loads[node].add(load);
        self.take(Self::memory(node), load.memory);
        self.take(Self::cpu(node), load.vcpus.into());
    }

    fn count_pci(&mut self, node: usize, devices: impl Iterator<Item = (&'a str, bool)>) {
        for (mapping, mediated) in devices {
            if let Some(need) = self.pci(node, mapping, mediated) {
                self.take(need.resource, need.amount);
            }
        }
    }

    /// A VM on its way holds its place at both ends.
    fn count_move(&mut self, record: &GuestRecord) {
        let Some(to) = record.pending_move() else { return };
        let Some((guest, node)) = self.cluster.guest_of(record).zip(self.cluster.node(&to.node))
        else {
            return;
        };
        let changes_node = guest.node != to.node;
        if changes_node {
            self.count(node.index, Load::of_record(record, Some(guest)).unwrap_or_default());
            self.count_pci(node.index, guest.pci_mappings.iter().map(|id| (id.as_str(), true)));
        }
        for disk in &guest.disks {
            let is_local = self.storage(None, &disk.storage).is_none();
            let is_listed =
                to.disks_before.contains(&disk.key) || to.disks_after.contains(&disk.key);
            let id = if is_listed || (is_local && to.migrates_to_storage) {
                &to.storage
            } else {
                &disk.storage
            };
            // The scratch VM of a rebuild has its own reservation.
            let is_copied = !to.lost && (*id != disk.storage || (is_local && changes_node));
            if let Some(need) = self.space(node.index, id, disk.bytes).filter(|_| is_copied) {
                self.take(need.resource, need.amount);
            }
        }
    }

    fn count_record(&mut self, record: &'a GuestRecord) {
        let cluster = self.cluster;
        let guest = cluster.guest_of(record);
        let node = cluster.node(cluster.host_of(record)).map(|node| node.index);
        let pending = pending_reservations(record).last();
        let reservation = if is_settled(record) { pending } else { Some(&record.promise) };
        if let Some(reservation) = reservation.filter(|_| is_expected(record)) {
            // The disks it has so far were counted with their storage.
            let arrived = guest.filter(|guest| guest.node == cluster.host_of(record));
            for (storage, reserved) in &reservation.disks {
                let Some(index) = self.storage(node, storage) else { continue };
                let shared = self.storage(None, storage).is_some();
                let disks = if shared { guest } else { arrived }.into_iter().flat_map(|g| &g.disks);
                let disks = disks.filter(|disk| disk.storage == storage.as_str());
                self.take(index, disks.fold(reserved.0, |left, d| left.saturating_sub(d.bytes)));
            }
        }
        let (Some(node), Some(load)) = (node, Load::of_record(record, guest)) else { return };
        self.count(node, load);

        let wanted = &settings_of(&record.recipe).pci;
        match guest.filter(|_| is_settled(record)) {
            Some(guest) => {
                let whole = |id: &str| wanted.iter().any(|d| d.mapping == id && d.mdev.is_none());
                self.count_pci(node, guest.pci_mappings.iter().map(|id| (id.as_str(), !whole(id))));
                let queued = record.queued.iter().flat_map(|it| &it.version.recipe.settings);
                let next = queued.last().map_or(wanted, |settings| &settings.pci);
                let added = next.iter().filter(|it| !guest.pci_mappings.contains(&it.mapping));
                self.count_pci(node, pci_devices(None, added));
            }
            None if record.vm().is_some() => {
                self.count_pci(node, pci_devices(cluster.template_of(record), wanted));
            }
            None => {}
        }
    }
}

/// The mappings a clone has, each with whether it may be a mediated device.
pub fn pci_devices<'a>(
    template: Option<&'a pb::Guest>,
    wanted: impl IntoIterator<Item = &'a pb::PciDevice>,
) -> impl Iterator<Item = (&'a str, bool)> {
    let inherited = template.into_iter().flat_map(|template| &template.pci_mappings);
    let wanted = wanted.into_iter().map(|device| (device.mapping.as_str(), device.mdev.is_some()));
    inherited.map(|mapping| (mapping.as_str(), true)).chain(wanted)
}
