//! The coordinator's end of one agent's stream.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use drover_proto::pb::{self, answer, query};
use tokio::sync::{mpsc, oneshot, watch};

/// More queries than this pile up only for an agent that does not read.
const MAX_UNREAD_QUERIES: usize = 1024;

/// Numbers links and queries.
static SERIAL: AtomicU64 = AtomicU64::new(1);

/// Dropping it ends the stream.
pub struct AgentLink {
    /// Tells this connection from a later one of the same node.
    pub serial: u64,
    pub version: String,
    /// Only the latest matters, so a slow agent holds up nobody.
    pub assignment: watch::Sender<Option<pb::Assignment>>,
    queries: mpsc::Sender<pb::Query>,
    /// Who waits for an answer, by the query's id.
    pub awaited: HashMap<u64, oneshot::Sender<answer::Body>>,
    /// The agent has let a query time out, and has answered none since.
    pub overdue: bool,
    /// Why the last failed request for an inventory failed.
    pub inventory_error: Option<String>,
    /// The uids of marked guests on this node that it has no order for.
    pub sightings: Vec<String>,
    /// The static addresses of the guests in its last inventory, and when that came.
    pub addresses: Option<(Instant, Vec<IpAddr>)>,
}

pub struct Outbox {
    pub assignment: watch::Receiver<Option<pb::Assignment>>,
    pub queries: mpsc::Receiver<pb::Query>,
}

impl AgentLink {
    pub fn new(version: String) -> (Self, Outbox) {
        let (assignment, assignments) = watch::channel(None);
        let (queries, unsent) = mpsc::channel(MAX_UNREAD_QUERIES);
        let link = Self {
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            version,
            assignment,
            queries,
            awaited: HashMap::new(),
            overdue: false,
            inventory_error: None,
            sightings: Vec::new(),
            addresses: None,
        };
        (link, Outbox { assignment: assignments, queries: unsent })
    }

    /// Gives the channel for the answer, or nothing if the agent has stopped reading.
    pub fn send_query(&mut self, body: query::Body) -> Option<oneshot::Receiver<answer::Body>> {
        let (id, (answered, answer)) = (SERIAL.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.awaited.retain(|_, asker| !asker.is_closed());
        self.awaited.insert(id, answered);
        let sent = self.queries.try_send(pb::Query { id, body: Some(body) });
        (!matches!(sent, Err(mpsc::error::TrySendError::Full(_)))).then_some(answer)
    }
}
