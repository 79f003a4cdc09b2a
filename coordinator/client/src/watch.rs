//! Follows work until it has settled, across restarts of the coordinator.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use drover_proto::pb;
use tokio::time::{Interval, interval, sleep, timeout};
use tonic::{Code, Status, Streaming};

use crate::client::to_target;
use crate::{Changes, Client, Error, Health, Result, Update, WatchState};

/// How long a [`Watch`] tries to reconnect.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(200);

/// The updates to a target over one connection. They never end unless it breaks.
pub struct Subscription {
    stream: Streaming<pb::StatusReply>,
    is_first: bool,
}

impl Subscription {
    /// Subscribes. The first update is complete.
    pub async fn open(client: &Client, target: &str) -> Result<Self> {
        let stream = client.operators().watch(to_target(target)).await?.into_inner();
        Ok(Self { stream, is_first: true })
    }

    /// Waits for the next update. Cancel safe.
    pub async fn next(&mut self) -> Result<Update> {
        Ok(self.receive().await?)
    }

    async fn receive(&mut self) -> Result<Update, Status> {
        let closed = || Status::unavailable("the coordinator closed the connection");
        let status = self.stream.message().await?.ok_or_else(closed)?;
        Ok(Update { status, is_complete: std::mem::take(&mut self.is_first) })
    }
}

/// What a [`Watch`] has to tell.
pub enum WatchEvent {
    /// An update has been merged into the state.
    Updated(Changes),
    /// Comes five times a second while connected, for callers that show times and rates.
    Tick,
    /// The coordinator is gone. The next event is `Reconnected`, unless that times out.
    Disconnected,
    /// A coordinator answers again, on this new connection.
    Reconnected(Box<Client>),
}

/// Follows a target until no work on it is left, and reconnects if the coordinator goes away.
pub struct Watch {
    client: Client,
    target: String,
    must_exist: bool,
    /// The uids of the VMs that it is limited to.
    only: Option<BTreeSet<String>>,
    is_disconnected: bool,
    subscription: Option<Subscription>,
    /// The first update of a subscription, until it is merged.
    first: Option<Update>,
    state: WatchState,
    started: Instant,
    ticks: Interval,
}

impl Watch {
    /// For work that was just ordered: if the target does not exist, its last VM has gone.
    pub fn new(client: &Client, target: &str) -> Self {
        Self {
            client: client.clone(),
            target: target.to_owned(),
            must_exist: false,
            only: None,
            is_disconnected: false,
            subscription: None,
            first: None,
            state: WatchState::default(),
            started: Instant::now(),
            ticks: interval(TICK),
        }
    }

    /// For a target that may be mistyped: if it does not exist at first, that is an error.
    pub fn existing(client: &Client, target: &str) -> Self {
        Self { must_exist: true, ..Self::new(client, target) }
    }

    /// Limits it to the VMs with these uids. Of a whole cluster's, it then waits for no other's work.
    #[must_use]
    pub fn only(self, uids: BTreeSet<String>) -> Self {
        Self { only: Some(uids), ..self }
    }

    /// What is known so far.
    pub fn state(&self) -> &WatchState {
        &self.state
    }

    /// The time now, as the state counts it.
    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// Waits for the end, and gives the final state.
    pub async fn until_settled(mut self) -> Result<WatchState> {
        while self.next().await?.is_some() {}
        Ok(self.state)
    }

    /// Waits for the next event. `None` once the work has settled.
    pub async fn next(&mut self) -> Result<Option<WatchEvent>> {
        if self.is_disconnected {
            let timed_out = Error::ReconnectTimeout(self.target.clone(), RECONNECT_TIMEOUT);
            timeout(RECONNECT_TIMEOUT, self.reconnect()).await.map_err(|_| timed_out)??;
            self.is_disconnected = false;
            return Ok(Some(WatchEvent::Reconnected(self.client.clone().into())));
        }
        let update = loop {
            match (self.first.take(), &mut self.subscription) {
                _ if self.state.settled => return Ok(None),
                (Some(update), _) => break Some(update),
                (None, None) => match self.subscribe().await {
                    Err(error) if error.is_unreachable() => break None,
                    subscribed => subscribed?,
                },
                (None, Some(subscription)) => tokio::select! {
                    received = subscription.receive() => match received {
                        Err(status) if may_resubscribe(&status) => break None,
                        received => break Some(received?),
                    },
                    _ = self.ticks.tick() => return Ok(Some(WatchEvent::Tick)),
                },
            }
        };
        self.is_disconnected = update.is_none();
        let changes = update.map(|update| self.merge(update));
        Ok(Some(changes.map_or(WatchEvent::Disconnected, WatchEvent::Updated)))
    }

    fn merge(&mut self, mut update: Update) -> Changes {
        let Some(only) = &self.only else {
            return self.state.merge(update, self.started.elapsed());
        };
        update.status.vms.retain(|vm| only.contains(&vm.uid));
        let changes = self.state.merge(update, self.started.elapsed());
        let is_at_rest = |vm: &&pb::VmStatus| {
            Health::of(vm) != Health::InProgress && vm.phase() != pb::Phase::Unknown
        };
        self.state.settled |= self.target.is_empty() && self.state.vms().iter().all(is_at_rest);
        changes
    }

    async fn subscribe(&mut self) -> Result<()> {
        let opening = async {
            let mut subscription = Subscription::open(&self.client, &self.target).await?;
            Ok((Some(subscription.next().await?), Some(subscription)))
        };
        (self.first, self.subscription) = match opening.await {
            Err(Error::NotFound(_)) if !self.must_exist => {
                let status = pb::StatusReply { settled: true, ..Default::default() };
                (Some(Update { status, is_complete: true }), None)
            }
            opened => opened?,
        };
        Ok(())
    }

    /// Tries for as long as the coordinator is unreachable.
    async fn reconnect(&mut self) -> Result<()> {
        self.must_exist = false;
        let mut delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(2))
            .with_jitter()
            .without_max_times()
            .build();
        loop {
            sleep(delays.next().unwrap_or(RECONNECT_TIMEOUT)).await;
            let attempt = async {
                self.client = self.client.reconnect().await?;
                self.subscribe().await
            };
            match attempt.await {
                Err(error) if error.is_unreachable() => {}
                ended => return ended,
            }
        }
    }
}

fn may_resubscribe(status: &Status) -> bool {
    matches!(status.code(), Code::NotFound | Code::Cancelled | Code::Unknown)
        || Error::from(status.clone()).is_unreachable()
}
