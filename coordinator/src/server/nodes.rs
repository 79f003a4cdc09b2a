//! `nodes`, and `node cordon`, `uncordon`, `revoke` and `remove`.

use drover_proto::pb::change_node_request::Change as Asked;
use drover_proto::{NodeId, pb};
use tonic::Status;

use super::enrolment;
use super::hub::Hub;
use super::target::list;
use crate::plan;
use crate::store::{Change, GuestRecord, NodeRecord, Records, TokenScope};

fn is_on(record: &GuestRecord, node: &NodeId) -> bool {
    record.cluster == node.cluster && record.node() == node.name.as_str()
}

pub async fn nodes(hub: &Hub) -> pb::NodesReply {
    let inventories = hub.survey(None).await;
    let state = hub.state();
    let clusters = state.records.guests_by_cluster();
    let describe = |node: &NodeRecord| {
        let link = state.links.get(&node.id);
        let guests = clusters.get(&node.id.cluster).map_or(&[][..], Vec::as_slice);
        let vms = guests.iter().filter(|record| record.vm().is_some() && is_on(record, &node.id));
        let mut inventory = inventories.get(&node.id).cloned();
        inventory
            .iter_mut()
            .for_each(|inventory| inventory.guests.retain(|guest| guest.node == *node.id.name));
        pb::NodeStatus {
            cluster: node.id.cluster.to_string(),
            name: node.id.name.to_string(),
            connected: link.is_some(),
            cordoned: node.cordoned,
            revoked: node.is_revoked(),
            agent_version: link.map(|link| link.version.clone()).unwrap_or_default(),
            inventory,
            promised_memory_bytes: plan::promised_memory(&node.id, guests, &inventories).0,
            vms: vms.count().try_into().unwrap_or(u32::MAX),
        }
    };
    pb::NodesReply { nodes: state.records.nodes.values().map(describe).collect() }
}

fn find(records: &Records, name: &str) -> Result<NodeRecord, Status> {
    let named: Vec<&NodeRecord> = records
        .nodes
        .values()
        .filter(|node| *node.id.name == *name || node.id.to_string() == name)
        .collect();
    match named[..] {
        [node] => Ok(node.clone()),
        [] => Err(Status::not_found(format!(
            "no node `{name}` has joined; `drover nodes` lists those that have"
        ))),
        _ => Err(Status::invalid_argument(format!(
            "`{name}` could be {}; name one of those",
            list(named.iter().map(|node| node.id.to_string()))
        ))),
    }
}

pub fn change(hub: &Hub, request: &pb::ChangeNodeRequest) -> Result<pb::ChangeNodeReply, Status> {
    hub.change(|state| {
        let node = find(&state.records, &request.node)?;
        let mut reply = pb::ChangeNodeReply {
            cluster: node.id.cluster.to_string(),
            node: node.id.name.to_string(),
            forgotten_vms: 0,
        };
        match request.change() {
            Asked::Unspecified => {
                return Err(Status::invalid_argument(
                    "say whether to cordon, uncordon, revoke or remove it",
                ));
            }
            asked @ (Asked::Cordon | Asked::Uncordon) => {
                state.commit(vec![Change::PutNode(NodeRecord {
                    cordoned: asked == Asked::Cordon,
                    ..node
                })])?
            }
            Asked::Revoke => {
                // Whoever has taken over the node may have found a token there.
                let mut changes = enrolment::void(&state.records, |_| true);
                changes.push(Change::PutNode(node.revoked()));
                state.commit(changes)?;
            }
            Asked::Remove => {
                let there =
                    || {
                        state.records.guests.values().filter(|record| {
                            is_on(record, &node.id) || record.driver_id() == node.id
                        })
                    };
                let vms: Vec<String> = there()
                    .filter_map(|record| Some(format!("{}/{}", record.vm()?.fleet, record.name)))
                    .collect();
                if !vms.is_empty() && !request.force {
                    let remedy = "migrate or destroy them first, or pass --force to forget them";
                    return Err(Status::invalid_argument(format!(
                        "{} still holds {}; {remedy}",
                        node.id,
                        list(vms.into_iter())
                    )));
                }
                reply.forgotten_vms = vms.len().try_into().unwrap_or(u32::MAX);
                let changes = there()
                    .map(|record| Change::DropGuest(record.uid.clone()))
                    .chain([Change::DropNode(node.id.clone())])
                    .chain(enrolment::void(&state.records, |token| {
                        token.reach == TokenScope::Cluster(node.id.cluster.clone())
                    }))
                    .collect();
                state.commit(changes)?;
                state.links.remove(&node.id);
            }
        }
        Ok(reply)
    })
}
