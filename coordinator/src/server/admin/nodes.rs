//! `nodes`, and `node cordon`, `uncordon`, `revoke` and `remove`.

use std::collections::BTreeMap;

use drover_proto::pb::change_node_request::Change as NodeChange;
use drover_proto::pb::{ChangeNodeReply, ChangeNodeRequest};

use crate::plan;
use crate::server::agents;
use crate::server::auth::join_tokens;
use crate::server::prelude::*;
use crate::server::target::{self, full_name};
use crate::store::TokenScope;

fn is_on(record: &GuestRecord, node: &NodeId) -> bool {
    record.cluster == node.cluster && record.node() == node.name.as_str()
}

pub async fn list(coordinator: &Coordinator) -> pb::NodesReply {
    let inventories = agents::inventories(coordinator).await;
    let state = coordinator.lock();
    let clusters = state.records.guests_by_cluster();
    let describe = |node: &NodeRecord| {
        let link = state.links.get(&node.id);
        let guests = clusters.get(&node.id.cluster).map_or(&[][..], Vec::as_slice);
        let vms = guests.iter().filter(|record| record.vm().is_some() && is_on(record, &node.id));
        let mut inventory = inventories.get(&node.id).cloned();
        inventory.iter_mut().for_each(|it| it.guests.retain(|guest| guest.node == *node.id.name));
        pb::NodeStatus {
            cluster: node.id.cluster.to_string(),
            name: node.id.name.to_string(),
            connected: link.is_some(),
            cordoned: node.cordoned,
            revoked: node.is_revoked(),
            lost: node.lost,
            agent_version: link.map(|link| link.version.clone()).unwrap_or_default(),
            inventory,
            promised_memory_bytes: plan::promised_memory(&node.id, guests, &inventories).0,
            vms: vms.count().try_into().unwrap_or(u32::MAX),
        }
    };
    pb::NodesReply { nodes: state.records.nodes.values().map(describe).collect() }
}

pub fn change(coordinator: &Coordinator, request: &ChangeNodeRequest) -> Result<ChangeNodeReply> {
    coordinator.edit(|state| {
        let node = target::one_node(&state.records, &request.node)?;
        let (cluster, name) = (node.id.cluster.to_string(), node.id.name.to_string());
        let mut reply = ChangeNodeReply { cluster, node: name, forgotten_vms: 0 };
        match request.change() {
            NodeChange::Unspecified => {
                let message = "say whether to cordon, uncordon, revoke or remove it";
                return Err(Status::invalid_argument(message));
            }
            change @ (NodeChange::Cordon | NodeChange::Uncordon) => {
                let cordoned = change == NodeChange::Cordon;
                state.commit(vec![Change::PutNode(NodeRecord {
                    cordoned,
                    lost: node.lost && cordoned,
                    ..node
                })])?;
            }
            NodeChange::Revoke => {
                // Whoever has taken over the node may have found a token there.
                let mut changes = join_tokens::revoke(&state.records, |_| true);
                changes.push(Change::PutNode(node.revoked()));
                state.commit(changes)?;
            }
            NodeChange::Remove => reply.forgotten_vms = remove(state, &node.id, request.force)?,
        }
        Ok(reply)
    })
}

/// Gives the number of VMs whose records go with the node.
fn remove(state: &mut State, node: &NodeId, force: bool) -> Result<u32> {
    let is_there = |record: &&GuestRecord| is_on(record, node) || record.driver_id() == *node;
    let guests = || state.records.guests.values().filter(is_there);
    let vms: Vec<String> = guests().filter(|it| it.vm().is_some()).map(full_name).collect();
    if !vms.is_empty() && !force {
        let name = &node.name;
        let remedy = format!(
            "`drover node drain {name}` moves them, `drover node lost {name} --powered-off` recovers them if it is dead, and --force forgets them"
        );
        let message = format!("{node} still holds {}; {remedy}", target::list(vms.iter()));
        return Err(Status::invalid_argument(message));
    }
    let mut changes = Vec::from_iter(guests().map(|record| Change::DropGuest(record.uid.clone())));
    let mut fleets = BTreeMap::new();
    for (record, fleet) in
        guests().filter_map(|it| Some((it, state.records.fleets.get(it.fleet()?)?)))
    {
        fleets
            .entry(&fleet.name)
            .or_insert_with(|| fleet.clone())
            .forgotten
            .insert(record.uid.clone());
    }
    changes.extend(fleets.into_values().map(Change::PutFleet));
    changes.push(Change::DropNode(node.clone()));
    let its_cluster = TokenScope::Cluster(node.cluster.clone());
    changes.extend(join_tokens::revoke(&state.records, |token| token.reach == its_cluster));
    state.commit(changes)?;
    state.links.remove(node);
    Ok(vms.len().try_into().unwrap_or(u32::MAX))
}
