//! One step: look, wait for whoever is in the way, record the intent, act, look again.

use std::time::{Duration, Instant};

use drover_proto::pb::{Failure, Goal, Reason};
use drover_proto::{Vmid, now_ms};

use super::gate::Cleared;
use super::ownership::Presence;
use super::{Driver, Halt, Step};
use crate::admission::{Experience, Permit, Weight};
use crate::journal::{CallRecord, Footprint, OpenStep};
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::failures::{VMID_HINT, is_lock_timeout, no_quorum};
use crate::pve::task::Upid;
use crate::settings::spell;

/// How old a count of a storage's volumes may be, so that VMs built together share one.
const CENSUS_AGE: Duration = Duration::from_secs(5);

/// A look at the guest that is younger than this is not repeated before acting on it.
const FRESH: Duration = Duration::from_millis(20);

/// What a look at the guest says a step still needs.
pub(super) enum Need {
    Nothing,
    Wait(Obstacle),
    Run(Box<Action>),
}

pub(super) struct Obstacle {
    pub detail: String,
    /// What to report if it outlasts the node's patience. Without one, the coordinator ends the wait.
    pub verdict: Option<Failure>,
}

pub(super) struct Action {
    pub call: Call,
    /// What it does, in words.
    pub detail: String,
    /// The storage whose turn it takes.
    pub storage: Option<String>,
    pub weight: Weight,
    pub footprint: Footprint,
    /// How much it will copy, when that is known better than its log tells.
    pub total_bytes: u64,
    /// Tells apart the commands of a step that needs several.
    pub part: String,
    /// An error that only shows there was nothing to do.
    pub needless_if: Option<&'static str>,
}

impl Action {
    pub fn new(call: Call, detail: impl Into<String>, storage: Option<String>) -> Self {
        Self {
            call,
            detail: detail.into(),
            storage,
            weight: Weight::Light,
            footprint: Footprint::default(),
            total_bytes: 0,
            part: String::new(),
            needless_if: None,
        }
    }

    #[must_use]
    pub fn part(self, part: &str) -> Self {
        Self { part: part.to_owned(), ..self }
    }

    /// A light call about an existing guest.
    pub fn on(config: &Config, call: Call, detail: impl Into<String>) -> Self {
        Self::new(
            call,
            detail,
            config.boot_disk().and_then(|disk| disk.storage().map(str::to_owned)),
        )
    }
}

impl From<Action> for Need {
    fn from(action: Action) -> Self {
        Self::Run(Box::new(action))
    }
}

impl Need {
    pub fn quorum() -> Self {
        let verdict = Some(no_quorum());
        Self::Wait(Obstacle { detail: "waiting for the cluster to regain quorum".into(), verdict })
    }

    fn another_look(vmid: Vmid) -> Self {
        Self::Wait(Obstacle { detail: format!("looking at VM {vmid} again"), verdict: None })
    }

    pub(super) fn lock(what: String, hint: &str) -> Self {
        Self::Wait(Obstacle {
            detail: format!("waiting: {what}"),
            verdict: Some(Failure::new(Reason::Locked, what, hint)),
        })
    }
}

impl Driver {
    pub(super) async fn take(&mut self, step: Step) -> Result<(), Halt> {
        self.entry.report.step = step.to_string();
        self.entry.report.progress = None;
        if !matches!(step, Step::Fetch | Step::Snippets | Step::Ready) {
            return self.settle(step).await;
        }
        // Snippets are written in a moment, or time out.
        self.turn.take_if(|_| step != Step::Snippets);
        step.boundary("before");
        match step {
            Step::Fetch => self.fetch().await?,
            Step::Snippets => self.place_snippets().await?,
            _ if self.needs_probing() => self.await_ready().await?,
            _ => {}
        }
        step.boundary("after");
        Ok(())
    }

