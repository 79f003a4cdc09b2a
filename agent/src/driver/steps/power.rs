//! `Start` and `Shutdown`. A running VM is shut down only with the operator's consent in the order.

use super::checks::HALF_SWAPPED_HINT;
use super::moves::needs_stop;
use super::replace::check_swap;
use super::{Action, Decision, Need, Seen};
use crate::driver::{Condition, Failure, Guest, Halt, OperationKind, Power, Reason, fail};
use crate::pve::{Call, Config};
use crate::queue::Weight;

pub fn should_start(guest: &Guest) -> bool {
    match guest.order.operation.power() {
        _ if guest.is_building() => true,
        Power::On => true,
        Power::Off => false,
        Power::Keep => guest.entry.resume,
    }
}

/// A change that left the guest running need not wait for it to be ready again.
pub fn needs_probe(guest: &Guest, running: bool) -> bool {
    let has_unproven_disks = guest.open_swap().is_some_and(|swap| !swap.proven);
    let unknown = !guest.has(Condition::Ready) || has_unproven_disks;
    guest.is_building() || ((running || should_start(guest)) && unknown)
}

pub fn start(guest: &mut Guest, seen: &Seen) -> Decision {
    let (vmid, config) = (guest.vmid(), seen.config);
    if seen.is_running()? {
        guest.set(Condition::Started, true);
        return Ok(Need::Done);
    }
    // A second boot would give a baked disk an identity again.
    if !should_start(guest) || guest.has_baked() {
        return Ok(Need::Done);
    }
    if guest.is_half_swapped() {
        let message = "its disks are in the middle of being replaced";
        return fail(Reason::TaskFailed, message, HALF_SWAPPED_HINT);
    }
    if seen.has_acted() && seen.is_ha_resource()? {
        return Ok(wait_for_ha(guest, "start"));
    }
    let groups = &guest.order.start_after;
    if !groups.is_empty() {
        return Ok(Need::wait(format!("waiting for {} to be ready", groups.join(", "))));
    }
    if !guest.is_building()
        && let Some(pid) = seen.cleanup_pid()?
    {
        let what = format!("Proxmox is cleaning up after VM {vmid} (pid {pid})");
        let hint = "see `journalctl -u qmeventd`, then run `drover retry`";
        return Ok(Need::wait_for_lock(what, hint));
    }
    if let Some(why) = seen.disks()?.missing_boot_disk(config) {
        return Err(Halt::Failed(no_boot_disk(guest, &why)).into());
    }
    guest.set(Condition::Ready, false);
    guest.entry.booted = guest.order.bakes();
    if !guest.is_building() {
        guest.entry.report.ips = config.with_pending().cloud_init_addresses();
    }
    Action::on(config, Call::start(vmid), "starting").needed()
}

pub fn no_boot_disk(guest: &Guest, why: &str) -> Failure {
    let (vmid, target) = (guest.vmid(), guest.order.target());
    let hint = format!(
        "attach one to VM {vmid} in Proxmox; or `drover replace {target}` gives it a new one, and `drover destroy {target}` removes it"
    );
    Failure::new(Reason::GuestFailed, why, hint)
}

pub fn shutdown(guest: &mut Guest, seen: &Seen) -> Decision {
    // A move alone stops a VM only to move it, and not once more on the next node.
    if guest.order.is(OperationKind::Move) && !needs_stop(guest, seen.config) {
        return Ok(Need::Done);
    }
    // Checked first, so that a replace which cannot work costs no downtime.
    let swaps = check_swap(guest, seen)?.is_some();
    // One that HA is about to start, as after a power cut, is as good as running.
    if !seen.is_running()? && !seen.ha_keeps_running()? {
        guest.entry.stopped_in =
            Some(guest.order.revision).filter(|_| guest.order.is(OperationKind::Restart));
        guest.set(Condition::Started, false);
        guest.set(Condition::Ready, false);
        return Ok(Need::Done);
    }
    let operation = &guest.order.operation;
    let stops = match operation.kind() {
        OperationKind::Restart => guest.entry.stopped_in != Some(guest.order.revision),
        _ => {
            operation.power() == Power::Off
                || (operation.may_restart
                    && (swaps
                        || needs_stop(guest, seen.config)
                        || seen.has_pending_drift()?
                        || has_pending_removal(guest, seen.config)))
        }
    };
    if !stops {
        return Ok(Need::Done);
    }
    // A store that was restored from a backup may not know of the protection yet.
    if guest.is_protected() && !guest.order.is(OperationKind::Revert) {
        let message = "it has `protect: true`, and was not shut down";
        return fail(Reason::Protected, message, "first apply `protect: false` on its own");
    }
    if seen.has_acted() && seen.is_ha_resource()? {
        return Ok(wait_for_ha(guest, "stop"));
    }
    guest.entry.resume = true;
    clean_shutdown(guest, seen.config)
}

/// What the fleet file no longer names is not drift, so its removal is looked for separately.
fn has_pending_removal(guest: &Guest, config: &Config) -> bool {
    let (removals, after) = (&guest.order.removals, config.with_pending());
    let removes = !removals.disks.is_empty() || !removals.pci_mappings.is_empty();
    removes && config.values.keys().any(|key| after.get(key).is_none())
}

/// Uses force only when the guest has had its time.
pub fn clean_shutdown(guest: &Guest, config: &Config) -> Decision {
    let call = Call::shutdown(guest.vmid(), guest.order.spec.stop_timeout_seconds);
    Action { weight: Weight::Waiting, ..Action::on(config, call, "shutting down") }.needed()
}

/// Under HA, `qm` only queues a request.
pub fn wait_for_ha(guest: &Guest, verb: &str) -> Need {
    let message = format!("HA has not carried out the {verb} of VM {}", guest.vmid());
    let hint = "see `ha-manager status`, then run `drover retry`";
    let failure = Failure::new(Reason::TaskFailed, message, hint);
    Need::wait_or_fail(format!("waiting for HA to {verb} it"), failure)
}
