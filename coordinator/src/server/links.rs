//! The coordinator's end of each agent's stream, and asking an agent something over it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use drover_proto::pb::{answer, query};
use drover_proto::{ClusterName, NodeId, pb};
use futures_util::future::join_all;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{mpsc, oneshot, watch};

use super::hub::Hub;
use crate::plan::{Inventories, Unseen};

/// How long an agent is given once it has let a question go unanswered.
const OVERDUE_LIMIT: Duration = Duration::from_secs(1);
/// More questions than this pile up only before an agent that does not read.
const MOST_UNREAD: usize = 1024;
/// How often a cluster is asked again for guests that its first answers left out.
const SECOND_LOOKS: usize = 2;

static SERIAL: AtomicU64 = AtomicU64::new(1);

/// Each link takes a file descriptor, and a service starts with a soft limit of 1,024.
pub fn make_room() {
    let files = Resource::RLIMIT_NOFILE;
    if let Err(error) = getrlimit(files).and_then(|(_, hard)| setrlimit(files, hard, hard)) {
        tracing::warn!("cannot raise the limit on open files, which also limits nodes: {error}");
    }
}

/// Dropping it ends the stream.
pub struct Link {
    /// Tells this connection from a later one of the same node.
    pub serial: u64,
    pub version: String,
    /// Only the latest matters, so a slow agent holds up nobody.
    pub assignment: watch::Sender<Option<pb::Assignment>>,
    queries: mpsc::Sender<pb::Query>,
    pub awaited: HashMap<u64, oneshot::Sender<answer::Body>>,
    /// It has let a question time out, and has answered none since.
    pub overdue: bool,
    /// Why a survey last gave no inventory.
    pub unsurveyed: Option<String>,
    pub sightings: Vec<String>,
}

pub struct Outbox {
    pub assignment: watch::Receiver<Option<pb::Assignment>>,
    pub queries: mpsc::Receiver<pb::Query>,
}

impl Link {
    pub fn new(version: String) -> (Self, Outbox) {
        let ((assignment, assignments), (queries, queued)) =
            (watch::channel(None), mpsc::channel(MOST_UNREAD));
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let link = Self {
            serial,
            version,
            assignment,
            queries,
            awaited: HashMap::new(),
            overdue: false,
            unsurveyed: None,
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
            let query = pb::Query { id, body: Some(body) };
            if let Err(mpsc::error::TrySendError::Full(_)) = link.queries.try_send(query) {
                return Err(Unanswered::Refused("its agent has stopped reading".to_owned()));
            }
        } else {
            return Err(Unanswered::Away);
        }
        match answer.await.map_err(|_| Unanswered::Away)? {
            answer::Body::Error(error) => Err(Unanswered::Refused(error)),
            body => Ok(body),
        }
    }

    /// A mute agent is waited for in full only once, so that it does not hold up every plan.
    pub async fn ask(&self, node: &NodeId, body: query::Body) -> Result<answer::Body, Unanswered> {
        let link = self.look().links.get(node).map(|link| (link.serial, link.overdue));
        let (serial, overdue) = link.ok_or(Unanswered::Away)?;
        let full = Duration::from_secs(self.settings.answer_seconds.get().into());
        let limit = if overdue { OVERDUE_LIMIT } else { full };
        if let Ok(answer) = tokio::time::timeout(limit, self.ask_patiently(node, body)).await {
            return answer;
        }
        if overdue {
            return Err(Unanswered::Refused("its agent still does not answer".to_owned()));
        }
        if let Some(link) = self.state().links.get_mut(node).filter(|link| link.serial == serial) {
            link.overdue = true;
        }
        Err(Unanswered::Refused(format!("its agent did not answer in {} s", limit.as_secs())))
    }

    /// Fresh inventories of all connected nodes, or of one cluster's.
    pub async fn survey(&self, only: Option<&ClusterName>) -> Inventories {
        let mut nodes: Vec<NodeId> = self.look().links.keys().cloned().collect();
        nodes.retain(|node| only.is_none_or(|cluster| node.cluster == *cluster));
        let clusters = nodes.chunk_by(|a, b| a.cluster == b.cluster);
        join_all(clusters.map(|nodes| self.survey_cluster(nodes)))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    async fn survey_cluster(&self, nodes: &[NodeId]) -> Inventories {
        let surveys = nodes.iter().enumerate().map(|(position, node)| async move {
            // One node of each cluster also speaks for those without an agent.
            let covered = nodes.iter().filter(|_| position == 0).map(|node| node.name.to_string());
            let request =
                pb::Survey { covered_nodes: covered.collect(), other_nodes: position == 0 };
            Some((node.clone(), self.inventory(node, request).await?))
        });
        let mut inventories: Inventories = join_all(surveys).await.into_iter().flatten().collect();

        // A node may have given no answer or have no quorum, and a guest may have come or moved
        // between two answers. Any node with quorum can read every config.
        let quorate = inventories.iter().filter(|(_, inventory)| inventory.quorate);
        let witnesses: Vec<NodeId> = quorate.map(|(node, _)| node.clone()).collect();
        for witness in witnesses.iter().cycle().take(SECOND_LOOKS) {
            if Unseen::of(&witness.cluster, &inventories).describe(|_, _| true).is_none() {
                break;
            }
            let request = pb::Survey { covered_nodes: Vec::new(), other_nodes: true };
            if let Some(whole) = self.inventory(witness, request).await.filter(|it| it.quorate) {
                fill_in(&mut inventories, witness, whole);
            }
        }
        inventories
    }

    async fn inventory(&self, node: &NodeId, request: pb::Survey) -> Option<pb::Inventory> {
        let answer = match self.ask(node, query::Body::Survey(request)).await {
            Ok(answer::Body::Inventory(inventory)) => Ok(inventory),
            Ok(_) => Err("its agent answered with something else".to_owned()),
            Err(error) => Err(error.to_string()),
        };
        if let Err(why) = &answer {
            tracing::warn!("no inventory from {node}: {why}");
            if let Some(link) = self.state().links.get_mut(node) {
                link.unsurveyed = Some(why.clone());
            }
        }
        answer.ok()
    }
}

/// Takes from a later inventory of the whole cluster its list, and the guests that the others lack.
fn fill_in(inventories: &mut Inventories, witness: &NodeId, mut whole: pb::Inventory) {
    inventories.remove(witness);
    let current = inventories.values().filter(|inventory| inventory.quorate);
    let described: HashSet<u32> = current.flat_map(|it| &it.guests).map(|it| it.vmid).collect();
    whole.guests.retain(|guest| guest.node == *witness.name || !described.contains(&guest.vmid));
    for earlier in inventories.values_mut() {
        earlier.vmids.retain(|vmid, _| whole.vmids.contains_key(vmid) || described.contains(vmid));
    }
    inventories.insert(witness.clone(), whole);
}
