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
    /// Errors gain prefixes on their way up, so these match anywhere. `*` stands for any text.
    patterns: &'static [&'static str],
    remedy: Remedy,
    reason: Reason,
    hint: &'static str,
}

const QUORUM_HINT: &str =
    "bring enough nodes back for quorum (`pvecm status`), then run `drover retry`";
pub const VMID_HINT: &str = "give the group another `vmid`, or leave the choice to drover";
pub const STORAGE_HINT: &str = "bring the storage back (`pvesm status`), then run `drover retry`";

const LOCK_HINT: &str =
    "`drover doctor` names who holds the lock; run `drover retry` when they are done";
pub(crate) const INVALID_HINT: &str = "correct the fleet file or the node, then apply again";

const LOCK_TIMEOUTS: &[&str] =
    &["can't lock file", "got lock request timeout", "-locked command timed out"];

/// The first that matches counts.
const KINDS: &[Kind] = &[
    Kind {
        patterns: &["already exists on node", "config file already exists", "failed: File exists"],
        remedy: Remedy::AnotherVmid,
        reason: Reason::VmidTaken,
        hint: VMID_HINT,
    },
    Kind {
        // Other VMs' drivers write the same rules, and HA counts no nodes until it has a master.
        patterns: &[
            "HA rule '*' already defined",
            "HA rule '*' does not exist",
            "cannot use unmanaged resource",
            "rule defines more resources than available nodes",
            "ha group ID '*' already defined",
            "HA group '*' does not exist",
        ],
        remedy: Remedy::Retry,
        reason: Reason::TaskFailed,
        hint: "see `ha-manager status` and `ha-manager rules config`, then run `drover retry`",
    },
    Kind {
        patterns: &[
            "Rule '*' is invalid",
            "ha groups have not been migrated",
            "in negative affinity with",
        ],
        remedy: Remedy::Fail,
        reason: Reason::InvalidConfiguration,
        hint: "see `ha-manager rules config` for what is in the way, then run `drover retry`",
    },
    Kind {
        patterns: &["no quorum"],
        remedy: Remedy::Retry,
        reason: Reason::NoQuorum,
        hint: QUORUM_HINT,
    },
    Kind {
        patterns: &[
            "No space left on device",
            "out of space",
            "nsufficient free space",
            "free space in thin pool",
            "Disk quota exceeded",
            "not enough free space",
        ],
        remedy: Remedy::Fail,
        reason: Reason::StorageFull,
        hint: "free space on that storage, then run `drover retry`",
    },
    Kind {
        patterns: LOCK_TIMEOUTS,
        remedy: Remedy::Retry,
        reason: Reason::Locked,
        hint: LOCK_HINT,
    },
    Kind {
        patterns: &["VM is locked", "checksum mismatch", "detected modified configuration"],
        remedy: Remedy::Retry,
        reason: Reason::Locked,
        hint: LOCK_HINT,
    },
    Kind {
        // No wait brings back a file that someone put there.
        patterns: &["volume '*:iso/*' does not exist", "volume '*:snippets/*' does not exist"],
        remedy: Remedy::Fail,
        reason: Reason::InvalidConfiguration,
        hint: INVALID_HINT,
    },
    Kind {
        patterns: &[
            "is not online",
            "unable to activate storage",
            "could not activate storage",
            "mount error",
            "Stale file handle",
            "no such volume group",
            "rados_connect failed",
            "connection check for storage",
            "daemon-reload error",
            "unable to resolve address for server",
            "iscsi error",
            "Transport endpoint is not connected",
        ],
        remedy: Remedy::Retry,
        reason: Reason::StorageUnavailable,
        hint: STORAGE_HINT,
    },
    Kind {
        // A new volume takes a moment to show: in an NFS client's cache, in udev, on a target.
        patterns: &[
            "volume '*' does not exist",
            "Could not determine current size",
            "could not get file size",
            "failed to query file information",
            "file_size_info on '*' failed",
            "no zvol device link",
            "Could not get zfs volume size",
            "no such logical volume",
            "can't activate LV",
            "can't refresh LV",
            "activating LV '*' failed",
            "can't get size of",
            "can't map rbd volume",
            "Could not find lu_name for zvol",
            "could not find lun_number",
            "failed to query device path",
            "failed to get realpath",
        ],
        remedy: Remedy::Retry,
        reason: Reason::StorageUnavailable,
        hint: "look for that volume on its storage, then run `drover retry`",
    },
    Kind {
        // udev, or a QEMU that is just ending, still has the volume open.
        patterns: &[
            "dataset is busy",
            "Logical volume * in use",
            "image still has watchers",
            "Device or resource busy",
            "Failed to get \"write\" lock",
            "can't deactivate",
            "volume deactivation failed",
            "can't unmap rbd device",
            "incomplete concurrent import",
        ],
        remedy: Remedy::Retry,
        reason: Reason::Locked,
        hint: "run `drover retry` when nothing on the node has that volume open",
    },
    Kind {
        patterns: &[
            "timeout waiting on systemd",
            "systemd job failed",
            "org.freedesktop.systemd1.UnitExists",
            "org.freedesktop.DBus.Error.NoReply",
            "failed to start swtpm: pid file",
            "unable to open monitor socket",
            "unable to connect to * socket",
            "currently reserved for use by VMID",
            "unable to fork worker",
        ],
        remedy: Remedy::Retry,
        reason: Reason::TaskFailed,
        hint: "see `journalctl -e` on the node, then run `drover retry`",
    },
    Kind {
        patterns: &["Host key verification failed", "Permission denied (publickey"],
        remedy: Remedy::Fail,
        reason: Reason::TaskFailed,
        hint: "run `pvecm updatecerts` on both nodes, then `drover retry`",
    },
    Kind {
        patterns: &[
            "Can't connect to destination address",
            "ssh: connect to host",
            "failed to connect to tunnel",
            "no tunnel * received",
        ],
        remedy: Remedy::Retry,
        reason: Reason::TaskFailed,
        hint: "run `drover retry` when the nodes reach each other over SSH",
    },
    Kind {
        patterns: &[
            "file '*' already exists",
            "disk image '*' already exists",
            "volume * already exists",
        ],
        remedy: Remedy::Fail,
        reason: Reason::NotOurs,
        hint: "`drover doctor` lists the volumes that no guest uses; run `drover retry` when that one is gone",
    },
    Kind {
        // The next read of the VM tells what became of it: running after all, moved, or gone.
        patterns: &[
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
        hint: "`drover logs` shows the tasks; run `drover retry` when the cause is gone",
    },
    Kind {
        patterns: &["protection mode enabled"],
        remedy: Remedy::Fail,
        reason: Reason::Protected,
        hint: "to go ahead, first turn its protection off in Proxmox",
    },
    Kind {
        patterns: &[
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
            "can't migrate local disk",
            "can't migrate '",
            "can't migrate VM which",
            "can't live migrate",
            "missing mapped devices",
            "Cannot live-migrate",
            "you can't move",
            "cannot move TPM",
            "cannot export volumes together with their snapshots",
            "unsupported format",
            "does not support moving",
            "KVM virtualisation configured, but not available",
            "too old to run machine type",
            "IOMMU not present",
            "PCI device mapping",
            "virtiofsd is not installed",
        ],
        remedy: Remedy::Fail,
        reason: Reason::InvalidConfiguration,
        hint: INVALID_HINT,
    },
];

/// These say only that a program failed. Its own words are in the lines above.
const VAGUE: &[&str] =
    &["exited with code", "exit code", "migration aborted", "migration problems"];

/// The last words of a migration whose `qm start` on the target was killed. One that fails says why.
const SILENT_TARGET: &str = "migration problems*starting VM * on remote node";

/// What a task prints as it works and as it cleans up, and what follows from another's failure.
const NOISE: &[&str] = &[
    "Logical volume * created",
    "Logical volume * changed",
    "Logical volume * successfully",
    "Rounding * size",
    "Formatting '",
    "successfully created",
    "successfully imported",
    "allocated target volume",
    "creating a clone of",
    "create * clone of drive",
    "Removing image: ",
    "generating cloud-init ISO",
    "trying to acquire",
    "is ok here",
    "starting migration of",
    "found * disk '",
    "copying local disk images",
    "using a bandwidth limit",
    "records in",
    "records out",
    "' on the target",
    "importing with a different name",
    "no size found in export header",
    "got signal 13",
    "aborting phase",
    "migrate_cancel",
    "Cancelling block job",
    ": Done.",
    "conntrack state migration",
    "writing to tunnel failed",
    "finished with problems",
];

fn matches_any(text: &str, patterns: &[&str]) -> bool {
    let follow = |rest: &'_ str, part: &str| rest.find(part).map(|at| at + part.len());
    let fits = |pattern: &&str| {
        pattern.split('*').try_fold(0, |at, part| Some(at + follow(&text[at..], part)?)).is_some()
    };
    patterns.iter().any(fits)
}

fn kind_of(text: &str) -> Option<&'static Kind> {
    KINDS.iter().find(|kind| matches_any(text, kind.patterns))
}