    /// Runs the step's command if it is needed, and believes only the config that it worked.
    async fn settle(&mut self, step: Step) -> Result<(), Halt> {
        let mut changes = self.context.changes.cluster.subscribe();
        let (mut turn, mut blocked_since, mut done) = (None, None, Vec::new());
        loop {
            let mut states = self.context.board.states.subscribe();
            let mut orders = self.orders.clone();
            orders.mark_unchanged();
            self.follow_order()?;
            let need = self.inspect(step, &done).await?;
            let (need, looked) = (self.once_confirmed(need)?, Instant::now());
            match (need, turn.take()) {
                (Need::Nothing, _) => return Ok(()),
                (Need::Wait(obstacle), turn) => {
                    drop((turn, self.turn.take()));
                    let patience = self.context.settings.lock_timeout;
                    match obstacle.verdict {
                        Some(mut failure)
                            if blocked_since.get_or_insert_with(Instant::now).elapsed()
                                > patience =>
                        {
                            failure.message += &format!(" (waited {})", spell(patience));
                            return Err(Halt::Failed(failure));
                        }
                        Some(_) => {}
                        None => blocked_since = None,
                    }
                    self.say(obstacle.detail);
                    let woken = async {
                        tokio::select! { _ = changes.changed() => {}, _ = states.changed() => {}, _ = orders.changed() => {} }
                    };
                    self.unless_superseded(woken).await?;
                }
                (Need::Run(action), _) if done.contains(&action.part) => {
                    let message = format!(
                        "`{}` reported success, but this is still to do: {}",
                        action.call, action.detail
                    );
                    return Err(Halt::failed(
                        Reason::TaskFailed,
                        message,
                        "`drover logs` shows its tasks",
                    ));
                }
                (Need::Run(mut action), held) => {
                    let (permit, volumes_before) = match held {
                        Some(held) => held,
                        None => match self.queue(step, &action).await? {
                            given if looked.elapsed() < FRESH => given,
                            // The queue was long, so look once more now that it is our turn.
                            given => {
                                turn = Some(given);
                                continue;
                            }
                        },
                    };
                    if let Some(target) = &mut action.footprint.target {
                        let listing = self.volumes_on(target, self.order.vmid);
                        target.volumes_before = self.unless_superseded(listing).await??;
                    }
                    // The count may be older than the guest's newest disks.
                    let config = self.context.node.config(self.order.vmid)?.unwrap_or_default();
                    action.footprint.volumes_before = [volumes_before, config.volumes()].concat();
                    done.push(action.part.clone());
                    self.log(tracing::Level::INFO, &action.detail);
                    let call = self.clear(&mut action, &config).await?;
                    self.act(step, &call, *action, &permit).await?;
                    (blocked_since, self.advanced, self.turn) = (None, true, Some(permit));
                }
            }
        }
    }

    /// Takes in what may change without a new revision.
    pub(super) fn follow_order(&mut self) -> Result<(), Halt> {
        {
            let latest = self.orders.borrow();
            let latest = latest.as_ref().filter(|it| it.revision <= self.order.revision);
            let (latest, order) = (latest.ok_or(Halt::Superseded)?, &mut self.order);
            (order.start_after, order.preset) = (latest.start_after.clone(), latest.preset.clone());
            (order.consent, order.protection) = (latest.consent.clone(), latest.protection.clone());
        }
        self.take_protection();
        Ok(())
    }

