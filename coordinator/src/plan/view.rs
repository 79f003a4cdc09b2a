//! Each cluster as one picture, put together from its nodes' inventories and the records.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::report::State;
use drover_proto::{ClusterName, NodeId, pb};

use super::Inventories;
use super::words::{list, typo_or};
use crate::fleet::Group;
use crate::store::{GuestRecord, Records};

pub type Clusters<'a> = BTreeMap<&'a ClusterName, Cluster<'a>>;

pub struct Cluster<'a> {
    pub name: &'a ClusterName,
    /// Those with a connected agent, by name.
    pub nodes: Vec<Node<'a>>,
    /// The other nodes, each with why it cannot be used.
    pub unreachable: BTreeMap<&'a str, &'static str>,
    pub quorate: bool,
    pub guests: BTreeMap<u32, &'a pb::Guest>,
    /// Those of `guests` that are the user's VM templates.
    pub templates: Vec<&'a pb::Guest>,
    /// By VMID, since the order of uids is chance.
    pub records: Vec<&'a GuestRecord>,
    /// Bases, replicas and scratch VMs, by uid.
    pub copies: BTreeMap<&'a str, &'a GuestRecord>,
    /// The cluster's own list of VMIDs, which also has guests that no agent described.
    listed: Option<&'a BTreeMap<u32, String>>,
}

pub struct Node<'a> {
    /// Its place in `Cluster::nodes`.
    pub index: usize,
    pub id: &'a NodeId,
    pub inventory: &'a pb::Inventory,
    pub cordoned: bool,
}

pub fn clusters<'a>(records: &'a Records, inventories: &'a Inventories) -> Clusters<'a> {
    let joined = records.nodes.keys().map(|node| &node.cluster);
    let recorded = records.guests.values().map(|record| &record.cluster);
    let names: BTreeSet<_> = joined.chain(recorded).collect();
    names.into_iter().map(|name| (name, Cluster::new(name, records, inventories))).collect()
}

/// The clusters of which a node has joined, by name.
pub struct Joined<'a>(Vec<&'a ClusterName>);

impl<'a> Joined<'a> {
    pub fn of(records: &'a Records) -> Self {
        let mut names: Vec<_> = records.nodes.keys().map(|node| &node.cluster).collect();
        names.dedup();
        Self(names)
    }

    /// The cluster a group names, or else the only one there is.
    pub fn cluster_of(&self, group: &Group) -> Result<ClusterName, pb::Problem> {
        let joined = self.0.as_slice();
        match (&group.cluster, joined) {
            (_, []) => Err(crate::fleet::Place::default()
                .problem("no node has joined this coordinator")
                .because(pb::Reason::Unschedulable)
                .hint("run `drover token`, then `drover-agent join TOKEN` on each node")),
            (Some(named), _) if joined.binary_search(&&named.value).is_ok() => {
                Ok(named.value.clone())
            }
            (Some(named), _) => {
                let message =
                    format!("no cluster `{}` has joined; there is {}", named.value, list(joined));
                let known = joined.iter().map(|name| name.as_str());
                Err(named.place.problem(message).hint(typo_or(named, known, "name one of those")))
            }
            (None, [only]) => Ok((*only).clone()),
            (None, _) => Err(group
                .name
                .place
                .problem(format!(
                    "group {} names no cluster, and several have joined",
                    group.name.value
                ))
                .hint(format!("set `cluster` for the fleet or the group: {}", list(joined)))),
        }
    }
}

impl<'a> Cluster<'a> {
    pub fn new(name: &'a ClusterName, records: &'a Records, inventories: &'a Inventories) -> Self {
        let connected = inventories.iter().filter(|(id, _)| id.cluster == *name);
        let nodes: Vec<_> = connected
            .enumerate()
            .map(|(index, (id, inventory))| {
                let cordoned = records.nodes.get(id).is_some_and(|node| node.cordoned);
                Node { index, id, inventory, cordoned }
            })
            .collect();

        // Every node has the cluster's lists, so one copy will do.
        let witness = nodes.iter().map(|node| node.inventory);
        let witness = witness.max_by_key(|inventory| (inventory.quorate, inventory.vmids.len()));

        let members = witness.iter().flat_map(|inventory| &inventory.members);
        let joined = records.nodes.keys().filter(|id| id.cluster == *name);
        let mut unreachable: BTreeMap<_, _> = members
            .map(|member| (member.name.as_str(), "no agent"))
            .chain(joined.map(|id| (id.name.as_str(), "silent")))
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

        // Where the others confirm its config, such a node knows best whether a guest runs or has drifted.
        for node in nodes.iter().filter(|node| !node.inventory.quorate) {
            for own in node.inventory.guests.iter().filter(|guest| guest.node == node.name()) {
                let confirms = |it: &&pb::Guest| (&it.node, &it.digest) == (&own.node, &own.digest);
                if guests.get(&own.vmid).is_some_and(confirms) {
                    guests.insert(own.vmid, own);
                }
            }
        }

        let mut records: Vec<_> = records.guests.values().filter(|r| r.cluster == *name).collect();
        records.retain(|record| record.state() != State::Gone);
        records.sort_by_key(|record| record.vmid);

        let copies = records.iter().filter(|record| record.vm().is_none());
        let copies = copies.map(|record| (record.uid.as_str(), *record)).collect();

        let quorate = witness.is_some_and(|inventory| inventory.quorate);
        let listed = witness.map(|inventory| &inventory.vmids);
        let templates = guests.values().copied().filter(|guest| is_users_template(guest)).collect();
        Self { name, nodes, unreachable, quorate, guests, templates, records, copies, listed }
    }

