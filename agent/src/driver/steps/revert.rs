//! `Restore` undoes a replace: its new disks are erased, and the old ones return to their slots.

use drover_proto::{Vmid, pb};

use super::record::delete_with_ledger;
use super::{Action, Decision, Need, erase_rules};
use crate::disks::{Attachment, Disks, Side};
use crate::driver::{Guest, Reason, fail};
use crate::pve::config::{Config, Values};
use crate::pve::{Call, disk_swap, same_volume};

/// Fails unless the swap can be undone in full.
pub fn check(guest: &Guest, swap: &pb::Swap, config: &Config, disks: &Disks) -> Decision<()> {
    for old in disk_swap::disks_in(&old_lines(swap, disks)?) {
        let Some(held) = config.drive(&old.key) else { continue };
        if !disks.is_new(held.file()) && !same_volume(held.file(), old.file()) {
            return slot_in_use(&old.key, "going back to its old disks");
        }
    }
    Ok(erase_rules::check_disks(guest, disks.on_side(Side::New))?)
}

pub fn restore(guest: &mut Guest, swap: &pb::Swap, config: &Config, disks: &Disks) -> Decision {
    if let Some(swap) = &mut guest.entry.report.swap {
        (swap.installed, swap.proven) = (false, false);
    }
    for (attachment, part, detail) in [
        (Attachment::Drive, "detach", "detaching the new disks of the unfinished replace"),
        (Attachment::Unused, "erase", "erasing the new disks of the unfinished replace"),
    ] {
        let new = disks.on_side(Side::New).filter(|it| it.info.attachment() == attachment);
        let keys = Vec::from_iter(new.map(|disk| disk.info.key.clone()));
        if !keys.is_empty() {
            let call = delete_with_ledger(guest, &keys, config, disks);
            return Action::on(config, call, detail).part(part).needed();
        }
    }
    if let Some(call) = set_lines(guest.vmid(), config, &old_lines(swap, disks)?) {
        return Action::on(config, call, "putting its old disks back").part("attach").needed();
    }
    let system = disks.on_side(Side::Old).filter(|disk| disk.info.name.is_empty());
    guest.entry.report.system_disks = system.map(|disk| disk.info.key.clone()).collect();
    guest.entry.report.swap = None;
    Ok(Need::Done)
}

/// The config lines from before the replace, each disk under the name that it has now.
fn old_lines(swap: &pb::Swap, disks: &Disks) -> Decision<Values> {
    let mut lines = swap.old.clone();
    // Release 0.2 noted this to take away any EFI disk, whoever had made it.
    lines.retain(|key, line| key != "efidisk0" || !line.is_empty());
    for mut old in disk_swap::disks_in(&swap.old) {
        let found = disks.on_side(Side::Old).find(|disk| {
            let is_it = match swap.old_ids.get(&old.key) {
                Some(id) => *id == disk.info.id,
                None => same_volume(&disk.info.volume, old.file()),
            };
            let is_free =
                disk.info.attachment() == Attachment::Unused || disk.volume.is_at(&old.key);
            is_it && is_free && !disk.volume.missing
        });
        let Some(found) = found else {
            let message = format!("its old disk {} is no longer in the VM", old.file());
            let hint = "apply the new file again to go on with its new disks";
            return fail(Reason::TaskFailed, &message, hint);
        };
        old.props.remove("file");
        old.props.head = Some(found.info.volume.clone());
        lines.insert(old.key, old.props.to_string());
    }
    Ok(lines)
}

/// The `set` that gives the config these lines and deletes the empty ones; `None` if it has them.
pub fn set_lines(vmid: Vmid, config: &Config, lines: &Values) -> Option<Call> {
    let (set, delete) = disk_swap::still_to_set(config, lines);
    let is_needed = !set.is_empty() || !delete.is_empty();
    is_needed.then(|| Call::set(vmid, &config.digest).options(set).deleting(&delete))
}

pub fn slot_in_use<T>(key: &str, blocked: &str) -> Decision<T> {
    let message = format!("the disk at {key} is not drover's to erase, and blocks {blocked}");
    fail(Reason::NotOurs, &message, "move it to another slot or detach it, then run `drover retry`")
}
