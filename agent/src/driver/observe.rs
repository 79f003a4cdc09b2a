//! A guest at rest is only looked at, and has the ledger in its notes kept up to date.
//! One stopped or deleted by hand stays so until an operator says otherwise.

use std::time::{Duration, Instant};

use drover_proto::pb::report::State;
use drover_proto::pb::{Goal, Reason};

use super::ownership::Presence;
use super::perform::Need;
use super::{Driver, Halt, Step};
use crate::changes::Pulse;
use crate::pve::config::Config;
use crate::pve::drive::Slots;

/// How often a rollback, or a look at the disks, that could not be finished is tried again.
const CLEAR_UP_PAUSE: Duration = Duration::from_secs(30);

/// The last that could be told of a guest's disks.
#[derive(Default)]
struct DisksAtRest {
    slots: Option<Slots>,
    lack: Option<String>,
    /// When asking its storage, or writing its ledger, last failed.
    failed_at: Option<Instant>,
}

impl Driver {
    /// Returns when there is a new order, or work on this one again.
    pub(super) async fn observe(&mut self) {
        let mut changes = self.context.changes.cluster.subscribe();
        let (mut seen, mut tried) = (None, Instant::now());
        let settled = self.entry.report.state() == State::Gone;
        let (mut pulse, mut disks) = (Pulse::default(), DisksAtRest::default());
        loop {
            let vmid = self.order.vmid;
            let listed = changes.borrow_and_update().get(&vmid).cloned();
            let now = Some((listed, pulse.is_running(&self.context.node, vmid)));
            if !settled && seen != now {
                let before = self.entry.report.state();
                let told = match self.look_at_disks(&mut disks).await {
                    Err(Halt::Superseded) => return,
                    Err(_) => {
                        disks.failed_at = Some(Instant::now());
                        false
                    }
                    Ok(told) => told,
                };
                if self.look(&disks).unwrap_or(false) && told {
                    seen = now;
                }
                if self.entry.report.state() == State::Working && self.has_work() {
                    // It has come back while half built; the pause keeps a disagreement from spinning.
                    _ = self.unless_superseded(changes.changed()).await;
                    return;
                }
                if self.entry.report.state() == State::Missing && before != State::Missing {
                    _ = self.record(true).await;
                }
            }
            self.publish();
            if self.entry.open.is_some() && tried.elapsed() > CLEAR_UP_PAUSE {
                _ = self.recover().await;
                (self.entry.report.step, self.entry.report.detail) = Default::default();
                (seen, tried) = (None, Instant::now());
            }
            let mut orders = self.orders.clone();
            let at_rest = seen.as_ref().filter(|_| self.entry.open.is_none());
            let stirred = async {
                // Nearly every beat finds it as it was, and should cost no more than finding that.
                while changes.changed().await.is_ok()
                    && let Some((listed, running)) = at_rest
                    && changes.borrow().get(&vmid) == listed.as_ref()
                    && pulse.is_running(&self.context.node, vmid) == *running
                {}
            };
            let woken = async {
                tokio::select! { () = stirred => false, _ = orders.changed() => true }
            };
            // What is expected of it may be amended without a new revision.
            if self.unless_superseded(woken).await.unwrap_or(true) {
                return;
            }
        }
    }

