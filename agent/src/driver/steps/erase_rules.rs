//! Which volumes and snapshots an order may erase. The gate enforces this; steps ask early too,
//! so that work which cannot end well costs no downtime.

use drover_proto::pb::{self, Goal, Reason};

use crate::disks::{Attachment, Disk, Role, Side};
use crate::driver::{Condition, Guest, Order, Result, fail};

/// How long an inventory may take between reading a config and reading the clock.
const INVENTORY_MS: i64 = 10_000;

/// Why `volume` may not be erased, if it may not.
pub fn refusal(guest: &Guest, volume: &pb::OwnedVolume) -> Option<&'static str> {
    let (order, role) = (&guest.order, volume.role());
    // A revert is allowed even then, and takes only what the replace brought.
    if guest.is_protected() && volume.side() != Side::New {
        return Some("the VM has `protect: true`");
    }
    let made_by_drover = role != Role::Added;
    let permitted = match &order.consent {
        _ if volume.attachment() == Attachment::CloudInit => true,
        // Clones of an image or template, which can be made again.
        _ if order.is_disposable() && role == Role::System => true,
        Some(consent) => {
            let configured = guest.condition(Condition::Configured);
            let was_building = guest.entry.report.settled_revision == 0
                || configured.is_some_and(|it| it.since_ms + INVENTORY_MS >= consent.building_ms);
            consent.names(volume) || (consent.building_ms > 0 && was_building && made_by_drover)
        }
        // Release 0.2 planned it, and its plan said only what kind of disk would go.
        None if order.goal == Goal::Absent => {
            role != Role::Kept || order.settings.kept_disks().any(|name| name == volume.name)
        }
        None => {
            let is_swapped = order.swaps_disks() || volume.is_way_back();
            order.removals.disks.contains(&volume.name)
                || (made_by_drover && role != Role::Kept && is_swapped)
        }
    };
    (!permitted).then_some("no approved plan lists it")
}

pub fn may_erase(guest: &Guest, disk: &Disk) -> bool {
    check_disks(guest, [disk]).is_ok()
}

pub fn check_disks<'a>(guest: &Guest, disks: impl IntoIterator<Item = &'a Disk>) -> Result {
    for Disk { info, .. } in disks.into_iter().filter(|disk| !disk.volume.missing) {
        if let Some(why) = refusal(guest, info) {
            let message = format!("{info}, was not erased: {why}");
            return fail(Reason::Protected, &message, &hint(&guest.order));
        }
    }
    Ok(())
}

pub fn check_snapshot(order: &Order, snapshot: &pb::Snapshot) -> Result {
    if order.consent.as_ref().is_some_and(|it| it.snapshots.contains(snapshot)) {
        return Ok(());
    }
    let name = &snapshot.name;
    let message =
        format!("its snapshot {name} still uses its disks, and no approved plan lists it");
    let hint = "delete it in Proxmox and run `drover retry`, or run `drover retry --allow replace,delete-snapshots`";
    fail(Reason::Protected, &message, hint)
}

/// How the operator can give consent.
pub fn hint(order: &Order) -> String {
    if order.spec.scratch {
        format!("take that disk out of VM {}, then run `drover doctor --fix`", order.vmid)
    } else if order.spec.template {
        "`drover image prune` shows it and asks".to_owned()
    } else {
        format!("`drover retry {}` shows what would be erased, and asks", order.target())
    }
}
