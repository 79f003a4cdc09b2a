//! The calls behind `drover ui` that the other commands have no use for.

use drover_proto::pb::monitor_server::Monitor;
use drover_proto::{now_ms, pb};
use tonic::{Request, Response};

use super::{Reply, Service};
use crate::server::target::visible;
use crate::server::{auth, timeline};

#[tonic::async_trait]
impl Monitor for Service {
    async fn pulse(&self, request: Request<pb::PulseRequest>) -> Reply<pb::PulseReply> {
        let scope = auth::reader(&request)?.scope;
        let state = self.0.lock();
        let nodes = state.records.nodes.values().map(|node| pb::Presence {
            cluster: node.id.cluster.to_string(),
            name: node.id.name.to_string(),
            connected: state.is_connected(&node.id),
            cordoned: node.cordoned,
        });
        let fleets = state.records.fleets.values().filter(|fleet| scope.covers(&fleet.name));
        let commanded_ms = fleets.map(|fleet| fleet.since_ms).max().unwrap_or_default();
        Ok(Response::new(pb::PulseReply { nodes: nodes.collect(), commanded_ms }))
    }

    async fn timelines(&self, request: Request<pb::TimelinesRequest>) -> Reply<pb::TimelinesReply> {
        let scope = auth::reader(&request)?.scope;
        let timelines = tokio::task::block_in_place(|| {
            let state = self.0.lock();
            timeline::summarise(visible(&state.records, &scope), request.get_ref(), now_ms())
        });
        Ok(Response::new(pb::TimelinesReply { timelines }))
    }
}
