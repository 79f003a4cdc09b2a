//! Follows a running command to its end, however long that takes, as long as it shows signs of life.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

use drover_proto::pb;
use drover_proto::pb::{Failure, Goal, Reason};
use futures_util::future::OptionFuture;
use rustix::process::Signal;

use super::gate::Cleared;
use super::{Driver, Halt};
use crate::journal::CallRecord;
use crate::pve::failures::{Remedy, classify};
use crate::pve::process::{self, ProcessId};
use crate::pve::runner::{Output, Running};
use crate::pve::task::{LogReader, Upid, Verdict};
use crate::settings::spell;

/// How long Proxmox gets to roll back after its SIGTERM, without a sign of life.
const LONGEST_GRACE: Duration = Duration::from_secs(60);
const KEPT_TASKS: usize = 40;
const TASK_LIST_LOCK: &str = "tasks/.active.lock";

/// How a command ended.
pub(super) struct Ending {
    pub outcome: Outcome,
    /// It said itself how it went, and so had the chance to clear up.
    pub orderly: bool,
    pub task: Option<Upid>,
    /// All that it complained of.
    pub complaints: String,
    /// It had to wait for one of Proxmox's locks.
    pub waited: bool,
    /// When it and its worker were last seen to run, if this agent saw them end.
    pub ended_ms: Option<i64>,
}

pub(super) enum Outcome {
    Success,
    Error(Remedy, Failure),
    Cancelled,
}

impl Ending {
    pub fn succeeded(&self) -> bool {
        matches!(self.outcome, Outcome::Success)
    }

    pub fn failure(&self) -> Option<&Failure> {
        if let Outcome::Error(_, failure) = &self.outcome { Some(failure) } else { None }
    }

    pub fn into_result(self) -> Result<(), Halt> {
        match self.outcome {
            Outcome::Success => Ok(()),
            Outcome::Cancelled => Err(Halt::Superseded),
            Outcome::Error(Remedy::Retry, failure) => Err(Halt::Setback(failure)),
            Outcome::Error(Remedy::Fail | Remedy::AnotherVmid, failure) => {
                Err(Halt::Failed(failure))
            }
        }
    }
}

/// What is known so far of a command under way.
struct Watch {
    record: CallRecord,
    output: Output,
    task: Option<Upid>,
    log_file: Option<File>,
    log: LogReader,
    log_bytes: u64,
    stalled: bool,
    cancelled: bool,
}

impl Watch {
    fn read_log(&mut self) {
        let mut buffer = [0; 8192];
        while let Some(read) = self
            .log_file
            .as_mut()
            .and_then(|file| file.read(&mut buffer).ok())
            .filter(|read| *read > 0)
        {
            self.log.feed(&buffer[..read]);
            self.log_bytes += read as u64;
        }
    }

    /// The worker, unless the node has restarted since and the number means something else.
    fn worker(&self) -> Option<ProcessId> {
        let this_boot = self.record.process.as_ref().is_none_or(ProcessId::is_of_this_boot);
        self.task.as_ref().filter(|_| this_boot).map(Upid::worker)
    }

    /// The command, its worker, and all that they have started.
    fn processes(&self) -> Vec<ProcessId> {
        let mut found: Vec<ProcessId> =
            self.record.process.iter().filter(|process| process.is_alive()).cloned().collect();
        found.extend(self.worker().iter().flat_map(ProcessId::session));
        let mut others: Vec<_> = process::all().filter(|stat| !found.contains(&stat.id)).collect();
        while let Some(child) =
            others.iter().position(|stat| found.iter().any(|parent| parent.pid == stat.parent))
        {
            found.push(others.swap_remove(child).id);
        }
        found
    }

    /// Changes whenever it prints, reads or writes anything.
    fn pulse(&self) -> (u64, u64) {
        (
            self.log_bytes + self.output.bytes(),
            self.processes().iter().map(ProcessId::io_bytes).fold(0, u64::wrapping_add),
        )
    }
}

