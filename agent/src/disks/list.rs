//! `Disks`: a guest's own volumes, each identified.

use std::collections::BTreeMap;

use drover_proto::pb;
use drover_proto::pb::disk::Kind;
use drover_proto::pb::owned_volume::{Attachment, Side};

use super::ledger::LedgerEntry;
use super::volume::Volume;
use crate::pve::Config;
use crate::pve::drive::{DataSlot, Slots, is_among, same_volume};

/// A volume, and the ledger's entry for it if drover made it.
#[derive(Clone, Debug)]
pub struct Disk {
    pub volume: Volume,
    pub entry: Option<LedgerEntry>,
    /// As plans and consents name it.
    pub info: pb::OwnedVolume,
}

/// A guest's own volumes, as of one read of its config.
#[derive(Clone, Debug, Default)]
pub struct Disks {
    pub all: Vec<Disk>,
    /// The boot disk and data disks that are gone, so that no other disk is taken for them.
    pub(super) lost: Vec<LedgerEntry>,
}

impl Disks {
    pub fn find(&self, volume: &str) -> Option<&Disk> {
        self.all.iter().find(|disk| same_volume(disk.volume.id(), volume))
    }

    /// The config names a disk that its storage does not have.
    pub fn has_missing_volume(&self) -> bool {
        self.all.iter().any(|disk| disk.volume.missing)
    }

    pub fn among<'a>(&'a self, volumes: &'a [String]) -> impl Iterator<Item = &'a Disk> {
        self.all.iter().filter(|disk| is_among(volumes, disk.volume.id()))
    }

    /// The volume is one of the new disks of a replace.
    pub fn is_new(&self, volume: &str) -> bool {
        self.find(volume).is_some_and(|disk| disk.info.side() == Side::New)
    }

    pub fn has(&self, id: &str) -> bool {
        self.infos().any(|disk| disk.id == id)
    }

    pub fn infos(&self) -> impl Iterator<Item = &pb::OwnedVolume> {
        self.all.iter().map(|disk| &disk.info)
    }

    pub fn on_side(&self, side: Side) -> impl Iterator<Item = &Disk> {
        self.all.iter().filter(move |disk| disk.info.side() == side)
    }

    pub fn holdings(&self, config: &Config) -> pb::Holdings {
        let volumes = self.infos().cloned().collect();
        pb::Holdings { volumes, snapshots: config.snapshot_list(), trouble: String::new() }
    }

    /// In an order that does not depend on where they are attached.
    pub fn entries(&self) -> Vec<LedgerEntry> {
        let found = self.all.iter().filter_map(|disk| disk.entry.as_ref());
        let mut entries: Vec<LedgerEntry> = found.chain(&self.lost).cloned().collect();
        entries.sort_by(|a, b| a.id.cmp(&b.id));
        entries
    }

    fn boot_disks(&self) -> impl Iterator<Item = &Disk> {
        self.all.iter().filter(|disk| disk.entry.as_ref().is_some_and(|made| made.boot))
    }

    /// Where the disks are that drover may write to.
    pub fn slots(&self, config: &Config) -> Slots {
        let (mut data, after) = (BTreeMap::new(), config.with_pending());
        // Attached disks come first in `all`, and the first of a name counts.
        for disk in self.all.iter().filter(|it| it.info.side() != Side::Old) {
            let Some(made) = disk.entry.as_ref().filter(|made| !made.name.is_empty()) else {
                continue;
            };
            let key = disk.info.key.clone();
            let slot = match disk.volume.attachment {
                Attachment::Drive if after.get(&key).is_none() => DataSlot::Leaving(key),
                Attachment::Drive => DataSlot::Attached(key),
                Attachment::Unused if !disk.volume.missing => {
                    DataSlot::Detached { volume: made.volume.clone(), was_at: made.slot.clone() }
                }
                _ => continue,
            };
            data.entry(made.name.clone()).or_insert(slot);
        }
        let boot = self.boot_disks().find(|disk| disk.volume.is_attached());
        Slots { boot: boot.map(|disk| disk.info.key.clone()), data }
    }

    /// Why a VM that had a disk to boot from has none, unless its owner has given it another.
    pub fn missing_boot_disk(&self, config: &Config) -> Option<String> {
        let made = self.boot_disks().filter_map(|disk| disk.entry.as_ref());
        let slots = Vec::from_iter(made.chain(self.lost.iter().filter(|it| it.boot)));
        let order = config.props("boot");
        let order = Vec::from_iter(order.get("order").unwrap_or_default().split(';'));
        let boots = config.drives().into_iter().any(|drive| {
            let in_place = slots.iter().any(|made| made.slot == drive.key);
            let usable = self.find(drive.file()).is_none_or(|disk| {
                !disk.volume.missing && disk.entry.as_ref().is_none_or(|it| it.name.is_empty())
            });
            drive.kind() == Some(Kind::Data) && usable && (in_place || order.contains(&&*drive.key))
        });
        let slot = &slots.first().filter(|_| !boots)?.slot;
        let whereabouts = self.boot_disks().map(|disk| {
            let pb::OwnedVolume { volume, key, .. } = &disk.info;
            match (disk.volume.missing, disk.volume.attachment) {
                (true, _) => format!("{volume} is no longer on its storage"),
                (_, Attachment::Unused) => format!("{volume} is detached, as {key}"),
                _ => format!("{volume} is not attached"),
            }
        });
        Some(match whereabouts.collect::<Vec<_>>().join("; ") {
            none if none.is_empty() => format!("it has no boot disk: the one at {slot} is gone"),
            some => format!("it has no boot disk: {some}"),
        })
    }
}
