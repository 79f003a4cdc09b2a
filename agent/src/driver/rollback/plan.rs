//! What a rollback does, as pure functions of the open step and of what it left.
//!
//! Intent is not ownership. A stub carries no marker, so it is ours only if our own command was started,
//! met no collision, was alive when the stub was written, and no other task could have written it.

use std::io;

use drover_proto::Vmid;

use crate::driver::executor::{CommandResult, Outcome, SILENT_START_MS};
use crate::driver::steps::has_renamed_disks;
use crate::driver::{Guest, OpenStep, Presence, Step};
use crate::pve::monitor::Mirrors;
use crate::pve::{Config, Remedy, Storage, Upid, is_among};

/// pmxcfs keeps whole seconds.
const CLOCK_SLACK_MS: i64 = 1000;
/// On VE 9.2 a clone prints this and then `with ID N` before it writes its stub.
const CLONE_FIRST_LINE: &str = "creating a clone of VM ";

#[derive(Debug, PartialEq)]
pub enum Rollback {
    Nothing,
    RevertSettings,
    UnlockSnapshots,
    FinishDiskMove,
    /// Does the last act of a migration to this node.
    FinishArrival,
    /// A migration frees its originals only after the config has moved.
    FreeOriginals,
    /// Frees a migration's copies on its target, and removes a replica that it left locked.
    AbortMigration {
        remove_guest: bool,
    },
    /// The three ends of a VM's migration: it is still here, has left, or has come here.
    AbortMove,
    ClearAfterMove,
    ResumeAfterMove,
    /// Leaves a VM on one copy of the disk that was going to another storage.
    SettleDiskMove,
    RemoveGuest,
    RemoveStubIfOurs,
    /// The config is gone. This and the next are done only if no one else has tried to take the VMID.
    FinishRemoval,
    FreeUnclaimed,
}

/// Even a command that succeeded may have left disks: a migration, for one, its originals.
pub fn may_have_left_something(open: &OpenStep, result: &CommandResult) -> bool {
    !result.succeeded()
        || result.output.contains("Could not remove disk")
        || matches!(open.step, Step::Migrate | Step::MoveVm)
        || open.footprint.leaves_some
        || open.scrapping
}

/// Whether anything under the VMID can be the step's doing. `started` says that its command was.
pub fn may_be_ours(guest: &Guest, open: &OpenStep, result: &CommandResult, started: bool) -> bool {
    // After a collision, whatever is there is the winner's.
    let collided = matches!(result.outcome, Outcome::Error(Remedy::AnotherVmid, _))
        || (open.step.creates_guest()
            && result.output.contains(&format!("lock-{}.conf", open.vmid)));
    !collided
        && (started || open.step == Step::Destroy || open.scrapping || is_arrival(guest, open))
}

/// The step is that of a migration to this node, which another node ran.
fn is_arrival(guest: &Guest, open: &OpenStep) -> bool {
    match open.step {
        Step::Migrate => guest.order.spec.node == *guest.node,
        // It was opened for the rollback alone.
        Step::MoveVm => open.call.command.is_empty(),
        _ => false,
    }
}

/// `storages` matter only to the step `Template`.
pub fn choose(
    guest: &Guest,
    open: &OpenStep,
    result: &CommandResult,
    presence: &Presence,
    storages: &[Storage],
) -> Rollback {
    use Presence::{Absent, Foreign, Moved, Ours};
    let ran = result.task.is_some() || !result.orderly;
    match (presence, open.step) {
        (Ours(_), Step::Configure) => Rollback::RevertSettings,
        (Ours(_), Step::DeleteSnapshots) => Rollback::UnlockSnapshots,
        (Ours(_), Step::Move) => Rollback::FinishDiskMove,
        (Ours(_), Step::MoveDisk) => Rollback::SettleDiskMove,
        (Ours(_), Step::MoveVm) if is_arrival(guest, open) => Rollback::ResumeAfterMove,
        // A request to HA has no target, and leaves nothing.
        (_, Step::MoveVm) if open.footprint.target.is_none() => Rollback::Nothing,
        (Ours(_), Step::MoveVm) => Rollback::AbortMove,
        (Moved(_) | Absent, Step::MoveVm) => Rollback::ClearAfterMove,
        (Ours(_), _) if is_arrival(guest, open) => Rollback::FinishArrival,
        (Ours(_), _) if open.scrapping => Rollback::RemoveGuest,
        (Ours(config), Step::Migrate) => {
            let remove_guest = config.lock() == Some("migrate") && guest.order.spec.template;
            Rollback::AbortMigration { remove_guest }
        }
        (Ours(it), Step::Import | Step::Clone) if it.is_being_created() => Rollback::RemoveGuest,
        (Ours(it), Step::Template) if it.is_template() && !has_renamed_disks(it, storages) => {
            Rollback::RemoveGuest
        }
        (Moved(_), Step::Migrate) => Rollback::FreeOriginals,
        (Foreign(_), _) => Rollback::RemoveStubIfOurs,
        (Absent, _) if open.scrapping => Rollback::FinishRemoval,
        (Absent, Step::Destroy | Step::Migrate) => Rollback::FreeUnclaimed,
        (Absent, Step::Import | Step::Clone) if ran => Rollback::FreeUnclaimed,
        _ => Rollback::Nothing,
    }
}