impl Driver {
    /// The journal's record of the command to follow: the one clearing up, if there is one.
    fn current_call(&mut self) -> Option<&mut CallRecord> {
        let open = self.entry.open.as_mut()?;
        Some(open.undo.as_mut().unwrap_or(&mut open.call))
    }

    /// Starts the command that the journal has just been told of.
    pub(super) async fn launch(
        &mut self,
        call: &Cleared,
        storage: Option<String>,
        total_bytes: u64,
    ) -> Ending {
        let id = self.current_call().map(|record| record.id.clone()).unwrap_or_default();
        match self.context.runner.spawn(call.call(), &self.context.runner.output(&id)).await {
            Ok(running) => self.follow(running, storage, total_bytes).await,
            Err(error) => {
                let failure = Failure::new(
                    Reason::AgentError,
                    error.to_string(),
                    "mend that on the node, then `drover retry`",
                );
                Ending {
                    outcome: Outcome::Error(Remedy::Fail, failure),
                    orderly: true,
                    task: None,
                    complaints: String::new(),
                    waited: false,
                    ended_ms: None,
                }
            }
        }
    }

    /// Picks up the journal's current command, which may have ended long ago.
    pub(super) async fn reattach(&mut self) -> Ending {
        let (id, process) = self
            .current_call()
            .map(|record| (record.id.clone(), record.process.clone()))
            .unwrap_or_default();
        let running = Running::reattach(&self.context.runner.output(&id), process);
        let total_bytes = self.entry.report.progress.map_or(0, |progress| progress.total_bytes);
        self.follow(running, None, total_bytes).await
    }

    async fn follow(
        &mut self,
        mut running: Running,
        storage: Option<String>,
        total_bytes: u64,
    ) -> Ending {
        let context = self.context.clone();
        let mut log_changes = context.changes.tasks.subscribe();
        let mut record = self.current_call().cloned().unwrap_or_default();
        record.process.clone_from(&running.process);
        let mut watch = Watch {
            output: context.runner.output(&record.id),
            task: record.task.as_ref().and_then(|task| task.parse().ok()),
            record,
            log_file: None,
            log: LogReader::default(),
            log_bytes: 0,
            stalled: false,
            cancelled: false,
        };
        let (mut orders, revision) = (self.orders.clone(), self.entry.report.revision);
        let open = self.entry.open.as_ref();
        let cancellable =
            open.is_some_and(|open| open.step.can_be_cancelled() && open.undo.is_none());
        // An agent that was down when the order to stop came finds it already current.
        let called_off = move |order: &Option<super::Order>| {
            order
                .as_ref()
                .is_some_and(|order| order.goal != Goal::Present && order.revision >= revision)
        };
        let (detail, limit) = (self.entry.report.detail.clone(), context.settings.stall_timeout);
        let mut beat = tokio::time::interval_at((Instant::now() + limit / 8).into(), limit / 8);
        let mut lock_beat = context.changes.cluster.subscribe();
        let (mut pulse, mut alive_at) = ((0, 0), Instant::now());
        let mut status: Option<Option<ExitStatus>> = None;
        let mut seen_alive = watch.record.process.as_ref().is_some_and(ProcessId::is_alive);
        loop {
            self.catch_up(&mut watch, status, total_bytes).await;
            // After a task that ended well, `qm` only updates the task list, and is not waited for.
            let over = status.is_some() || watch.log.verdict == Some(Verdict::Ok);
            // Without its parent the worker dies at its next line of output, or finishes unseen.
            let orphan = watch.worker().filter(|worker| over && worker.is_alive());
            if over && orphan.is_none() {
                break;
            }
            seen_alive |= orphan.is_some();
            tokio::select! {
                ended = running.ended(), if status.is_none() => status = Some(ended),
                Some(()) = OptionFuture::from(orphan.as_ref().map(ProcessId::exited)) => {}
                _ = log_changes.changed() => {}
                _ = lock_beat.changed() => {
                    let waits = watch.log.recent.last().cloned().unwrap_or_else(|| watch.output.stderr()).trim_end().ends_with("acquire lock...");
                    let holder = storage.as_ref().filter(|_| waits).and_then(|id| Some((id, context.node.storage_flock(id)?.holder())));
                    if !watch.record.signalled {
                        self.say(holder.map_or_else(|| detail.clone(), |(id, holder)| format!("waiting: storage {id} is locked by {holder}")));
                    }
                }
                Ok(()) = async { orders.wait_for(called_off).await.map(drop) }, if cancellable && !watch.cancelled => {
                    (watch.cancelled, alive_at) = (true, Instant::now());
                    self.interrupt(&mut watch, "cancelling; Proxmox is rolling back").await;
                }
                _ = beat.tick() => {
                    let before = std::mem::replace(&mut pulse, watch.pulse());
                    if before != pulse {
                        alive_at = Instant::now();
                    } else if watch.record.signalled && alive_at.elapsed() > limit.min(LONGEST_GRACE) {
                        self.say(format!("`{}` does not end; its storage may be hung", watch.record.command));
                        watch.record.process.iter().chain(&watch.worker()).for_each(|process| process.signal(Signal::KILL));
                    } else if alive_at.elapsed() > limit {
                        (watch.stalled, alive_at) = (true, Instant::now());
                        self.interrupt(&mut watch, "stalled; ending its task").await;
                    }
                }
            }
        }
        let ended_ms = seen_alive.then(drover_proto::now_ms);
        let last_line =
            watch.log_file.as_ref().and_then(|log| log.metadata().ok()?.modified().ok());
        watch.output.log_end(last_line.unwrap_or_else(SystemTime::now));
        if watch.log.verdict != Some(Verdict::Ok) {
            self.end_stray_copies(&watch).await;
        }
        watch.log.warnings.iter().for_each(|warning| self.warn(warning.clone()));
        Ending { ended_ms, ..judge(watch, status.flatten(), limit) }
    }