    /// False when it is worth another look soon, although nothing may change.
    async fn look_at_disks(&mut self, seen: &mut DisksAtRest) -> Result<bool, Halt> {
        // A config that is just being moved cannot be read, which is no reason to pause.
        let Ok(presence) = self.presence() else { return Ok(false) };
        let Presence::Ours(config) = presence else {
            *seen = DisksAtRest::default();
            return Ok(true);
        };
        self.recall(&config)?;
        let vmid = self.order.vmid;
        if self.order.is_disposable() || config.lock().is_some() {
            return Ok(true);
        }
        if seen.failed_at.is_some_and(|at| at.elapsed() < CLEAR_UP_PAUSE) {
            return Ok(false);
        }
        let disks = self.disks(&config).await?;
        // Someone's command may have freed a disk and not yet written the config.
        if self.expect_unchanged(vmid, &config).is_err() {
            return Ok(false);
        }
        (seen.slots, seen.lack) = (Some(disks.slots(&config)), disks.lacks_boot_disk(&config));
        if self.entry.open.is_some()
            || matches!(self.inspect_record(&config, false).await?, Need::Nothing)
        {
            return Ok(true);
        }
        if !self.context.node.members()?.quorate() {
            return Ok(false);
        }
        let written = self.take(Step::Record).await;
        (self.turn, self.entry.report.step) = Default::default();
        if let Err(Halt::Failed(failure) | Halt::Setback(failure)) = &written {
            self.log(
                tracing::Level::WARN,
                format_args!("cannot list its disks in its notes: {failure}"),
            );
            // A config that changed meanwhile is worth another try at once.
            let unchanged = self.context.node.config(vmid)?.as_ref() == Some(&config);
            seen.failed_at = unchanged.then(Instant::now);
            return Ok(false);
        }
        written.map(|()| true)
    }

    fn note_drift(&mut self, config: &Config, slots: Option<Slots>) -> std::io::Result<()> {
        if !self.order.is_disposable() {
            let expectation = self.expectation(config, false)?;
            self.entry.report.drift = expectation.drift(&self.context.node, config, slots)?;
            self.context.expectations.set(&self.order.uid, Some(expectation));
        }
        Ok(())
    }

    /// False when nothing can be told for now.
    fn look(&mut self, disks: &DisksAtRest) -> std::io::Result<bool> {
        let (presence, made) = (self.presence()?, !self.entry.report.smbios_uuid.is_empty());
        // Putting the marker back is the whole remedy, but an edit of its notes must not erase a VM.
        let mended = self.entry.failure.take_if(|failure| {
            failure.reason() == Reason::MarkerLost && matches!(presence, Presence::Ours(_))
        });
        if mended.is_some() && self.order.goal == Goal::Absent {
            self.entry.failure = Some(drover_proto::pb::Failure::new(
                Reason::MarkerLost,
                format!(
                    "VM {} was not deleted, as its marker was gone; that is back",
                    self.order.vmid
                ),
                "`drover destroy` now deletes it",
            ));
        }
        let mut failure = self.entry.failure.clone();
        let unfinished = self.entry.report.settled_revision < self.entry.report.revision;
        match (&mut failure, disks.lack.clone()) {
            (Some(failure), Some(lack)) if failure.message != lack => {
                failure.message += &format!("; {lack}");
                if failure.reason() == Reason::Cancelled && self.open_swap().is_none() {
                    failure.hint = self.without_boot_disk(lack).hint;
                }
            }
            (None, Some(lack)) if !unfinished => failure = Some(self.without_boot_disk(lack)),
            _ => {}
        }
        self.entry.report.node.clear();
        self.entry.report.drift.clear();
        self.entry.report.detail.clear();
        let state = match presence {
            Presence::NoQuorum if failure.is_none() => return Ok(false),
            Presence::Moved(node) => {
                self.entry.report.node = node.to_string();
                State::Moved
            }
            Presence::MarkerLost => {
                failure = Some(self.marker_lost());
                State::Failed
            }
            Presence::Absent | Presence::Foreign(_)
                if made && !matches!(self.order.goal, Goal::Absent | Goal::Released) =>
            {
                let vmid = self.order.vmid;
                self.entry.report.detail = match presence {
                    Presence::Foreign(holder) => format!("VMID {vmid} now belongs to {holder}"),
                    _ => format!("VM {vmid} is no longer in the cluster"),
                };
                State::Missing
            }
            _ if failure.is_some() => State::Failed,
            Presence::Ours(config) if !unfinished => {
                self.note_drift(&config, disks.slots.clone())?;
                let running = self.context.node.is_running(self.order.vmid);
                if !self.order.recipe.template {
                    self.set_condition("Started", running);
                    self.set_condition("Ready", running);
                }
                if running || self.order.recipe.template { State::Ready } else { State::Stopped }
            }
            _ => State::Working,
        };
        self.entry.report.set_state(state);
        self.entry.report.failure = failure;
        Ok(true)
    }
}
