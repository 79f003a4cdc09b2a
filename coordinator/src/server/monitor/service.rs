//! The calls behind `drover ui` that the other commands have no use for.

use drover_proto::pb::monitor_server::Monitor;
use drover_proto::{now_ms, pb};
use tonic::{Request, Response, Status};

use super::timelines;
use crate::server::{Service, auth};

#[tonic::async_trait]
impl Monitor for Service {
    async fn pulse(
        &self,
        request: Request<pb::PulseRequest>,
    ) -> Result<Response<pb::PulseReply>, Status> {
        let scope = auth::reader(&request)?.scope;
        let state = self.0.state();
        let nodes = state.records.nodes.values().map(|node| pb::Presence {
            cluster: node.id.cluster.to_string(),
            name: node.id.name.to_string(),
            connected: state.links.contains_key(&node.id),
            cordoned: node.cordoned,
        });
        let fleets = state.records.fleets.values().filter(|fleet| scope.covers(&fleet.name));
        let commanded_ms = fleets.map(|fleet| fleet.since_ms).max().unwrap_or_default();
        Ok(Response::new(pb::PulseReply { nodes: nodes.collect(), commanded_ms }))
    }

    async fn timelines(
        &self,
        request: Request<pb::TimelinesRequest>,
    ) -> Result<Response<pb::TimelinesReply>, Status> {
        let scope = auth::reader(&request)?.scope;
        let timelines = tokio::task::block_in_place(|| {
            let state = self.0.state();
            let guests = state.records.guests.values();
            let seen =
                guests.filter(|record| record.vm().is_some_and(|vm| scope.covers(&vm.fleet)));
            timelines::gather(seen, request.get_ref(), now_ms())
        });
        Ok(Response::new(pb::TimelinesReply { timelines }))
    }
}
