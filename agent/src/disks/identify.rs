//! Pairs a ledger's disks with the volumes that are there now.

use drover_proto::pb;
use drover_proto::pb::owned_volume::{Attachment, Role, Side};

use super::copies::Original;
use super::history::History;
use super::ledger::LedgerEntry;
use super::list::{Disk, Disks};
use super::volume::Volume;
use crate::pve::disk_swap;

/// Whether a volume is an entry's disk.
type Rule<'a> = &'a dyn Fn(&LedgerEntry, &Volume) -> bool;

/// `was_copied` says whether Proxmox has copied an entry's disk, as a migration does, in time to have made a volume.
pub fn identify(
    entries: &[LedgerEntry],
    volumes: Vec<Volume>,
    history: &History,
    was_copied: impl Fn(&LedgerEntry, &Volume, Original) -> bool,
) -> Disks {
    let mut made: Vec<Option<LedgerEntry>> = vec![None; volumes.len()];
    let mut lost: Vec<&LedgerEntry> = entries.iter().collect();
    let is_recorded = |it: &Volume| entries.iter().any(|entry| entry.is_of(it));
    // A data disk may have the slot or the name of a system disk that is gone, and has the better claim.
    let may_hold_data = |it: &Volume| {
        let is_data =
            |name: String| history.data_disks.contains(&name) || history.protection.keeps(&name);
        it.drive.serial().is_some_and(is_data)
            || entries.iter().any(|entry| !entry.name.is_empty() && entry.could_be_copied_to(it))
    };
    let is_copy = |entry: &LedgerEntry, it: &Volume| {
        let remains = volumes.iter().any(|it| entry.is_of(it));
        let original = if remains { Original::Remains } else { Original::Gone };
        // A replace puts a new disk where the old one was, and leaves that as unused too.
        let is_replaced = remains && history.open_swap().is_some();
        entry.could_be_copied_to(it)
            && (!entry.name.is_empty() || !may_hold_data(it))
            && !is_recorded(it)
            && !is_replaced
            && was_copied(entry, it, original)
    };
    let rules: [Rule; 3] = [
        // First, since a move to another storage may leave the original behind as unused.
        &is_copy,
        &LedgerEntry::is_of,
        &|entry, it| entry.stamp.is_none() && it.is_at(&entry.slot),
    ];
    for rule in rules {
        lost.retain(|entry| {
            let mut pairs = made.iter_mut().zip(&volumes);
            let found = pairs.find(|(made, it)| made.is_none() && rule(entry, it));
            found.map(|(made, it)| *made = Some(entry.found_as(it))).is_none()
        });
    }

    let swap = history.open_swap();
    for (made, it) in made.iter_mut().zip(&volumes).filter(|(made, _)| made.is_none()) {
        *made = swap.and_then(|swap| from_donor(swap, it));
    }
    let has = |test: &dyn Fn(&LedgerEntry) -> bool| made.iter().flatten().any(test);
    lost.retain(|entry| {
        let is_wanted_data = history.data_disks.contains(&entry.name);
        entry.stamp.is_some()
            && ((entry.boot && !has(&|disk| disk.boot))
                || (is_wanted_data && !has(&|disk| disk.name == entry.name)))
    });

    // A data disk that the ledger has never had is recognised by its serial, until the ledger has it.
    let current = made.iter().zip(&volumes).filter_map(|(made, it)| {
        made.as_ref().filter(|made| !swap.is_some_and(|swap| is_old(swap, &made.id, it)))
    });
    let taken = Vec::from_iter(current.chain(lost.iter().copied()).map(|it| it.name.clone()));
    let is_new_name = |name: &String| history.data_disks.contains(name) && !taken.contains(name);
    for (made, it) in made.iter_mut().zip(&volumes).filter(|(made, _)| made.is_none()) {
        let name = it.drive.serial().filter(|name| it.is_attached() && is_new_name(name));
        *made = name.map(|name| LedgerEntry::of(it, &name));
    }

    let pairs = volumes.into_iter().zip(made);
    let mut disks = Vec::from_iter(pairs.map(|(volume, made)| describe(volume, made, history)));
    swap.into_iter().for_each(|swap| set_swap_sides(swap, &mut disks));
    Disks { all: disks, lost: lost.into_iter().cloned().collect() }
}

