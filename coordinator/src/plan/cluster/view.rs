//! One cluster: its nodes, guests, storages and records.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use drover_proto::{ClusterName, NodeId, pb};

use super::guests::{describe_guest_as, is_guest_of, is_marked_as, is_named, is_users_template};
use crate::fleet::{Span, TemplateRef};
use crate::plan::model::{Inventories, has_ended, is_settled, no_quorum, target_of};
use crate::store::{EndState, GuestRecord, Records, Role, Scope};

pub type Clusters<'a> = BTreeMap<&'a ClusterName, Cluster<'a>>;

/// A disk's storage, and its size in bytes.
pub type SizedDisk<'a> = (&'a pb::Storage, u64);

pub struct Cluster<'a> {
    pub name: &'a ClusterName,
    /// The nodes with a connected agent, sorted by name.
    pub nodes: Vec<Node<'a>>,
    /// The other nodes, each with why it cannot be used.
    pub unreachable: BTreeMap<&'a str, &'static str>,
    pub quorate: bool,
    pub guests: BTreeMap<u32, &'a pb::Guest>,
    /// Those of `guests` that are the user's VM templates.
    pub templates: Vec<&'a pb::Guest>,
    /// Sorted by VMID, since the order of uids is random.
    pub records: Vec<&'a GuestRecord>,
    /// Bases, replicas and scratch VMs, by uid.
    pub copies: BTreeMap<&'a str, &'a GuestRecord>,
    /// The cluster's own list of VMIDs, which also has guests that no agent described.
    listed: Option<&'a BTreeMap<u32, String>>,
    /// The fleets whose VMs a message may name; unset for all.
    pub scope: Option<&'a Scope>,
}

pub struct Node<'a> {
    /// Its position in `Cluster::nodes`.
    pub index: usize,
    pub id: &'a NodeId,
    pub inventory: &'a pb::Inventory,
    pub cordoned: bool,
}

