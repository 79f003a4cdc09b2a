//! One driver per guest. It brings the guest to each revision once, then only observes it.
//!
//! A step looks at what is there, records its intent, acts, and looks again. After a crash the same code
//! runs from the top and finds its place; only a command that was under way needs `clear_up` first.

mod adopt;
mod build;
mod clear_up;
mod delete;
mod discard;
mod find_task;
mod follow;
mod gate;
mod mend;
mod observe;
mod order;
mod ownership;
mod perform;
mod power;
mod ready;
mod record;
mod replace;
mod revert;
mod settings;
mod step;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use drover_proto::logging::Guest;
use drover_proto::pb::errand::Power;
use drover_proto::pb::report::State;
use drover_proto::pb::{Failure, Goal, Reason};
use drover_proto::{Uid, now_ms, pb};
use tokio::sync::watch;
use tracing::Level;

pub use self::order::Order;
use self::record::SeenStamps;
pub use self::step::Step;
use crate::admission::Permit;
use crate::context::Context;
use crate::journal::Entry;

/// Why work on a revision stops short.
#[derive(Debug)]
enum Halt {
    Failed(Failure),
    /// Worth another try.
    Setback(Failure),
    /// There is a newer order, or none.
    Superseded,
    /// The guest is on another node, or gone; observing it says which.
    Lost,
}

impl From<std::io::Error> for Halt {
    fn from(error: std::io::Error) -> Self {
        Self::Setback(Failure::new(
            Reason::AgentError,
            error.to_string(),
            "mend that on the node, then `drover retry`",
        ))
    }
}

impl Halt {
    fn failed(reason: Reason, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Failed(Failure::new(reason, message, hint))
    }

    fn invalid(message: impl Into<String>) -> Self {
        Self::failed(
            Reason::InvalidConfiguration,
            message,
            "correct the fleet file or the node, then apply again",
        )
    }

    fn storage_away(message: String) -> Self {
        Self::Setback(Failure::new(
            Reason::StorageUnavailable,
            message,
            crate::pve::failures::STORAGE_HINT,
        ))
    }
}

pub struct Driver {
    context: Arc<Context>,
    orders: watch::Receiver<Option<Order>>,
    order: Order,
    entry: Entry,
    /// The file that `Import` reads, once `Fetch` has it.
    image: Option<PathBuf>,
    /// Counts of volumes from before this may still show what a failed command has since lost.
    unsettled_at: Instant,
    /// A command has worked since the last setback.
    advanced: bool,
    /// The call that `reopen_if_cut_short` has already looked at again.
    reopened: String,
    /// The last command's turn, kept for the next unless something must be waited for first.
    turn: Option<Permit>,
    stamps: Option<SeenStamps>,
    /// The entry is the coordinator's last report, and the VM's notes may know better.
    without_journal: bool,
}

impl Driver {
    pub fn new(
        context: Arc<Context>,
        order: Order,
        orders: watch::Receiver<Option<Order>>,
    ) -> Self {
        Self {
            context,
            orders,
            order,
            entry: Entry::default(),
            image: None,
            unsettled_at: Instant::now(),
            advanced: false,
            reopened: String::new(),
            turn: None,
            stamps: None,
            without_journal: false,
        }
    }

    /// False if the order is withdrawn before the journal can be read. Until then nothing is done to the guest.
    async fn read_journal(&mut self) -> bool {
        let mut beats = self.context.changes.cluster.subscribe();
        loop {
            let error = match self.context.journal.load(&self.order.uid) {
                Ok(entry) => {
                    self.without_journal = entry.is_none();
                    self.entry = entry.unwrap_or_else(|| self.entry_as_known());
                    return true;
                }
                Err(error) => error,
            };
            let Some(order) = self.latest_order() else { return false };
            self.order = order;
            let hint = "fix that file, or remove it to go on from what the VM's notes and the coordinator know";
            let report = pb::Report {
                uid: self.order.uid.to_string(),
                revision: self.order.revision,
                state: State::Failed.into(),
                failure: Some(Failure::new(Reason::AgentError, error.to_string(), hint)),
                protection: None,
                ..self.order.known.clone()
            };
            self.context.board.post(self.order.vmid.get(), &report);
            tokio::select! { _ = beats.changed() => {}, _ = self.orders.changed() => {} }
        }
    }

