//! Refuses agents of a release that cannot work with this one, and remembers why.

use drover_proto::Version;

use crate::server::prelude::*;

const AGENT: &str = "its agent";

pub fn admit(state: &mut State, node: &NodeId, version: &str) -> Result<()> {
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
pub fn of_agent(state: &State, node: &NodeId) -> Option<pb::AgentVersion> {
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
