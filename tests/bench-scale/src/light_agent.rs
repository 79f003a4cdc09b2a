//! An agent's side of the real protocol, over real mTLS, at the cost of one task.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use backon::{BackoffBuilder, ExponentialBuilder};
use drover_proto::pb::agent_message::Body as Up;
use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::pb::coordinator_message::Body as Down;
use drover_proto::pb::enrolment_client::EnrolmentClient;
use drover_proto::pb::{answer, query};
use drover_proto::{Credentials, MAX_MESSAGE_BYTES, NewKey, pb};
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;
use tokio_stream::wrappers::ReceiverStream;

use crate::light_node::Node;

/// Summed over all agents.
#[derive(Default)]
pub struct Traffic {
    pub attachments: AtomicUsize,
    pub assignments: AtomicUsize,
    pub reports: AtomicUsize,
}

pub struct Agent {
    node: Node,
    credentials: Credentials,
    epoch: u64,
    pace: Duration,
    traffic: Arc<Traffic>,
}

impl Agent {
    pub async fn join(
        node: Node,
        token: &str,
        pace: Duration,
        traffic: Arc<Traffic>,
    ) -> Result<Self> {
        let (token, key) = (Credentials::from_token(token)?, NewKey::generate()?);
        let request = pb::JoinRequest {
            cluster: node.id.cluster.to_string(),
            node: node.id.name.to_string(),
            csr_pem: key.csr_pem,
            ..Default::default()
        };
        let reply = EnrolmentClient::new(token.connect().await?).join(request).await?;
        let certificate = reply.into_inner().certificate_pem;
        let credentials = Credentials { certificate, key: key.key_pem, ..token };
        Ok(Self { node, credentials, epoch: 0, pace, traffic })
    }

    /// Dials again after the same pauses as a real agent.
    pub async fn run(mut self) {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(8))
            .with_jitter()
            .without_max_times();
        let mut pause = pauses.build();
        loop {
            let epoch = self.epoch;
            _ = self.converse().await;
            if self.epoch > epoch {
                pause = pauses.build();
            }
            tokio::time::sleep(pause.next().unwrap_or_default()).await;
        }
    }

    async fn converse(&mut self) -> Result<()> {
        let channel = self.credentials.connect().await?;
        let mut client = AgentsClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (outbox, outgoing) = mpsc::channel(4);
        let send = |body| outbox.send(pb::AgentMessage { body: Some(body) });
        let version = env!("CARGO_PKG_VERSION").into();
        send(Up::Hello(pb::Hello { version, epoch: self.epoch, ..Default::default() })).await?;
        let mut incoming = client.attach(ReceiverStream::new(outgoing)).await?.into_inner();
        self.traffic.attachments.fetch_add(1, Ordering::Relaxed);
        send(self.tell(self.node.reports())).await?;
        send(Up::Sightings(pb::Sightings::default())).await?;

        let mut steps = tokio::time::interval(self.pace);
        steps.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            let message = tokio::select! {
                message = incoming.message() => message?.context("the coordinator hung up")?,
                _ = steps.tick(), if self.node.has_work() => {
                    let reports = self.node.work();
                    if !reports.is_empty() {
                        send(self.tell(reports)).await?;
                    }
                    continue;
                }
            };
            if let Some(Down::Query(pb::Query { id, body })) = message.body {
                let body = match body {
                    Some(query::Body::Survey(survey)) => {
                        answer::Body::Inventory(with_other_nodes(self.node.inventory(), &survey))
                    }
                    _ => answer::Body::Error("a light agent answers only surveys".into()),
                };
                send(Up::Answer(pb::Answer { id, body: Some(body) })).await?;
            } else if let Some(Down::Assignment(assignment)) = message.body {
                self.traffic.assignments.fetch_add(1, Ordering::Relaxed);
                self.epoch = assignment.epoch;
                for key in self.node.accept(assignment.orders) {
                    let request = pb::PullImageRequest { key, ..Default::default() };
                    let mut chunks = client.pull_image(request).await?.into_inner();
                    while chunks.message().await?.is_some() {}
                }
            }
        }
    }

    fn tell(&self, list: Vec<pb::Report>) -> Up {
        self.traffic.reports.fetch_add(list.len(), Ordering::Relaxed);
        Up::Reports(pb::Reports { list })
    }
}

/// A real agent reads the configs of the nodes that a survey leaves to it.
fn with_other_nodes(mut inventory: pb::Inventory, survey: &pb::Survey) -> pb::Inventory {
    if survey.other_nodes {
        let own: HashSet<u32> = inventory.guests.iter().map(|guest| guest.vmid).collect();
        let covered: HashSet<&String> = survey.covered_nodes.iter().collect();
        let left = inventory
            .vmids
            .iter()
            .filter(|(vmid, node)| !own.contains(vmid) && !covered.contains(node));
        inventory.guests.extend(left.map(|(&vmid, node)| pb::Guest {
            vmid,
            node: node.clone(),
            ..Default::default()
        }));
    }
    inventory
}
