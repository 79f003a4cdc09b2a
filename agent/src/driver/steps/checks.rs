//! Checks that several steps share: others' locks, pending changes and use of our volumes.

use drover_proto::Vmid;

use super::{Decision, Need, Seen};
use crate::driver::{Guest, Reason, Result, fail};
use crate::pve::Config;

pub const WHEN_DONE_HINT: &str = "run `drover retry` when that is done";
pub const HALF_SWAPPED_HINT: &str =
    "apply the new file again to finish that, or the old one to go back";

/// The wait for a VM's `lock:` line, if it has one.
pub fn config_lock(vmid: Vmid, config: &Config, seen: &Seen) -> Decision<Option<Need>> {
    let Some(lock) = config.lock() else { return Ok(None) };
    let (by, hint) = match (lock, seen.lock_holder(vmid)?) {
        ("suspended", _) => (
            ": it is hibernated".to_owned(),
            format!("run `qm resume {vmid}`, then `drover retry`"),
        ),
        (_, Some(holder)) => (format!(" by {holder}"), WHEN_DONE_HINT.to_owned()),
        (_, None) => (
            ", and no task on its node holds it".to_owned(),
            format!("if no one is working on it, run `qm unlock {vmid}`, then `drover retry`"),
        ),
    };
    Ok(Some(Need::wait_for_lock(format!("VM {vmid} has `lock: {lock}`{by}"), &hint)))
}

/// The wait for the `lock:` line or the flock of a VM that is to be changed.
pub fn any_lock(vmid: Vmid, config: &Config, seen: &Seen) -> Decision<Option<Need>> {
    match config.lock() {
        Some(_) => config_lock(vmid, config, seen),
        None => Ok(seen.flock_holder(vmid)?.map(|holder| wait_for_flock(vmid, &holder))),
    }
}

pub fn wait_for_flock(vmid: Vmid, holder: &str) -> Need {
    Need::wait_for_lock(format!("VM {vmid} is locked by {holder}"), WHEN_DONE_HINT)
}

pub fn check_again(guest: &Guest) -> Need {
    Need::wait(format!("checking VM {} again", guest.vmid()))
}

/// Any `set` on a stopped VM applies all that is pending, so only the keys in `ours` may be.
pub fn no_foreign_pending(vmid: Vmid, config: &Config, ours: &[String]) -> Result {
    let mut pending = config.pending().into_iter();
    let Some(key) = pending.find(|key| !ours.iter().any(|ours| ours == key)) else { return Ok(()) };
    let message = format!(
        "someone's change to `{key}` is pending on the VM, and would take effect with ours"
    );
    let hint = format!("apply or revert it in Proxmox (`qm pending {vmid}`), then apply again");
    fail(Reason::NotOurs, &message, &hint)
}

/// Checked before every step of a delete or replace, so that a VM which must stay is not even stopped.
pub fn may_lose_disks(guest: &Guest, seen: &Seen) -> Decision<()> {
    let (vmid, config) = (guest.vmid(), seen.config);
    if config.flag("protection") && !guest.order.is_disposable() {
        let hint = format!("to go ahead, run `qm set {vmid} --protection 0`, then `drover retry`");
        return fail(Reason::Protected, &format!("VM {vmid} is protected in Proxmox"), &hint);
    }
    if config.is_template() && !guest.order.is_disposable() {
        let hint = format!("to delete it, run `qm destroy {vmid}`, then `drover retry`");
        return fail(Reason::Protected, &format!("someone has made VM {vmid} a template"), &hint);
    }
    no_other_user(&config.volumes_of(vmid), "erased", seen)
}

/// Proxmox erases every volume named for the VMID, even one that another guest has since been given.
/// `effect` says what the volumes "would be".
pub fn no_other_user(volumes: &[String], effect: &str, seen: &Seen) -> Decision<()> {
    if volumes.is_empty() {
        return Ok(());
    }
    let Some((volume, user)) = seen.other_user(volumes.to_vec())? else { return Ok(()) };
    let hint = format!(
        "detach it from guest {user}, or reassign it to that guest in Proxmox; then run `drover retry`"
    );
    fail(Reason::NotOurs, &format!("guest {user} uses {volume}, which would be {effect}"), &hint)
}
