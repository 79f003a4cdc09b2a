//! The service that the `drover` command calls. Every method names the role it needs before anything else.

use drover_proto::pb;
use drover_proto::pb::operators_server::Operators;
use futures_util::stream::{BoxStream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::target::Target;
use super::{
    Service, act, apply, auth, catalog, doctor, enrolment, history, inquire, nodes, status, supply,
};

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Operators for Service {
    type WatchStream = BoxStream<'static, Result<pb::StatusReply, Status>>;

    async fn plan(&self, request: Request<pb::FleetSource>) -> Reply<pb::PlanReply> {
        auth::reader(&request)?;
        apply::plan(&self.0, request.get_ref()).await.map(Response::new)
    }

    async fn apply(&self, request: Request<pb::ApplyRequest>) -> Reply<pb::ApplyReply> {
        let operator = auth::operator(&request)?;
        apply::apply(&self.0, operator, request.into_inner()).await.map(Response::new)
    }

    async fn upload(&self, request: Request<Streaming<pb::UploadChunk>>) -> Reply<pb::UploadReply> {
        auth::operator(&request)?;
        supply::take_file(&self.0, request.into_inner()).await.map(Response::new)
    }

    async fn status(&self, request: Request<pb::Target>) -> Reply<pb::StatusReply> {
        auth::reader(&request)?;
        let target = Target::loose(&self.0.state().records, &request.get_ref().path)?;
        Ok(Response::new(status::snapshot(&self.0, &target)))
    }

    async fn watch(&self, request: Request<pb::Target>) -> Reply<Self::WatchStream> {
        auth::reader(&request)?;
        let target = Target::loose(&self.0.state().records, &request.get_ref().path)?;
        Ok(Response::new(status::watch(self.0.clone(), target).boxed()))
    }

    async fn act(&self, request: Request<pb::ActRequest>) -> Reply<pb::ActReply> {
        let operator = auth::operator(&request)?;
        act::act(&self.0, operator, request.into_inner()).await.map(Response::new)
    }

    async fn logs(&self, request: Request<pb::Target>) -> Reply<pb::LogsReply> {
        auth::reader(&request)?;
        inquire::logs(&self.0, &request.get_ref().path).await.map(Response::new)
    }

    async fn explain(&self, request: Request<pb::Target>) -> Reply<pb::ExplainReply> {
        auth::reader(&request)?;
        inquire::explain(&self.0, &request.get_ref().path).map(Response::new)
    }

    async fn nodes(&self, request: Request<pb::NodesRequest>) -> Reply<pb::NodesReply> {
        auth::reader(&request)?;
        Ok(Response::new(nodes::nodes(&self.0).await))
    }

    async fn change_node(
        &self,
        request: Request<pb::ChangeNodeRequest>,
    ) -> Reply<pb::ChangeNodeReply> {
        auth::operator(&request)?;
        nodes::change(&self.0, request.get_ref()).map(Response::new)
    }

    async fn images(&self, request: Request<pb::ImagesRequest>) -> Reply<pb::ImagesReply> {
        auth::reader(&request)?;
        Ok(Response::new(catalog::list(&self.0).await))
    }

    async fn prune_images(&self, request: Request<pb::PruneRequest>) -> Reply<pb::ImagesReply> {
        auth::operator(&request)?;
        catalog::prune(&self.0, request.get_ref()).await.map(Response::new)
    }

    async fn update_images(
        &self,
        request: Request<pb::UpdateImagesRequest>,
    ) -> Reply<pb::UpdateImagesReply> {
        auth::operator(&request)?;
        catalog::update(&self.0, request.get_ref()).map(Response::new)
    }

    async fn doctor(&self, request: Request<pb::DoctorRequest>) -> Reply<pb::DoctorReply> {
        let fix = request.get_ref().fix;
        if fix { auth::operator(&request).map(drop) } else { auth::reader(&request) }?;
        doctor::doctor(&self.0, fix).await.map(Response::new)
    }

    async fn history(&self, request: Request<pb::HistoryRequest>) -> Reply<pb::HistoryReply> {
        auth::reader(&request)?;
        history::list(&self.0, request.get_ref()).map(Response::new)
    }

    async fn token(&self, request: Request<pb::TokenRequest>) -> Reply<pb::TokenReply> {
        auth::operator(&request)?;
        enrolment::token(&self.0, request.into_inner()).map(Response::new)
    }
}
