//! The services that the `drover` command calls. Every method passes the caller's scope on, or filters its reply by it.

use drover_proto::Version;
use drover_proto::pb::monitor_server::Monitor;
use drover_proto::pb::moves_server::Moves;
use drover_proto::pb::operators_server::Operators;
use drover_proto::pb::scaling_server::Scaling;
use drover_proto::pb::upkeep_server::Upkeep;
use futures_util::stream::{BoxStream, StreamExt};
use tonic::{Request, Response, Streaming};

use super::{Reply, Service};
use crate::server::admin::{doctor, images, nodes};
use crate::server::auth::{join_tokens, scope_filter};
use crate::server::images::fetch;
use crate::server::operations::{apply, history, moves, recover, run_verb, scale};
use crate::server::prelude::*;
use crate::server::target::{Target, visible};
use crate::server::{agents, auth, status, timeline};

#[tonic::async_trait]
impl Operators for Service {
    type WatchStream = BoxStream<'static, Result<pb::StatusReply>>;

    async fn plan(&self, request: Request<pb::FleetSource>) -> Reply<pb::PlanReply> {
        let caller = auth::reader(&request)?;
        scope_filter::check_file(&self.0, &caller, request.get_ref())?;
        Ok(Response::new(apply::plan(&self.0, &caller, request.get_ref()).await?))
    }

    async fn apply(&self, request: Request<pb::ApplyRequest>) -> Reply<pb::ApplyReply> {
        let (caller, mut request) = (auth::operator(&request)?, request.into_inner());
        scope_filter::check_file(&self.0, &caller, request.source.get_or_insert_default())?;
        Ok(Response::new(apply::apply(&self.0, &caller, request).await?))
    }

    async fn upload(&self, request: Request<Streaming<pb::UploadChunk>>) -> Reply<pb::UploadReply> {
        auth::operator(&request)?;
        fetch::receive_from_operator(&self.0, request.into_inner()).await.map(Response::new)
    }

    async fn status(&self, request: Request<pb::Target>) -> Reply<pb::StatusReply> {
        let scope = auth::reader(&request)?.scope;
        let target = Target::loose(&self.0.read().records, &scope, &request.get_ref().path)?;
        Ok(Response::new(status::snapshot(&self.0, &target)))
    }

    async fn watch(&self, request: Request<pb::Target>) -> Reply<Self::WatchStream> {
        let scope = auth::reader(&request)?.scope;
        let target = Target::loose(&self.0.read().records, &scope, &request.get_ref().path)?;
        Ok(Response::new(status::watch(self.0.clone(), target).boxed()))
    }

    async fn act(&self, request: Request<pb::ActRequest>) -> Reply<pb::ActReply> {
        let caller = auth::operator(&request)?;
        run_verb::run(&self.0, caller, request.into_inner()).await.map(Response::new)
    }

    async fn logs(&self, request: Request<pb::Target>) -> Reply<pb::LogsReply> {
        let scope = auth::reader(&request)?.scope;
        status::logs(&self.0, &scope, &request.get_ref().path).await.map(Response::new)
    }

    async fn explain(&self, request: Request<pb::Target>) -> Reply<pb::ExplainReply> {
        let scope = auth::reader(&request)?.scope;
        status::explain(&self.0, &scope, &request.get_ref().path).map(Response::new)
    }

    async fn nodes(&self, request: Request<pb::NodesRequest>) -> Reply<pb::NodesReply> {
        let scope = auth::reader(&request)?.scope;
        let mut reply = nodes::list(&self.0).await;
        scope_filter::nodes(&self.0, &scope, &mut reply);
        Ok(Response::new(reply))
    }

    async fn change_node(
        &self,
        request: Request<pb::ChangeNodeRequest>,
    ) -> Reply<pb::ChangeNodeReply> {
        auth::admin(&request)?;
        let reply = nodes::change(&self.0, request.get_ref())?;
        auth::disconnect_revoked(&request);
        Ok(Response::new(reply))
    }

    async fn images(&self, request: Request<pb::ImagesRequest>) -> Reply<pb::ImagesReply> {
        let scope = auth::reader(&request)?.scope;
        let mut reply = images::list(&self.0).await;
        scope_filter::images(&self.0, &scope, &mut reply);
        Ok(Response::new(reply))
    }

