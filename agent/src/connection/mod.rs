//! The one stream to the coordinator, which the agent dials and keeps up.

mod certificate;
mod inventory;
mod peers;
mod queries;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use drover_proto::pb::agent_message::Body as Up;
use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::pb::coordinator_message::Body as Down;
use drover_proto::{Credentials, MAX_MESSAGE_BYTES, pb};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;

use crate::context::Context;

const MAX_PAUSE: Duration = Duration::from_secs(8);
/// After a connection that lasted this long, the pauses start again from the shortest.
const STEADY: Duration = Duration::from_secs(1);

pub struct Connection {
    pub context: Arc<Context>,
    /// Read for each connection, so that a renewal or a new join needs no restart.
    pub credentials: PathBuf,
    /// Each assignment is whole, so only the latest matters.
    pub assignments: watch::Sender<Option<pb::Assignment>>,
    pub held_epoch: u64,
}

impl Connection {
    pub async fn run(mut self) {
        // Jitter keeps a thousand agents from returning in the same instant.
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(MAX_PAUSE);
        let pauses = pauses.with_jitter().without_max_times();
        let (mut pause, mut logged) = (pauses.build(), String::new());
        loop {
            let began = Instant::now();
            let Err(error) = self.serve().await;
            self.context.order_sync.disconnected();
            if self.context.channel.send_replace(None).is_some() && began.elapsed() > STEADY {
                (pause, logged) = (pauses.build(), String::new());
            }
            if logged != error.to_string() {
                logged = error.to_string();
                tracing::warn!("{logged}; accepted work goes on, and the agent keeps trying");
            }
            tokio::time::sleep(pause.next().unwrap_or(MAX_PAUSE)).await;
        }
    }

    async fn serve(&mut self) -> anyhow::Result<std::convert::Infallible> {
        let context = &self.context;
        let credentials = certificate::unexpired(Credentials::load(&self.credentials)?)?;
        let mut leader = credentials.find_leader(&self.credentials).await?;
        let channel = leader.channel.clone();
        let (outbox, outgoing) = mpsc::channel(4);
        let send = async |body| {
            outbox.send(pb::AgentMessage { body: Some(body) }).await.context("lost the coordinator")
        };
        let hello = pb::Hello { version: env!("CARGO_PKG_VERSION").into(), epoch: self.held_epoch };
        send(Up::Hello(hello)).await?;
        let mut client =
            AgentsClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let attached = client.attach(ReceiverStream::new(outgoing)).await;
        let attached = attached
            .map_err(|status| anyhow!("the coordinator refused this node: {}", status.message()))?;
        let _announced = peers::on_attach(context, attached.metadata())?;
        let mut incoming = attached.into_inner();
        tracing::info!("connected to the coordinator");
        context.channel.send_replace(Some(channel.clone()));
        context.reports.resend_all();
        let mut sightings = context.sightings.subscribe();
        sightings.mark_changed();

        // Both end with this connection.
        let mut renewing = JoinSet::new();
        renewing.spawn(certificate::keep_renewing(channel.clone(), self.credentials.clone()));
        let mut answers = JoinSet::new();
        loop {
            tokio::select! {
                message = incoming.message() => match message.map_err(|status| anyhow!("lost the coordinator: {}", status.message()))? {
                    None => bail!("the coordinator closed the connection"),
                    Some(message) => match message.body {
                        Some(Down::Assignment(assignment)) => {
                            self.held_epoch = self.held_epoch.max(assignment.epoch);
                            context.order_sync.received(&assignment);
                            self.assignments.send_replace(Some(assignment));
                        }
                        Some(Down::Query(query)) => _ = answers.spawn(queries::answer(context.clone(), channel.clone(), query)),
                        None => {}
                    },
                },
                () = leader.regrouped() => bail!("the coordinators' addresses have changed"),
                Some(Ok(answer)) = answers.join_next() => send(Up::Answer(answer)).await?,
                () = context.reports.has_unsent.notified() => send(Up::Reports(pb::Reports { list: context.reports.take_unsent() })).await?,
                Ok(()) = sightings.changed() => {
                    let seen = sightings.borrow_and_update().clone();
                    send(Up::Sightings(seen)).await?;
                }
            }
        }
    }
}