/// One of a replace's new disks, which has come over from the scratch VM.
fn from_donor(swap: &pb::Swap, it: &Volume) -> Option<LedgerEntry> {
    let disk = disk_swap::disks_in(&swap.new).into_iter().find(|disk| {
        match (swap.new_stamps.get(&disk.key), &it.stamp) {
            (Some(theirs), Some(its)) => {
                disk.storage() == it.drive.storage() && theirs.matches(its)
            }
            (Some(_), None) => false,
            (None, _) => it.is_at(&disk.key) && swap.moved.contains(&disk.key),
        }
    })?;
    let boot = disk_swap::boot_key(&swap.new) == Some(disk.key.clone());
    Some(LedgerEntry { boot, slot: disk.key, ..LedgerEntry::of(it, "") })
}

fn is_old(swap: &pb::Swap, id: &str, it: &Volume) -> bool {
    if swap.old_ids.is_empty() {
        disk_swap::disks_in(&swap.old)
            .iter()
            .any(|old| disk_swap::is_old_by_name(swap, old, &it.drive))
    } else {
        swap.old_ids.values().any(|old| old == id)
    }
}

fn describe(volume: Volume, made: Option<LedgerEntry>, history: &History) -> Disk {
    let is_cloud_init = volume.attachment == Attachment::CloudInit;
    let kept = |name: &str| history.protection.keeps(name);
    let name = made.as_ref().map(|made| made.name.clone());
    // One that only has a kept disk's serial may be that disk, copied in a way that left no trace.
    let name = name.or_else(|| volume.drive.serial().filter(|name| kept(name))).unwrap_or_default();
    let role = match &made {
        _ if kept(&name) => Role::Kept,
        Some(_) if !name.is_empty() => Role::Data,
        Some(_) => Role::System,
        None if is_cloud_init => Role::System,
        None => Role::Added,
    };
    let id = match &made {
        Some(made) => made.id.clone(),
        // Proxmox writes it anew at every start.
        None if is_cloud_init => "cloud-init".to_owned(),
        None => volume.identity("added"),
    };
    let detached = made.as_ref().filter(|_| !volume.is_attached());
    let info = pb::OwnedVolume {
        id,
        volume: volume.id().to_owned(),
        bytes: detached.map_or(volume.bytes(), |it| it.bytes),
        role: role.into(),
        side: Side::None.into(),
        attachment: volume.attachment.into(),
        key: volume.drive.key.clone(),
        stand_in: made.is_none() && role == Role::Kept,
        name,
    };
    Disk { volume, entry: made, info }
}

fn set_swap_sides(swap: &pb::Swap, disks: &mut [Disk]) {
    for disk in disks.iter_mut().filter(|it| is_old(swap, &it.info.id, &it.volume)) {
        disk.info.set_side(Side::Old);
        // An unused disk's line has no size, and the ledger's is from when it was made.
        let slot = disk.entry.as_ref().map(|made| &made.slot);
        let line = disk_swap::disks_in(&swap.old).into_iter().find(|old| Some(&old.key) == slot);
        disk.info.bytes = line.and_then(|old| old.size()).map_or(disk.info.bytes, |size| size.0);
    }
    let remade: Vec<String> =
        disk_swap::disks_in(&swap.old).iter().filter_map(|it| it.serial()).collect();
    for disk in disks.iter_mut().filter(|it| it.info.side() != Side::Old) {
        let is_new = |made: &LedgerEntry| made.name.is_empty() || remade.contains(&made.name);
        if !swap.staying_ids.contains(&disk.info.id) && disk.entry.as_ref().is_some_and(is_new) {
            disk.info.set_side(Side::New);
        }
    }
}
