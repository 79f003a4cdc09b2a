//! Bases and replicas: drover's own copies of an image or a template, which VMs are cloned from.
//! Each is found in the records, or planned once.

use std::collections::BTreeMap;

use drover_proto::pb::action::Kind;
use drover_proto::pb::recipe::Origin;
use drover_proto::{ImageKey, NodeId, Uid, Vmid, pb};

use super::clone_strategy::{CloneStrategy, CloneVia};
use super::lookup::ResolvedImage;
use crate::plan::allocate::IdAllocator;
use crate::plan::cluster::{Cluster, Node};
use crate::plan::guest_spec::reserve_disks;
use crate::plan::model::{Plan, action, from_inventory, has_ended, is_settled};
use crate::plan::model::{is_working, lost_its_marker, new_record, stop_reason, supersede};
use crate::store::{EndState, GuestRecord, Role};

/// What makes two bases or replicas interchangeable. A base on shared storage has no node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CopyKey<'a> {
    Base { image: &'a ImageKey, storage: &'a str, node: Option<&'a str> },
    Replica { template: u32, digest: &'a str, node: &'a str, storage: Option<&'a str> },
}

impl<'a> CopyKey<'a> {
    /// Unset when the user's template is cloned directly.
    pub fn of_strategy(strategy: &CloneStrategy<'a>) -> Option<Self> {
        let node = strategy.node.name();
        match strategy.via {
            CloneVia::Template(_) => None,
            CloneVia::Base { image, storage } => Some(Self::base(&image.facts.key, storage, node)),
            CloneVia::Replica { template, storage, .. } => Some(Self::Replica {
                template: template.guest.vmid,
                digest: &template.guest.digest,
                node,
                storage: storage.map(|storage| storage.id.as_str()),
            }),
        }
    }

    fn base(image: &'a ImageKey, storage: &'a pb::Storage, node: &'a str) -> Self {
        Self::Base { image, storage: &storage.id, node: (!storage.shared).then_some(node) }
    }

    /// Unset for a copy that cannot be cloned now, such as one whose node is disconnected.
    fn of_record(cluster: &Cluster<'a>, record: &'a GuestRecord) -> Option<Self> {
        let node = cluster.usable_node(record.node())?;
        cluster.usable_node(&record.driver)?;
        if record.goal == pb::Goal::Absent || lost_its_marker(record) {
            return None;
        }
        match &record.role {
            Role::Vm(_) | Role::Scratch { .. } | Role::Preset { .. } => None,
            Role::Base { image, storage } => {
                Some(Self::base(image, node.disk_storage(storage)?, node.name()))
            }
            Role::Replica { template, digest, storage } => Some(Self::Replica {
                template: template.get(),
                digest,
                node: node.name(),
                storage: storage.as_deref(),
            }),
        }
    }
}

pub struct TemplateCopies<'a> {
    cluster: &'a Cluster<'a>,
    recorded: BTreeMap<CopyKey<'a>, &'a GuestRecord>,
    provided: BTreeMap<CopyKey<'a>, Parent>,
}

impl<'a> TemplateCopies<'a> {
    pub fn new(cluster: &'a Cluster<'a>) -> Self {
        let mut copies = Self { cluster, recorded: BTreeMap::new(), provided: BTreeMap::new() };
        for record in cluster.records.iter().filter(|record| record.vm().is_none()) {
            let Some(key) = CopyKey::of_record(cluster, record) else { continue };
            if copies.recorded.get(&key).is_none_or(|other| copies.defect(other).is_some()) {
                copies.recorded.insert(key, record);
            }
        }
        copies
    }

    /// Whether `Capacity` already counts the copy's disks.
    pub fn is_counted(&self, key: &CopyKey<'a>) -> bool {
        self.provided.contains_key(key)
            || self.recorded.get(key).is_some_and(|it| self.exists(it) || !is_settled(it))
    }

