//! The service for upgrades and recovery.

use drover_proto::Version;
use drover_proto::pb::upkeep_server::Upkeep;
use tonic::{Request, Response};

use super::{Reply, Service};
use crate::server::agents::versions;
use crate::server::auth;
use crate::server::operations::recover;
use crate::server::prelude::*;

#[tonic::async_trait]
impl Upkeep for Service {
    async fn versions(&self, request: Request<pb::VersionsRequest>) -> Reply<pb::VersionsReply> {
        auth::reader(&request)?;
        let command = Version::of_peer(&request.get_ref().version);
        command.check("the command", Version::own()).map_err(|why| {
            tracing::warn!("an operator is refused: {why}");
            Status::failed_precondition(why)
        })?;
        let version = Version::own().told_to(command).to_string();
        let mut reply = pb::VersionsReply { version, agents: Vec::new() };
        if request.get_ref().agents {
            let state = self.0.lock();
            let nodes = state.records.nodes.keys();
            reply.agents.extend(nodes.filter_map(|node| versions::of_agent(&state, node)));
        }
        Ok(Response::new(reply))
    }

    async fn recover(&self, request: Request<pb::RecoverRequest>) -> Reply<pb::RecoverReply> {
        // A recovery also takes the bases, which all fleets share.
        let operator = auth::admin(&request)?;
        recover::recover(&self.0, &operator, request.get_ref()).await.map(Response::new)
    }
}