    /// `done` are the parts of the step that have just been run.
    async fn inspect(&mut self, step: Step, done: &[String]) -> Result<Need, Halt> {
        let (acted, presence) = (!done.is_empty(), self.presence()?);
        if matches!(presence, Presence::Foreign(_)) {
            self.reopen_if_cut_short()?;
        }
        let need = match (presence, self.order.goal == Goal::Absent) {
            (Presence::Foreign(_) | Presence::Absent, _) if step == Step::Mark => {
                self.inspect_adoption()?
            }
            (Presence::Foreign(_) | Presence::Absent | Presence::MarkerLost, _)
                if step == Step::Unmark =>
            {
                Need::Nothing
            }
            (Presence::Ours(config), deleting) => {
                self.note_made(&config);
                self.recall(&config)?;
                self.reopen_if_abandoned(&config)?;
                if deleting {
                    self.refuse_if_kept(&config)?;
                }
                // Halfway through its making, a config can look as if nothing were left to do.
                let obstacle = self.obstacle(self.order.vmid, &config, true);
                if let Some(obstacle) = obstacle.filter(|_| config.lock().is_some() && !acted) {
                    return Ok(obstacle);
                }
                let need = match step {
                    Step::LeaveHa | Step::Stop | Step::Destroy => {
                        self.inspect_delete(step, &config, acted).await?
                    }
                    Step::Configure => self.inspect_settings(&config, acted).await?,
                    Step::Grow => self.inspect_sizes(&config, done).await?,
                    Step::Start => self.inspect_start(&config, acted).await?,
                    Step::Shutdown => self.inspect_shutdown(&config, acted).await?,
                    Step::DeleteSnapshots
                    | Step::Restore
                    | Step::Detach
                    | Step::Move
                    | Step::Fit => self.inspect_swap(step, &config).await?,
                    Step::Discard => self.inspect_discard(&config).await?,
                    Step::Record => self.inspect_record(&config, acted).await?,
                    Step::Unmark => self.inspect_release(&config)?,
                    _ => self.inspect_build(step, &config)?,
                };
                let vmid = self.order.vmid;
                match (need, self.obstacle(vmid, &config, true)) {
                    (Need::Run(_), Some(obstacle)) => obstacle,
                    // Someone's command may have come and gone while its storage was being asked.
                    (Need::Run(_), None) if self.context.node.config(vmid)? != Some(config) => {
                        Need::another_look(vmid)
                    }
                    (need, _) => need,
                }
            }
            (Presence::NoQuorum, _) => Need::quorum(),
            (Presence::MarkerLost, _) => return Err(Halt::Failed(self.marker_lost())),
            (Presence::Moved(_), _) => return Err(Halt::Lost),
            (Presence::Foreign(_) | Presence::Absent, true) => Need::Nothing,
            (_, false) if !self.entry.may_build && !self.entry.report.smbios_uuid.is_empty() => {
                return Err(Halt::Lost);
            }
            (_, false) if !step.makes_guest() => {
                let message = format!("VM {} went away while it was being made", self.order.vmid);
                return Err(Halt::Setback(Failure::new(
                    Reason::TaskFailed,
                    message,
                    "`drover retry` makes it again",
                )));
            }
            (Presence::Foreign(holder), false) => match self.forgotten_stub(step)? {
                Some(obstacle) => obstacle,
                None => return Err(self.taken(&holder)),
            },
            (Presence::Absent, false) => {
                self.forget_machine();
                self.inspect_origin()?
            }
        };
        // Without quorum, destroy frees the disks and then cannot remove the config.
        Ok(if matches!(need, Need::Run(_)) && !self.context.node.members()?.quorate() {
            Need::quorum()
        } else {
            need
        })
    }

    /// With the journal lost, an unmarked stub that is still being made may be ours. Its end will tell.
    fn forgotten_stub(&self, step: Step) -> Result<Option<Need>, Halt> {
        let (known, vmid) = (&self.order.known, self.order.vmid);
        if known.step != step.to_string() {
            return Ok(None);
        }
        let mut tasks = known.tasks.iter().filter_map(|task| task.upid.parse::<Upid>().ok());
        let at_work = tasks.any(|task| task.worker().is_alive())
            || self.context.node.vm_flock(vmid).is_some();
        // Read after that, since the task may have ended well in between.
        let stub = self.context.node.config(vmid)?.filter(|config| at_work && config.is_stub());
        if !matches!(self.presence()?, Presence::Foreign(_)) {
            return Ok(Some(Need::another_look(vmid)));
        }
        Ok(stub.and_then(|stub| self.obstacle(vmid, &stub, true)))
    }

    fn taken(&mut self, holder: &str) -> Halt {
        self.forget_machine();
        Halt::failed(
            Reason::VmidTaken,
            format!("VMID {} is taken by {holder}", self.order.vmid),
            VMID_HINT,
        )
    }

