//! Pairs a ledger's disks with the volumes that are there now.

use drover_proto::pb;
use drover_proto::pb::owned_volume::{Attachment, Role, Side};
use sha2::{Digest, Sha256};

use super::Disks;
use super::copies::Original;
use super::history::History;
use super::ledger::MadeDisk;
use super::owned::Owned;
use crate::pve::drive::{file_name, same_volume, storage_of};
use crate::pve::swap;

/// A volume, and the ledger's entry for it if drover made it.
#[derive(Clone, Debug)]
pub struct Disk {
    pub owned: Owned,
    pub made: Option<MadeDisk>,
    /// As plans and consents name it.
    pub named: pb::OwnedVolume,
}

/// `salt` keeps a copy that has inherited an id apart from the original that it has left behind.
fn id_of(owned: &Owned, salt: &str) -> String {
    let mark = owned.stamp.as_ref().map_or_else(
        || owned.volume().to_owned(),
        |stamp| format!("{} {}", stamp.token, stamp.born_ms),
    );
    let storage = storage_of(owned.volume()).unwrap_or_default();
    hex::encode(&Sha256::digest(format!("{salt} {storage} {mark}"))[..6])
}

impl MadeDisk {
    pub fn of(owned: &Owned, name: &str) -> Self {
        Self {
            id: id_of(owned, "made"),
            slot: owned.drive.key.clone(),
            volume: owned.volume().to_owned(),
            bytes: owned.bytes(),
            stamp: Some(owned.stamp.clone().unwrap_or_default()),
            name: name.to_owned(),
            boot: false,
        }
    }

    fn is(&self, owned: &Owned) -> bool {
        match (&self.stamp, &owned.stamp) {
            (None, _) => false,
            (Some(_), None) => same_volume(&self.volume, owned.volume()),
            (Some(ours), Some(its)) => {
                storage_of(&self.volume) == storage_of(owned.volume()) && ours.matches(its)
            }
        }
    }

    /// Proxmox leaves a copy where the original was, with its options and at least its size.
    fn could_be_copied_to(&self, owned: &Owned) -> bool {
        let same_serial = self.name.is_empty() || owned.drive.serial().as_ref() == Some(&self.name);
        let in_its_slot = owned.is_at(&self.slot) && owned.bytes() >= self.bytes && same_serial;
        let under_its_name = owned.attachment == Attachment::Unused
            && file_name(owned.volume()) == file_name(&self.volume);
        self.stamp.is_some() && owned.stamp.is_some() && (in_its_slot || under_its_name)
    }

    fn found_as(&self, owned: &Owned) -> Self {
        let attached = owned.is_attached();
        Self {
            id: if self.stamp.is_some() { self.id.clone() } else { id_of(owned, "made") },
            slot: if attached { owned.drive.key.clone() } else { self.slot.clone() },
            volume: owned.volume().to_owned(),
            stamp: owned.stamp.clone().or(self.stamp.clone()),
            ..self.clone()
        }
    }
}

/// Whether a volume is an entry's disk.
type Rule<'a> = &'a dyn Fn(&MadeDisk, &Owned) -> bool;

/// `was_copied` says whether Proxmox has copied an entry's disk, as a migration does, in time to have made a volume.
pub fn identify(
    entries: &[MadeDisk],
    owned: Vec<Owned>,
    history: &History,
    was_copied: impl Fn(&MadeDisk, &Owned, Original) -> bool,
) -> Disks {
    let mut made: Vec<Option<MadeDisk>> = vec![None; owned.len()];
    let mut lost: Vec<&MadeDisk> = entries.iter().collect();
    let is_recorded = |it: &Owned| entries.iter().any(|entry| entry.is(it));
    let is_copy = |entry: &MadeDisk, it: &Owned| {
        let original =
            if owned.iter().any(|it| entry.is(it)) { Original::Remains } else { Original::Gone };
        // A replace puts a new disk where the old one was, and leaves that as unused too.
        let is_replaced = original == Original::Remains && history.open_swap().is_some();
        entry.could_be_copied_to(it)
            && !is_recorded(it)
            && !is_replaced
            && was_copied(entry, it, original)
    };
    let rules: [Rule; 3] = [
        // First, since a move to another storage may leave the original behind as unused.
        &is_copy,
        &MadeDisk::is,
        &|entry, it| entry.stamp.is_none() && it.is_at(&entry.slot),
    ];
    for rule in rules {
        lost.retain(|entry| {
            let mut pairs = made.iter_mut().zip(&owned);
            let found = pairs.find(|(made, it)| made.is_none() && rule(entry, it));
            found.map(|(made, it)| *made = Some(entry.found_as(it))).is_none()
        });
    }

    let swap = history.open_swap();
    for (made, it) in made.iter_mut().zip(&owned).filter(|(made, _)| made.is_none()) {
        *made = swap.and_then(|swap| moved_in(swap, it));
    }
    let has = |test: &dyn Fn(&MadeDisk) -> bool| made.iter().flatten().any(test);
    lost.retain(|entry| {
        let is_wanted_data = history.data_disks.contains(&entry.name);
        entry.stamp.is_some()
            && ((entry.boot && !has(&|disk| disk.boot))
                || (is_wanted_data && !has(&|disk| disk.name == entry.name)))
    });

    // A data disk that the ledger has never had is known by its name, this once.
    let current = made.iter().zip(&owned).filter_map(|(made, it)| {
        made.as_ref().filter(|made| !swap.is_some_and(|swap| is_old(swap, &made.id, it)))
    });
    let taken = Vec::from_iter(current.chain(lost.iter().copied()).map(|it| it.name.clone()));
    let is_new_name = |name: &String| history.data_disks.contains(name) && !taken.contains(name);
    for (made, it) in made.iter_mut().zip(&owned).filter(|(made, _)| made.is_none()) {
        let name = it.drive.serial().filter(|name| it.is_attached() && is_new_name(name));
        *made = name.map(|name| MadeDisk::of(it, &name));
    }

    let mut disks: Vec<Disk> =
        owned.into_iter().zip(made).map(|(owned, made)| describe(owned, made, history)).collect();
    swap.into_iter().for_each(|swap| take_sides(swap, &mut disks));
    Disks { all: disks, lost: lost.into_iter().cloned().collect() }
}

