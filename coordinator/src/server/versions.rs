//! Turns away agents of a release that cannot work with this one, and remembers why.

use std::collections::BTreeMap;

use drover_proto::{NodeId, Version, pb};
use tonic::Status;

use super::hub::{Hub, State};

/// The version of each agent that was turned away when it last called.
pub type Refused = BTreeMap<NodeId, Version>;

const AGENT: &str = "its agent";

pub fn admit(state: &mut State, node: &NodeId, version: &str) -> Result<(), Status> {
    let version = Version::of_peer(version);
    let Err(why) = version.check(AGENT, Version::own()) else {
        state.refused.remove(node);
        return Ok(());
    };
    // It calls again every few seconds.
    if state.refused.insert(node.clone(), version) != Some(version) {
        tracing::error!("{node} is refused: {why}");
    }
    Err(Status::failed_precondition(why))
}

/// Unset for a node that is silent.
pub fn of_agent(state: &State, node: &NodeId) -> Option<pb::AgentVersion> {
    let linked = state.links.get(node).map(|link| Version::of_peer(&link.version));
    let version = linked.or(state.refused.get(node).copied())?;
    Some(pb::AgentVersion {
        cluster: node.cluster.to_string(),
        node: node.name.to_string(),
        version: version.to_string(),
        remark: version.remark(AGENT, Version::own()).unwrap_or_default(),
        refused: linked.is_none(),
    })
}

pub fn exchange(hub: &Hub, request: &pb::VersionsRequest) -> Result<pb::VersionsReply, Status> {
    let command = Version::of_peer(&request.version);
    command.check("the command", Version::own()).map_err(|why| {
        tracing::warn!("an operator is refused: {why}");
        Status::failed_precondition(why)
    })?;
    let version = Version::own().told_to(command).to_string();
    let mut reply = pb::VersionsReply { version, agents: Vec::new() };
    if request.agents {
        let state = hub.state();
        reply.agents.extend(state.records.nodes.keys().filter_map(|node| of_agent(&state, node)));
    }
    Ok(reply)
}