impl<'a> Cluster<'a> {
    pub fn all(records: &'a Records, inventories: &'a Inventories) -> Clusters<'a> {
        let mut guests = records.guests_by_cluster();
        records.nodes.keys().for_each(|node| _ = guests.entry(&node.cluster).or_default());
        guests
            .into_iter()
            .map(|(name, own)| (name, Cluster::of(name, own, records, inventories)))
            .collect()
    }

    pub fn all_but(
        left_out: &BTreeSet<ClusterName>,
        records: &'a Records,
        inventories: &'a Inventories,
    ) -> Clusters<'a> {
        if left_out.is_empty() {
            return Self::all(records, inventories);
        }
        let names = BTreeSet::from_iter(records.nodes.keys().map(|node| &node.cluster));
        let wanted = names.into_iter().filter(|name| !left_out.contains(*name));
        wanted.map(|name| (name, Self::new(name, records, inventories))).collect()
    }

    pub fn new(name: &'a ClusterName, records: &'a Records, inventories: &'a Inventories) -> Self {
        Self::of(name, records.of_cluster(name).collect(), records, inventories)
    }

    fn of(
        name: &'a ClusterName,
        own: Vec<&'a GuestRecord>,
        records: &'a Records,
        inventories: &'a Inventories,
    ) -> Self {
        let connected = inventories.iter().filter(|(id, _)| id.cluster == *name);
        let node = |(index, (id, inventory))| {
            let cordoned = records.nodes.get(id).is_some_and(|node| node.cordoned);
            Node { index, id, inventory, cordoned }
        };
        let nodes: Vec<_> = connected.enumerate().map(node).collect();

        // Every node has the cluster's lists of members and VMIDs, so one node's will do.
        let all = nodes.iter().map(|node| node.inventory);
        let best_informed = all.max_by_key(|it| (it.quorate, it.vmids.len()));

        let members = best_informed.iter().flat_map(|inventory| &inventory.members);
        let joined = records.nodes.keys().filter(|id| id.cluster == *name);
        let mut unreachable: BTreeMap<_, _> = members
            .map(|member| (member.name.as_str(), "no agent"))
            .chain(joined.map(|id| (id.name.as_str(), "disconnected")))
            .collect();

        let mut guests = BTreeMap::new();
        for node in &nodes {
            unreachable.remove(node.name());
            for guest in &node.inventory.guests {
                // A node that is cut off may describe guests that have since moved.
                if node.inventory.quorate || !guests.contains_key(&guest.vmid) {
                    guests.insert(guest.vmid, guest);
                }
            }
        }

        // A node without quorum still knows best whether its own guest runs or has drifted,
        // provided that the others confirm the guest's config.
        for node in nodes.iter().filter(|node| !node.inventory.quorate) {
            for own in node.inventory.guests.iter().filter(|guest| guest.node == node.name()) {
                let confirms = |it: &&pb::Guest| (&it.node, &it.digest) == (&own.node, &own.digest);
                if guests.get(&own.vmid).is_some_and(confirms) {
                    guests.insert(own.vmid, own);
                }
            }
        }

        let mut records = own;
        records.retain(|record| !has_ended(record, EndState::Gone));
        records.sort_by_cached_key(|record| record.vmid);

        let copies = records.iter().filter(|record| record.vm().is_none());
        let copies = copies.map(|record| (record.uid.as_str(), *record)).collect();

        let quorate = best_informed.is_some_and(|inventory| inventory.quorate);
        let listed = best_informed.map(|inventory| &inventory.vmids);
        let templates = guests.values().copied().filter(|guest| is_users_template(guest)).collect();
        Self {
            name,
            nodes,
            unreachable,
            quorate,
            guests,
            templates,
            records,
            copies,
            listed,
            scope: None,
        }
    }

    pub fn hides(&self, fleet: &str) -> bool {
        !fleet.is_empty() && self.scope.is_some_and(|scope| !scope.covers(fleet))
    }

    /// Names a record that may belong to another fleet, which a limited operator must not learn of.
    pub fn target_of(&self, record: &GuestRecord) -> String {
        record.vm().map_or_else(|| target_of(record), |vm| self.target(&vm.fleet, &record.name))
    }

    pub fn target(&self, fleet: &str, vm: &str) -> String {
        if self.hides(fleet) { "OTHER-FLEET/VM".to_owned() } else { format!("{fleet}/{vm}") }
    }

    /// Whether the guest is no VM of the operator's fleets, nor a template, which all may use.
    pub fn hides_name_of(&self, guest: &pb::Guest) -> bool {
        let Some(scope) = self.scope.filter(|scope| !scope.is_unlimited()) else { return false };
        let recorded = self
            .records_at(guest.vmid)
            .find(|it| is_guest_of(it, guest))
            .map(GuestRecord::fleet_name);
        match guest.mark.as_ref().map(|mark| mark.fleet.as_str()).or(recorded) {
            Some(fleet) if !fleet.is_empty() => !scope.covers(fleet),
            _ => !guest.template,
        }
    }

    /// Like `target_of`, for a guest.
    pub fn describe(&self, guest: &pb::Guest) -> String {
        let name = match (self.hides_name_of(guest), &guest.mark) {
            (false, _) => &guest.name,
            (true, Some(_)) => "of another fleet",
            (true, None) => "",
        };
        describe_guest_as(guest, name)
    }

    pub fn records_at(&self, vmid: u32) -> impl Iterator<Item = &'a GuestRecord> {
        let first = self.records.partition_point(|record| record.vmid.get() < vmid);
        self.records.iter().skip(first).copied().take_while(move |it| it.vmid.get() == vmid)
    }

    pub fn node(&self, name: &str) -> Option<&Node<'a>> {
        self.nodes.get(self.nodes.binary_search_by(|node| node.name().cmp(name)).ok()?)
    }

    /// The node, if its agent is connected and it is not cut off.
    pub fn usable_node(&self, name: &str) -> Option<&Node<'a>> {
        self.node(name).filter(|node| !self.is_cut_off(node))
    }

    pub fn node_names(&self) -> impl Iterator<Item = &'a str> {
        self.nodes.iter().map(Node::name).chain(self.unreachable.keys().copied())
    }

    pub fn has_one_node(&self) -> bool {
        self.nodes.len() + self.unreachable.len() == 1
    }

    /// The node has no quorum, but others do. A cluster with none at all is reported once instead.
    pub fn is_cut_off(&self, node: &Node) -> bool {
        self.quorate && !node.inventory.quorate
    }

    /// The node of the VM or container that has this VMID.
    pub fn node_of(&self, vmid: u32) -> Option<&'a str> {
        let described = self.guests.get(&vmid).map(|guest| guest.node.as_str());
        described.or_else(|| self.listed?.get(&vmid).map(String::as_str))
    }

    pub fn guest_of(&self, record: &GuestRecord) -> Option<&'a pb::Guest> {
        self.guests.get(&record.vmid.get()).copied().filter(|guest| is_guest_of(record, guest))
    }

    /// The record's guest, only if it carries the record's marker.
    pub fn marked_guest(&self, record: &GuestRecord) -> Option<&'a pb::Guest> {
        self.guests.get(&record.vmid.get()).copied().filter(|guest| is_marked_as(record, guest))
    }

    /// The user's template that a VM descends from, directly or through a replica.
    pub fn template_of(&self, record: &GuestRecord) -> Option<&'a pb::Guest> {
        let vmid = match record.source_uid() {
            None => record.recipe.from_template()?.vmid,
            Some(uid) => match self.copies.get(uid)?.role {
                Role::Replica { template, .. } => template.get(),
                _ => return None,
            },
        };
        self.guests.get(&vmid).copied()
    }

    /// The user's templates that a reference matches, on any node.
    pub fn templates_named(&self, named: &TemplateRef) -> Vec<&'a pb::Guest> {
        self.templates.iter().copied().filter(|guest| is_named(guest, named)).collect()
    }

    /// The node that a guest is or will be on. A migration by hand shows in the inventory first.
    pub fn host_of(&self, record: &'a GuestRecord) -> &'a str {
        let settled = self.guest_of(record).filter(|_| is_settled(record));
        settled.map_or(record.node(), |guest| &guest.node)
    }

    /// Every storage once, with its node unless it is shared.
    pub fn storages(&self) -> Vec<(Option<&Node<'a>>, &'a pb::Storage)> {
        let mut shared: BTreeMap<&str, &pb::Storage> = BTreeMap::new();
        let mut all = Vec::new();
        let insight = |storage: &pb::Storage| (storage.trouble.is_empty(), storage.volumes.len());
        for node in &self.nodes {
            for storage in &node.inventory.storages {
                let known = shared.get(&*storage.id);
                if !storage.shared {
                    all.push((Some(node), storage));
                } else if known.is_none_or(|known| insight(storage) > insight(known)) {
                    shared.insert(&storage.id, storage);
                }
            }
        }
        all.extend(shared.into_values().map(|storage| (None, storage)));
        all
    }

    pub fn no_quorum(&self) -> pb::Problem {
        no_quorum(&format!("cluster {}", self.name))
    }

    pub fn no_agent(&self) -> pb::Problem {
        Span::default().problem(format!("no agent of cluster {} answers", self.name))
    }
}

