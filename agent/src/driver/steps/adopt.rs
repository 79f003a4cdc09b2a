//! `Mark` and `Unmark`: adopting an existing VM, and releasing it. Only the marker changes; the VM runs on.

use super::checks::{HALF_SWAPPED_HINT, any_lock, no_foreign_pending};
use super::{Action, Decision, Seen};
use crate::disks::Ledger;
use crate::driver::{Guest, Reason, fail};
use crate::pve::Config;
use crate::pve::call::{Call, TAG};
use crate::vm_config::Marker;

/// The one case in which a VM without our marker is changed: the operator chose it, as it is byte for byte.
pub fn mark(guest: &Guest, seen: &Seen) -> Decision {
    let (vmid, uid, operation) = (guest.vmid(), &guest.order.uid, &guest.order.operation);
    let refuse = |why: &str, hint: &str| {
        fail(Reason::NotOurs, &format!("VM {vmid} was not adopted: {why}"), hint)
    };
    // Or the operator has named the lost coordinator whose marker it carries.
    let is_recovered =
        |it: &Config| Marker::names(&it.description, &operation.former_ca, vmid, uid);
    let config = seen.config_of(vmid)?;
    let Some(config) = config.filter(|it| it.digest == operation.digest || is_recovered(it)) else {
        return refuse("it has changed, moved or gone since the plan", "apply again");
    };
    if Marker::claims(&config.description, vmid) && !is_recovered(&config) {
        return refuse("another drover coordinator manages it", "`drover release` it there first");
    }
    let description = guest.marker().added_to(&config.description);
    if Marker::strip(&description) != Marker::strip(&config.description) {
        let hint = "shorten them by 200 characters, then apply again";
        return refuse("its notes have no room for drover's marker", hint);
    }
    if !seen.is_running()? {
        no_foreign_pending(vmid, &config, &[])?;
    }
    if let Some(wait) = any_lock(vmid, &config, seen)? {
        return Ok(wait);
    }
    // What the lost coordinator's agent knew of its disks still holds.
    let ledger = Ledger::find(&config.description, uid);
    let description = ledger.and_then(|it| it.added_to(&description)).unwrap_or(description);
    let call = Call::set(vmid, &config.digest).option("description", description);
    Action::on(&config, call, "marking it").needed()
}

pub fn unmark(guest: &Guest, seen: &Seen) -> Decision {
    let (vmid, config) = (guest.vmid(), seen.config);
    if guest.is_half_swapped() {
        let message = "it was not released: its disks are in the middle of being replaced";
        return fail(Reason::Locked, message, HALF_SWAPPED_HINT);
    }
    if !seen.is_running()? {
        no_foreign_pending(vmid, config, &[])?;
    }
    let mut values = vec![("description", Marker::strip(&config.description))];
    let mut tags = config.tags();
    if !guest.order.spec.adopted && tags.remove(TAG) {
        values.push(("tags", Vec::from_iter(tags).join(";")));
    }
    let emptied = values.extract_if(.., |(_, value)| value.is_empty());
    let emptied = Vec::from_iter(emptied.map(|(key, _)| key.to_owned()));
    let call = Call::set(vmid, &config.digest).options(values).deleting(&emptied);
    Action::on(config, call, "removing its marker").needed()
}
