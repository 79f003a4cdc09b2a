//! The service that agents call. Each reads and reports only its own node's work.

use std::sync::Arc;
use std::time::Instant;

use drover_proto::pb::agent_message::Body as Up;
use drover_proto::pb::agents_server::Agents;
use drover_proto::pb::coordinator_message::Body as Down;
use drover_proto::{ImageKey, NodeId, Version, pb};
use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::hub::Hub;
use super::links::{Link, Outbox};
use super::{Service, auth, reports, supply};
use crate::store::Change;

#[tonic::async_trait]
impl Agents for Service {
    type AttachStream = BoxStream<'static, Result<pb::CoordinatorMessage, Status>>;
    type PullImageStream = BoxStream<'static, Result<pb::Chunk, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<pb::AgentMessage>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let turn = self.0.agents_queue.lock().await;
        let (node, mut incoming) = (auth::agent(&self.0, &request)?, request.into_inner());
        drop(turn);
        let Some(Up::Hello(hello)) = incoming.message().await?.and_then(|message| message.body)
        else {
            return Err(Status::invalid_argument("the stream must begin with Hello"));
        };
        let version = Version::of_peer(&hello.version);
        let (link, outbox) = Link::new(hello.version);
        let serial = link.serial;
        let _turn = self.0.agents_queue.lock().await;
        self.0.change(|state| {
            super::versions::admit(state, &node, &link.version)?;
            // A store restored from a backup may be behind, or level with what an earlier run has sent.
            let first_link = !state.links.contains_key(&node) && !state.lost.contains_key(&node);
            if hello.epoch > state.records.epoch
                || (hello.epoch == state.records.epoch && first_link)
            {
                let epoch = hello.epoch.checked_add(1).filter(|epoch| *epoch < u64::MAX / 2);
                state.commit(vec![Change::SetEpoch(
                    epoch.ok_or_else(|| Status::invalid_argument("that epoch is absurd"))?,
                )])?;
            }
            state.links.insert(node.clone(), link);
            Ok::<_, Status>(())
        })?;
        tracing::info!("{node} is connected");
        tokio::spawn(listen(self.0.clone(), node, serial, incoming));
        let mut response = Response::new(stream::unfold(outbox, next_message).boxed());
        Version::own().announce_to(version, response.metadata_mut());
        Ok(response)
    }

    async fn pull_image(
        &self,
        request: Request<pb::PullImageRequest>,
    ) -> Result<Response<Self::PullImageStream>, Status> {
        let _turn = self.0.agents_queue.lock().await;
        let (node, request) = (auth::agent(&self.0, &request)?, request.into_inner());
        let key: ImageKey =
            request.key.parse().map_err(|_| Status::invalid_argument("that is no image key"))?;
        if !supply::awaiting(&self.0.look().records, &key).any(|base| base.driver_id() == node) {
            return Err(Status::permission_denied(format!(
                "{node} has no import of that image to do"
            )));
        }
        if request.arriving {
            return Ok(Response::new(self.0.images.follow(&key).boxed()));
        }
        supply::expect_held(&self.0, &key)?;
        let chunks = self
            .0
            .images
            .read(&key, request.offset)
            .map_err(|failure| Status::not_found(failure.message))?;
        Ok(Response::new(chunks.boxed()))
    }

    async fn push_image(
        &self,
        request: Request<Streaming<pb::UploadChunk>>,
    ) -> Result<Response<pb::UploadReply>, Status> {
        let node = auth::agent(&self.0, &request)?;
        supply::take_volume(&self.0, &node, request.into_inner()).await.map(Response::new)
    }
}

async fn next_message(
    mut outbox: Outbox,
) -> Option<(Result<pb::CoordinatorMessage, Status>, Outbox)> {
    let body = tokio::select! {
        biased;
        changed = outbox.assignment.changed() => changed.ok().and_then(|()| outbox.assignment.borrow_and_update().clone()).map(Down::Assignment)?,
        query = outbox.queries.recv() => Down::Query(query?),
    };
    Some((Ok(pb::CoordinatorMessage { body: Some(body) }), outbox))
}

async fn listen(
    hub: Arc<Hub>,
    node: NodeId,
    serial: u64,
    mut incoming: Streaming<pb::AgentMessage>,
) {
    while let Ok(Some(message)) = incoming.message().await {
        let _turn = hub.agents_queue.lock().await;
        let mut state = hub.state();
        let Some(link) = state.links.get_mut(&node).filter(|link| link.serial == serial) else {
            return;
        };
        match message.body {
            Some(Up::Answer(pb::Answer { id, body: Some(body) })) => {
                link.overdue = false;
                if let Some(asker) = link.awaited.remove(&id) {
                    _ = asker.send(body);
                }
            }
            Some(Up::Sightings(sightings)) => {
                link.sightings = sightings.uids;
                hub.work.notify_one();
            }
            Some(Up::Reports(batch)) => {
                for report in batch.list {
                    if reports::take(&mut state, &node, report.without_credentials()) {
                        hub.work.notify_one();
                    }
                }
                hub.news.send_replace(());
            }
            _ => {}
        }
    }
    let _turn = hub.agents_queue.lock().await;
    hub.change(|state| {
        if state.links.get(&node).is_some_and(|link| link.serial == serial) {
            tracing::warn!("{node} is no longer connected");
            state.links.remove(&node);
            state.lost.insert(node, Instant::now());
        }
    });
}
