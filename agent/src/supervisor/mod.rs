//! Holds the node's assignment and keeps one driver per guest in it.

mod evictions;
mod housekeeping;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use drover_proto::files::write_private;
use drover_proto::{Uid, pb};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::housekeeping::UnassignedGuests;
pub use self::housekeeping::expire_journal;
use crate::context::Context;
use crate::driver::{self, Order};

const HOUSEKEEPING: Duration = Duration::from_secs(5);

pub struct Supervisor {
    context: Arc<Context>,
    path: PathBuf,
    held: pb::Assignment,
    /// The secrets of `held`, until that is on disk.
    unsaved_secrets: Option<BTreeMap<String, Vec<u8>>>,
    /// A driver whose order is `None` finishes its open step and leaves.
    orders: BTreeMap<Uid, watch::Sender<Option<Order>>>,
    drivers: JoinSet<Uid>,
    snippets: watch::Sender<Option<Vec<pb::Snippet>>>,
    unassigned: UnassignedGuests,
}

impl Supervisor {
    /// Goes on with the work accepted before, whether or not the coordinator is there.
    pub fn resume(context: Arc<Context>, path: PathBuf) -> anyhow::Result<Self> {
        let (shown, remedy) = (path.display(), "remove it, and the coordinator sends it again");
        let held = match std::fs::read(&path) {
            Ok(bytes) => {
                serde_json::from_slice(&bytes).context(format!("{shown} is damaged; {remedy}"))?
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => pb::Assignment::default(),
            // Without its epoch, the orders of a coordinator that has been superseded would be taken.
            Err(error) => anyhow::bail!("cannot read {shown}: {error}; fix that, or {remedy}"),
        };
        let unfinished = context.journal.unfinished()?;
        let calls =
            unfinished.iter().flat_map(|(_, open)| std::iter::once(&open.call).chain(&open.undo));
        context.runner.forget_all_but(&calls.map(|call| call.id.clone()).collect::<Vec<_>>());

        let (unsaved_secrets, orders, drivers, snippets, unassigned) = Default::default();
        let mut supervisor =
            Self { context, path, held, unsaved_secrets, orders, drivers, snippets, unassigned };
        supervisor.dispatch();
        for (uid, open) in unfinished {
            if !supervisor.orders.contains_key(&uid) {
                supervisor.start(Order::for_rollback(uid, open.vmid), false);
            }
        }
        Ok(supervisor)
    }

    pub fn epoch(&self) -> u64 {
        self.held.epoch
    }

    pub async fn run(mut self, mut offers: watch::Receiver<Option<pb::Assignment>>) {
        tokio::spawn(housekeeping::sync_snippets(self.context.clone(), self.snippets.subscribe()));
        let mut ticks = tokio::time::interval(HOUSEKEEPING);
        let mut watchdog = drover_proto::service::Watchdog::start();
        loop {
            tokio::select! {
                () = watchdog.hungry() => watchdog.feed(),
                Ok(()) = offers.changed() => {}
                Some(ended) = self.drivers.join_next() => match ended {
                    Ok(uid) => {
                        // Its order may have come back while it was leaving.
                        let order = self.orders.remove(&uid).and_then(|order| order.borrow().clone());
                        order.into_iter().for_each(|order| self.start(order, true));
                    }
                    // The journal lets the next start carry on, whereas a guest without a driver is stuck.
                    Err(error) => std::panic::resume_unwind(Box::new(error)),
                },
                _ = ticks.tick() => self.housekeeping().await,
            }
            let is_newer = |offer: &&pb::Assignment| {
                (offer.epoch, offer.generation) > (self.held.epoch, self.held.generation)
            };
            let offer = offers.borrow_and_update().as_ref().filter(is_newer).cloned();
            if let Some(offer) = offer {
                self.accept(offer).await;
            }
        }
    }

    /// Orders that cannot be saved are dispatched all the same, so that each fails with the reason.
    async fn accept(&mut self, mut offer: pb::Assignment) {
        self.unsaved_secrets = Some(std::mem::take(&mut offer.secrets));
        self.held = offer;
        evictions::stop_second_copies(&self.context.node, &self.held.evictions);
        self.save().await;
        self.dispatch();
        self.context.order_sync.dispatched(&self.held);
        self.snippets.send_if_modified(|held| {
            held.replace(self.held.snippets.clone()).as_ref() != Some(&self.held.snippets)
        });
    }

    async fn save(&mut self) {
        let Some(secrets) = self.unsaved_secrets.clone() else { return };
        let (context, path) = (self.context.clone(), self.path.clone());
        let orders = serde_json::to_vec(&self.held);
        let write = move || {
            secrets.iter().try_for_each(|(digest, value)| context.secrets.put(digest, value))?;
            write_private(&path, &orders?)?;
            context.secrets.keep_only(&secrets.keys().map(String::as_str).collect())
        };
        let written = tokio::task::spawn_blocking(write).await.map_err(Into::into).flatten();
        let failure = written.err().map(|error| {
            let (node, dir) = (&self.context.node.name, self.path.parent().unwrap_or(&self.path));
            let dir = dir.to_string_lossy();
            let message = format!("the agent on {node} cannot save its orders in {dir}: {error}");
            let dir = shlex::try_quote(&dir).unwrap_or_default();
            let hint = format!("make room there (`df -h {dir}`), then run `drover retry`");
            pb::Failure::new(pb::Reason::AgentError, message, hint)
        });
        self.unsaved_secrets.take_if(|_| failure.is_none());
        let before = std::mem::replace(&mut *self.context.save_failure.lock(), failure.clone());
        failure.iter().filter(|_| before.is_none()).for_each(|it| tracing::error!("{it}"));
    }

    /// Hands each order to its guest's driver, and withdraws the orders that the assignment no longer has.
    fn dispatch(&mut self) {
        let (mut assigned, orders) = (BTreeSet::new(), std::mem::take(&mut self.held.orders));
        let present = orders.iter().filter(|order| order.goal() == pb::Goal::Present);
        let present: BTreeSet<&str> = present.map(|order| order.uid.as_str()).collect();
        let sets =
            self.held.address_sets.iter().map(|(key, set)| (key.clone(), checked(set))).collect();
        for wire in &orders {
            match Order::check(wire.clone(), &self.context.settings) {
                Ok(order) => {
                    assigned.insert(order.uid.clone());
                    self.deliver(order.with_preset_among(&present).with_peers_among(&sets));
                }
                Err(failure) => {
                    let (uid, revision, failure) = (wire.uid.clone(), wire.revision, Some(failure));
                    let state = pb::report::State::Failed.into();
                    let report = pb::Report { uid, revision, state, failure, ..Default::default() };
                    self.context.reports.put(0, &report);
                }
            }
        }
        self.held.orders = orders;
        let withdrawn = self.orders.iter().filter(|(uid, _)| !assigned.contains(*uid));
        withdrawn.for_each(|(_, order)| _ = order.send_replace(None));
    }

    fn deliver(&mut self, order: Order) {
        // The coordinator forgets a report when it is restored, and ignores it while another node drives.
        self.context.reports.resend_unless(&order.uid, &order.last_report);
        let Some(driver) = self.orders.get(&order.uid) else { return self.start(order, true) };
        // Every assignment repeats every order; only a change is worth waking a driver for.
        driver.send_if_modified(|held| {
            let before =
                held.take().map(|it| Order { last_report: order.last_report.clone(), ..it });
            before.as_ref() != Some(&*held.insert(order))
        });
    }

    fn start(&mut self, order: Order, assigned: bool) {
        let (sender, orders) = watch::channel(assigned.then(|| order.clone()));
        self.orders.insert(order.uid.clone(), sender);
        self.drivers.spawn(driver::run(self.context.clone(), order, orders, Instant::now()));
    }

    async fn housekeeping(&mut self) {
        self.save().await;
        let context = &self.context;
        evictions::stop_second_copies(&context.node, &self.held.evictions);
        context.runner.rest_if_idle(context.settings.preload_idle).await;
        housekeeping::prune_images(context, &self.held);
        self.unassigned.report(context, |uid| self.orders.contains_key(uid));
    }
}

/// The addresses of a set, in order. Anything else would be a line of a firewall's file.
fn checked(set: &pb::AddressSet) -> Arc<[String]> {
    let addresses = set.addresses.iter().filter(|it| it.parse::<std::net::IpAddr>().is_ok());
    BTreeSet::from_iter(addresses).into_iter().cloned().collect()
}