impl<'a> Node<'a> {
    pub fn name(&self) -> &'a str {
        &self.id.name
    }

    pub fn storage(&self, id: &str) -> Option<&'a pb::Storage> {
        self.inventory.storages.iter().find(|storage| storage.id == id)
    }

    /// The storages that can take this kind of content now.
    pub fn storages_for(
        &self,
        content: &'a str,
    ) -> impl Iterator<Item = &'a pb::Storage> + use<'a> {
        self.inventory.storages.iter().filter(move |s| s.trouble.is_empty() && s.holds(content))
    }

    pub fn disk_storage(&self, id: &str) -> Option<&'a pb::Storage> {
        self.storages_for("images").find(|storage| storage.id == id)
    }
}

/// The storage with the most free space. Among equals, the one where clones cost least.
pub fn most_free<'a>(storages: impl Iterator<Item = &'a pb::Storage>) -> Option<&'a pb::Storage> {
    storages.max_by_key(|s| (s.free_bytes(), s.linked_clones, !s.file_based, Reverse(&s.id)))
}

/// Every guest in the inventories of the record's cluster.
pub fn cluster_guests<'a>(
    record: &'a GuestRecord,
    all: &'a Inventories,
) -> impl Iterator<Item = &'a pb::Guest> {
    all.iter().filter(|(id, _)| id.cluster == record.cluster).flat_map(|(_, it)| &it.guests)
}
