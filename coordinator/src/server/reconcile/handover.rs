//! A disconnected node cannot report that a guest has left it, as when HA recovers the guest.
//! So the node that now has the guest becomes its driver.

use std::collections::BTreeMap;

use crate::server::prelude::*;
use crate::server::state::AgentLink;

pub fn changes(records: &Records, links: &BTreeMap<NodeId, AgentLink>) -> Vec<Change> {
    let mut changes = Vec::new();
    for (node, link) in links {
        for record in link.sightings.iter().filter_map(|uid| records.guest(uid)) {
            if record.cluster == node.cluster && !links.contains_key(&record.driver_id()) {
                changes.push(Change::log(&record.uid, format!("found on {}", node.name)));
                changes.push(GuestRecord { driver: node.name.clone(), ..record.clone() }.into());
            }
        }
    }
    changes
}
