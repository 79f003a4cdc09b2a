//! `Discard` erases detached disks: the old ones of a replace that has passed its readiness probe,
//! and data disks that the fleet file no longer names.

use drover_proto::pb;

use super::erase_rules::may_erase;
use super::{Action, Decision, Need, Seen};
use crate::disks::{Attachment, Disk};
use crate::driver::Guest;
use crate::pve::Call;

pub fn discard(guest: &mut Guest, seen: &Seen) -> Decision {
    // One that is to stay off cannot be asked whether it is ready.
    let stays_off = guest.own_swap().is_some() && !seen.is_running()?;
    let proven = guest.open_swap().filter(|swap| swap.installed && (swap.proven || stays_off));
    let (donor_uid, removed) = (proven.map(|it| it.donor_uid.clone()), &guest.order.removals.disks);
    if donor_uid.is_none() && removed.is_empty() {
        return Ok(Need::Done);
    }
    let is_unwanted = |disk: &&Disk| match disk.info.is_way_back() {
        true => donor_uid.is_some(),
        false => disk.entry.is_some() && removed.contains(&disk.info.name),
    };
    let disks = seen.disks()?;
    let unused = disks.all.iter().filter(|it| it.info.attachment() == Attachment::Unused);
    let (going, staying): (Vec<&Disk>, Vec<&Disk>) =
        unused.filter(is_unwanted).partition(|it| may_erase(guest, it));
    if !going.is_empty() {
        let keys = Vec::from_iter(going.iter().map(|disk| disk.info.key.clone()));
        let call = Call::set(guest.vmid(), &seen.config.digest).deleting(&keys);
        return Action::on(seen.config, call, "erasing its old disks").needed();
    }
    if let Some(donor_uid) = donor_uid.filter(|_| !staying.iter().any(|it| it.info.is_way_back())) {
        let finished =
            pb::Swap { donor_uid, installed: true, finished: true, ..Default::default() };
        guest.entry.report.swap = Some(finished);
    }
    for Disk { info, .. } in staying {
        guest.warn(format!("{info}, stays as {} until an approved plan lists it", info.key));
    }
    Ok(Need::Done)
}
