//! Gathers what a rollback depends on, has `plan` choose it, and closes the step in the journal.

use std::time::Instant;

use super::plan::{self, Rollback, TaskLog};
use super::{leftovers, moves, remove, reopen, repair};
use crate::driver::executor::{CommandResult, Executor, command};
use crate::driver::{Halt, OpenStep, Presence, Result, Step};
use crate::pve::{Config, Upid, no_quorum};

/// Closes the step that an earlier agent or attempt left open. The steps then find what is still to do.
pub async fn recover(exec: &mut Executor) -> Result {
    if exec.guest.entry.open.is_none() {
        exec.guest.entry.open = (reopen::unfinished_arrival(exec)?)
            .or(reopen::unfinished_move(exec)?)
            .or(reopen::unfinished_departure(exec)?)
            .or(reopen::interrupted_bake(exec).await?);
    }
    let Some(open) = &exec.guest.entry.open else { return Ok(()) };
    exec.guest.entry.report.step = open.step.to_string();
    if open.undo.is_some() {
        command::reattach(exec).await;
        command::forget_undo(exec);
    }
    let result = command::reattach(exec).await;
    close(exec, &result).await
}

/// Closes the open step, whose command has ended with `result`.
pub async fn close(exec: &mut Executor, result: &CommandResult) -> Result {
    let Some(open) = exec.guest.entry.open.clone() else { return Ok(()) };
    if plan::may_have_left_something(&open, result) {
        exec.guest.entry.report.progress = None;
        let rolled_back = roll_back(exec, &open, result).await;
        exec.stale_before = Instant::now();
        rolled_back?;
    }
    let worker_unseen = open.step.writes_stub() && !result.orderly && result.task.is_none();
    exec.guest.entry.open = None;
    exec.guest.entry.cut_short = worker_unseen.then(|| open.clone());
    // If this is lost, the step is closed a second time, to the same effect.
    exec.save(!result.succeeded()).await?;
    exec.context.runner.output(&open.call.id).remove();
    Ok(())
}

async fn roll_back(exec: &mut Executor, open: &OpenStep, result: &CommandResult) -> Result {
    let (node, runner) = (&exec.context.node, &exec.context.runner);
    let call = &open.call;
    let started = call.process.is_some() || call.task.is_some() || runner.output(&call.id).exists();
    if !plan::may_be_ours(&exec.guest, open, result, started) {
        return Ok(());
    }
    if !node.members()?.quorate() {
        return Err(Halt::Retryable(no_quorum()));
    }
    let (presence, no_config) = (leftovers::known_presence(exec, open.vmid)?, Config::default());
    let config = if let Presence::Ours(config) = &presence { config } else { &no_config };
    let is_converted = open.step == Step::Template && config.is_template();
    let storages = if is_converted { node.storages()? } else { Vec::new() };
    match plan::choose(&exec.guest, open, result, &presence, &storages) {
        Rollback::Nothing => Ok(()),
        Rollback::RevertSettings => repair::revert_settings(exec, open, config).await,
        Rollback::UnlockSnapshots => repair::unlock_snapshots(exec, open, config).await,
        Rollback::FinishDiskMove => repair::finish_disk_move(exec, open, config).await,
        Rollback::FinishArrival => repair::finish_arrival(exec, open, config).await,
        Rollback::AbortMove => moves::abort(exec, open, result, config).await,
        Rollback::ClearAfterMove => moves::clear_source(exec, open, result, &presence).await,
        Rollback::ResumeAfterMove => moves::resume_on_target(exec, open, config).await,
        Rollback::SettleDiskMove => moves::settle_disk(exec, open, result, config).await,
        Rollback::FreeOriginals => leftovers::free_all(exec, open, &no_config).await,
        Rollback::AbortMigration { remove_guest } => {
            // A migration that still runs holds the flock, and may yet make its copies the only ones.
            exec.ensure_unchanged(open.vmid, config)?;
            leftovers::free_on_target(exec, open).await?;
            if remove_guest { remove_half_made(exec, open, config).await } else { Ok(()) }
        }
        Rollback::RemoveGuest => remove_half_made(exec, open, config).await,
        Rollback::RemoveStubIfOurs => remove_stub_if_ours(exec, open, result).await,
        Rollback::FinishRemoval | Rollback::FreeUnclaimed if has_rival(exec, open, result) => {
            Ok(())
        }
        Rollback::FinishRemoval => remove::finish(exec, open).await,
        Rollback::FreeUnclaimed => leftovers::free_unclaimed(exec, open).await,
    }
}

async fn remove_half_made(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    match remove::guest(exec, open, config).await? {
        remove::Removal::Done => Ok(()),
        remove::Removal::Unprotected => Box::pin(recover(exec)).await,
    }
}

async fn remove_stub_if_ours(
    exec: &mut Executor,
    open: &OpenStep,
    result: &CommandResult,
) -> Result {
    let (node, vmid) = (&exec.context.node, open.vmid);
    let Some(stub) = node.config(vmid)?.filter(Config::is_stub) else { return Ok(()) };
    let written_ms = node.modified_ms(&node.config_path(&node.name, vmid));
    let log = result.task.as_ref().filter(|_| open.step == Step::Clone).map(|task| TaskLog {
        text: node.read_task_log(task).unwrap_or_default(),
        modified_ms: node.modified_ms(&node.task_log(task)).unwrap_or_default(),
    });
    let in_time = |at| plan::could_have_written(open, result, &stub, at, &log.unwrap_or_default());
    if written_ms.is_ok_and(in_time) && !has_rival(exec, open, result) {
        return remove_half_made(exec, open, &stub).await;
    }
    if !result.orderly {
        let lock = stub.lock().unwrap_or_default();
        exec.guest.warn(format!("VMID {vmid} has `lock: {lock}` that may be someone else's, and was left; see `drover doctor`"));
    }
    Ok(())
}

/// Someone else has made, or tried to make, a guest under this VMID since our command began.
fn has_rival(exec: &Executor, open: &OpenStep, result: &CommandResult) -> bool {
    let (node, own_tasks) = (&exec.context.node, &exec.guest.entry.report.tasks);
    let is_ours = |task: &Upid| {
        Some(task) == result.task.as_ref() || own_tasks.iter().any(|it| it.upid == task.to_string())
    };
    let mut others =
        node.tasks_since(open.call.since_ms / 1000).into_iter().filter(|it| !is_ours(it));
    others.any(|task| plan::creates_vmid(&task, open.vmid, || node.read_task_log(&task)))
}