    async fn prune_images(&self, request: Request<pb::PruneRequest>) -> Reply<pb::ImagesReply> {
        auth::admin(&request)?;
        images::prune(&self.0, request.get_ref()).await.map(Response::new)
    }

    async fn update_images(
        &self,
        request: Request<pb::UpdateImagesRequest>,
    ) -> Reply<pb::UpdateImagesReply> {
        auth::admin(&request)?;
        images::update(&self.0, request.get_ref()).map(Response::new)
    }

    async fn doctor(&self, request: Request<pb::DoctorRequest>) -> Reply<pb::DoctorReply> {
        let (scope, fix) = (auth::reader(&request)?.scope, request.get_ref().fix);
        if fix {
            auth::admin(&request)?;
        }
        let mut reply = doctor::run(&self.0, fix).await?;
        scope_filter::findings(&scope, &mut reply);
        Ok(Response::new(reply))
    }

    async fn history(&self, request: Request<pb::HistoryRequest>) -> Reply<pb::HistoryReply> {
        let scope = auth::reader(&request)?.scope;
        history::list(&self.0, &scope, request.get_ref()).map(Response::new)
    }

    async fn token(&self, request: Request<pb::TokenRequest>) -> Reply<pb::TokenReply> {
        auth::admin(&request)?;
        join_tokens::issue(&self.0, request.into_inner()).map(Response::new)
    }
}

#[tonic::async_trait]
impl Moves for Service {
    async fn r#move(&self, request: Request<pb::MoveRequest>) -> Reply<pb::MoveReply> {
        let caller = if request.get_ref().dry_run {
            auth::reader(&request)?
        } else {
            auth::operator(&request)?
        };
        // The other commands name, and move, the VMs of every fleet.
        if !matches!(request.get_ref().command, Some(pb::move_request::Command::Vms(_))) {
            caller.expect_all_fleets()?;
        }
        moves::run(&self.0, &caller, request.into_inner()).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl Scaling for Service {
    async fn scale(&self, request: Request<pb::ScaleRequest>) -> Reply<pb::ScaleReply> {
        let only_looks = request.get_ref().dry_run || request.get_ref().size.is_none();
        let caller = if only_looks { auth::reader(&request)? } else { auth::operator(&request)? };
        scale::run(&self.0, &caller, request.get_ref()).await.map(Response::new)
    }
}

/// The calls behind `drover ui` that the other commands have no use for.
#[tonic::async_trait]
impl Monitor for Service {
    async fn pulse(&self, request: Request<pb::PulseRequest>) -> Reply<pb::PulseReply> {
        let scope = auth::reader(&request)?.scope;
        let state = self.0.read();
        let nodes = state.records.nodes.values().map(|node| pb::Presence {
            cluster: node.id.cluster.to_string(),
            name: node.id.name.to_string(),
            connected: state.is_connected(&node.id),
            cordoned: node.cordoned,
            lost: node.lost,
            revoked: node.is_revoked(),
        });
        let fleets = state.records.fleets.values().filter(|fleet| scope.covers(&fleet.name));
        let commanded_ms = fleets.map(|fleet| fleet.since_ms).max().unwrap_or_default();
        Ok(Response::new(pb::PulseReply { nodes: nodes.collect(), commanded_ms }))
    }

    async fn timelines(&self, request: Request<pb::TimelinesRequest>) -> Reply<pb::TimelinesReply> {
        let scope = auth::reader(&request)?.scope;
        let timelines = tokio::task::block_in_place(|| {
            let state = self.0.read();
            timeline::summarise(visible(&state.records, &scope), request.get_ref(), now_ms())
        });
        Ok(Response::new(pb::TimelinesReply { timelines }))
    }

    async fn quotas(&self, request: Request<pb::QuotasRequest>) -> Reply<pb::QuotasReply> {
        let caller = auth::reader(&request)?;
        let quotas =
            tokio::task::block_in_place(|| status::quotas(&self.0.read().records, &caller));
        Ok(Response::new(pb::QuotasReply { quotas }))
    }
}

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
            reply.agents.extend(nodes.filter_map(|node| agents::version_of(&state, node)));
        }
        Ok(Response::new(reply))
    }

    async fn recover(&self, request: Request<pb::RecoverRequest>) -> Reply<pb::RecoverReply> {
        // A recovery also takes the bases, which all fleets share.
        let operator = auth::admin(&request)?;
        recover::recover(&self.0, &operator, request.get_ref()).await.map(Response::new)
    }
}