    /// For a guest that was handed over, or whose journal was lost.
    fn entry_as_known(&self) -> Entry {
        let report = pb::Report { uid: self.order.uid.to_string(), ..self.order.known.clone() };
        let failure = report.failure.clone().filter(|_| report.settled_revision < report.revision);
        Entry { may_build: report.smbios_uuid.is_empty(), report, failure, ..Entry::default() }
    }

    pub async fn run(mut self) -> Uid {
        if !self.read_journal().await {
            self.context.board.remove(&self.order.uid);
            return self.order.uid;
        }
        while let Some(order) = self.latest_order() {
            self.order = order;
            if self.take_protection()
                && let Err(error) = self.record(true).await
            {
                self.log(Level::ERROR, error);
            }
            if self.order.revision > self.entry.report.revision {
                self.begin_revision();
            }
            self.share_history();
            if self.has_work() {
                self.entry.report.set_state(State::Working);
                self.entry.report.drift.clear();
                self.context.expectations.set(&self.order.uid, None);
                let outcome = self.pursue_with_retries().await;
                if !self.conclude(outcome).await {
                    continue;
                }
            }
            self.observe().await;
        }
        self.retire().await;
        self.order.uid
    }

    fn latest_order(&mut self) -> Option<Order> {
        self.orders.borrow_and_update().clone()
    }

    /// An order older than the journal comes from a store restored from a backup, and is not acted on.
    fn has_work(&self) -> bool {
        let report = &self.entry.report;
        self.order.revision == report.revision
            && report.settled_revision < report.revision
            && self.entry.failure.is_none()
            && report.state() != State::Missing
    }

    fn begin_revision(&mut self) {
        let Entry { report, failure, may_build, .. } = &mut self.entry;
        let finished = report.revision > 0 && report.settled_revision == report.revision;
        report.revision = self.order.revision;
        if finished && self.order.goal == Goal::Cancelled {
            // The cancel came too late to stop anything.
            report.settled_revision = report.revision;
            return;
        }
        report.set_state(State::Working);
        (report.failure, *failure) = (None, None);
        *may_build = self.order.recipe.template || self.order.known.smbios_uuid.is_empty();
        report.warnings.clear();
        self.stamps = None;
    }

