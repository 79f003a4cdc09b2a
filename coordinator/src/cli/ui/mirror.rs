//! A copy of what the coordinator knows, kept current across its restarts.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use drover_client::{Client, Error, Result, Subscription, Update, WatchState};
use drover_proto::{now_ms, pb};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::cli::{Session, error, terminal};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The pulse waits for no node and no store, so a coordinator that takes longer is stuck or suspended.
const PULSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A lost quorum or storage shows only in an inventory, whose cost grows with the guests.
const NODES_INTERVAL: Duration = Duration::from_secs(5);
const NODES_INTERVAL_PER_GUEST: Duration = Duration::from_millis(5);
/// The same once work has ended or a node has come or gone.
const NODES_DELAY: Duration = Duration::from_secs(2);
/// A visible page polls every second, so after this long without a request nobody is looking.
const VIEWER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Mirror(pub Mutex<State>);

pub struct State {
    pub watch: WatchState,
    /// `None` with a coordinator whose release lacks this call.
    pub pulse: Option<pb::PulseReply>,
    /// With their inventories, as of `nodes_fetched_ms`.
    pub nodes: Vec<pb::NodeStatus>,
    pub nodes_fetched_ms: Option<i64>,
    /// What `nodes` says in place of a pulse.
    presences: Vec<pb::Presence>,
    /// Fetched along with the nodes.
    pub quotas: Vec<pb::QuotaStatus>,
    pub client: Result<Client, Outage>,
    /// Rises with every change.
    pub version: u64,
    /// What `watch` counts its times from.
    pub started: Instant,
    /// When a page with the nodes was last asked for.
    pub nodes_shown: Option<Instant>,
    /// VMs or nodes have changed since `nodes` was last asked for.
    nodes_outdated: bool,
}

pub struct Outage {
    pub since_ms: i64,
    pub cause: String,
}

pub struct Connection(Client, Subscription);

pub async fn with_timeout<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(CALL_TIMEOUT, call).await
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::Unavailable(format!("no answer in {}s", limit.as_secs()));
    timeout(limit, call).await.map_err(late)?
}

async fn pulse(client: &Client) -> Result<Option<pb::PulseReply>> {
    match within(PULSE_TIMEOUT, client.pulse()).await {
        Err(Error::Unsupported) => Ok(None),
        pulse => pulse.map(Some),
    }
}

impl State {
    pub fn new() -> Self {
        Self {
            watch: WatchState::default(),
            pulse: None,
            nodes: Vec::new(),
            nodes_fetched_ms: None,
            presences: Vec::new(),
            quotas: Vec::new(),
            client: Err(Outage { since_ms: now_ms(), cause: String::new() }),
            version: 0,
            started: Instant::now(),
            nodes_shown: None,
            nodes_outdated: false,
        }
    }

    pub fn merge(&mut self, update: Update) {
        let was_settled = self.watch.settled;
        self.watch.merge(update, self.started.elapsed());
        self.nodes_outdated |= !was_settled || !self.watch.settled;
        self.version += 1;
    }

    fn set_pulse(&mut self, pulse: Option<pb::PulseReply>) {
        if self.pulse != pulse {
            (self.pulse, self.nodes_outdated) = (pulse, true);
            self.version += 1;
        }
    }

    pub fn set_nodes(&mut self, nodes: Vec<pb::NodeStatus>) {
        let presence = |node: &pb::NodeStatus| pb::Presence {
            cluster: node.cluster.clone(),
            name: node.name.clone(),
            connected: node.connected,
            cordoned: node.cordoned,
            lost: node.lost,
            revoked: node.revoked,
        };
        self.presences = nodes.iter().map(presence).collect();
        (self.nodes, self.nodes_fetched_ms) = (nodes, Some(now_ms()));
    }

    pub fn presences(&self) -> &[pb::Presence] {
        self.pulse.as_ref().map_or(&self.presences, |pulse| &pulse.nodes)
    }

