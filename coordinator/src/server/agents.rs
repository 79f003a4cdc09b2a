//! Asks the connected agents for inventories and other answers, and checks their releases.

use std::collections::HashSet;
use std::time::Duration;

use drover_proto::Version;
use drover_proto::pb::{Inventory, Survey, answer, query};
use futures_util::future::join_all;

use crate::plan::Unseen;
use crate::server::prelude::*;

/// How long an agent is given once it has let a query time out.
const OVERDUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("its agent is not connected")]
    Disconnected,
    #[error("{0}")]
    Failed(String),
}

type Answer = Result<answer::Body, QueryError>;

/// Waits for as long as the agent stays connected.
pub async fn ask_untimed(coordinator: &Coordinator, node: &NodeId, body: query::Body) -> Answer {
    let sent = coordinator.lock().links.get_mut(node).map(|link| link.send_query(body));
    let unread = || QueryError::Failed("its agent has stopped reading".to_owned());
    let answer = sent.ok_or(QueryError::Disconnected)?.ok_or_else(unread)?;
    match answer.await.map_err(|_| QueryError::Disconnected)? {
        answer::Body::Error(error) => Err(QueryError::Failed(error)),
        body => Ok(body),
    }
}

/// An agent that does not answer is waited for in full only once, so that it does not hold up every plan.
pub async fn ask(coordinator: &Coordinator, node: &NodeId, body: query::Body) -> Answer {
    let link = coordinator.read().links.get(node).map(|link| (link.serial, link.overdue));
    let (serial, overdue) = link.ok_or(QueryError::Disconnected)?;
    let full = Duration::from_secs(coordinator.settings.answer_seconds.get().into());
    let limit = if overdue { OVERDUE_TIMEOUT } else { full };
    let asked = ask_untimed(coordinator, node, body);
    if let Ok(answer) = tokio::time::timeout(limit, asked).await {
        return answer;
    }
    if overdue {
        return Err(QueryError::Failed("its agent still does not answer".to_owned()));
    }
    if let Some(link) = coordinator.lock().links.get_mut(node).filter(|it| it.serial == serial) {
        link.overdue = true;
    }
    Err(QueryError::Failed(format!("its agent did not answer in {} s", limit.as_secs())))
}

/// How often a cluster is asked again for guests that its first answers left out.
const MAX_FOLLOW_UPS: usize = 2;

pub async fn inventories(coordinator: &Coordinator) -> Inventories {
    inventories_where(coordinator, |_| true, &[]).await
}

/// Of the clusters that pass the test. Each also says which of `options` its node's `qm` refuses.
pub async fn inventories_where(
    coordinator: &Coordinator,
    is_wanted: impl Fn(&ClusterName) -> bool,
    options: &[pb::QmOption],
) -> Inventories {
    let nodes: Vec<NodeId> =
        coordinator.read().links.keys().filter(|node| is_wanted(&node.cluster)).cloned().collect();
    let clusters = nodes.chunk_by(|a, b| a.cluster == b.cluster);
    let answers = join_all(clusters.map(|nodes| of_cluster(coordinator, nodes, options))).await;
    answers.into_iter().flatten().collect()
}

async fn of_cluster(
    coordinator: &Coordinator,
    nodes: &[NodeId],
    options: &[pb::QmOption],
) -> Inventories {
    let answers = nodes.iter().enumerate().map(|(position, node)| async move {
        // The first node also describes the guests of nodes without an agent.
        let covered = nodes.iter().filter(|_| position == 0).map(|node| node.name.to_string());
        let request = Survey {
            covered_nodes: covered.collect(),
            other_nodes: position == 0,
            options: options.to_vec(),
        };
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
        let request =
            Survey { covered_nodes: Vec::new(), other_nodes: true, options: options.to_vec() };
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

const AGENT: &str = "its agent";

/// Refuses an agent whose release cannot work with this one, and remembers that.
pub fn check_version(state: &mut State, node: &NodeId, version: &str) -> Result<()> {
    let version = Version::of_peer(version);
    let Err(why) = version.check(AGENT, Version::own()) else {
        state.refused_agents.remove(node);
        return Ok(());
    };
    // Logged once, since the agent calls again every few seconds.
    if state.refused_agents.insert(node.clone(), version) != Some(version) {
        tracing::error!("{node} is refused: {why}");
    }
    Err(Status::failed_precondition(why))
}

/// Unset for a disconnected node, unless its agent was refused.
pub fn version_of(state: &State, node: &NodeId) -> Option<pb::AgentVersion> {
    let linked = state.links.get(node).map(|link| Version::of_peer(&link.version));
    let version = linked.or(state.refused_agents.get(node).copied())?;
    Some(pb::AgentVersion {
        cluster: node.cluster.to_string(),
        node: node.name.to_string(),
        version: version.to_string(),
        remark: version.remark(AGENT, Version::own()).unwrap_or_default(),
        refused: linked.is_none(),
    })
}
