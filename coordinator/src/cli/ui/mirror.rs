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
    pub client: Result<Client, Outage>,
    /// Rises with every change.
    pub version: u64,
    /// What `watch` counts its times from.
    pub started: Instant,
    pub last_request: Instant,
    /// VMs or nodes have changed since `nodes` was last asked for.
    nodes_outdated: bool,
}

pub struct Outage {
    pub since_ms: i64,
    pub cause: String,
}

pub struct Connection(Client, Subscription);

pub async fn with_timeout<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::Unavailable(format!("no answer in {}s", CALL_TIMEOUT.as_secs()));
    timeout(CALL_TIMEOUT, call).await.map_err(late)?
}

async fn pulse(client: &Client) -> Result<Option<pb::PulseReply>> {
    match with_timeout(client.pulse()).await {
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
            client: Err(Outage { since_ms: now_ms(), cause: String::new() }),
            version: 0,
            started: Instant::now(),
            last_request: Instant::now(),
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

    /// Fetching the nodes has each list its storages, so it is done only while someone looks, and
    /// seldom unless something has changed.
    fn nodes_are_due(&self, age: Duration) -> bool {
        let seconds = match (self.nodes_outdated, self.watch.settled) {
            (true, true) => 2,
            (true, false) => 30,
            (false, _) => 300,
        };
        self.last_request.elapsed() < VIEWER_TIMEOUT && age >= Duration::from_secs(seconds)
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
            if let Ok(nodes) = client.nodes().await {
                self.change(|it| (it.nodes, it.nodes_fetched_ms) = (nodes, Some(now_ms())));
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
    fn nodes_are_fetched_seldom_at_rest_and_never_for_nobody() {
        let due_after = |state: &mut State| {
            state.last_request = Instant::now();
            (0..).find(|seconds| state.nodes_are_due(Duration::from_secs(*seconds)))
        };
        let update = |settled, is_complete| Update {
            status: pb::StatusReply { settled, ..Default::default() },
            is_complete,
        };
        let mut state = State::new();
        state.merge(update(false, true));
        assert_eq!(due_after(&mut state), Some(30));
        state.merge(update(true, false));
        assert_eq!(due_after(&mut state), Some(2));
        state.nodes_outdated = false;
        state.merge(update(true, false));
        state.set_pulse(None);
        assert_eq!(due_after(&mut state), Some(300));
        state.last_request -= VIEWER_TIMEOUT;
        assert!(!state.nodes_are_due(Duration::MAX));
    }
}
