//! The service that the `drover` command calls. Every method names the role it needs before anything
//! else, and hands on the caller's scope or keeps the answer within it.

use drover_proto::pb;
use drover_proto::pb::operators_server::Operators;
use futures_util::stream::{BoxStream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::target::Target;
use super::{
    Service, act, apply, auth, catalog, doctor, enrolment, history, inquire, limited, nodes,
    status, supply,
};

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Operators for Service {
    type WatchStream = BoxStream<'static, Result<pb::StatusReply, Status>>;

    async fn plan(&self, request: Request<pb::FleetSource>) -> Reply<pb::PlanReply> {
        let caller = auth::reader(&request)?;
        limited::check_file(&self.0, &caller, request.get_ref())?;
        let mut reply = apply::plan(&self.0, request.get_ref()).await?;
        limited::plan(&self.0, &caller.scope, &mut reply);
        Ok(Response::new(reply))
    }

    async fn apply(&self, request: Request<pb::ApplyRequest>) -> Reply<pb::ApplyReply> {
        let (caller, mut request) = (auth::operator(&request)?, request.into_inner());
        limited::check_file(&self.0, &caller, request.source.get_or_insert_default())?;
        let mut reply = apply::apply(&self.0, caller.name, request).await?;
        reply.plan.iter_mut().for_each(|plan| limited::plan(&self.0, &caller.scope, plan));
        Ok(Response::new(reply))
    }

    async fn upload(&self, request: Request<Streaming<pb::UploadChunk>>) -> Reply<pb::UploadReply> {
        auth::operator(&request)?;
        supply::take_file(&self.0, request.into_inner()).await.map(Response::new)
    }

    async fn status(&self, request: Request<pb::Target>) -> Reply<pb::StatusReply> {
        let scope = auth::reader(&request)?.scope;
        let target = Target::loose(&self.0.look().records, &scope, &request.get_ref().path)?;
        Ok(Response::new(status::snapshot(&self.0, &target)))
    }

    async fn watch(&self, request: Request<pb::Target>) -> Reply<Self::WatchStream> {
        let scope = auth::reader(&request)?.scope;
        let target = Target::loose(&self.0.look().records, &scope, &request.get_ref().path)?;
        Ok(Response::new(status::watch(self.0.clone(), target).boxed()))
    }

    async fn act(&self, request: Request<pb::ActRequest>) -> Reply<pb::ActReply> {
        let caller = auth::operator(&request)?;
        act::act(&self.0, caller.name, &caller.scope, request.into_inner()).await.map(Response::new)
    }

    async fn logs(&self, request: Request<pb::Target>) -> Reply<pb::LogsReply> {
        let scope = auth::reader(&request)?.scope;
        inquire::logs(&self.0, &scope, &request.get_ref().path).await.map(Response::new)
    }

    async fn explain(&self, request: Request<pb::Target>) -> Reply<pb::ExplainReply> {
        let scope = auth::reader(&request)?.scope;
        inquire::explain(&self.0, &scope, &request.get_ref().path).map(Response::new)
    }

    async fn nodes(&self, request: Request<pb::NodesRequest>) -> Reply<pb::NodesReply> {
        let scope = auth::reader(&request)?.scope;
        let mut reply = nodes::nodes(&self.0).await;
        limited::nodes(&self.0, &scope, &mut reply);
        Ok(Response::new(reply))
    }

    async fn change_node(
        &self,
        request: Request<pb::ChangeNodeRequest>,
    ) -> Reply<pb::ChangeNodeReply> {
        auth::admin(&request)?;
        let reply = nodes::change(&self.0, request.get_ref())?;
        auth::cut_revoked(&request);
        Ok(Response::new(reply))
    }

    async fn images(&self, request: Request<pb::ImagesRequest>) -> Reply<pb::ImagesReply> {
        let scope = auth::reader(&request)?.scope;
        let mut reply = catalog::list(&self.0).await;
        limited::images(&self.0, &scope, &mut reply);
        Ok(Response::new(reply))
    }

    async fn prune_images(&self, request: Request<pb::PruneRequest>) -> Reply<pb::ImagesReply> {
        auth::admin(&request)?;
        catalog::prune(&self.0, request.get_ref()).await.map(Response::new)
    }

    async fn update_images(
        &self,
        request: Request<pb::UpdateImagesRequest>,
    ) -> Reply<pb::UpdateImagesReply> {
        auth::admin(&request)?;
        catalog::update(&self.0, request.get_ref()).map(Response::new)
    }

    async fn doctor(&self, request: Request<pb::DoctorRequest>) -> Reply<pb::DoctorReply> {
        let (scope, fix) = (auth::reader(&request)?.scope, request.get_ref().fix);
        if fix {
            auth::admin(&request)?;
        }
        let mut reply = doctor::doctor(&self.0, fix).await?;
        limited::findings(&scope, &mut reply);
        Ok(Response::new(reply))
    }

    async fn history(&self, request: Request<pb::HistoryRequest>) -> Reply<pb::HistoryReply> {
        let scope = auth::reader(&request)?.scope;
        history::list(&self.0, &scope, request.get_ref()).map(Response::new)
    }

    async fn token(&self, request: Request<pb::TokenRequest>) -> Reply<pb::TokenReply> {
        auth::admin(&request)?;
        enrolment::token(&self.0, request.into_inner()).map(Response::new)
    }
}
