//! Holds the node's assignment and keeps one driver per guest in it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use drover_proto::files::write_private;
use drover_proto::{Uid, Vmid, pb};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::context::Context;
use crate::driver::{Driver, Order};
use crate::marker::Marker;
use crate::snippets;

const HOUSEKEEPING: Duration = Duration::from_secs(5);

pub struct Supervisor {
    context: Arc<Context>,
    path: PathBuf,
    held: pb::Assignment,
    /// Those of `held`, until that is on disk.
    unsaved_secrets: Option<BTreeMap<String, Vec<u8>>>,
    /// A driver whose order is `None` finishes its open step and leaves.
    orders: BTreeMap<Uid, watch::Sender<Option<Order>>>,
    drivers: JoinSet<Uid>,
    snippets: watch::Sender<Option<Vec<pb::Snippet>>>,
    /// The marker of each guest without an order, as of a version of its config.
    strangers: BTreeMap<Vmid, (u64, Option<String>)>,
}

impl Supervisor {
    /// Goes on with the work accepted before, whether or not the coordinator is there.
    pub fn resume(context: Arc<Context>, path: PathBuf) -> anyhow::Result<Self> {
        let held = match std::fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).with_context(|| {
                format!(
                    "{} is damaged; remove it, and the coordinator sends it again",
                    path.display()
                )
            })?,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => pb::Assignment::default(),
            // Without its epoch, the orders of a coordinator that has been superseded would be taken.
            Err(error) => anyhow::bail!(
                "cannot read {}: {error}; mend that, or remove it and the coordinator sends it again",
                path.display()
            ),
        };
        let unfinished = context.journal.unfinished()?;
        let calls =
            unfinished.iter().flat_map(|(_, open)| std::iter::once(&open.call).chain(&open.undo));
        context.runner.forget_all_but(&calls.map(|call| call.id.clone()).collect::<Vec<_>>());

        let (unsaved_secrets, orders, drivers, snippets, strangers) = Default::default();
        let mut supervisor =
            Self { context, path, held, unsaved_secrets, orders, drivers, snippets, strangers };
        supervisor.deal();
        for (uid, open) in unfinished {
            if !supervisor.orders.contains_key(&uid) {
                supervisor.start(Order::only_to_clear_up(uid, open.vmid), false);
            }
        }
        Ok(supervisor)
    }

    pub fn epoch(&self) -> u64 {
        self.held.epoch
    }

    pub async fn run(mut self, mut offers: watch::Receiver<Option<pb::Assignment>>) {
        tokio::spawn(keep_snippets(self.context.clone(), self.snippets.subscribe()));
        let mut housekeeping = tokio::time::interval(HOUSEKEEPING);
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
                _ = housekeeping.tick() => self.keep_house().await,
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

    /// Orders that cannot be saved are dealt all the same, so that each fails with the reason.
    async fn accept(&mut self, mut offer: pb::Assignment) {
        self.unsaved_secrets = Some(std::mem::take(&mut offer.secrets));
        self.held = offer;
        self.save().await;
        self.deal();
        self.context.freshness.dealt(&self.held);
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
            pb::Failure::new(
                pb::Reason::AgentError,
                format!("the agent on {node} cannot save its orders in {dir}: {error}"),
                format!(
                    "make room there (`df -h {}`), then `drover retry`",
                    shlex::try_quote(&dir).unwrap_or_default()
                ),
            )
        });
        self.unsaved_secrets.take_if(|_| failure.is_none());
        let before = std::mem::replace(&mut *crate::lock(&self.context.unsaved), failure.clone());
        failure.iter().filter(|_| before.is_none()).for_each(|it| tracing::error!("{it}"));
    }

    fn deal(&mut self) {
        let (mut dealt, orders) = (BTreeSet::new(), self.held.orders.clone());
        let present = orders.iter().filter(|order| order.goal() == pb::Goal::Present);
        let present: BTreeSet<&str> = present.map(|order| order.uid.as_str()).collect();
        for wire in &orders {
            let refusal =
                pb::Report { uid: wire.uid.clone(), revision: wire.revision, ..Default::default() };
            match Order::check(wire.clone(), &self.context.settings) {
                Ok(order) => {
                    let order = order.with_preset_among(&present);
                    dealt.insert(order.uid.clone());
                    // The coordinator forgets what it was told when it is restored, and ignores it while another node drives.
                    let unheard = |said: &pb::Report| {
                        (said.revision, said.state) != (order.known.revision, order.known.state)
                    };
                    if self.context.board.get(&order.uid).is_some_and(|(_, said)| unheard(&said)) {
                        self.context.board.resend(&order.uid);
                    }
                    match self.orders.get(&order.uid) {
                        // Every assignment repeats every order; only news is worth waking a driver for.
                        Some(held) => {
                            _ = held.send_if_modified(|held| {
                                let before = held
                                    .take()
                                    .map(|before| Order { known: order.known.clone(), ..before });
                                before.as_ref() != Some(&*held.insert(order))
                            });
                        }
                        None => self.start(order, true),
                    }
                }
                Err(failure) => {
                    let failed = pb::Report {
                        state: pb::report::State::Failed.into(),
                        failure: Some(failure),
                        ..refusal
                    };
                    self.context.board.post(0, &failed);
                }
            }
        }
        self.orders
            .iter()
            .filter(|(uid, _)| !dealt.contains(*uid))
            .for_each(|(_, order)| _ = order.send_replace(None));
    }

    fn start(&mut self, order: Order, assigned: bool) {
        let (sender, orders) = watch::channel(assigned.then(|| order.clone()));
        self.orders.insert(order.uid.clone(), sender);
        self.drivers.spawn(Driver::new(self.context.clone(), order, orders).run());
    }

    async fn keep_house(&mut self) {
        self.save().await;
        let context = &self.context;
        context.runner.rest_if_idle(context.settings.preload_idle).await;

        // An image is needed only until its base is made.
        let waiting = |order: &&pb::Order| {
            context
                .board
                .get(&order.uid)
                .is_none_or(|(_, report)| report.settled_revision < order.revision)
        };
        let recipes =
            self.held.orders.iter().filter(waiting).filter_map(|order| order.recipe.as_ref());
        let keys = recipes.filter_map(|recipe| Some(recipe.from_image()?.image.clone())).collect();
        if let Err(error) = context.images.keep_only(&keys) {
            tracing::warn!("cannot tidy the image cache: {error}");
        }

        let list = context.changes.cluster.borrow().clone();
        let here = list
            .iter()
            .filter(|(_, listed)| listed.node == context.node.name && !listed.is_container());
        // A config that cannot be read is not noted, and so is tried again.
        let look = |vmid, version| {
            let config = context.node.config(vmid).ok()??;
            Some((version, Marker::find(&config.description, &context.ca, vmid).map(|it| it.uid)))
        };
        let before: BTreeMap<Vmid, u64> =
            self.strangers.iter().map(|(vmid, (version, _))| (*vmid, *version)).collect();
        self.strangers = here
            .filter_map(|(vmid, listed)| {
                let known =
                    self.strangers.remove(vmid).filter(|(version, _)| *version == listed.version);
                Some((*vmid, known.or_else(|| look(*vmid, listed.version))?))
            })
            .collect();
        let marked = self.strangers.values().filter_map(|(_, uid)| uid.clone());
        let uids: Vec<String> =
            marked.filter(|uid| !self.orders.contains_key(uid.as_str())).collect();
        // The coordinator forgets the sighting of a guest that has left, so one that is back is news.
        let is_back = |(vmid, (version, uid)): (&Vmid, &(u64, Option<String>))| {
            uid.as_ref().is_some_and(|uid| uids.contains(uid)) && before.get(vmid) != Some(version)
        };
        let any_back = self.strangers.iter().any(is_back);
        context.sightings.send_if_modified(|seen| {
            std::mem::replace(&mut seen.uids, uids.clone()) != uids || any_back
        });
    }
}

/// On its own, so that a hung storage holds up nothing else.
async fn keep_snippets(
    context: Arc<Context>,
    mut wanted: watch::Receiver<Option<Vec<pb::Snippet>>>,
) {
    while wanted.changed().await.is_ok() {
        let snippets = wanted.borrow_and_update().clone().unwrap_or_default();
        if let Err(error) = snippets::sync(&context, &snippets).await {
            tracing::warn!("cannot bring the cloud-init snippets up to date yet: {error}");
            _ = tokio::time::timeout(Duration::from_secs(30), wanted.changed()).await;
            wanted.mark_changed();
        }
    }
}
