//! The one table of what Proxmox's errors mean and what to do about each.

use drover_proto::pb::{Failure, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// It passes by itself: try again with back-off.
    Retry,
    /// Someone else has the VMID: clean up nothing, and have the coordinator give another.
    AnotherVmid,
    Fail,
}

struct Kind {
    /// Errors gain prefixes on their way up, so these match anywhere.
    signs: &'static [&'static str],
    remedy: Remedy,
    reason: Reason,
    hint: &'static str,
}

const QUORUM_HINT: &str =
    "bring enough nodes back for quorum (`pvecm status`), then `drover retry`";
pub const VMID_HINT: &str = "give the group another `vmid`, or leave the choice to drover";
pub const STORAGE_HINT: &str = "bring the storage back (`pvesm status`), then `drover retry`";

/// The first that matches counts.
const KINDS: &[Kind] = &[
    Kind {
        signs: &["already exists on node", "config file already exists", "failed: File exists"],
        remedy: Remedy::AnotherVmid,
        reason: Reason::VmidTaken,
        hint: VMID_HINT,
    },
    Kind {
        signs: &["no quorum"],
        remedy: Remedy::Retry,
        reason: Reason::NoQuorum,
        hint: QUORUM_HINT,
    },
    Kind {
        signs: &[
            "No space left on device",
            "out of space",
            "nsufficient free space",
            "free space in thin pool",
            "Disk quota exceeded",
        ],
        remedy: Remedy::Fail,
        reason: Reason::StorageFull,
        hint: "free space on that storage, then `drover retry`",
    },
    Kind {
        signs: &[
            "can't lock file",
            "got lock request timeout",
            "-locked command timed out",
            "VM is locked",
            "checksum mismatch",
        ],
        remedy: Remedy::Retry,
        reason: Reason::Locked,
        hint: "`drover doctor` names who holds the lock; `drover retry` when they are done",
    },
    Kind {
        signs: &[
            "is not online",
            "unable to activate storage",
            "could not activate storage",
            "mount error",
            "Stale file handle",
            "no such volume group",
            "rados_connect failed",
        ],
        remedy: Remedy::Retry,
        reason: Reason::StorageUnavailable,
        hint: STORAGE_HINT,
    },
    Kind {
        // The next look at the VM tells what became of it: running after all, moved, or gone.
        signs: &[
            "already running",
            "is running - destroy failed",
            "Configuration file '",
            "unable to find configuration file",
            "ipcc_send_rec",
            "unable to open file '/etc/pve",
            "received interrupt",
            "interrupted by signal",
            "broken pipe",
            // Its worker, or a program of the worker's, was killed.
            "got unexpected control message",
            "got no worker upid",
            "start worker failed",
            "got signal",
            "got timeout",
        ],
        remedy: Remedy::Retry,
        reason: Reason::TaskFailed,
        hint: "`drover logs` shows the tasks; `drover retry` when the cause is gone",
    },
    Kind {
        signs: &["protection mode enabled"],
        remedy: Remedy::Fail,
        reason: Reason::Protected,
        hint: "if it should go, turn its protection off in Proxmox first",
    },
    Kind {
        signs: &[
            "Parameter verification failed",
            "Unknown option",
            "does not exist",
            "is not available on node",
            "is disabled",
            "is not supported",
            "not allowed",
            "can't find file",
            "validation error",
            "vcpus allowed per VM",
            "cannot migrate from storage type",
        ],
        remedy: Remedy::Fail,
        reason: Reason::InvalidConfiguration,
        hint: "correct the fleet file or the node, then apply again",
    },
];

const VAGUE: &[&str] =
    &["exited with code", "exit code", "migration aborted", "migration problems"];

pub fn no_quorum() -> Failure {
    Failure::new(Reason::NoQuorum, "the cluster has no quorum", QUORUM_HINT)
}

/// `context` is what the task printed before its error.
pub fn classify(message: String, context: &[String]) -> (Remedy, Failure) {
    let kind_of =
        |text: &str| KINDS.iter().find(|kind| kind.signs.iter().any(|sign| text.contains(sign)));
    // A failed copy or start says only that a program failed; that program's own words are above.
    let cause = context
        .iter()
        .rev()
        .filter(|_| kind_of(&message).is_none())
        .find(|line| kind_of(line).is_some());
    let message =
        match cause.or(context.last().filter(|_| VAGUE.iter().any(|end| message.contains(end)))) {
            Some(cause) => format!("{message}: {cause}"),
            None => message,
        };
    match kind_of(&message) {
        Some(kind) => (kind.remedy, Failure::new(kind.reason, message, kind.hint)),
        None => {
            let hint = "`drover logs` shows the whole task; `drover retry` when the cause is gone";
            (Remedy::Fail, Failure::new(Reason::TaskFailed, message, hint))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_error_gets_its_remedy() {
        use {Reason as Why, Remedy::*};
        for (message, remedy, reason) in [
            (
                "unable to create VM 1 - CT 1 already exists on node 'b'",
                AnotherVmid,
                Why::VmidTaken,
            ),
            (
                "close (rename) atomic file '/etc/pve/x' failed: File exists",
                AnotherVmid,
                Why::VmidTaken,
            ),
            ("clone failed: can't lock file '/var/lock/x' - got timeout", Retry, Why::Locked),
            ("cfs-lock 'storage-nas' error: got lock request timeout", Retry, Why::Locked),
            ("cfs-lock 'file-user_cfg' error: no quorum!", Retry, Why::NoQuorum),
            ("storage 'nas' is not online", Retry, Why::StorageUnavailable),
            (
                "unable to activate storage 'd' - directory '/d' does not exist",
                Retry,
                Why::StorageUnavailable,
            ),
            (
                "Configuration file 'nodes/a/qemu-server/1.conf' does not exist",
                Retry,
                Why::TaskFailed,
            ),
            ("zfs error: cannot create 'tank/vm-1-disk-0': out of space", Fail, Why::StorageFull),
            ("qm create: got unexpected control message:", Retry, Why::TaskFailed),
            ("copy failed: command 'qemu-img' failed: got signal 9", Retry, Why::TaskFailed),
            ("storage 'gone' does not exist", Fail, Why::InvalidConfiguration),
            ("start failed: QEMU exited with code 1", Fail, Why::TaskFailed),
        ] {
            let (got, failure) = classify(message.into(), &[]);
            assert_eq!((got, failure.reason()), (remedy, reason), "{message}");
        }
    }

    #[test]
    fn the_cause_is_found_in_the_lines_above_the_error() {
        let (_, failure) = classify(
            "copy failed: exit code 1".into(),
            &["qemu-img: No space left on device".into()],
        );
        assert_eq!(failure.reason(), Reason::StorageFull);
        let above = ["bridge 'vmbr9' does not exist".into(), "kvm: network script failed".into()];
        let (_, failure) = classify("start failed: QEMU exited with code 1".into(), &above);
        assert_eq!(
            failure.message,
            "start failed: QEMU exited with code 1: bridge 'vmbr9' does not exist"
        );
        assert_eq!(failure.reason(), Reason::InvalidConfiguration);
    }
}
