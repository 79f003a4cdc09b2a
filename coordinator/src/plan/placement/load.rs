//! The memory and vCPUs that guests hold on a node.

use std::collections::BTreeMap;

use drover_proto::{NodeId, Size, pb};

use crate::plan::cluster::{is_guest_of, vcpus_of};
use crate::plan::model::{Inventories, is_missing_or_gone, is_settled, is_working};
use crate::store::{GuestRecord, Reservation};

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub memory: u64,
    pub vcpus: u32,
    pub guests: u32,
}

impl Load {
    pub fn reserved(record: &GuestRecord) -> Self {
        let guests = record.vm().is_some().into();
        Self { memory: record.promise.memory.0, vcpus: record.promise.vcpus, guests }
    }

    fn configured(guest: &pb::Guest) -> Self {
        Self { memory: Size::from_mib(guest.memory_mib).0, vcpus: vcpus_of(guest), guests: 1 }
    }

    /// A guest that is not drover's holds memory while it runs, or would at the next boot.
    pub fn of_foreign_guest(guest: &pb::Guest) -> Option<Self> {
        (!guest.template && (guest.running || guest.onboot)).then(|| Self::configured(guest))
    }

    /// The reservation counts until the guest is built. From then on its config does, with
    /// whatever a pending change would add.
    pub fn of_record(record: &GuestRecord, guest: Option<&pb::Guest>) -> Option<Self> {
        match guest {
            Some(guest) if guest.template => None,
            Some(guest) if is_settled(record) => {
                Some(pending_reservations(record).fold(Self::configured(guest), Self::at_least))
            }
            Some(_) => Some(Self::reserved(record)),
            None => is_expected(record).then(|| Self::reserved(record)),
        }
    }

    fn at_least(self, other: &Reservation) -> Self {
        let (memory, vcpus) = (self.memory.max(other.memory.0), self.vcpus.max(other.vcpus));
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

/// The reservations of changes that are under way or queued.
pub fn pending_reservations(record: &GuestRecord) -> impl Iterator<Item = &Reservation> {
    let under_way = record.goal == pb::Goal::Present && is_working(record);
    let queued = record.queued.iter().map(|queued| &queued.version.promise);
    under_way.then_some(&record.promise).into_iter().chain(queued)
}

/// The guest exists, or is going to.
pub fn is_expected(record: &GuestRecord) -> bool {
    record.goal != pb::Goal::Absent && !is_missing_or_gone(record)
}

/// The memory that a node's guests hold or are about to. `records` are those of its cluster.
pub fn reserved_memory(node: &NodeId, records: &[&GuestRecord], inventories: &Inventories) -> Size {
    let name = node.name.as_str();
    let own = inventories.get(node);
    // A disconnected node's guests may be in a neighbour's inventory.
    let neighbours = inventories.iter().filter(|(id, _)| id.cluster == node.cluster);
    let sources: Vec<_> = own.map_or_else(|| neighbours.map(|(_, i)| i).collect(), |own| vec![own]);
    let here = sources.iter().flat_map(|inventory| &inventory.guests).filter(|g| g.node == name);
    let mut foreign: BTreeMap<_, _> = here.map(|guest| (guest.vmid, guest)).collect();

    let mut load = Load::default();
    for record in records {
        let vmid = record.vmid.get();
        let guest = foreign.get(&vmid).copied().filter(|guest| is_guest_of(record, guest));
        let lives_here = match guest {
            Some(_) => is_settled(record) || record.node() == name,
            None if record.node() != name => false,
            None => {
                let listed = own.and_then(|inventory| inventory.vmids.get(&vmid));
                !is_settled(record) || listed.is_none_or(|holder| holder == name)
            }
        };
        if guest.is_some() {
            foreign.remove(&vmid);
        }
        if lives_here {
            load.add(Load::of_record(record, guest).unwrap_or_default());
        }
    }
    foreign.into_values().filter_map(Load::of_foreign_guest).for_each(|guest| load.add(guest));
    Size(load.memory)
}
