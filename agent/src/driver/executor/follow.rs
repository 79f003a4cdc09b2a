//! Follows a running command to its end, however long that takes, as long as it makes progress.

use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant, SystemTime};

use drover_proto::pb::{self, Goal};
use futures_util::future::OptionFuture;
use rustix::process::Signal;

use super::result::{CommandResult, Observed};
use super::{Executor, find_task};
use crate::driver::{Order, Wait};
use crate::journal::Step;
use crate::pve::process::{self, ProcessId};
use crate::pve::{Output, Running, Upid, Verdict};

/// How long Proxmox gets to roll back after its SIGTERM, if it makes no progress.
const MAX_GRACE: Duration = Duration::from_secs(60);
const MAX_TASKS_IN_REPORT: usize = 40;

/// `storage` is the one whose lock it may wait for, and `total_bytes` how much it will copy, if known.
pub async fn follow(
    exec: &mut Executor,
    mut running: Running,
    storage: Option<String>,
    total_bytes: u64,
) -> CommandResult {
    let context = exec.context.clone();
    let mut log_changes = context.watcher.tasks.subscribe();
    let mut record = exec.guest.entry.current_call().cloned().unwrap_or_default();
    record.process.clone_from(&running.process);
    let task = record.task.as_ref().and_then(|task| task.parse().ok());
    let output = context.runner.output(&record.id);
    let seen = Observed { record, task, ..Observed::default() };
    let mut command = Follower { seen, output, log_file: None, log_bytes: 0, total_bytes };
    let (mut orders, entry) = (exec.orders.clone(), &exec.guest.entry);
    // A deletion's own calls for its replicas are not what that deletion cancels.
    let serves_deletion = |step| step == Step::Replicate && exec.guest.order.goal == Goal::Absent;
    let cancellable = entry.open.as_ref().is_some_and(|it| {
        it.step.can_be_cancelled() && it.undo.is_none() && !serves_deletion(it.step)
    });
    let (revision, detail) = (entry.report.revision, entry.report.detail.clone());
    // An agent that was down when the order to stop came finds it already current.
    let is_cancelled = move |order: &Option<Order>| {
        order.as_ref().is_some_and(|it| it.goal != Goal::Present && it.revision >= revision)
    };
    let limit = context.settings.stall_timeout;
    let mut stall_checks = tokio::time::interval_at((Instant::now() + limit / 8).into(), limit / 8);
    let mut lock_checks = context.watcher.cluster.subscribe();
    let (mut activity, mut active_at) = ((0, 0), Instant::now());
    let mut seen_alive = running.process.as_ref().is_some_and(ProcessId::is_alive);
    loop {
        command.update(exec).await;
        // After a task that ended well, `qm` only updates the task list, and is not waited for.
        let over = command.seen.ended.is_some() || command.seen.log.verdict == Some(Verdict::Ok);
        // Without its parent the worker dies at its next line of output, or finishes unseen.
        let orphan = command.worker().filter(|worker| over && worker.is_alive());
        if over && orphan.is_none() {
            break;
        }
        seen_alive |= orphan.is_some();
        let signalled = command.seen.record.signalled;
        tokio::select! {
            ended = running.ended(), if command.seen.ended.is_none() => command.seen.ended = Some(ended),
            Some(()) = OptionFuture::from(orphan.as_ref().map(ProcessId::exited)) => {}
            _ = log_changes.changed() => {}
            _ = lock_checks.changed() => if !signalled {
                let locked = storage.as_ref().filter(|_| command.waits_for_lock());
                let wait = |id: &String| Some(format!("waiting: storage {id} is locked by {}", context.node.storage_flock(id)?.holder()));
                match locked.and_then(wait) {
                    Some(wait) => exec.show_wait(Wait::Other, wait),
                    None => exec.show(&detail),
                }
            },
            Ok(()) = async { orders.wait_for(is_cancelled).await.map(drop) }, if cancellable && !command.seen.cancelled => {
                (command.seen.cancelled, active_at) = (true, Instant::now());
                command.interrupt(exec, "cancelling; Proxmox is rolling back").await;
            }
            _ = stall_checks.tick() => {
                if std::mem::replace(&mut activity, command.activity()) != activity {
                    active_at = Instant::now();
                } else if signalled && active_at.elapsed() > limit.min(MAX_GRACE) {
                    exec.show(format!("`{}` does not end; its storage may be hung", command.seen.record.command));
                    running.process.iter().chain(&command.worker()).for_each(|process| process.signal(Signal::KILL));
                } else if active_at.elapsed() > limit {
                    (command.seen.stalled, active_at) = (true, Instant::now());
                    command.interrupt(exec, "stalled; ending its task").await;
                }
            }
        }
    }
    let ended_ms = seen_alive.then(drover_proto::now_ms);
    let last_line = command.log_file.as_ref().and_then(|log| log.metadata().ok()?.modified().ok());
    command.output.log_end(last_line.unwrap_or_else(SystemTime::now));
    if command.seen.log.verdict != Some(Verdict::Ok) {
        command.kill_stray_copies(exec).await;
    }
    command.seen.log.warnings.iter().for_each(|warning| exec.guest.warn(warning.clone()));
    let result = CommandResult::new(command.seen, &command.output.stderr(), limit);
    CommandResult { ended_ms, ..result }
}