pub fn no_quorum() -> Failure {
    Failure::new(Reason::NoQuorum, "the cluster has no quorum", QUORUM_HINT)
}

pub fn is_lock_timeout(failure: &Failure) -> bool {
    matches_any(&failure.message, LOCK_TIMEOUTS)
}

/// The line above an error that explains it: one that the table knows, or else the last that says anything.
fn cause<'a>(message: &str, context: &'a [String]) -> Option<&'a String> {
    let lines = || context.iter().rev().filter(|line| *line != "OK" && !matches_any(line, NOISE));
    let known = lines().find(|line| kind_of(line).is_some());
    let specific = || lines().find(|line| !matches_any(line, VAGUE)).or_else(|| lines().next());
    known.or_else(|| specific().filter(|_| matches_any(message, VAGUE)))
}

/// `context` is what the task printed before its error.
pub fn classify(message: String, context: &[String]) -> (Remedy, Failure) {
    let message = match cause(&message, context).filter(|_| kind_of(&message).is_none()) {
        Some(cause) => format!("{message}: {cause}"),
        None => message,
    };
    match kind_of(&message) {
        Some(kind) => (kind.remedy, Failure::new(kind.reason, message, kind.hint)),
        None if matches_any(&message, &[SILENT_TARGET]) => {
            let message = "the migration's target did not start the VM, and said nothing";
            (
                Remedy::Retry,
                Failure::new(
                    Reason::TaskFailed,
                    message,
                    "check that node, then run `drover retry`",
                ),
            )
        }
        None => {
            let hint =
                "`drover logs` shows the whole task; run `drover retry` when the cause is gone";
            (Remedy::Fail, Failure::new(Reason::TaskFailed, message, hint))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_live_migration_is_told_by_its_cause() {
        let classified = |cause: &[&str]| {
            let end = [
                "aborting phase 2 - cleanup resources",
                "ERROR: writing to tunnel failed: broken pipe",
                "ERROR: migration finished with problems (duration 00:00:08)",
            ];
            let lines = [&["starting VM 100 on remote node 'b'"], cause, &end].concat();
            let (remedy, failure) = classify(
                "migration problems".into(),
                &Vec::from_iter(lines.into_iter().map(String::from)),
            );
            (remedy, failure.message)
        };
        let remote = "ERROR: online migrate failure - remote command failed with exit code 255";
        assert_eq!(classified(&[remote]).0, Remedy::Retry);
        assert_eq!(
            classified(&["[b] it is odd", remote]),
            (Remedy::Fail, "migration problems: [b] it is odd".into())
        );
    }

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
            ("volume 'nas:100/vm-100-disk-0.qcow2' does not exist", Retry, Why::StorageUnavailable),
            ("volume 'nas:iso/a.iso' does not exist", Fail, Why::InvalidConfiguration),
            (
                "timeout: no zvol device link for 'vm-100-disk-0' found after 10 sec.",
                Retry,
                Why::StorageUnavailable,
            ),
            ("zfs error: cannot destroy 'tank/vm-1-disk-0': dataset is busy", Retry, Why::Locked),
            ("lvremove 'pve/a' error:   Logical volume pve/a in use.", Retry, Why::Locked),
            ("timeout waiting on systemd", Retry, Why::TaskFailed),
            ("not enough free space (4 < 8)", Fail, Why::StorageFull),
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

    #[test]
    fn what_a_task_prints_as_it_cleans_up_is_not_the_cause() {
        let message = |error: &str, above: &[&str]| {
            classify(error.into(), &Vec::from_iter(above.iter().map(|it| it.to_string()))).1.message
        };
        let import = [
            "Logical volume \"vm-100-disk-0\" created.",
            "qemu-img: error while reading at byte 0: Input/output error",
            "Logical volume \"vm-100-disk-0\" successfully removed.",
        ];
        let failed = "copy failed: exit code 1";
        assert_eq!(message(failed, &import), format!("{failed}: {}", import[1]));
        assert_eq!(message(failed, &import[2..]), failed);
        let migration = [
            "15:13:16 copying local disk images",
            "15:13:20 file '/mnt/data/images/230/vm-230-cloudinit.qcow2' already exists",
            "15:13:20 command 'dd 'bs=4k'' failed: got signal 13",
            "15:13:20 ERROR: storage migration for 'data:230/a' failed - exit code 255",
            "15:13:20 aborting phase 1 - cleanup resources",
        ];
        assert!(message("migration aborted", &migration).ends_with(migration[1]));
    }
}