/// Which volume a VM uses after its disk's move was killed before the config was written.
#[derive(Debug, PartialEq)]
pub enum DiskInUse {
    Original,
    Copy,
    Unknown,
}

/// `mirrors` are unset unless the VM still runs as it did then. Proxmox prints each line before it acts.
pub fn disk_in_use(log: &str, mirrors: Option<Mirrors>) -> DiskInUse {
    let (switching, cancelling) =
        (log.contains("Completing block job"), log.contains("Cancelling block job"));
    match mirrors {
        Some(Mirrors::Unfinished) => DiskInUse::Original,
        _ if switching && !cancelling => DiskInUse::Copy,
        _ if switching => DiskInUse::Unknown,
        Some(Mirrors::Concluded) if !cancelling => DiskInUse::Copy,
        // The last lines may have died with `qm`.
        Some(Mirrors::None) if log.contains("drive mirror is starting") && !cancelling => {
            DiskInUse::Unknown
        }
        _ => DiskInUse::Original,
    }
}

/// What a failed `set` left in `[PENDING]`.
pub struct Revert {
    pub keys: Vec<String>,
    /// It made these for the keys, and reverting turns them into unused disks.
    pub empty_disks: Vec<String>,
}

pub fn pending_to_revert(open: &OpenStep, config: &Config) -> Option<Revert> {
    let pending = config.pending().into_iter().map(String::from);
    let keys = Vec::from_iter(pending.filter(|key| open.footprint.keys.contains(key)));
    let mut values = config.sections.get("PENDING")?.clone();
    values.retain(|key, _| keys.contains(key));
    let mut empty_disks = Config { values, ..Config::default() }.volumes();
    empty_disks.retain(|volume| open.has_made(volume));
    (!keys.is_empty() && config.lock().is_none()).then_some(Revert { keys, empty_disks })
}

/// The keys that `Revert::empty_disks` have after the revert, once they are in the footprint.
pub fn unused_to_erase(open: &OpenStep, config: &Config) -> Vec<String> {
    // Protection forbids it, and an empty disk is no reason to lift that.
    let may_erase = config.lock().is_none() && !config.flag("protection");
    let is_empty = |volume| open.has_made(volume) && is_among(&open.footprint.erases, volume);
    let unused = config.values.iter().filter(|(key, _)| may_erase && key.starts_with("unused"));
    unused.filter(|(_, volume)| is_empty(volume)).map(|(key, _)| key.clone()).collect()
}

/// The log of our command's task.
#[derive(Default)]
pub struct TaskLog {
    pub text: String,
    pub modified_ms: i64,
}

/// Whether our command could have written this stub at that time. `log` matters only to the step `Clone`.
pub fn could_have_written(
    open: &OpenStep,
    result: &CommandResult,
    stub: &Config,
    written_ms: i64,
    log: &TaskLog,
) -> bool {
    // On a starved node, a command may be silent for far longer before it writes anything.
    let silent_until = |began: i64| {
        (began + SILENT_START_MS).max(result.ended_ms.unwrap_or_default() + CLOCK_SLACK_MS)
    };
    let latest = match (open.step, stub.lock(), &result.task) {
        // Freeing disks may take any time in silence; but only a destroy writes this one.
        (_, Some("destroyed"), _) if open.scrapping || open.step == Step::Destroy => i64::MAX,
        // `create` writes its stub before it starts its task, `clone` before its task names a disk.
        (Step::Import, Some("create"), Some(task)) => task.started * 1000 + CLOCK_SLACK_MS,
        (Step::Clone, Some("clone"), Some(task)) => {
            match log.text.lines().all(|line| line.starts_with(CLONE_FIRST_LINE)) {
                true => silent_until(log.modified_ms.max(task.started * 1000)),
                false => log.modified_ms,
            }
        }
        (Step::Import, Some("create"), None) | (Step::Clone, Some("clone"), None) => {
            silent_until(open.call.since_ms)
        }
        _ => return false,
    };
    (open.call.since_ms - CLOCK_SLACK_MS..=latest).contains(&written_ms)
}

/// Whether a task has made, or tried to make, a guest under `vmid`. A log that cannot be read counts as yes.
pub fn creates_vmid(task: &Upid, vmid: Vmid, log: impl FnOnce() -> io::Result<String>) -> bool {
    match task.kind.as_str() {
        "qmcreate" | "qmrestore" | "vzcreate" | "vzrestore" => task.id == vmid.to_string(),
        // A clone's id is its source's, so only its log can tell.
        "qmclone" | "vzclone" => match log() {
            Ok(log) => {
                log.contains(&format!("vm-{vmid}-")) || log.contains(&format!("with ID {vmid}\n"))
            }
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        },
        _ => false,
    }
}