    /// Fetching the nodes has each list its guests and storages, so it is done only while someone looks.
    fn nodes_are_due(&self, age: Duration) -> bool {
        let in_cluster = |nodes: &[pb::NodeStatus]| {
            nodes.iter().flat_map(|node| &node.inventory).map(|it| it.vmids.len()).max()
        };
        let clusters = self.nodes.chunk_by(|a, b| a.cluster == b.cluster);
        let guests = clusters.filter_map(in_cluster).sum::<usize>().max(self.watch.tracked.len());
        let least =
            if self.nodes_outdated && self.watch.settled { NODES_DELAY } else { NODES_INTERVAL };
        self.nodes_shown.is_some_and(|shown| shown.elapsed() < VIEWER_TIMEOUT)
            && age >= least + NODES_INTERVAL_PER_GUEST.mul_f64(guests as f64)
    }
}

impl Mirror {
    /// Connects, and loads the whole state.
    pub async fn connect(&self, session: &Session) -> error::Result<Connection> {
        let client = session.connect().await?;
        let mut updates = with_timeout(Subscription::open(&client, "")).await?;
        let (first, pulse) = (updates.next().await?, pulse(&client).await?);
        let mut state = self.0.lock();
        state.merge(first);
        state.set_pulse(pulse);
        state.client = Ok(client.clone());
        Ok(Connection(client, updates))
    }

    /// Keeps the state current, and reconnects for ever.
    pub async fn follow(&self, session: &Session, mut connection: Connection) {
        loop {
            let Connection(client, updates) = connection;
            let (pulse, nodes) = (self.poll_pulse(&client), self.poll_nodes(&client));
            let Err(error) = tokio::try_join!(self.watch(updates), pulse, nodes);
            let (since_ms, mut cause) = (now_ms(), error.to_string());
            terminal::stderr("warning: lost the coordinator; trying again");
            connection = loop {
                self.change(|state| state.client = Err(Outage { since_ms, cause }));
                sleep(POLL_INTERVAL).await;
                match self.connect(session).await {
                    Ok(connection) => break connection,
                    Err(error) => cause = error.message,
                }
            };
            terminal::stderr("The coordinator is back.");
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock();
        change(&mut state);
        state.version += 1;
    }

    async fn watch(&self, mut updates: Subscription) -> Result<Infallible> {
        loop {
            let update = updates.next().await?;
            self.0.lock().merge(update);
        }
    }

    async fn poll_pulse(&self, client: &Client) -> Result<Infallible> {
        loop {
            sleep(POLL_INTERVAL).await;
            let pulse = pulse(client).await?;
            self.0.lock().set_pulse(pulse);
        }
    }

    /// Ignores errors: the other two loops notice an outage, and the page works without the load.
    async fn poll_nodes(&self, client: &Client) -> Result<Infallible> {
        loop {
            self.0.lock().nodes_outdated = false;
            if let Ok(quotas) = client.quotas().await {
                self.change(|state| state.quotas = quotas);
            }
            if let Ok(nodes) = client.nodes().await {
                self.change(|state| state.set_nodes(nodes));
            }
            let fetched = Instant::now();
            while !self.0.lock().nodes_are_due(fetched.elapsed()) {
                sleep(POLL_INTERVAL).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_fetched_less_often_the_more_guests_there_are_and_never_for_nobody() {
        let due_after = |state: &mut State| {
            state.nodes_shown = Some(Instant::now());
            (0..).find(|seconds| state.nodes_are_due(Duration::from_secs(*seconds)))
        };
        let update = |settled, is_complete| Update {
            status: pb::StatusReply { settled, ..Default::default() },
            is_complete,
        };
        let mut state = State::new();
        state.merge(update(false, true));
        assert_eq!(due_after(&mut state), Some(5));
        state.merge(update(true, false));
        assert_eq!(due_after(&mut state), Some(2));
        state.nodes_outdated = false;
        state.merge(update(true, false));
        state.set_pulse(None);
        assert_eq!(due_after(&mut state), Some(5));
        let vmids = (0..5000).map(|vmid| (vmid, String::new())).collect();
        let inventory = Some(pb::Inventory { vmids, ..Default::default() });
        let node = |cluster: &str| pb::NodeStatus {
            cluster: cluster.into(),
            inventory: inventory.clone(),
            ..Default::default()
        };
        state.set_nodes(["a", "a", "b"].map(node).into());
        assert_eq!(due_after(&mut state), Some(55));
        state.nodes_shown = Instant::now().checked_sub(VIEWER_TIMEOUT);
        assert!(!state.nodes_are_due(Duration::MAX));
    }
}