    /// Reads what is new in the task's log, once the task has been found.
    async fn catch_up(
        &mut self,
        watch: &mut Watch,
        status: Option<Option<ExitStatus>>,
        total_bytes: u64,
    ) {
        if watch.task.is_none() {
            watch.task = match status {
                None => self.find_live_task(&watch.record),
                Some(status) => self.find_ended_task(&watch.record, &watch.output, status),
            };
        }
        if let Some(task) = watch.task.as_ref().filter(|_| watch.log_file.is_none()) {
            watch.log_file = File::open(self.context.node.task_log(task)).ok();
            watch.record.task = Some(task.to_string());
            let (tasks, task) = (
                &mut self.entry.report.tasks,
                pb::TaskRef { node: self.context.node.name.to_string(), upid: task.to_string() },
            );
            if !tasks.contains(&task) {
                tasks.drain(..(tasks.len() + 1).saturating_sub(KEPT_TASKS));
                tasks.push(task);
            }
        }
        self.note(&watch.record).await;
        watch.read_log();
        if let Some(mut progress) = watch
            .log
            .progress()
            .filter(|_| total_bytes > 0 || watch.record.command.ends_with("create"))
        {
            // The log rounds its sizes, and knows nothing of the disks still to come.
            if total_bytes > 0 {
                progress =
                    pb::Progress { done_bytes: progress.done_bytes.min(total_bytes), total_bytes };
            }
            self.entry.report.progress = Some(progress);
        }
        self.publish();
    }

    async fn note(&mut self, record: &CallRecord) {
        if self
            .current_call()
            .is_some_and(|held| std::mem::replace(held, record.clone()) != *record)
        {
            // Whose a stub is turns on these, so where there may be one they must outlast a power cut.
            let synced =
                self.entry.open.as_ref().is_some_and(|open| {
                    open.step.makes_guest() || open.step == super::Step::Destroy
                });
            if let Err(error) = self.record(synced).await {
                self.log(tracing::Level::ERROR, error);
            }
        }
    }