/// A command under way.
struct Follower {
    seen: Observed,
    output: Output,
    log_file: Option<File>,
    log_bytes: u64,
    total_bytes: u64,
}

impl Follower {
    /// The worker, unless the node has restarted since and the number means something else.
    fn worker(&self) -> Option<ProcessId> {
        let this_boot = self.seen.record.process.as_ref().is_none_or(ProcessId::is_of_this_boot);
        self.seen.task.as_ref().filter(|_| this_boot).map(Upid::worker)
    }

    /// Changes whenever the command, its worker, or anything they have started prints, reads or writes.
    fn activity(&self) -> (u64, u64) {
        let mut found =
            Vec::from_iter(self.seen.record.process.clone().filter(ProcessId::is_alive));
        found.extend(self.worker().iter().flat_map(ProcessId::session));
        let mut others: Vec<_> = process::all().filter(|stat| !found.contains(&stat.id)).collect();
        while let Some(child) =
            others.iter().position(|stat| found.iter().any(|parent| parent.pid == stat.parent))
        {
            found.push(others.swap_remove(child).id);
        }
        let io_bytes = found.iter().map(ProcessId::io_bytes).fold(0, u64::wrapping_add);
        (self.log_bytes + self.output.bytes(), io_bytes)
    }

    fn waits_for_lock(&self) -> bool {
        let last = self.seen.log.recent.last().cloned().unwrap_or_else(|| self.output.stderr());
        last.trim_end().ends_with("acquire lock...")
    }

    /// Finds the command's task if it has not yet, and reports what is new in its log.
    async fn update(&mut self, exec: &mut Executor) {
        let (node, Observed { record, task, ended, .. }) = (&exec.context.node, &mut self.seen);
        if task.is_none() {
            *task = match (*ended, &exec.guest.entry.open) {
                (None, _) => find_task::of_running(node, record),
                (Some(status), Some(open)) => {
                    find_task::of_ended(node, open, record, &self.output, status)
                }
                (Some(_), None) => None,
            };
        }
        if let Some(task) = task.as_ref().filter(|_| self.log_file.is_none()) {
            self.log_file = File::open(node.task_log(task)).ok();
            record.task = Some(task.to_string());
            let task = pb::TaskRef { node: node.name.to_string(), upid: task.to_string() };
            let tasks = &mut exec.guest.entry.report.tasks;
            if !tasks.contains(&task) {
                tasks.drain(..(tasks.len() + 1).saturating_sub(MAX_TASKS_IN_REPORT));
                tasks.push(task);
            }
        }
        self.save_record(exec).await;
        let mut buffer = [0; 8192];
        while let Some(Ok(read @ 1..)) = self.log_file.as_mut().map(|log| log.read(&mut buffer)) {
            self.seen.log.feed(&buffer[..read]);
            self.log_bytes += read as u64;
        }
        let (total_bytes, imports) =
            (self.total_bytes, self.seen.record.command.ends_with("create"));
        if let Some(mut progress) = self.seen.log.progress().filter(|_| total_bytes > 0 || imports)
        {
            // The log rounds its sizes, and knows nothing of the disks still to come.
            if total_bytes > 0 {
                progress.done_bytes = progress.done_bytes.min(total_bytes);
                progress.total_bytes = total_bytes;
            }
            exec.guest.entry.report.progress = Some(progress);
        }
        exec.publish();
    }

    /// Journals the command's process, task and signal when they change.
    async fn save_record(&self, exec: &mut Executor) {
        let (entry, record) = (&mut exec.guest.entry, &self.seen.record);
        let Some(held) = entry.current_call().filter(|held| *held != record) else { return };
        held.clone_from(record);
        // They decide who owns a stub, so where there may be one they must outlast a power cut.
        let synced = entry.open.as_ref().is_some_and(|open| open.step.writes_stub());
        if let Err(error) = exec.save(synced).await {
            exec.log(tracing::Level::ERROR, error);
        }
    }

    /// Exactly one SIGTERM, which `qm` passes on so that its worker rolls back.
    async fn interrupt(&mut self, exec: &mut Executor, detail: &str) {
        if std::mem::replace(&mut self.seen.record.signalled, true) {
            return;
        }
        exec.show(detail);
        self.save_record(exec).await;
        let qm = self.seen.record.process.clone().filter(ProcessId::is_alive);
        qm.or_else(|| self.worker()).iter().for_each(|process| process.signal(Signal::TERM));
    }

    /// A killed worker's `qemu-img` goes on writing to the disk that we are about to free.
    async fn kill_stray_copies(&self, exec: &Executor) {
        let Some(open) = &exec.guest.entry.open else { return };
        let volume = format!("vm-{}-", open.vmid);
        // A session's number may be reused by a daemon, QEMU included; only a copy into our VMID is killed.
        let copies = |process: &ProcessId| {
            let arguments = process::arguments(process.pid);
            arguments.iter().any(|argument| argument.contains(&volume))
                && !arguments.iter().any(|argument| argument == "-pidfile")
        };
        for stray in self.worker().iter().flat_map(ProcessId::session).filter(copies) {
            stray.signal(Signal::KILL);
            stray.exited().await;
        }
    }
}
