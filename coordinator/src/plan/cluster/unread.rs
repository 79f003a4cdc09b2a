//! Guests whose configs no node could read. They may use any volume or address.

use std::collections::{BTreeMap, HashSet};

use drover_proto::{ClusterName, pb};

use crate::plan::model::{Inventories, list};

pub enum UnreadGuests<'a> {
    /// No node with quorum gave an inventory, so not even the list of guests is known.
    Cluster(&'a ClusterName),
    /// The node of each guest that is in the cluster's list and that no node with quorum described.
    Guests(BTreeMap<u32, &'a str>),
}

impl<'a> UnreadGuests<'a> {
    pub fn of(cluster: &'a ClusterName, inventories: &'a Inventories) -> Self {
        // A node without quorum has the cluster's files only as they once were.
        let current: Vec<&pb::Inventory> = inventories
            .iter()
            .filter(|(node, inventory)| node.cluster == *cluster && inventory.quorate)
            .map(|(_, inventory)| inventory)
            .collect();
        let Some(listed) = current.iter().map(|it| &it.vmids).max_by_key(|vmids| vmids.len())
        else {
            return Self::Cluster(cluster);
        };
        let described: HashSet<u32> =
            current.iter().flat_map(|it| &it.guests).map(|guest| guest.vmid).collect();
        let unread = listed.iter().filter(|(vmid, _)| !described.contains(vmid));
        Self::Guests(unread.map(|(vmid, node)| (*vmid, node.as_str())).collect())
    }

    pub fn includes(&self, vmid: u32) -> bool {
        match self {
            Self::Cluster(_) => true,
            Self::Guests(guests) => guests.contains_key(&vmid),
        }
    }

    /// Names the guests whose VMID and node satisfy `matters`. `None` when there are none.
    pub fn describe(&self, matters: impl Fn(u32, &str) -> bool) -> Option<String> {
        let guests = match self {
            Self::Cluster(name) => return Some(format!("the guests of cluster {name}")),
            Self::Guests(guests) => guests,
        };
        let mut by_node: BTreeMap<&str, Vec<u32>> = BTreeMap::new();
        for (vmid, node) in guests.iter().filter(|(vmid, node)| matters(**vmid, node)) {
            by_node.entry(node).or_default().push(*vmid);
        }
        let words = by_node.iter().map(|(node, vmids)| {
            format!("guest{} {} on {node}", if vmids.len() == 1 { "" } else { "s" }, list(vmids))
        });
        (!by_node.is_empty()).then(|| list(words))
    }

    /// Names the guests that can reach a storage of this node.
    pub fn with_access_to(&self, storage: &pb::Storage, node: &str) -> Option<String> {
        self.describe(|_, home| storage.shared || home == node)
    }
}
