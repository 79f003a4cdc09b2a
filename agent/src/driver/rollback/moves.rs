//! Ends an interrupted move with exactly one copy of the VM, and of each of its disks.
//!
//! A migration copies the disks and the memory, writes the copies' names into the config, moves the config,
//! resumes the VM there, stops it here, frees the originals, and unlocks it. Before the names are written
//! it is undone; from then on it is carried through.

use std::time::Duration;

use drover_proto::pb::disk::Kind;
use rustix::process::Signal;

use super::leftovers::{self, undo};
use super::migration_log::MigrationLog;
use super::plan::{self, DiskInUse};
use super::repair::unlock;
use crate::driver::executor::{CommandResult, Executor};
use crate::driver::{Halt, OpenStep, Presence, Result};
use crate::pve::{Call, Config, ProcessId, config_edit, file_name, is_among, monitor};

/// How long a process that Proxmox has told to end is given before it is killed.
const STOP_TIME: Duration = Duration::from_secs(5);

fn task_log(exec: &Executor, result: &CommandResult) -> String {
    result
        .task
        .as_ref()
        .and_then(|task| exec.context.node.read_task_log(task).ok())
        .unwrap_or_default()
}

/// The process that was being moved, if it still runs.
fn live_process(open: &OpenStep) -> Option<&ProcessId> {
    open.footprint.process.as_ref().filter(|it| it.is_alive())
}

/// Leftovers that cannot be removed are no reason to refuse all further work on a VM that is whole.
fn warn_unless_done(exec: &mut Executor, outcome: Result) -> Result {
    match outcome {
        Err(Halt::Failed(failure) | Halt::Retryable(failure)) => {
            exec.guest.warn(format!(
                "its move may have left something behind, which `drover doctor` lists: {failure}"
            ));
            Ok(())
        }
        other => other,
    }
}

/// The VM is still on this node.
pub async fn abort(
    exec: &mut Executor,
    open: &OpenStep,
    result: &CommandResult,
    config: &Config,
) -> Result {
    let (context, vmid) = (exec.context.clone(), open.vmid);
    let (node, Some(target)) = (&context.node, &open.footprint.target) else { return Ok(()) };
    // A migration that still runs holds the flock, and may yet make its copies the only ones.
    exec.ensure_unchanged(vmid, config)?;
    let (is_locked, log) = (config.lock() == Some("migrate"), MigrationLog(task_log(exec, result)));
    if is_locked {
        let is_copy =
            |it: &String| open.has_sent(it) && !is_among(&open.footprint.volumes_before, it);
        let is_rewritten = log.has_sent_everything(&open.footprint.erases)
            && log.is_rewritten(config, &target.slots) == Some(true);
        if is_rewritten || config.volumes().iter().any(is_copy) {
            node.move_config(vmid, &node.name, &target.node)?;
            return free_source(exec, open, &target.node).await;
        }
        if live_process(open).is_some() {
            undo(exec, &Call::resume(vmid)).await?;
            monitor::end_mirrors(node, vmid, &["_nbd.migrate", "nbd://"]).await?;
        }
    }
    let is_online = node.members()?.is_online(&target.node);
    // Even a migration that cleans up after itself may have done so while the target was still starting the VM.
    let may_run_there = open.footprint.process.is_some() || log.is_live();
    if is_online && may_run_there && (result.task.is_some() || !result.orderly) {
        let stopped = undo(exec, &Call::stop_stray(vmid, &target.node, &node.name)).await;
        warn_unless_done(exec, stopped)?;
    }
    // Only now, since without the journal the lock is all that shows the move to be unfinished.
    if is_locked {
        unlock(exec, open, config).await?;
    }
    if !is_online {
        exec.guest.warn(format!(
            "{} went offline during its move; `drover doctor` lists what was left there",
            target.node
        ));
        return Ok(());
    }
    let freed = leftovers::free_on_target(exec, open).await;
    warn_unless_done(exec, freed)
}

/// The config is no longer on this node.
pub async fn clear_source(
    exec: &mut Executor,
    open: &OpenStep,
    result: &CommandResult,
    presence: &Presence,
) -> Result {
    let Some(target) = &open.footprint.target else { return Ok(()) };
    let log = MigrationLog(task_log(exec, result));
    if !result.succeeded() && !log.has_sent_everything(&open.footprint.erases) {
        return Ok(());
    }
    let holder =
        if let Presence::Moved(holder) = presence { holder.as_str() } else { &target.node };
    free_source(exec, open, holder).await
}

