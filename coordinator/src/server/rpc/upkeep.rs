//! The service for upgrades and recovery.

use drover_proto::pb;
use drover_proto::pb::upkeep_server::Upkeep;
use tonic::{Request, Response};

use super::{Reply, Service};
use crate::server::agents::versions;
use crate::server::auth;
use crate::server::operations::recover;

#[tonic::async_trait]
impl Upkeep for Service {
    async fn versions(&self, request: Request<pb::VersionsRequest>) -> Reply<pb::VersionsReply> {
        auth::reader(&request)?;
        versions::exchange(&self.0, request.get_ref()).map(Response::new)
    }

    async fn recover(&self, request: Request<pb::RecoverRequest>) -> Reply<pb::RecoverReply> {
        // A recovery also takes the bases, which all fleets share.
        let operator = auth::admin(&request)?;

        recover::recover(&self.0, &operator, request.get_ref()).await.map(Response::new)
    }
}