/// One of a replace's new disks, which has come over from the scratch VM.
fn moved_in(swap: &pb::Swap, it: &Owned) -> Option<MadeDisk> {
    let disk = swap::disks_in(&swap.new).into_iter().find(|disk| {
        match (swap.new_stamps.get(&disk.key), &it.stamp) {
            (Some(theirs), Some(its)) => {
                disk.storage() == it.drive.storage() && theirs.matches(its)
            }
            (Some(_), None) => false,
            (None, _) => it.is_at(&disk.key) && swap.moved.contains(&disk.key),
        }
    })?;
    let boot = swap::boot_key(&swap.new) == Some(disk.key.clone());
    Some(MadeDisk { boot, slot: disk.key, ..MadeDisk::of(it, "") })
}

fn is_old(swap: &pb::Swap, id: &str, it: &Owned) -> bool {
    if swap.old_ids.is_empty() {
        swap::disks_in(&swap.old).iter().any(|old| swap::is_old_by_name(swap, old, &it.drive))
    } else {
        swap.old_ids.values().any(|old| old == id)
    }
}

fn describe(owned: Owned, made: Option<MadeDisk>, history: &History) -> Disk {
    let is_cloud_init = owned.attachment == Attachment::CloudInit;
    let kept = |name: &str| history.protection.keeps(name);
    let name = made.as_ref().map(|made| made.name.clone());
    // One that only has a kept disk's serial may be that disk, copied in a way that left no trace.
    let name = name.or_else(|| owned.drive.serial().filter(|name| kept(name))).unwrap_or_default();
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
        None => id_of(&owned, "added"),
    };
    let named = pb::OwnedVolume {
        id,
        volume: owned.volume().to_owned(),
        bytes: made.as_ref().filter(|_| !owned.is_attached()).map_or(owned.bytes(), |it| it.bytes),
        role: role.into(),
        side: Side::None.into(),
        attachment: owned.attachment.into(),
        key: owned.drive.key.clone(),
        stand_in: made.is_none() && role == Role::Kept,
        name,
    };
    Disk { owned, made, named }
}

fn take_sides(swap: &pb::Swap, disks: &mut [Disk]) {
    for disk in disks.iter_mut().filter(|it| is_old(swap, &it.named.id, &it.owned)) {
        disk.named.set_side(Side::Old);
        // An unused disk's line has no size, and the ledger's is from when it was made.
        let slot = disk.made.as_ref().map(|made| &made.slot);
        let line = swap::disks_in(&swap.old).into_iter().find(|old| Some(&old.key) == slot);
        disk.named.bytes = line.and_then(|old| old.size()).map_or(disk.named.bytes, |size| size.0);
    }
    let remade: Vec<String> =
        swap::disks_in(&swap.old).iter().filter_map(|it| it.serial()).collect();
    for disk in disks.iter_mut().filter(|it| it.named.side() != Side::Old) {
        let is_new = |made: &MadeDisk| made.name.is_empty() || remade.contains(&made.name);
        if !swap.staying_ids.contains(&disk.named.id) && disk.made.as_ref().is_some_and(is_new) {
            disk.named.set_side(Side::New);
        }
    }
}
