//! Which task is a command's. `qm` never prints its task's id, and clones of one template all have the same.

use std::process::ExitStatus;

use super::Driver;
use super::clear_up::SILENT_START_MS;
use crate::journal::CallRecord;
use crate::pve::process;
use crate::pve::runner::{Output, read_tail};
use crate::pve::task::Upid;

/// What is known of a command that has ended.
#[derive(Default)]
struct Traces<'a> {
    stdout: &'a str,
    stderr: &'a str,
    /// It was seen to exit by itself.
    exited: bool,
    /// It was killed at a known moment, or died with the node, and the task had begun by then.
    outlived_by_task: bool,
    /// It was to make a guest, and that is still locked.
    unfinished: bool,
}

impl Driver {
    /// The worker is the command's child.
    pub(super) fn find_live_task(&self, record: &CallRecord) -> Option<Upid> {
        let ((kind, _), qm) = (record.expects.as_ref()?, record.process.as_ref()?);
        let is_child = |task: &Upid| {
            process::stat(task.pid)
                .is_some_and(|stat| stat.id == task.worker() && stat.parent == qm.pid)
        };
        let mut tasks = self.context.node.active_tasks().into_iter();
        tasks.find(|task| task.kind == *kind && is_child(task)).filter(|_| qm.is_alive())
    }

    /// For a command that was over before its task could be seen.
    pub(super) fn find_ended_task(
        &self,
        record: &CallRecord,
        output: &Output,
        status: Option<ExitStatus>,
    ) -> Option<Upid> {
        let ((kind, vmid), open) = (record.expects.as_ref()?, self.entry.open.as_ref()?);
        // A command that cannot lock the task list fails, and leaves its worker at work unlisted.
        let failed = status.is_none_or(|status| !status.success());
        if let Some(task) = failed.then(|| output.worker()).flatten() {
            return Some(task);
        }
        let (node, qm) = (&self.context.node, record.process.as_ref());
        let (stdout, stderr) = (output.stdout(), output.stderr());
        let exited = status.is_some_and(|status| status.code().is_some());
        let rebooted = qm.is_some_and(|qm| !qm.is_of_this_boot());
        let config = node.config(open.vmid).ok().flatten().unwrap_or_default();
        let makes = open.step.makes_guest() && open.undo.is_none();
        let unfinished = makes && matches!(config.lock(), Some("create" | "clone"));
        let could_be = |task: &Upid| {
            // The id of a disk's move goes on after the VMID.
            task.kind == *kind
                && task.id.split('-').next() == Some(&vmid.to_string())
                && task.start_ticks >= qm.map_or(0, |qm| qm.start_ticks)
                && (rebooted || !is_attended(task))
        };
        node.tasks_since(record.since_ms / 1000).into_iter().filter(could_be).find(|task| {
            let prompt = task.started * 1000 <= record.since_ms + SILENT_START_MS;
            // Nobody saw how it ended, as after a reboot or while the agent was down.
            let unseen = status.is_none() && (qm.is_some() || output.exists());
            let outlived_by_task = (status.is_some() && !exited) || (unseen && prompt);
            let traces =
                Traces { stdout: &stdout, stderr: &stderr, exited, outlived_by_task, unfinished };
            traces.fit(kind, &read_tail(&node.task_log(task), 1 << 20).unwrap_or_default())
        })
    }
}

/// Its worker runs, and whoever started that is still there; ours is not.
fn is_attended(task: &Upid) -> bool {
    let worker = process::stat(task.pid).filter(|stat| stat.id == task.worker());
    let parent = worker.map(|worker| process::arguments(worker.parent)).unwrap_or_default();
    let mut words = parent.iter().take(3).flat_map(|argument| argument.split([' ', '/']));
    words.any(|word| matches!(word, "qm" | "pvesh" | "pvedaemon"))
}

impl Traces<'_> {
    /// `qm` prints what it writes to the log. Silence is no likeness: a stranger's task may be just as silent.
    fn fit(&self, kind: &str, log: &str) -> bool {
        let (body, ending) = match log.rsplit_once("TASK ") {
            Some((body, ending)) => (body.trim(), Some(ending.trim())),
            None => (log.trim(), None),
        };
        let (printed, creates) = (self.stdout.trim(), kind == "qmcreate");
        match ending.map(|ending| ending.strip_prefix("ERROR:")) {
            // A stranger's create could only be here if it took our VMID in the same moment, and died with ours.
            None if creates && self.outlived_by_task && self.stderr.is_empty() => {
                body.starts_with(printed) || printed.starts_with(body)
            }
            _ if body != printed => false,
            None => !body.is_empty(),
            Some(Some(error)) => self.stderr.contains(error.trim()),
            // Another clone of the same template prints the same.
            Some(None) => !self.unfinished && (!body.is_empty() || self.exited || !creates),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_create_is_ours_only_if_it_was_cut_short_with_our_command() {
        assert!(!Traces::default().fit("qmcreate", ""));
        let cut = Traces { outlived_by_task: true, ..Traces::default() };
        assert!(cut.fit("qmcreate", "") && cut.fit("qmcreate", "transferred 0.0 B"));
        assert!(!cut.fit("qmclone", "") && !cut.fit("qmcreate", "TASK OK\n"));
        assert!(!Traces { stderr: "VM 100 already exists", ..cut }.fit("qmcreate", ""));
    }

    #[test]
    fn a_failed_task_is_ours_if_our_command_made_the_same_complaint() {
        let log = "\nTASK ERROR: no space\n";
        assert!(Traces { stderr: "no space\n", ..Traces::default() }.fit("qmcreate", log));
        assert!(!Traces { exited: true, ..Traces::default() }.fit("qmcreate", log));
    }

    #[test]
    fn the_success_of_another_clone_is_not_taken_for_ours() {
        let (stdout, log) = ("create linked clone\n", "create linked clone\nTASK OK\n");
        assert!(Traces { stdout, ..Traces::default() }.fit("qmclone", log));
        assert!(!Traces { stdout, unfinished: true, ..Traces::default() }.fit("qmclone", log));
    }
}
