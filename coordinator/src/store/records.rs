//! All records, as the coordinator holds them in memory.

use std::collections::BTreeMap;

use drover_proto::{ClusterName, FleetName, ImageKey, NodeId, Uid};

use super::{
    Change, Clock, FleetRecord, GuestRecord, ImageRecord, Index, NodeRecord, OperatorRecord, Row,
    TokenRecord, VmRole,
};
use crate::fleet::Rollout;

/// Everything in the store but its events, history and secrets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    pub guests: BTreeMap<Uid, GuestRecord>,
    pub nodes: BTreeMap<NodeId, NodeRecord>,
    pub fleets: BTreeMap<FleetName, FleetRecord>,
    pub images: BTreeMap<ImageKey, ImageRecord>,
    pub tokens: BTreeMap<String, TokenRecord>,
    pub operators: BTreeMap<String, OperatorRecord>,
    /// Rises with every start of a coordinator.
    pub epoch: u64,
    pub clock: Clock,
    pub index: Index,
}

impl Records {
    pub fn from_rows(rows: &[Row]) -> anyhow::Result<Self> {
        let mut records = Self::default();
        for row in rows {
            records.apply(row.decode()?);
        }
        Ok(records)
    }

    pub fn guest(&self, uid: &str) -> Option<&GuestRecord> {
        self.guests.get(uid)
    }

    pub fn vms(&self) -> impl Iterator<Item = (&GuestRecord, &VmRole)> {
        self.guests.values().filter_map(|record| Some((record, record.vm()?)))
    }

    /// A fleet's record after a command given now.
    pub(crate) fn commanded(&self, fleet: &FleetName, operator: &str) -> FleetRecord {
        let (fresh, held) = (FleetRecord::commanded_by(fleet, operator), self.fleets.get(fleet));
        let Some(FleetRecord { rollouts, forgotten, scaled, .. }) = held.cloned() else {
            return fresh;
        };
        FleetRecord { rollouts, forgotten, scaled, ..fresh }
    }

    /// The stored images that `scale` may need, each with its group as `FLEET/GROUP`.
    pub(crate) fn images_for_scaling(&self) -> impl Iterator<Item = (&ImageKey, String)> {
        self.fleets.values().flat_map(|fleet| {
            fleet.scaled.iter().flat_map(move |(name, group)| {
                group.images.iter().map(move |key| (key, format!("{}/{name}", fleet.name)))
            })
        })
    }

    /// The VM that is baking an image.
    pub(crate) fn baker_of(&self, key: &str) -> Option<&GuestRecord> {
        self.restless().find(|it| it.is_baking() && it.baked_image() == Some(key))
    }

    /// A node of the guest's cluster.
    pub(crate) fn node_of(&self, guest: &GuestRecord, name: &str) -> Option<&NodeRecord> {
        self.nodes.get(&guest.node_id(name)?)
    }

    pub(crate) fn rollout_of(&self, vm: &VmRole) -> Rollout {
        let fleet = self.fleets.get(&vm.fleet);
        fleet.and_then(|it| it.rollouts.get(&vm.group)).copied().unwrap_or_default()
    }

    /// The base or replica that a guest is cloned from.
    pub fn source_of(&self, record: &GuestRecord) -> Option<&GuestRecord> {
        self.guest(record.source_uid()?)
    }

    /// The image that a base is imported from.
    pub fn image_of(&self, base: &GuestRecord) -> Option<&ImageRecord> {
        self.images.get(base.base_image()?)
    }

    /// For work on every node, which would otherwise look at every guest for each.
    pub fn guests_by_cluster(&self) -> BTreeMap<&ClusterName, Vec<&GuestRecord>> {
        let mut clusters: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.guests.values().for_each(|it| clusters.entry(&it.cluster).or_default().push(it));
        clusters
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::PutGuest(record) => {
                self.guests.get(&record.uid).into_iter().for_each(|old| self.index.remove(old));
                self.index.add(&record);
                self.guests.insert(record.uid.clone(), *record);
            }
            Change::DropGuest(uid) => {
                self.guests.remove(&uid).iter().for_each(|old| self.index.remove(old))
            }
            Change::PutNode(record) => _ = self.nodes.insert(record.id.clone(), record),
            Change::DropNode(id) => _ = self.nodes.remove(&id),
            Change::PutFleet(record) => _ = self.fleets.insert(record.name.clone(), record),
            Change::DropFleet(name) => _ = self.fleets.remove(&name),
            Change::PutImage(record) => _ = self.images.insert(record.key.clone(), record),
            Change::DropImage(key) => _ = self.images.remove(&key),
            Change::PutToken(record) => _ = self.tokens.insert(record.id.clone(), record),
            Change::DropToken(id) => _ = self.tokens.remove(&id),
            Change::PutOperator(record) => _ = self.operators.insert(record.name.clone(), record),
            Change::SetEpoch(epoch) => self.epoch = epoch,
            Change::SetClock(clock) => self.clock = clock,
            Change::PutSecret(_) | Change::DropSecret(_) => {}
            Change::Log(..) | Change::History(_) | Change::Outcome(_) | Change::Expire(_) => {}
        }
    }
}
