//! The one stream to the coordinator, which the agent dials and keeps up.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use drover_proto::pb::agent_message::Body as Up;
use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::pb::coordinator_message::Body as Down;
use drover_proto::pb::{answer, query};
use drover_proto::{Certificate, Credentials, MAX_MESSAGE_BYTES, now_ms, pb, renewal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;

use crate::context::Context;
use crate::pve::runner::read_tail;
use crate::{images, survey};

const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// After a connection that lasted this long, the pauses start again from the shortest.
const STEADY: Duration = Duration::from_secs(1);
const LONGEST_RENEWAL_PAUSE: Duration = Duration::from_secs(600);
const LONGEST_TASK_LOG: u64 = 1 << 20;

pub struct Link {
    pub context: Arc<Context>,
    /// Read for each connection, so that a renewal or a new join needs no restart.
    pub credentials: PathBuf,
    /// Each is whole, so only the latest matters.
    pub assignments: watch::Sender<Option<pb::Assignment>>,
    pub held_epoch: u64,
}

impl Link {
    pub async fn run(mut self) {
        // Jitter keeps a thousand agents from returning in the same instant.
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(LONGEST_PAUSE);
        let pauses = pauses.with_jitter().without_max_times();
        let (mut pause, mut said) = (pauses.build(), String::new());
        loop {
            let began = Instant::now();
            let Err(error) = self.converse().await;
            self.context.freshness.disconnected();
            if self.context.channel.send_replace(None).is_some() && began.elapsed() > STEADY {
                (pause, said) = (pauses.build(), String::new());
            }
            if said != error.to_string() {
                said = error.to_string();
                tracing::warn!("{said}; accepted work goes on, and the agent keeps trying");
            }
            tokio::time::sleep(pause.next().unwrap_or(LONGEST_PAUSE)).await;
        }
    }

    async fn converse(&mut self) -> anyhow::Result<std::convert::Infallible> {
        let context = &self.context;
        let credentials = unexpired(Credentials::load(&self.credentials)?)?;
        let mut leader = credentials.find_leader(&self.credentials).await?;
        let channel = leader.channel.clone();
        let (outbox, outgoing) = mpsc::channel(4);
        let send = async |body| {
            outbox.send(pb::AgentMessage { body: Some(body) }).await.context("lost the coordinator")
        };
        send(Up::Hello(pb::Hello {
            version: env!("CARGO_PKG_VERSION").into(),
            epoch: self.held_epoch,
        }))
        .await?;
        let mut client =
            AgentsClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let attached = client.attach(ReceiverStream::new(outgoing)).await;
        let attached = attached
            .map_err(|status| anyhow!("the coordinator refused this node: {}", status.message()))?;
        let _beacon = crate::peers::greet(context, attached.metadata())?;
        let mut incoming = attached.into_inner();
        tracing::info!("connected to the coordinator");
        context.channel.send_replace(Some(channel.clone()));
        context.board.resend_all();
        let mut sightings = context.sightings.subscribe();
        sightings.mark_changed();

        // Both end with this connection.
        let mut renewing = JoinSet::new();
        renewing.spawn(keep_renewing(channel.clone(), self.credentials.clone()));
        let mut answers = JoinSet::new();
        loop {
            tokio::select! {
                message = incoming.message() => match message.map_err(|status| anyhow!("lost the coordinator: {}", status.message()))? {
                    None => bail!("the coordinator hung up"),
                    Some(message) => match message.body {
                        Some(Down::Assignment(assignment)) => {
                            self.held_epoch = self.held_epoch.max(assignment.epoch);
                            context.freshness.offered(&assignment);
                            self.assignments.send_replace(Some(assignment));
                        }
                        Some(Down::Query(query)) => _ = answers.spawn(answer(context.clone(), channel.clone(), query)),
                        None => {}
                    },
                },
                () = leader.regrouped() => bail!("the coordinators' addresses have changed"),
                Some(Ok(answer)) = answers.join_next() => send(Up::Answer(answer)).await?,
                () = context.board.news.notified() => send(Up::Reports(pb::Reports { list: context.board.take_unsent() })).await?,
                Ok(()) = sightings.changed() => {
                    let seen = sightings.borrow_and_update().clone();
                    send(Up::Sightings(seen)).await?;
                }
            }
        }
    }
}

/// A handshake that fails for this would not say why.
fn unexpired(credentials: Credentials) -> anyhow::Result<Credentials> {
    let expires_ms = Certificate::from_pem(&credentials.certificate)?.expires_ms;
    if expires_ms < now_ms() {
        bail!(
            "this node's certificate expired at {}; if its clock is right, run `drover token` and paste \
             its line here (on a single host, `drover init --local`), which keeps its VMs and journal",
            jiff::Timestamp::from_millisecond(expires_ms)?
        );
    }
    Ok(credentials)
}

/// The coordinator says when, so this node's clock does not matter.
async fn keep_renewing(channel: Channel, credentials: PathBuf) {
    let mut pause = STEADY;
    loop {
        let wait = match renewal::renew(&channel, &credentials, false).await {
            Ok(renewal::Checked { renewed, wait }) => {
                if let Some(renewed) = renewed {
                    tracing::info!("renewed this node's certificate: {}", renewed.serial);
                }
                pause = STEADY;
                wait
            }
            Err(error) => {
                let code = error.downcast_ref().map(tonic::Status::code);
                // A coordinator of 0.1, whose certificates last years.
                if code == Some(tonic::Code::Unimplemented) {
                    return;
                }
                tracing::warn!("cannot renew this node's certificate: {error:#}");
                pause = LONGEST_RENEWAL_PAUSE.min(pause * 2);
                pause
            }
        };
        tokio::time::sleep(wait).await;
    }
}

async fn answer(context: Arc<Context>, channel: Channel, query: pb::Query) -> pb::Answer {
    let body = look_up(&context, channel, query.body)
        .await
        .unwrap_or_else(|error| answer::Body::Error(error.to_string()));
    pb::Answer { id: query.id, body: Some(body) }
}

async fn look_up(
    context: &Context,
    channel: Channel,
    query: Option<query::Body>,
) -> anyhow::Result<answer::Body> {
    let peek = async |volume: String| {
        let path = context.node.image_file(&volume)?;
        let storage = volume.split(':').next().unwrap_or_default().to_owned();
        let look = move || images::peek(&path, &volume);
        context
            .census
            .visit(&storage, context.settings.storage_timeout, look)
            .await
            .map_err(anyhow::Error::msg)
    };
    Ok(match query.context("this agent is too old for that request; upgrade it")? {
        query::Body::Survey(request) => {
            answer::Body::Inventory(survey::survey(context, &request).await?)
        }
        query::Body::Peek(request) => answer::Body::Peek(peek(request.volume).await?),
        query::Body::Send(request) => {
            let file = request.file.unwrap_or_default();
            if peek(file.volume.clone()).await?.file.as_ref() != Some(&file) {
                bail!("{} has changed since the plan", file.volume);
            }
            let pushed =
                images::push(channel, &request.key, &context.node.image_file(&file.volume)?).await;
            pushed.map_err(|status| anyhow!("{}", status.message()))?;
            answer::Body::Sent(pb::UploadReply {})
        }
        query::Body::Follow(request) => {
            context.images.follow(channel, &request.key.parse()?).await?;
            answer::Body::Sent(pb::UploadReply {})
        }
        query::Body::TaskLog(request) => {
            let task = request.upid.parse().map_err(|()| anyhow!("that is not a task id"))?;
            answer::Body::TaskLog(read_tail(&context.node.task_log(&task), LONGEST_TASK_LOG)?)
        }
    })
}