    /// Exactly one SIGTERM, which `qm` passes on so that its worker rolls back.
    async fn interrupt(&mut self, watch: &mut Watch, detail: &str) {
        if std::mem::replace(&mut watch.record.signalled, true) {
            return;
        }
        self.say(detail);
        self.note(&watch.record).await;
        let qm = watch.record.process.clone().filter(ProcessId::is_alive);
        qm.or_else(|| watch.worker()).iter().for_each(|process| process.signal(Signal::TERM));
    }

    /// A killed worker's `qemu-img` goes on writing to the disk we are about to free.
    async fn end_stray_copies(&self, watch: &Watch) {
        let Some(open) = &self.entry.open else { return };
        let volume = format!("vm-{}-", open.vmid);
        // A session's number may be reused by a daemon, QEMU included; only a copy into our VMID is ended.
        let copies = |process: &ProcessId| {
            let arguments = process::arguments(process.pid);
            arguments.iter().any(|argument| argument.contains(&volume))
                && !arguments.iter().any(|argument| argument == "-pidfile")
        };
        for stray in watch.worker().iter().flat_map(ProcessId::session).filter(copies) {
            stray.signal(Signal::KILL);
            stray.exited().await;
        }
    }
}

/// Exit 0 with a failed task is failure, and a task that ended well is success whatever became of `qm`.
fn judge(watch: Watch, status: Option<ExitStatus>, stall_timeout: Duration) -> Ending {
    let Watch { record, output, task, log, stalled, cancelled, .. } = watch;
    let (stderr, command) = (output.stderr(), &record.command);
    let lines = stderr
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && *line != "OK" && !line.starts_with("trying to acquire"));
    // After a refusal, qm adds its usage.
    let said = lines
        .filter(|line| !line.starts_with(&format!("{command} ")))
        .collect::<Vec<_>>()
        .join(" ");
    let exited = status.and_then(|status| status.code());
    let error = |message: String| {
        let (remedy, failure) = classify(format!("{command}: {message}"), &log.recent);
        Outcome::Error(remedy, failure)
    };
    // Without its task, the exit status of these two says nothing, but their complaint does.
    let always_exits_0 =
        record.expects.as_ref().is_some_and(|(kind, _)| kind == "resize" || kind == "qmtemplate");
    let outcome = match &log.verdict {
        Some(Verdict::Ok) => Outcome::Success,
        None if exited == Some(0) && (said.is_empty() || !always_exits_0 || task.is_some()) => {
            Outcome::Success
        }
        _ if cancelled => Outcome::Cancelled,
        _ if stalled => {
            let message = format!(
                "`{command}` showed no sign of life for {}, and was ended",
                spell(stall_timeout)
            );
            Outcome::Error(
                Remedy::Fail,
                Failure::new(Reason::Stalled, message, "check the storage, then `drover retry`"),
            )
        }
        Some(Verdict::Error(message)) => error(message.clone()),
        None if exited.is_some() && !said.is_empty() => error(said.clone()),
        None => {
            let how = status
                .and_then(|status| status.signal())
                .map_or("cut short".to_owned(), |signal| format!("killed by signal {signal}"));
            let hint = "find what ends it (the system journal may tell), then `drover retry`";
            Outcome::Error(
                Remedy::Retry,
                Failure::new(Reason::TaskFailed, format!("`{command}` was {how}"), hint),
            )
        }
    };
    let complaints = format!("{said}\n{}", log.recent.join("\n"));
    let left_its_worker = said.contains(TASK_LIST_LOCK);
    let orderly = (exited.is_some() && !left_its_worker) || log.verdict.is_some();
    let waited = stderr.contains("trying to acquire") || complaints.contains("trying to acquire");
    Ending { outcome, orderly, task, complaints, waited, ended_ms: None }
}