    fn exists(&self, record: &GuestRecord) -> bool {
        self.cluster.marked_guest(record).is_some()
    }

    fn defect(&self, record: &GuestRecord) -> Option<String> {
        let absent = !is_working(record) && !self.exists(record);
        let missing = absent || has_ended(record, EndState::Missing);
        stop_reason(record).or_else(|| missing.then(|| "is missing".to_owned()))
    }

    /// The strategy's base or replica, which is added to the plan unless it exists or is on its way.
    pub fn provide(
        &mut self,
        strategy: &CloneStrategy<'a>,
        ids: &mut IdAllocator,
        plan: &mut Plan,
    ) -> Result<CloneOrigin, pb::Problem> {
        let Some(key) = CopyKey::of_strategy(strategy) else {
            return Ok(CloneOrigin::new(strategy, None));
        };
        if let Some(parent) = self.provided.get(&key) {
            return Ok(CloneOrigin::new(strategy, Some(parent)));
        }
        let previous = self.recorded.get(&key).copied();
        let defect = previous.and_then(|record| self.defect(record));
        let record = match previous {
            Some(record) if defect.is_none() => record.clone(),
            Some(record) if self.exists(record) => {
                let mut record = GuestRecord { vmids: Some(ids.base_vmids), ..record.clone() };
                record.revise(pb::Goal::Present);
                record
            }
            _ => {
                let reusable = previous.filter(|record| ids.vmids.can_reuse(record));
                let vmid = reusable.map_or_else(|| ids.base_vmid(), |record| Ok(record.vmid))?;
                let mut record = self.new_copy(strategy, vmid, ids)?;
                if let Some(previous) = previous {
                    supersede(&mut record, previous);
                }
                record
            }
        };
        let name = record.node().parse().unwrap_or_else(|_| record.driver.clone());
        let node = NodeId { cluster: record.cluster.clone(), name };
        let parent = Parent { uid: record.uid.clone(), vmid: record.vmid, node };
        if previous.is_none() || defect.is_some() {
            let kind =
                if matches!(key, CopyKey::Base { .. }) { Kind::Import } else { Kind::Replicate };
            let again = defect.map(|defect| format!("; the last one {defect}")).unwrap_or_default();
            plan.add(action(kind, &record, format!("{}{again}", record.source)), record);
        }
        Ok(CloneOrigin::new(strategy, Some(self.provided.entry(key).or_insert(parent))))
    }

    fn new_copy(
        &self,
        strategy: &CloneStrategy<'a>,
        vmid: Vmid,
        ids: &IdAllocator,
    ) -> Result<GuestRecord, pb::Problem> {
        let (node, driver, name, role, origin, source) = match strategy.via {
            CloneVia::Base { image, storage } => {
                let node = self.importer(image, storage).unwrap_or(strategy.node);
                let key = &image.facts.key;
                let origin = pb::FromImage { image: key.to_string(), storage: storage.id.clone() };
                let role =
                    Role::Base { image: key.clone(), storage: from_inventory(storage.id.parse())? };
                let source = format!("image {} imported to {}", image.name, storage.id);
                let name = copy_name("base", image.name, key);
                (node, node, name, role, Origin::FromImage(origin), source)
            }
            CloneVia::Replica { template, stage, storage } => {
                let id = |storage: Option<&pb::Storage>| {
                    storage.map(|s| s.id.clone()).unwrap_or_default()
                };
                let guest = template.guest;
                let origin = pb::FromTemplate {
                    vmid: guest.vmid,
                    full: true,
                    storage: id(stage),
                    migrate: true,
                    migrate_storage: id(storage.filter(|_| id(stage) != id(storage))),
                    ..Default::default()
                };
                let role = Role::Replica {
                    template: from_inventory(guest.vmid.try_into())?,
                    digest: guest.digest.clone(),
                    storage: from_inventory(storage.map(|s| s.id.parse()).transpose())?,
                };
                let to = storage.map(|storage| format!(" to {}", storage.id)).unwrap_or_default();
                let source = format!("{} copied from {}{to}", template.label(), guest.node);
                let name = copy_name("replica", &guest.name, &guest.digest);
                (strategy.node, template.home, name, role, Origin::FromTemplate(origin), source)
            }
            CloneVia::Template(template) => {
                return from_inventory(Err(format!("{} needs no copy", template.label())));
            }
        };
        let (uid, name) = (ids.uid(vmid, &name), from_inventory(name.parse())?);
        Ok(GuestRecord {
            vmids: Some(ids.base_vmids),
            recipe: template_guest_spec(Some(origin), node.name()),
            promise: reserve_disks(&strategy.disks)?,
            placement: format!("VMs on {} are cloned from it.", strategy.node.name()),
            source,
            ..new_record(uid, driver.id, vmid, name, role)
        })
    }

