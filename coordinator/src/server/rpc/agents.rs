//! The service that agents call. Each reads and reports only its own node's work.

use std::sync::Arc;
use std::time::Instant;

use drover_proto::Version;
use drover_proto::pb::agent_message::Body as Up;
use drover_proto::pb::agents_server::Agents;
use drover_proto::pb::coordinator_message::Body as Down;
use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Streaming};

use super::{Reply, Service};
use crate::server::images::{fetch, supply};
use crate::server::prelude::*;
use crate::server::reconcile::reports;
use crate::server::state::{AgentLink, Outbox};
use crate::server::{agents, auth};

#[tonic::async_trait]
impl Agents for Service {
    type AttachStream = BoxStream<'static, Result<pb::CoordinatorMessage>>;
    type PullImageStream = BoxStream<'static, Result<pb::Chunk>>;

    async fn attach(
        &self,
        request: Request<Streaming<pb::AgentMessage>>,
    ) -> Reply<Self::AttachStream> {
        let queued = self.0.agents_queue.lock().await;
        let (node, mut incoming) = (auth::agent(&request)?, request.into_inner());
        drop(queued);
        let Some(Up::Hello(hello)) = incoming.message().await?.and_then(|message| message.body)
        else {
            return Err(Status::invalid_argument("the stream must begin with Hello"));
        };
        let version = Version::of_peer(&hello.version);
        let (link, outbox) = AgentLink::new(hello.version);
        let serial = link.serial;
        let _queued = self.0.agents_queue.lock().await;
        self.0.edit(|state| admit(state, &node, link, hello.epoch))?;
        tracing::info!("{node} is connected");
        tokio::spawn(listen(self.0.clone(), node, serial, incoming));
        let mut response = Response::new(stream::unfold(outbox, next_message).boxed());
        Version::own().announce_to(version, response.metadata_mut());
        Ok(response)
    }

    async fn pull_image(
        &self,
        request: Request<pb::PullImageRequest>,
    ) -> Reply<Self::PullImageStream> {
        let _queued = self.0.agents_queue.lock().await;
        let (node, request) = (auth::agent(&request)?, request.into_inner());
        let key = fetch::parse_key(&request.key)?;
        let is_its = |base: &GuestRecord| base.driver_id() == node;
        if !supply::importing_bases(&self.0.read().records, &key).any(is_its) {
            let message = format!("{node} has no import of that image to do");
            return Err(Status::permission_denied(message));
        }
        if request.arriving {
            return Ok(Response::new(self.0.images.follow(&key).boxed()));
        }
        supply::expect_stored(&self.0, &key)?;
        let chunks = self.0.images.read(&key, request.offset);
        Ok(Response::new(chunks.map_err(|failure| Status::not_found(failure.message))?.boxed()))
    }

    async fn push_image(
        &self,
        request: Request<Streaming<pb::UploadChunk>>,
    ) -> Reply<pb::UploadReply> {
        let node = auth::agent(&request)?;
        fetch::receive_from_node(&self.0, &node, request.into_inner()).await.map(Response::new)
    }
}

fn admit(state: &mut State, node: &NodeId, link: AgentLink, epoch: u64) -> Result<()> {
    agents::check_version(state, node, &link.version)?;
    // A store restored from a backup may be behind, or level with what an earlier run has sent.
    let is_first_link = !state.is_connected(node) && !state.disconnected_at.contains_key(node);
    if epoch > state.records.epoch || (epoch == state.records.epoch && is_first_link) {
        let next = epoch.checked_add(1).filter(|next| *next < u64::MAX / 2);
        let next = next.ok_or_else(|| Status::invalid_argument("that epoch is too large"))?;
        state.commit(vec![Change::SetEpoch(next)])?;
    }
    state.links.insert(node.clone(), link);
    Ok(())
}

async fn next_message(mut outbox: Outbox) -> Option<(Result<pb::CoordinatorMessage>, Outbox)> {
    let body = tokio::select! {
        biased;
        changed = outbox.assignment.changed() => {
            changed.ok()?;
            Down::Assignment(outbox.assignment.borrow_and_update().clone()?)
        }
        query = outbox.queries.recv() => Down::Query(query?),
    };
    Some((Ok(pb::CoordinatorMessage { body: Some(body) }), outbox))
}

async fn listen(
    coordinator: Arc<Coordinator>,
    node: NodeId,
    serial: u64,
    mut incoming: Streaming<pb::AgentMessage>,
) {
    while let Ok(Some(message)) = incoming.message().await {
        let _queued = coordinator.agents_queue.lock().await;
        let mut state = coordinator.lock();
        let Some(link) = state.links.get_mut(&node).filter(|link| link.serial == serial) else {
            return;
        };
        match message.body {
            Some(Up::Answer(pb::Answer { id, body: Some(body) })) => {
                link.overdue = false;
                if let pb::answer::Body::Inventory(inventory) = &body {
                    let addresses = inventory.guests.iter().flat_map(|guest| &guest.addresses);
                    link.addresses = Some((
                        Instant::now(),
                        addresses.filter_map(|it| it.parse().ok()).collect(),
                    ));
                }
                if let Some(asker) = link.awaited.remove(&id) {
                    _ = asker.send(body);
                }
            }
            Some(Up::Sightings(sightings)) => {
                link.sightings = sightings.uids;
                coordinator.wake.reconciler.notify_one();
            }
            Some(Up::Reports(batch)) => {
                for report in batch.list {
                    if reports::take(&mut state, &node, report.without_credentials()) {
                        coordinator.wake.reconciler.notify_one();
                    }
                }
                coordinator.wake.watchers.send_replace(());
            }
            _ => {}
        }
    }
    let _queued = coordinator.agents_queue.lock().await;
    coordinator.edit(|state| {
        if state.links.get(&node).is_some_and(|link| link.serial == serial) {
            tracing::warn!("{node} is no longer connected");
            state.links.remove(&node);
            state.disconnected_at.insert(node, Instant::now());
        }
    });
}
