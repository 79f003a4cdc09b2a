//! Finds the Proxmox task of a command. `qm` never prints its task's id, and clones of one template all have the same.

use std::process::ExitStatus;

use crate::journal::{CallRecord, OpenStep};
use crate::pve::{Node, Output, Upid, process};

/// How long a command may be silent before it writes its stub: Perl's loading, and a lock's wait.
pub const SILENT_START_MS: i64 = 15_000;

/// What is known of a command that has ended.
#[derive(Default)]
struct Ended<'a> {
    stdout: &'a str,
    stderr: &'a str,
    /// It was seen to exit by itself.
    exited: bool,
    /// It was killed at a known moment, or died with the node, and the task had begun by then.
    outlived_by_task: bool,
    /// It was to make a guest, and that is still locked.
    unfinished: bool,
}

/// The worker is the command's child.
pub fn of_running(node: &Node, record: &CallRecord) -> Option<Upid> {
    let ((kind, _), qm) = (record.expects.as_ref()?, record.process.as_ref()?);
    let is_child = |task: &Upid| parent_of_worker(task) == Some(qm.pid);
    let mut tasks = node.active_tasks().into_iter();
    tasks.find(|task| task.kind == *kind && is_child(task)).filter(|_| qm.is_alive())
}

/// For a command that was over before its task could be seen.
pub fn of_ended(
    node: &Node,
    open: &OpenStep,
    record: &CallRecord,
    output: &Output,
    status: Option<ExitStatus>,
) -> Option<Upid> {
    let ((kind, vmid), qm) = (record.expects.as_ref()?, record.process.as_ref());
    // A command that cannot lock the task list fails, and leaves its worker running unlisted.
    let failed = status.is_none_or(|status| !status.success());
    if let Some(task) = failed.then(|| output.worker()).flatten() {
        return Some(task);
    }
    let (stdout, stderr) = (output.stdout(), output.stderr());
    let exited = status.is_some_and(|status| status.code().is_some());
    let rebooted = qm.is_some_and(|qm| !qm.is_of_this_boot());
    let config = node.config(open.vmid).ok().flatten().unwrap_or_default();
    let unfinished = open.step.creates_guest() && open.undo.is_none() && config.is_being_created();
    let could_be = |task: &Upid| {
        // The id of a disk's move goes on after the VMID.
        task.kind == *kind
            && task.id.split('-').next() == Some(&vmid.to_string())
            && task.start_ticks >= qm.map_or(0, |qm| qm.start_ticks)
            && (rebooted || !has_live_parent(task))
    };
    node.tasks_since(record.since_ms / 1000).into_iter().filter(could_be).find(|task| {
        let prompt = task.started * 1000 <= record.since_ms + SILENT_START_MS;
        // Nobody saw how it ended, as after a reboot or while the agent was down.
        let unseen = status.is_none() && (qm.is_some() || output.exists());
        let outlived_by_task = (status.is_some() && !exited) || (unseen && prompt);
        let ended =
            Ended { stdout: &stdout, stderr: &stderr, exited, outlived_by_task, unfinished };
        ended.matches(kind, &node.read_task_log(task).unwrap_or_default())
    })
}

fn parent_of_worker(task: &Upid) -> Option<i32> {
    process::stat(task.pid).filter(|stat| stat.id == task.worker()).map(|stat| stat.parent)
}

/// The task's worker runs, and so does the program that started it. Ours has ended, so this is not its task.
fn has_live_parent(task: &Upid) -> bool {
    let parent = parent_of_worker(task).map(process::arguments).unwrap_or_default();
    let mut words = parent.iter().take(3).flat_map(|argument| argument.split([' ', '/']));
    words.any(|word| matches!(word, "qm" | "pvesh" | "pvedaemon"))
}

impl Ended<'_> {
    /// `qm` prints what it writes to the log. No output proves nothing: someone else's task may have none too.
    fn matches(&self, kind: &str, log: &str) -> bool {
        let (body, ending) = match log.rsplit_once("TASK ") {
            Some((body, ending)) => (body.trim(), Some(ending.trim())),
            None => (log.trim(), None),
        };
        let (printed, creates) = (self.stdout.trim(), kind == "qmcreate");
        match ending.map(|ending| ending.strip_prefix("ERROR:")) {
            // Someone else's create could only be here if it took our VMID in the same moment, and died with ours.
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
        assert!(!Ended::default().matches("qmcreate", ""));
        let cut = Ended { outlived_by_task: true, ..Ended::default() };
        assert!(cut.matches("qmcreate", "") && cut.matches("qmcreate", "transferred 0.0 B"));
        assert!(!cut.matches("qmclone", "") && !cut.matches("qmcreate", "TASK OK\n"));
        assert!(!Ended { stderr: "VM 100 already exists", ..cut }.matches("qmcreate", ""));
    }

    #[test]
    fn a_failed_task_is_ours_if_our_command_made_the_same_complaint() {
        let log = "\nTASK ERROR: no space\n";
        assert!(Ended { stderr: "no space\n", ..Ended::default() }.matches("qmcreate", log));
        assert!(!Ended { exited: true, ..Ended::default() }.matches("qmcreate", log));
    }

    #[test]
    fn the_success_of_another_clone_is_not_taken_for_ours() {
        let (stdout, log) = ("create linked clone\n", "create linked clone\nTASK OK\n");
        assert!(Ended { stdout, ..Ended::default() }.matches("qmclone", log));
        assert!(!Ended { stdout, unfinished: true, ..Ended::default() }.matches("qmclone", log));
    }
}