async fn free_source(exec: &mut Executor, open: &OpenStep, holder: &str) -> Result {
    if !exec.context.node.members()?.is_online(holder) {
        // The originals may be all that is left of it.
        let (here, kept) = (exec.guest.node.clone(), open.footprint.erases.join(", "));
        exec.guest.warn(format!("{holder} went offline as it took over, so all that was on {here} has been kept there: {kept}"));
        return Ok(());
    }
    if let Some(process) = live_process(open) {
        // Only Proxmox's own stop also clears the process's network devices away.
        _ = undo(exec, &Call::stop_stray(open.vmid, &exec.guest.node.clone(), holder)).await;
        _ = tokio::time::timeout(STOP_TIME, process.exited()).await;
        process.signal(Signal::KILL);
        _ = tokio::time::timeout(STOP_TIME, process.exited()).await;
    }
    let freed = leftovers::free_all(exec, open, &Config::default()).await;
    warn_unless_done(exec, freed)
}

/// The config has come to this node. A migration that was killed has left it locked, and one that was
/// killed or only told to stop may have left the VM paused.
pub async fn resume_on_target(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    // A migration away from here would hold the flock.
    exec.ensure_unchanged(open.vmid, config)?;
    if exec.is_running() && monitor::is_paused(&exec.context.node, open.vmid).await? {
        // It fails if there is no export, or none any more.
        _ = undo(exec, &Call::stop_disk_export(open.vmid)).await;
        undo(exec, &Call::resume(open.vmid)).await?;
    }
    if config.lock() != Some("migrate") {
        return Ok(());
    }
    // The source stops its process too, unless its agent is down or has lost its journal.
    let (members, to) = (exec.context.node.members()?, &exec.guest.order.operation.destination);
    if let Some(to) = to.as_ref().filter(|to| !to.lost && members.is_online(&to.from)) {
        let stop = Call::stop_stray(open.vmid, &to.from, &to.node);
        let stopped = undo(exec, &stop).await;
        warn_unless_done(exec, stopped)?;
    }
    unlock(exec, open, config).await
}

/// `qm disk move` copies the disk, switches a running VM to the copy, writes the config, and frees the original.
pub async fn settle_disk(
    exec: &mut Executor,
    open: &OpenStep,
    result: &CommandResult,
    config: &Config,
) -> Result {
    let (context, vmid) = (exec.context.clone(), open.vmid);
    let Some(disk) = open.footprint.keys.first().and_then(|key| config.drive(key)) else {
        return Ok(());
    };
    exec.ensure_unchanged(vmid, config)?;
    let mut open = open.clone();
    let is_written = !is_among(&open.footprint.erases, disk.file());
    let mut spare = leftovers::find(exec, &open, config).await?;
    if let [copy] = &spare[..]
        && !is_written
        && !is_among(&open.footprint.erases, copy)
    {
        let mirrors = match live_process(&open) {
            Some(_) => Some(monitor::mirrors(&context.node, vmid).await?),
            None => None,
        };
        match plan::disk_in_use(&task_log(exec, result), mirrors) {
            DiskInUse::Original => open.footprint.erases.push(copy.clone()),
            DiskInUse::Copy => {
                let switch = |it: &[u8]| config_edit::with_volume(it, &disk.key, copy);
                context.node.edit_config(&context.node.name, vmid, config, switch)?;
                spare = vec![disk.file().to_owned()];
            }
            DiskInUse::Unknown => {
                exec.guest.warn(format!(
                    "it may be writing to {copy} instead of {}, so both were kept; finish the move before it is stopped",
                    disk.file()
                ));
                open.footprint.volumes_before.push(copy.clone());
            }
        }
        // Ending the mirror ends the evidence too, so what it showed is saved first.
        exec.guest.entry.open = Some(open.clone());
        exec.save(true).await?;
    }
    if live_process(&open).is_some() && !result.succeeded() {
        monitor::end_mirrors(
            &context.node,
            vmid,
            &Vec::from_iter(spare.iter().map(|it| file_name(it))),
        )
        .await?;
    }
    if is_written && disk.kind() == Some(Kind::CloudInit) && exec.is_running() {
        // The move leaves the new drive empty, and the VM on the old one.
        let updated = undo(exec, &Call::update_cloud_init(vmid)).await;
        warn_unless_done(exec, updated)?;
    }
    let config = exec.config()?;
    let freed = leftovers::free_all(exec, &open, &config).await;
    warn_unless_done(exec, freed)
}
