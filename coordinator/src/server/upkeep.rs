//! The service for upgrades and recovery. Every method names the role it needs before anything else.

use drover_proto::pb;
use drover_proto::pb::upkeep_server::Upkeep;
use tonic::{Request, Response, Status};

use super::{Service, auth, recover, versions};
use crate::fleet;

#[tonic::async_trait]
impl Upkeep for Service {
    async fn versions(
        &self,
        request: Request<pb::VersionsRequest>,
    ) -> Result<Response<pb::VersionsReply>, Status> {
        auth::reader(&request)?;
        versions::exchange(&self.0, request.get_ref()).map(Response::new)
    }

    async fn recover(
        &self,
        request: Request<pb::RecoverRequest>,
    ) -> Result<Response<pb::RecoverReply>, Status> {
        // It also takes the bases, which all fleets share.
        let operator = auth::admin(&request)?;
        let source = request.get_ref().source.clone().unwrap_or_default();
        let parsed = tokio::task::block_in_place(|| fleet::parse(&source));
        recover::recover(&self.0, &operator, parsed, request.get_ref()).await.map(Response::new)
    }
}
