//! The way back from a replace: its new disks go, and the old ones return to their slots.

use std::collections::BTreeMap;

use drover_proto::pb;
use drover_proto::pb::Reason;
use drover_proto::pb::owned_volume::{Attachment, Side};

use super::perform::{Action, Need};
use super::replace::{in_the_way, with_lines};
use super::{Driver, Halt};
use crate::disks::Disks;
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::drive::same_volume;
use crate::pve::swap;

/// The lines from before the replace, each disk under the name that it has now.
fn old_lines(swap: &pb::Swap, disks: &Disks) -> Result<BTreeMap<String, String>, Halt> {
    let mut lines = swap.old.clone();
    // Release 0.2 noted this to take away any EFI disk, whoever had made it.
    lines.retain(|key, line| key != "efidisk0" || !line.is_empty());
    for mut old in swap::disks_in(&swap.old) {
        let found = disks.on_side(Side::Old).find(|disk| {
            let is_it = swap.old_ids.get(&old.key).map_or_else(
                || same_volume(&disk.named.volume, old.file()),
                |id| *id == disk.named.id,
            );
            let is_free =
                disk.named.attachment() == Attachment::Unused || disk.owned.is_at(&old.key);
            is_it && is_free && !disk.owned.missing
        });
        let Some(found) = found else {
            let message = format!("its old disk {} is no longer in the VM", old.file());
            let hint = "apply the new file again to go on with its new disks";
            return Err(Halt::failed(Reason::TaskFailed, message, hint));
        };
        old.props.remove("file");
        old.props.head = Some(found.named.volume.clone());
        lines.insert(old.key, old.props.to_string());
    }
    Ok(lines)
}

impl Driver {
    pub(super) fn check_revert(
        &self,
        swap: &pb::Swap,
        config: &Config,
        disks: &Disks,
    ) -> Result<(), Halt> {
        for old in swap::disks_in(&old_lines(swap, disks)?) {
            let Some(held) = config.drive(&old.key) else { continue };
            let is_new = disks.find(held.file()).is_some_and(|it| it.named.side() == Side::New);
            if !is_new && !same_volume(held.file(), old.file()) {
                return Err(in_the_way(&old.key, "going back to its old disks"));
            }
        }
        self.check_erasable(disks.on_side(Side::New))
    }

    pub(super) fn inspect_restore(
        &mut self,
        swap: &pb::Swap,
        config: &Config,
        disks: &Disks,
    ) -> Result<Need, Halt> {
        let set = Call::set(self.order.vmid, &config.digest);
        self.entry
            .report
            .swap
            .iter_mut()
            .for_each(|swap| (swap.installed, swap.proven) = (false, false));
        for (attachment, part, detail) in [
            (Attachment::Drive, "detach", "detaching the disks it did not get ready on"),
            (Attachment::Unused, "erase", "erasing the disks it did not get ready on"),
        ] {
            let new = disks.on_side(Side::New).filter(|it| it.named.attachment() == attachment);
            let keys = Vec::from_iter(new.map(|disk| disk.named.key.clone()));
            if !keys.is_empty() {
                // The ledger goes along, since a detached disk has no slot or serial to be known by.
                let call = self.with_ledger(set.deleting(&keys), config, disks);
                return Ok(Action::on(config, call, detail).part(part).into());
            }
        }
        if let Some(call) = with_lines(set, swap::still_to_set(config, &old_lines(swap, disks)?)) {
            return Ok(Action::on(config, call, "putting its old disks back")
                .part("attach")
                .into());
        }
        let system = disks.on_side(Side::Old).filter(|disk| disk.named.name.is_empty());
        self.entry.report.system_disks = system.map(|disk| disk.named.key.clone()).collect();
        self.entry.report.swap = None;
        Ok(Need::Nothing)
    }
}