    async fn pursue_with_retries(&mut self) -> Result<(), Halt> {
        let retries = self.context.settings.retries;
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(250))
            .with_max_delay(Duration::from_secs(20));
        let pauses = pauses.with_jitter().with_max_times(retries);
        let mut remaining = pauses.build().zip(1..);
        let mut setbacks_at = std::collections::BTreeSet::new();
        loop {
            let outcome = self.pursue().await;
            self.turn = None;
            let mut failure = match outcome {
                Err(Halt::Setback(failure)) => failure,
                outcome => return outcome,
            };
            // A rollback may undo the steps before it, and doing those again is no progress.
            let first_here = setbacks_at.insert(self.entry.report.step.clone());
            if std::mem::take(&mut self.advanced) && first_here {
                remaining = pauses.build().zip(1..);
            }
            let Some((pause, attempt)) = remaining.next() else {
                if retries > 0 {
                    failure.message += &format!(" (tried {} times)", retries.saturating_add(1));
                }
                return Err(Halt::Failed(failure));
            };
            self.log(Level::INFO, format_args!("will retry: {failure}"));
            self.say(format!("retry {attempt} of {retries} after: {failure}"));
            self.unless_superseded(tokio::time::sleep(pause)).await?;
        }
    }

    async fn pursue(&mut self) -> Result<(), Halt> {
        self.recover().await?;
        let steps = match (self.order.goal, &self.order.objection) {
            (Goal::Absent, _) => Step::DELETE.to_vec(),
            (Goal::Released, _) => vec![Step::Unmark],
            (Goal::Present, None) => Step::road(&self.order),
            (Goal::Present, Some(objection)) => return Err(Halt::Failed(objection.clone())),
            (Goal::Cancelled | Goal::Unspecified, _) => {
                self.note_if_made()?;
                self.forget_unbegun_swap()?;
                return Err(Halt::failed(
                    Reason::Cancelled,
                    format!("cancelled{}", self.end_downtime().await?),
                    "`drover retry` goes on with it; `drover destroy` removes it",
                ));
            }
        };
        if let Some(failure) = crate::lock(&self.context.unsaved).clone() {
            return Err(Halt::Failed(failure));
        }
        let context = &self.context;
        self.unless_superseded(context.node.learn_abilities(&context.runner)).await??;
        if steps.contains(&Step::Pool) {
            self.unless_superseded(context.ask_pve_version()).await?;
        }
        for step in steps {
            self.take(step).await?;
        }
        self.ask_recovered_addresses().await?;
        Ok(())
    }

    /// False when there is a newer order to turn to at once.
    async fn conclude(&mut self, outcome: Result<(), Halt>) -> bool {
        let report = &mut self.entry.report;
        (report.step, report.detail, report.progress) = Default::default();
        match outcome {
            Err(Halt::Superseded) => return false,
            Err(Halt::Lost) => {}
            Err(Halt::Failed(failure) | Halt::Setback(failure)) => {
                self.log(Level::WARN, format_args!("failed: {failure}"));
                self.entry.failure = Some(failure);
            }
            Ok(()) => {
                self.entry.resume = false;
                report.settled_revision = report.revision;
                report.set_state(match self.order.goal {
                    Goal::Absent | Goal::Released => State::Gone,
                    _ if self.order.recipe.start || self.order.recipe.template => State::Ready,
                    _ => State::Stopped,
                });
                let state = match report.state() {
                    State::Ready if self.order.errand.power() == Power::Off => State::Stopped,
                    state => state,
                };
                self.log(Level::INFO, format_args!("{state:?}"));
            }
        }
        if let Err(error) = self.context.journal.compact(&self.order.uid, &self.entry).await {
            self.log(Level::ERROR, format_args!("cannot write the journal: {error}"));
        }
        true
    }

    async fn retire(&mut self) {
        if let Err(halt) = self.recover().await {
            self.log(Level::WARN, format_args!("cannot clear up until the next start: {halt:?}"));
        } else if self.entry.report.state() != State::Gone {
            self.context.journal.forget(&self.order.uid);
        }
        self.context.board.remove(&self.order.uid);
        self.context.histories.set(&self.order.uid, None);
        self.context.expectations.set(&self.order.uid, None);
    }

    fn log(&self, level: Level, message: impl std::fmt::Display) {
        let Order { fleet, name, vmid, .. } = &self.order;
        let fleet = Some(fleet.as_str()).filter(|fleet| !fleet.is_empty());
        Guest { fleet, vm: name, vmid: *vmid, node: &self.context.node.name }.log(level, message);
    }

    /// Says what it does or waits for.
    fn say(&mut self, detail: impl Into<String>) {
        self.entry.report.detail = detail.into();
        self.publish();
    }

    fn share_history(&self) {
        self.context.histories.set(&self.order.uid, Some(self.history()));
    }

    fn publish(&self) {
        self.share_history();
        self.context.board.post(self.order.vmid.get(), &self.entry.report);
    }

    fn warn(&mut self, warning: String) {
        let warnings = &mut self.entry.report.warnings;
        if !warnings.contains(&warning) && warnings.len() < 20 {
            warnings.push(warning);
        }
    }

    fn has_condition(&self, kind: &str) -> bool {
        self.entry.report.conditions.iter().any(|held| held.r#type == kind && held.status)
    }

    fn set_condition(&mut self, kind: &str, status: bool) {
        let conditions = &mut self.entry.report.conditions;
        let condition = pb::Condition { r#type: kind.to_owned(), status, since_ms: now_ms() };
        match conditions.iter_mut().find(|held| held.r#type == kind) {
            Some(held) if held.status != status => *held = condition,
            None if status => conditions.push(condition),
            _ => {}
        }
    }

    async fn record(&self, synced: bool) -> std::io::Result<()> {
        let appended = self.context.journal.append(&self.order.uid, &self.entry, synced).await;
        appended.map_err(|error| {
            std::io::Error::other(format!("the agent cannot write its journal: {error}"))
        })
    }

    /// Every wait goes through here, so that none outlasts a `cancel`.
    async fn unless_superseded<T>(&self, work: impl Future<Output = T>) -> Result<T, Halt> {
        let (mut orders, revision) = (self.orders.clone(), self.order.revision);
        tokio::select! {
            biased;
            _ = orders.wait_for(|order| order.as_ref().is_none_or(|order| order.revision > revision)) => Err(Halt::Superseded),
            done = work => Ok(done),
        }
    }
}
