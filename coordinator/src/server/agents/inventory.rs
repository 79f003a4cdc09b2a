//! Fresh inventories of all connected nodes.

use std::collections::HashSet;

use drover_proto::pb::{Inventory, Survey, answer, query};
use futures_util::future::join_all;

use super::ask;
use crate::plan::Unseen;
use crate::server::prelude::*;

/// How often a cluster is asked again for guests that its first answers left out.
const MAX_FOLLOW_UPS: usize = 2;

pub async fn inventories(coordinator: &Coordinator) -> Inventories {
    let nodes: Vec<NodeId> = coordinator.read().links.keys().cloned().collect();
    let clusters = nodes.chunk_by(|a, b| a.cluster == b.cluster);
    let answers = join_all(clusters.map(|nodes| of_cluster(coordinator, nodes))).await;
    answers.into_iter().flatten().collect()
}

async fn of_cluster(coordinator: &Coordinator, nodes: &[NodeId]) -> Inventories {
    let answers = nodes.iter().enumerate().map(|(position, node)| async move {
        // The first node also describes the guests of nodes without an agent.
        let covered = nodes.iter().filter(|_| position == 0).map(|node| node.name.to_string());
        let request = Survey { covered_nodes: covered.collect(), other_nodes: position == 0 };
        Some((node.clone(), of_node(coordinator, node, request).await?))
    });
    let mut inventories: Inventories = join_all(answers).await.into_iter().flatten().collect();

    // A node may have given no answer or have no quorum, and a guest may have come or moved
    // between two answers. Any node with quorum can read every config.
    let quorate = inventories.iter().filter(|(_, inventory)| inventory.quorate);
    let witnesses: Vec<NodeId> = quorate.map(|(node, _)| node.clone()).collect();
    for witness in witnesses.iter().cycle().take(MAX_FOLLOW_UPS) {
        if Unseen::of(&witness.cluster, &inventories).describe(|_, _| true).is_none() {
            break;
        }
        let request = Survey { covered_nodes: Vec::new(), other_nodes: true };
        if let Some(whole) = of_node(coordinator, witness, request).await.filter(|it| it.quorate) {
            fill_in(&mut inventories, witness, whole);
        }
    }
    inventories
}

async fn of_node(coordinator: &Coordinator, node: &NodeId, request: Survey) -> Option<Inventory> {
    let why = match ask(coordinator, node, query::Body::Survey(request)).await {
        Ok(answer::Body::Inventory(inventory)) => return Some(inventory),
        Ok(_) => "its agent answered with something else".to_owned(),
        Err(error) => error.to_string(),
    };
    tracing::warn!("no inventory from {node}: {why}");
    coordinator.lock().links.get_mut(node)?.inventory_error = Some(why);
    None
}

/// Takes from a later inventory of the whole cluster its list of VMIDs, and the guests that the others lack.
fn fill_in(inventories: &mut Inventories, witness: &NodeId, mut whole: Inventory) {
    inventories.remove(witness);
    let current = inventories.values().filter(|inventory| inventory.quorate);
    let described: HashSet<u32> = current.flat_map(|it| &it.guests).map(|it| it.vmid).collect();
    whole.guests.retain(|guest| guest.node == *witness.name || !described.contains(&guest.vmid));
    for earlier in inventories.values_mut() {
        earlier.vmids.retain(|vmid, _| whole.vmids.contains_key(vmid) || described.contains(vmid));
    }
    inventories.insert(witness.clone(), whole);
}