    /// Someone else's hold on a VM. Clones share their source's flock, so only a writer minds a shared one.
    pub(super) fn obstacle(&self, vmid: Vmid, config: &Config, writing: bool) -> Option<Need> {
        let node = &self.context.node;
        if let Some(lock) = config.lock() {
            let (by, hint) = match (lock, node.lock_holder(vmid)) {
                ("suspended", _) => (
                    ": it is hibernated".to_owned(),
                    format!("`qm resume {vmid}` wakes it; then `drover retry`"),
                ),
                (_, Some(holder)) => {
                    (format!(" by {holder}"), "`drover retry` when that is done".to_owned())
                }
                (_, None) => (
                    ", and no task on its node holds it".to_owned(),
                    format!("if nothing is at work on it, `qm unlock {vmid}`; then `drover retry`"),
                ),
            };
            return Some(Need::lock(format!("VM {vmid} has `lock: {lock}`{by}"), &hint));
        }
        let flock = node.vm_flock(vmid).filter(|flock| writing || flock.exclusive)?;
        Some(Need::lock(
            format!("VM {vmid} is locked by {}", flock.holder()),
            "`drover retry` when that is done",
        ))
    }

    /// Waits for a turn, and notes which volumes of our VMID are there beforehand.
    async fn queue(&mut self, step: Step, action: &Action) -> Result<(Permit, Vec<String>), Halt> {
        let context = self.context.clone();
        let storage =
            action.storage.as_deref().map(|id| context.node.storage(id)).transpose()?.flatten();
        let permit =
            match self.turn.take().and_then(|turn| turn.renewed(storage.as_ref(), action.weight)) {
                Some(permit) => permit,
                None => {
                    let place = storage
                        .as_ref()
                        .map(|storage| format!(" on {}", storage.id))
                        .unwrap_or_default();
                    self.say(format!("waiting its turn{place} before {}", action.detail));
                    self.unless_superseded(context.admission.admit(storage.as_ref(), action.weight))
                        .await?
                }
            };

        let since = Instant::now()
            .checked_sub(CENSUS_AGE)
            .map_or(self.unsettled_at, |recent| recent.max(self.unsettled_at));
        let before = self
            .unless_superseded(self.volumes(self.order.vmid, &action.footprint.storages, since))
            .await??;
        match before.first() {
            Some(volume) if step.makes_guest() => Err(self.taken(&format!("the volume {volume}"))),
            _ => Ok((permit, before)),
        }
    }

    pub(super) async fn volumes(
        &self,
        vmid: Vmid,
        storages: &[String],
        since: Instant,
    ) -> Result<Vec<String>, Halt> {
        let mut found = Vec::new();
        for storage in
            self.context.node.storages()?.iter().filter(|storage| storages.contains(&storage.id))
        {
            let volumes = self.context.volumes(storage, since).await.map_err(Halt::storage_away)?;
            found.extend(
                volumes
                    .iter()
                    .filter(|volume| volume.vmid == vmid.get())
                    .map(|volume| volume.id.clone()),
            );
        }
        Ok(found)
    }

    async fn act(
        &mut self,
        step: Step,
        call: &Cleared,
        action: Action,
        permit: &Permit,
    ) -> Result<(), Halt> {
        let Action { detail, storage, footprint, total_bytes, needless_if, .. } = action;
        let record = self.new_call(call.call());
        self.entry.open = Some(OpenStep {
            step,
            vmid: self.order.vmid,
            footprint,
            call: record,
            undo: None,
            scrapping: false,
        });
        if let Err(error) = self.record(true).await {
            self.entry.open = None;
            return Err(error.into());
        }
        self.say(detail);
        step.boundary("before");
        let began = Instant::now();
        let ending = self.launch(call, storage, total_bytes).await;
        permit.note(Experience {
            // A start takes as long as the guest's memory and devices do.
            took: (step != Step::Start).then(|| began.elapsed()),
            waited: ending.waited,
            timed_out: ending.failure().is_some_and(is_lock_timeout),
        });
        step.boundary("after");
        self.close(&ending).await?;
        match ending.failure().zip(needless_if) {
            Some((failure, sign)) if failure.message.contains(sign) => Ok(()),
            _ => ending.into_result(),
        }
    }

    pub(super) fn new_call(&self, call: &Call) -> CallRecord {
        CallRecord {
            id: self.context.runner.new_call_id(),
            command: call.to_string(),
            since_ms: now_ms(),
            expects: call.task.map(|(kind, vmid)| (kind.to_owned(), vmid)),
            process: None,
            task: None,
            signalled: false,
        }
    }
}
