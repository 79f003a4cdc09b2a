//! How a command ended, worked out from its exit status, its stderr and its task's log.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use crate::driver::{Failure, Halt, Reason, Result};
use crate::journal::CallRecord;
use crate::pve::failures::{Remedy, classify};
use crate::pve::task::{LogReader, Upid, Verdict};
use crate::settings::format_duration;

const TASK_LIST_LOCK: &str = "tasks/.active.lock";
const LOCK_WAIT: &str = "trying to acquire";

#[derive(Default)]
pub struct CommandResult {
    pub outcome: Outcome,
    /// It reported its own result, and so had the chance to roll itself back.
    pub orderly: bool,
    pub task: Option<Upid>,
    /// Its stderr, and the end of its task's log.
    pub output: String,
    pub waited_for_lock: bool,
    /// When it and its worker were last seen to run, if this agent saw them end.
    pub ended_ms: Option<i64>,
}

#[derive(Default)]
pub enum Outcome {
    Success,
    Error(Remedy, Failure),
    #[default]
    Cancelled,
}

/// What was seen of a command while it ran.
#[derive(Default)]
pub struct Observed {
    pub record: CallRecord,
    pub task: Option<Upid>,
    pub log: LogReader,
    /// Set once it has ended. The status is known only to the agent that started it.
    pub ended: Option<Option<ExitStatus>>,
    pub stalled: bool,
    pub cancelled: bool,
}

impl CommandResult {
    /// Exit 0 with a failed task is failure, and a task that ended well is success whatever became of `qm`.
    pub fn new(seen: Observed, stderr: &str, stall_timeout: Duration) -> Self {
        let Observed { record: CallRecord { command, expects, .. }, task, log, .. } = seen;
        // After a refusal, qm adds its usage.
        let noise = [LOCK_WAIT, &format!("{command} ")];
        let is_error = |line: &&str| {
            !matches!(*line, "" | "OK") && !noise.iter().any(|start| line.starts_with(start))
        };
        let errors = Vec::from_iter(stderr.lines().map(str::trim).filter(is_error)).join(" ");
        let status = seen.ended.flatten();
        let exit_code = status.and_then(|status| status.code());
        let classified = |message: &str| {
            let (remedy, failure) = classify(format!("{command}: {message}"), &log.recent);
            Outcome::Error(remedy, failure)
        };
        // Without its task, the exit status of these two says nothing, but their stderr does.
        let always_exits_0 =
            expects.is_some_and(|(kind, _)| kind == "resize" || kind == "qmtemplate");
        let trusts_exit = errors.is_empty() || !always_exits_0 || task.is_some();
        let outcome = match &log.verdict {
            Some(Verdict::Ok) => Outcome::Success,
            None if exit_code == Some(0) && trusts_exit => Outcome::Success,
            _ if seen.cancelled => Outcome::Cancelled,
            _ if seen.stalled => {
                let limit = format_duration(stall_timeout);
                let message = format!("`{command}` made no progress for {limit}, and was stopped");
                let hint = "check the storage, then run `drover retry`";
                Outcome::Error(Remedy::Fail, Failure::new(Reason::Stalled, message, hint))
            }
            Some(Verdict::Error(message)) => classified(message),
            None if exit_code.is_some() && !errors.is_empty() => classified(&errors),
            None => {
                let message = match status.and_then(|status| status.signal()) {
                    Some(signal) => format!("`{command}` was killed by signal {signal}"),
                    None => format!("`{command}` was interrupted"),
                };
                let hint = "find what kills it (see the system journal), then run `drover retry`";
                Outcome::Error(Remedy::Retry, Failure::new(Reason::TaskFailed, message, hint))
            }
        };
        let output = format!("{errors}\n{}", log.recent.join("\n"));
        // A command that cannot lock the task list exits, and leaves its worker running.
        let orderly =
            (exit_code.is_some() && !errors.contains(TASK_LIST_LOCK)) || log.verdict.is_some();
        let waited_for_lock = stderr.contains(LOCK_WAIT) || output.contains(LOCK_WAIT);
        Self { outcome, orderly, task, output, waited_for_lock, ended_ms: None }
    }

    pub fn succeeded(&self) -> bool {
        matches!(self.outcome, Outcome::Success)
    }

    pub fn failure(&self) -> Option<&Failure> {
        if let Outcome::Error(_, failure) = &self.outcome { Some(failure) } else { None }
    }

    pub fn into_result(self) -> Result {
        match self.outcome {
            Outcome::Success => Ok(()),
            Outcome::Cancelled => Err(Halt::Superseded),
            Outcome::Error(Remedy::Retry, it) => Err(Halt::Retryable(it)),
            Outcome::Error(Remedy::Fail | Remedy::AnotherVmid, it) => Err(Halt::Failed(it)),
        }
    }
}
