//! What the planners of moves are given, and the plan that they write.

use std::collections::BTreeSet;

use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as OpKind, Power};
use drover_proto::vm_settings::Key;
use drover_proto::{Allow, NodeName, Uid, pb};

use super::mover::Mover;
use super::route::Route;
use crate::fleet::Rollout;
use crate::plan::diff::Diff;
use crate::plan::erasure::Consent;
use crate::plan::model::{Inventories, Policy, action, join};
use crate::plan::placement::{Capacity, Forecast, LoadChanges};
use crate::store::{GuestRecord, Records};

/// What a command that moves VMs decides by.
pub struct MoveInput<'a> {
    pub records: &'a Records,
    pub inventories: &'a Inventories,
    pub policy: &'a Policy,
    /// Placement rules may be broken where they cannot hold.
    pub relax: bool,
    pub allow: BTreeSet<Allow>,
    /// Makes the uids of scratch VMs unique.
    pub nonce: [u8; 16],
}

#[derive(Default)]
pub struct MovePlan {
    pub actions: Vec<pb::Action>,
    /// New and changed records, to be stored together.
    pub guests: Vec<GuestRecord>,
    /// The records to drop.
    pub forgotten: Vec<Uid>,
    /// Why some VMs stay.
    pub refusals: Vec<pb::Failure>,
    pub notes: Vec<String>,
    pub loads: Vec<pb::NodeLoad>,
    /// The VMs of `actions`, and those that are on their way already.
    pub vms: Vec<pb::MovingVm>,
    load_changes: LoadChanges,
}

/// The record with the move waiting for its turn. A VM that is off holds up no other of its group.
pub fn queue_move(
    record: &GuestRecord,
    operation: pb::Errand,
    consent: pb::Consent,
    records: &Records,
) -> GuestRecord {
    let Some(role) = record.vm() else { return record.clone() };
    let is_off = operation.kind() == OpKind::Move && operation.power() != Power::On;
    let rollout = if is_off { Rollout::ALL } else { records.rollout_of(role) };
    let consent = Consent { erases: consent, needs: BTreeSet::new() };
    GuestRecord {
        queued: Some(consent.queue(record.version(role), operation, rollout)),
        ..record.clone()
    }
}

impl Route {
    /// What changes, as a plan's fields.
    pub fn changes(&self, guest: &pb::Guest) -> Vec<pb::FieldChange> {
        let pb::Destination { from, node, storage, .. } = &self.to;
        let others = guest.disks.iter().map(|disk| &disk.storage).filter(|id| *id != storage);
        let others = join(BTreeSet::from_iter(others), ", ");
        let fields = [(Key::Node, from, node), (Key::Storage, &others, storage)].into_iter();
        let changed = fields.filter(|(_, old, new)| old != new && !new.is_empty());
        let change = |(key, old, new): (Key, &String, &String)| pb::FieldChange {
            field: key.to_string(),
            old: old.clone(),
            new: new.clone(),
            takes: Kind::Move.into(),
            drift: false,
        };
        changed.map(change).collect()
    }
}

impl MovePlan {
    /// `home` is where `uncordon --return` will take the VM back to.
    pub(super) fn add_move(
        &mut self,
        input: &MoveInput,
        capacity: &Capacity,
        mover: &Mover,
        route: Route,
        home: Option<NodeName>,
    ) {
        let mut action = self.action(Kind::Move, capacity, mover, &route);
        action.needs = Allow::names(route.to.stop.then_some(Allow::Restart));
        let operation = pb::Errand {
            kind: OpKind::Move.into(),
            power: if mover.guest.running { Power::On } else { Power::Keep }.into(),
            may_restart: route.to.stop,
            destination: Some(route.to),
            ..Default::default()
        };
        let record = queue_move(mover.record, operation, pb::Consent::default(), input.records);
        self.add(action, GuestRecord { home, ..record });
    }

    /// The action that takes a VM along its route, which from now on counts in the nodes' loads.
    pub(super) fn action(
        &mut self,
        kind: Kind,
        capacity: &Capacity,
        mover: &Mover,
        route: &Route,
    ) -> pb::Action {
        let on = |name: &str| capacity.cluster.node(name).map(|node| (node.index, mover.load()));
        self.load_changes.left.extend(on(&route.to.from));
        self.load_changes.gained.extend(on(&route.to.node));
        let changes = route.changes(mover.guest);
        let fields = changes.iter().map(|it| format!("{} {} -> {}", it.field, it.old, it.new));
        let why = join(fields.chain(route.how.iter().cloned()), "; ");
        pb::Action { node: route.to.node.clone(), changes, ..action(kind, mover.record, why) }
    }

    pub(super) fn add(&mut self, action: pb::Action, record: GuestRecord) {
        self.actions.push(pb::Action { fleet: record.fleet_name().to_owned(), ..action });
        self.follow(&record);
        self.guests.push(record);
    }

    pub(super) fn follow(&mut self, record: &GuestRecord) {
        let node = record.pending_move().map(|to| to.node.clone()).unwrap_or_default();
        self.vms.push(pb::MovingVm {
            uid: record.uid.to_string(),
            fleet: record.fleet_name().to_owned(),
            node,
        });
    }

    /// Ends the planning of one cluster.
    pub(super) fn forecast<'a>(&mut self, capacity: &'a Capacity<'a>) {
        let changes = std::mem::take(&mut self.load_changes);
        let loads = Forecast::new(capacity, &Diff::default(), &[], &changes);
        self.loads.extend(loads.loads().filter(|it| {
            it.guests_before != it.guests_after || it.memory_before != it.memory_after
        }));
    }
}
