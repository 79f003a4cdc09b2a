//! The bases and replicas that VMs are cloned from: found in the records, or planned once each.

use std::collections::BTreeMap;

use drover_proto::pb::action::Kind;
use drover_proto::pb::recipe::Origin;
use drover_proto::pb::report::State;
use drover_proto::{ImageKey, NodeName, Uid, Vmid, pb};

use super::model::{Mint, action, succeed};
use super::route::Via;
use super::site::Site;
use super::source::KnownImage;
use super::view::{Cluster, Node, is_marked_as, lost_its_marker, setback};
use super::vmids::Vmids;
use super::{Plan, recipe};
use crate::store::{GuestRecord, Promise, Role};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key<'a> {
    /// With no node when the storage is shared.
    Base {
        image: &'a ImageKey,
        storage: &'a str,
        node: Option<&'a str>,
    },
    Replica {
        template: u32,
        digest: &'a str,
        node: &'a str,
        storage: Option<&'a str>,
    },
}

impl<'a> Key<'a> {
    /// Unset when the site clones the user's template itself.
    pub fn of_site(site: &Site<'a>) -> Option<Self> {
        let node = site.node.name();
        match site.route.via {
            Via::Template(_) => None,
            Via::Base { image, storage } => Some(Self::base(&image.facts.key, storage, node)),
            Via::Replica { template, storage, .. } => Some(Self::Replica {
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

    /// Unset for one that cannot be cloned from now, such as one whose node is silent.
    fn of_record(cluster: &Cluster<'a>, record: &'a GuestRecord) -> Option<Self> {
        let usable = |name: &str| cluster.node(name).filter(|node| !cluster.is_cut_off(node));
        let node = usable(record.node())?;
        usable(&record.driver)?;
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

/// A base or replica as its clones refer to it.
#[derive(Clone)]
pub struct Parent {
    pub uid: Uid,
    pub vmid: Vmid,
    pub node: NodeName,
}

/// How one guest is cloned.
pub struct Lineage {
    pub origin: pb::FromTemplate,
    /// The node that has the source.
    pub driver: NodeName,
    /// In words.
    pub source: String,
}

impl Lineage {
    pub fn new(site: &Site, parent: Option<&Parent>) -> Self {
        let route = &site.route;
        let mut origin = pb::FromTemplate { full: route.full, ..Default::default() };
        if let Some(storage) = route.storage.filter(|_| route.full) {
            origin.storage.clone_from(&storage.id);
        }
        let (mut driver, from) = match route.via {
            Via::Base { image, .. } => (&site.node.id.name, format!("image {}", image.name)),
            Via::Template(template) | Via::Replica { template, .. } => {
                origin.vmid = template.guest.vmid;
                let from = format!("{} on {}", template.label(), template.home.name());
                (&template.home.id.name, from)
            }
        };
        let mut source =
            format!("A {} clone of {from}", if route.full { "full" } else { "linked" });
        if let Some(parent) = parent {
            (origin.vmid, origin.uid, driver) = (0, parent.uid.to_string(), &parent.node);
            let kind = if matches!(route.via, Via::Base { .. }) { "base" } else { "replica" };
            source += &format!(", through {kind} {} on {}", parent.vmid, parent.node);
        }
        if let Some((storage, _)) = route.disks.first() {
            source += &format!(", stored on {}", storage.id);
        }
        Self { origin, driver: driver.clone(), source: source + "." }
    }
}

pub struct Copies<'a> {
    cluster: &'a Cluster<'a>,
    recorded: BTreeMap<Key<'a>, &'a GuestRecord>,
    provided: BTreeMap<Key<'a>, Parent>,
}

impl<'a> Copies<'a> {
    pub fn new(cluster: &'a Cluster<'a>) -> Self {
        let mut copies = Self { cluster, recorded: BTreeMap::new(), provided: BTreeMap::new() };
        for record in cluster.records.iter().filter(|record| record.vm().is_none()) {
            let Some(key) = Key::of_record(cluster, record) else { continue };
            if copies.recorded.get(&key).is_none_or(|other| copies.defect(other).is_some()) {
                copies.recorded.insert(key, record);
            }
        }
        copies
    }

    /// The ledger already counts its disks.
    pub fn is_counted(&self, key: &Key<'a>) -> bool {
        let pending = |record: &GuestRecord| !super::view::is_settled(record);
        self.provided.contains_key(key)
            || self.recorded.get(key).is_some_and(|record| self.exists(record) || pending(record))
    }

    fn exists(&self, record: &GuestRecord) -> bool {
        self.cluster.guests.get(&record.vmid.get()).is_some_and(|guest| is_marked_as(record, guest))
    }

    fn defect(&self, record: &GuestRecord) -> Option<String> {
        let absent = record.state() != State::Working && !self.exists(record);
        let missing = absent || record.state() == State::Missing;
        setback(record).or_else(|| missing.then(|| "is missing".to_owned()))
    }

    /// What the site's VMs are cloned from, added to the plan unless it is there or on its way.
    pub fn provide(
        &mut self,
        mint: &Mint,
        site: &Site<'a>,
        vmids: &mut Vmids,
        plan: &mut Plan,
    ) -> Result<Option<Parent>, pb::Problem> {
        let Some(key) = Key::of_site(site) else { return Ok(None) };
        if let Some(parent) = self.provided.get(&key) {
            return Ok(Some(parent.clone()));
        }
        let previous = self.recorded.get(&key).copied();
        let defect = previous.and_then(|record| self.defect(record));
        let record = match previous {
            Some(record) if defect.is_none() => record.clone(),
            Some(record) if self.exists(record) => {
                let mut record = GuestRecord { vmids: Some(mint.base_vmids), ..record.clone() };
                record.revise(pb::Goal::Present);
                record
            }
            _ => {
                let kept = previous
                    .filter(|record| vmids.is_still_its_own(record))
                    .map(|record| record.vmid);
                let vmid = kept.or_else(|| vmids.lowest(mint.base_vmids, None));
                let mut record =
                    self.draft(mint, site, vmid.ok_or_else(|| mint.no_vmid(self.cluster.name))?)?;
                if let Some(previous) = previous {
                    succeed(&mut record, previous);
                }
                record
            }
        };
        let node = record.node().parse().unwrap_or_else(|_| record.driver.clone());
        let parent = Parent { uid: record.uid.clone(), vmid: record.vmid, node };
        if previous.is_none() || defect.is_some() {
            let kind = if matches!(key, Key::Base { .. }) { Kind::Import } else { Kind::Replicate };
            let again = defect.map(|defect| format!("; the last one {defect}")).unwrap_or_default();
            plan.add(action(kind, &record, format!("{}{again}", record.source)), record);
        }
        self.provided.insert(key, parent.clone());
        Ok(Some(parent))
    }

    fn draft(&self, mint: &Mint, site: &Site<'a>, vmid: Vmid) -> Result<GuestRecord, pb::Problem> {
        let (node, driver, name, role, origin, source) = match site.route.via {
            Via::Base { image, storage } => {
                let node = self.importer(image, storage, site.node);
                let key = &image.facts.key;
                let origin = pb::FromImage { image: key.to_string(), storage: storage.id.clone() };
                let role = Role::Base {
                    image: key.clone(),
                    storage: recipe::checked(storage.id.parse())?,
                };
                let source = format!("image {} imported to {}", image.name, storage.id);
                (node, node, name("base", image.name, key), role, Origin::FromImage(origin), source)
            }
            Via::Replica { template, stage, storage } => {
                let id = |storage: Option<&pb::Storage>| {
                    storage.map(|s| s.id.clone()).unwrap_or_default()
                };
                let guest = template.guest;
                let origin = pb::FromTemplate {
                    vmid: guest.vmid,

                    full: true,
                    storage: id(stage),
                    migrate: true,
                    migrate_storage: if id(stage) == id(storage) {
                        String::new()
                    } else {
                        id(storage)
                    },
                    ..Default::default()
                };
                let role = Role::Replica {
                    template: recipe::checked(guest.vmid.try_into())?,
                    digest: guest.digest.clone(),
                    storage: recipe::checked(storage.map(|s| s.id.parse()).transpose())?,
                };
                let to = storage.map(|storage| format!(" to {}", storage.id)).unwrap_or_default();
                let source = format!("{} copied from {}{to}", template.label(), guest.node);
                let name = name("replica", &guest.name, &guest.digest);
                (site.node, template.home, name, role, Origin::FromTemplate(origin), source)
            }
            Via::Template(template) => {
                return recipe::checked(Err(format!("{} needs no copy", template.label())));
            }
        };
        Ok(GuestRecord {
            errand: pb::Errand::default(),
            queued: None,
            previous: None,
            held_running: None,
            stints: Vec::new(),
            consent: Some(pb::Consent::default()),
            applied_protection: None,
            uid: mint.uid(self.cluster.name, vmid, &name),
            cluster: self.cluster.name.clone(),
            vmid,
            vmids: Some(mint.base_vmids),
            name: recipe::checked(name.parse())?,
            role,
            revision: 1,
            goal: pb::Goal::Present,
            recipe: pb::Recipe {
                origin: Some(origin),
                node: node.name().to_owned(),
                template: true,
                ..Default::default()
            },
            driver: driver.id.name.clone(),
            promise: Promise {
                disks: recipe::by_storage(&site.route.disks)?,
                ..Default::default()
            },
            placement: format!("VMs on {} are cloned from it.", site.node.name()),
            source,
            report: None,
            verdict: None,
            collisions: 0,
        })
    }

    /// Any node can import to shared storage; the one that has the image does it cheapest.
    fn importer(
        &self,
        image: KnownImage,
        storage: &pb::Storage,
        target: &'a Node<'a>,
    ) -> &'a Node<'a> {
        let holder = image
            .facts
            .on_node
            .as_ref()
            .filter(|id| storage.shared && id.cluster == *self.cluster.name);
        holder
            .and_then(|id| self.cluster.node(&id.name))
            .filter(|node| !node.cordoned && !self.cluster.is_cut_off(node))
            .filter(|node| node.disk_storage(&storage.id).is_some())
            .unwrap_or(target)
    }
}

/// A DNS label, whatever the image or template is called.
pub fn name(kind: &str, source: &str, digest: &str) -> String {
    let plain = |text: &str, length: usize| {
        let spaced: String = text
            .chars()
            .map(|c| if c.is_ascii_alphanumeric() { c } else { ' ' })
            .take(length)
            .collect();
        spaced
            .split_whitespace()
            .map(|word| format!("-{}", word.to_lowercase()))
            .collect::<String>()
    };
    format!("drover-{kind}{}{}", plain(source, 36), plain(digest, 8))
}