    pub fn node(&self, name: &str) -> Option<&Node<'a>> {
        self.nodes.get(self.nodes.binary_search_by(|node| node.name().cmp(name)).ok()?)
    }

    pub fn node_names(&self) -> impl Iterator<Item = &'a str> {
        self.nodes.iter().map(Node::name).chain(self.unreachable.keys().copied())
    }

    pub fn has_one_node(&self) -> bool {
        self.nodes.len() + self.unreachable.len() == 1
    }

    /// Cut off from a cluster that carries on. Where no node has quorum, that is one error instead.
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

    /// Where a guest is or is going to be; a move by hand shows in the inventory first.
    pub fn home_of(&self, record: &'a GuestRecord) -> &'a str {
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
                if !storage.shared {
                    all.push((Some(node), storage));
                } else if shared
                    .get(&*storage.id)
                    .is_none_or(|seen| insight(storage) > insight(seen))
                {
                    shared.insert(&storage.id, storage);
                }
            }
        }
        all.extend(shared.into_values().map(|storage| (None, storage)));
        all
    }
}

impl<'a> Node<'a> {
    pub fn name(&self) -> &'a str {
        &self.id.name
    }

    pub fn storage(&self, id: &str) -> Option<&'a pb::Storage> {
        self.inventory.storages.iter().find(|storage| storage.id == id)
    }

    /// Those that can take this kind of content now.
    pub fn storages_for(
        &self,
        content: &'static str,
    ) -> impl Iterator<Item = &'a pb::Storage> + use<'a> {
        self.inventory.storages.iter().filter(move |s| s.trouble.is_empty() && s.holds(content))
    }

    pub fn disk_storage(&self, id: &str) -> Option<&'a pb::Storage> {
        self.storages_for("images").find(|storage| storage.id == id)
    }
}

/// Among equally roomy storages, the one where clones cost least.
pub fn roomiest<'a>(storages: impl Iterator<Item = &'a pb::Storage>) -> Option<&'a pb::Storage> {
    storages.max_by_key(|s| (s.free_bytes(), s.linked_clones, !s.file_based, Reverse(&s.id)))
}

/// Whether the guest at a record's VMID is that record's. Good for counting; acting needs the mark.
pub fn is_guest_of(record: &GuestRecord, guest: &pb::Guest) -> bool {
    match &guest.mark {
        Some(_) => is_marked_as(record, guest),
        None => record.was_made() && !matches!(record.state(), State::Missing | State::Gone),
    }
}

pub fn is_marked_as(record: &GuestRecord, guest: &pb::Guest) -> bool {
    let made = record.report.as_ref().map_or("", |report| &report.smbios_uuid);
    let is_copy = !made.is_empty() && !guest.smbios_uuid.is_empty() && made != guest.smbios_uuid;
    !is_copy && guest.mark.as_ref().is_some_and(|mark| mark.uid == record.uid.as_str())
}

/// It has been built in full, so its config is the truth about it.
pub fn is_settled(record: &GuestRecord) -> bool {
    record.report.as_ref().is_some_and(|report| report.settled_revision > 0)
}

pub fn is_users_template(guest: &pb::Guest) -> bool {
    guest.template
        && !guest.container
        && guest.mark.as_ref().is_none_or(|mark| !mark.fleet.is_empty())
}

pub fn boot_disk(guest: &pb::Guest) -> Option<&pb::Disk> {
    guest.disks.iter().find(|disk| disk.key == guest.boot_disk)
}

/// Why work on it has stopped short, if it has.
pub fn setback(record: &GuestRecord) -> Option<String> {
    match record.verdict.as_ref().or(record.failure()) {
        // The coordinator gives up on a guest by cancelling it.
        Some(why) if record.verdict.is_some() => Some(format!("failed ({}): {why}", why.reason())),
        _ if record.goal == pb::Goal::Cancelled => Some("was cancelled".to_owned()),
        Some(failure) => Some(format!("failed ({})", failure.reason())),
        None => (record.state() == State::Failed).then(|| "failed".to_owned()),
    }
}

pub fn lost_its_marker(record: &GuestRecord) -> bool {
    record.failure().is_some_and(|failure| failure.reason() == pb::Reason::MarkerLost)
}

pub fn describe_guest(guest: &pb::Guest) -> String {
    let kind = match (guest.container, guest.template) {
        (true, _) => "container",
        (false, true) => "template",
        (false, false) => "VM",
    };
    let name = if guest.name.is_empty() { String::new() } else { format!(" ({})", guest.name) };
    format!("{kind} {}{name} on {}", guest.vmid, guest.node)
}

/// As commands take it: `FLEET/VM`.
pub fn target_of(record: &GuestRecord) -> String {
    match record.vm() {
        Some(vm) => format!("{}/{}", vm.fleet, record.name),
        None => record.name.to_string(),
    }
}

/// The inventories of the record's cluster.
pub fn of_cluster<'a>(
    record: &'a GuestRecord,
    inventories: &'a Inventories,
) -> impl Iterator<Item = &'a pb::Inventory> {
    inventories
        .iter()
        .filter(|(id, _)| id.cluster == record.cluster)
        .map(|(_, inventory)| inventory)
}
