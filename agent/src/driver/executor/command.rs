//! Runs an approved command. Its intent is in the journal, on disk, before it starts.

use std::time::Instant;

use super::erase_gate::Approved;
use super::follow::follow;
use super::result::{CommandResult, Outcome};
use super::{Executor, crash_point};
use crate::driver::error::{Result, agent_error};
use crate::driver::steps::Action;
use crate::journal::{CallRecord, OpenStep, Step};
use crate::pve::failures::{Remedy, is_lock_timeout};
use crate::pve::{Call, Running};
use crate::queue::{Feedback, Permit};

/// Runs a step's command, and leaves the step open for `rollback::close`.
pub async fn run(
    exec: &mut Executor,
    step: Step,
    command: &Approved,
    permit: &Permit,
) -> Result<CommandResult> {
    let Action { call, footprint, detail, .. } = command.action();
    let open = OpenStep::new(step, exec.guest.vmid(), footprint.clone(), record_of(exec, call));
    exec.guest.entry.open = Some(open);
    exec.save(true).await.inspect_err(|_| exec.guest.entry.open = None)?;
    exec.show(detail);
    crash_point(step, "before");
    let began = Instant::now();
    let result = launch(exec, command).await;
    permit.adjust(Feedback {
        // A start takes as long as the guest's memory and devices do.
        took: (step != Step::Start).then(|| began.elapsed()),
        waited: result.waited_for_lock,
        timed_out: result.failure().is_some_and(is_lock_timeout),
    });
    crash_point(step, "after");
    Ok(result)
}

/// Runs a command of a rollback. It is journalled like the step itself, since it can be interrupted too.
pub async fn run_undo(exec: &mut Executor, command: &Approved) -> Result {
    let record = record_of(exec, &command.action().call);
    exec.guest.entry.open.iter_mut().for_each(|open| open.undo = Some(record.clone()));
    exec.save(true).await?;
    let result = launch(exec, command).await;
    forget_undo(exec);
    result.into_result()
}

pub fn forget_undo(exec: &mut Executor) {
    if let Some(undo) = exec.guest.entry.open.as_mut().and_then(|open| open.undo.take()) {
        exec.context.runner.output(&undo.id).remove();
    }
}

/// Picks up the journal's current command, which may have ended long ago.
pub async fn reattach(exec: &mut Executor) -> CommandResult {
    let CallRecord { id, process, .. } =
        exec.guest.entry.current_call().cloned().unwrap_or_default();
    let running = Running::reattach(&exec.context.runner.output(&id), process);
    let total_bytes = exec.guest.entry.report.progress.map_or(0, |progress| progress.total_bytes);
    follow(exec, running, None, total_bytes).await
}

fn record_of(exec: &Executor, call: &Call) -> CallRecord {
    let expects = call.task.map(|(kind, vmid)| (kind.to_owned(), vmid));
    CallRecord { command: call.to_string(), expects, ..exec.new_record() }
}

async fn launch(exec: &mut Executor, command: &Approved) -> CommandResult {
    let Action { call, storage, total_bytes, .. } = command.action();
    let id = exec.guest.entry.current_call().map(|record| record.id.clone()).unwrap_or_default();
    match exec.context.runner.spawn(call, &exec.context.runner.output(&id)).await {
        Ok(running) => follow(exec, running, storage.clone(), *total_bytes).await,
        Err(error) => {
            let outcome = Outcome::Error(Remedy::Fail, agent_error(&error));
            CommandResult { outcome, orderly: true, ..CommandResult::default() }
        }
    }
}
