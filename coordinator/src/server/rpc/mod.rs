//! The gRPC services. Every method checks the caller's role before anything else.

mod access;
mod agents;
mod certificates;
pub mod leadership;
mod operators;

use std::sync::Arc;

use drover_proto::MAX_MESSAGE_BYTES;
use drover_proto::pb::access_server::AccessServer;
use drover_proto::pb::agents_server::AgentsServer;
use drover_proto::pb::enrolment_server::EnrolmentServer;
use drover_proto::pb::monitor_server::MonitorServer;
use drover_proto::pb::moves_server::MovesServer;
use drover_proto::pb::operators_server::OperatorsServer;
use drover_proto::pb::renewal_server::RenewalServer;
use drover_proto::pb::scaling_server::ScalingServer;
use drover_proto::pb::upkeep_server::UpkeepServer;
use tonic::service::Routes;

use super::state::Coordinator;

/// What the leader's services are implemented on.
struct Service(Arc<Coordinator>);

type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

/// The services that only the leader offers.
pub fn leader_routes(coordinator: &Arc<Coordinator>) -> Routes {
    let service = || Service(coordinator.clone());
    Routes::new(AccessServer::new(service()))
        .add_service(RenewalServer::new(service()))
        .add_service(MonitorServer::new(service()))
        .add_service(MovesServer::new(service()))
        .add_service(ScalingServer::new(service()))
        .add_service(EnrolmentServer::new(service()))
        .add_service(UpkeepServer::new(service()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(AgentsServer::new(service()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(OperatorsServer::new(service()).max_decoding_message_size(MAX_MESSAGE_BYTES))
}
