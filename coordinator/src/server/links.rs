//! The coordinator's end of each agent's stream, and asking an agent something over it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use drover_proto::pb::{answer, query};
use drover_proto::{ClusterName, NodeId, pb};
use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot, watch};

use super::hub::Hub;
use crate::plan::Inventories;

/// Longer than an agent waits for a hung storage.
const ANSWER_LIMIT: Duration = Duration::from_secs(90);

static SERIAL: AtomicU64 = AtomicU64::new(1);

/// Dropping it ends the stream.
pub struct Link {
    /// Tells this connection from a later one of the same node.
    pub serial: u64,
    pub version: String,
    /// Only the latest matters, so a slow agent holds up nobody.
    pub assignment: watch::Sender<Option<pb::Assignment>>,
    queries: mpsc::UnboundedSender<pb::Query>,
    pub awaited: HashMap<u64, oneshot::Sender<answer::Body>>,
    pub sightings: Vec<String>,
}

pub struct Outbox {
    pub assignment: watch::Receiver<Option<pb::Assignment>>,
    pub queries: mpsc::UnboundedReceiver<pb::Query>,
}

impl Link {
    pub fn new(version: String) -> (Self, Outbox) {
        let ((assignment, assignments), (queries, queued)) =
            (watch::channel(None), mpsc::unbounded_channel());
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let link = Self {
            serial,
            version,
            assignment,
            queries,
            awaited: HashMap::new(),
            sightings: Vec::new(),
        };
        (link, Outbox { assignment: assignments, queries: queued })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unanswered {
    #[error("its agent is not connected")]
    Away,
    #[error("{0}")]
    Refused(String),
}

impl Hub {
    /// Waits for as long as the agent stays connected.
    pub async fn ask_patiently(
        &self,
        node: &NodeId,
        body: query::Body,
    ) -> Result<answer::Body, Unanswered> {
        let (answered, answer) = oneshot::channel();
        if let Some(link) = self.state().links.get_mut(node) {
            let id = SERIAL.fetch_add(1, Ordering::Relaxed);
            link.awaited.retain(|_, asker| !asker.is_closed());
            link.awaited.insert(id, answered);
            _ = link.queries.send(pb::Query { id, body: Some(body) });
        } else {
            return Err(Unanswered::Away);
        }
        match answer.await.map_err(|_| Unanswered::Away)? {
            answer::Body::Error(error) => Err(Unanswered::Refused(error)),
            body => Ok(body),
        }
    }

    pub async fn ask(&self, node: &NodeId, body: query::Body) -> Result<answer::Body, Unanswered> {
        let late = || {
            Unanswered::Refused(format!("its agent did not answer in {} s", ANSWER_LIMIT.as_secs()))
        };
        tokio::time::timeout(ANSWER_LIMIT, self.ask_patiently(node, body))
            .await
            .map_err(|_| late())?
    }

    /// Fresh inventories of all connected nodes, or of one cluster's.
    pub async fn survey(&self, only: Option<&ClusterName>) -> Inventories {
        let mut nodes: Vec<NodeId> = self.state().links.keys().cloned().collect();
        nodes.retain(|node| only.is_none_or(|cluster| node.cluster == *cluster));
        let surveys = nodes.chunk_by(|a, b| a.cluster == b.cluster).flat_map(|cluster| {
            cluster.iter().enumerate().map(move |(position, node)| async move {
                // One node of each cluster also speaks for those without an agent.
                let covered =
                    cluster.iter().filter(|_| position == 0).map(|node| node.name.to_string());
                let request =
                    pb::Survey { covered_nodes: covered.collect(), other_nodes: position == 0 };
                match self.ask(node, query::Body::Survey(request)).await {
                    Ok(answer::Body::Inventory(inventory)) => {
                        return Some((node.clone(), inventory));
                    }
                    Ok(_) => tracing::warn!("{node} answered a survey with something else"),
                    Err(error) => tracing::warn!("no inventory from {node}: {error}"),
                }
                None
            })
        });
        join_all(surveys.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }
}