    /// Any node can import to shared storage. This is the one that has the image, and does it cheapest.
    fn importer(&self, image: ResolvedImage, storage: &pb::Storage) -> Option<&'a Node<'a>> {
        let holder = image.facts.on_node.as_ref()?;
        let node = self.cluster.usable_node(&holder.name).filter(|node| node.id == holder)?;
        (storage.shared && !node.cordoned && node.disk_storage(&storage.id).is_some())
            .then_some(node)
    }
}

pub fn template_guest_spec(origin: Option<Origin>, node: &str) -> pb::Recipe {
    pb::Recipe { origin, node: node.to_owned(), template: true, ..Default::default() }
}

/// The name of one of drover's own guests: a DNS label, whatever its source is called.
pub fn copy_name(kind: &str, source: &str, digest: &str) -> String {
    let plain = |text: &str, length: usize| {
        let blank = |c: char| if c.is_ascii_alphanumeric() { c } else { ' ' };
        let spaced: String = text.chars().map(blank).take(length).collect();
        String::from_iter(spaced.split_whitespace().map(|word| format!("-{}", word.to_lowercase())))
    };
    format!("drover-{kind}{}{}", plain(source, 36), plain(digest, 8))
}

/// A base or replica as its clones refer to it.
struct Parent {
    uid: Uid,
    vmid: Vmid,
    node: NodeId,
}

/// What a new guest's record says about where it is cloned from.
pub struct CloneOrigin {
    pub origin: Origin,
    /// The node that has the source, and so runs the clone.
    pub driver: NodeId,
    pub description: String,
}

impl CloneOrigin {
    fn new(strategy: &CloneStrategy, parent: Option<&Parent>) -> Self {
        let mut origin = pb::FromTemplate { full: strategy.full, ..Default::default() };
        if let Some(storage) = strategy.storage.filter(|_| strategy.full) {
            origin.storage.clone_from(&storage.id);
        }
        let (mut driver, from) = match strategy.via {
            CloneVia::Base { image, .. } => (strategy.node.id, format!("image {}", image.name)),
            CloneVia::Template(template) | CloneVia::Replica { template, .. } => {
                origin.vmid = template.guest.vmid;
                let from = format!("{} on {}", template.label(), template.home.name());
                (template.home.id, from)
            }
        };
        let mut source =
            format!("A {} clone of {from}", if strategy.full { "full" } else { "linked" });
        if let Some(parent) = parent {
            (origin.vmid, origin.uid, driver) = (0, parent.uid.to_string(), &parent.node);
            let kind =
                if matches!(strategy.via, CloneVia::Base { .. }) { "base" } else { "replica" };
            source += &format!(", through {kind} {} on {}", parent.vmid, parent.node.name);
        }
        source.extend(strategy.boot_storage().map(|id| format!(", stored on {id}")));
        let origin = Origin::FromTemplate(origin);
        Self { origin, driver: driver.clone(), description: source + "." }
    }
}
