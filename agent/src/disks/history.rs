//! Which disks drover made in a guest that has no ledger: one that is new, adopted, or from release 0.2.
//!
//! Each needs evidence. Without it a disk counts as added by hand, and stays.

use std::collections::BTreeMap;

use drover_proto::pb::disk::Kind;
use drover_proto::{Vmid, pb};

use super::ledger::LedgerEntry;
use super::volume::Volume;
use crate::pve::{Config, Drive, disk_swap, same_volume};

/// What a guest's order and journal say of its disks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    /// The names of the data disks that it should have.
    pub data_disks: Vec<String>,
    /// The names of an adopted VM's data disks by their slots, which stand in for the serials they lack.
    pub adopted_slots: BTreeMap<String, String>,
    /// The names of the data disks that are being removed.
    pub removed: Vec<String>,
    /// The slots of the disks that came from its source.
    pub system_disks: Vec<String>,
    /// The slots of the EFI and TPM disks that its settings make where there is none.
    pub made_by_settings: Vec<String>,
    /// It has not been handed to a user yet, so no disk can have been added by hand.
    pub unfinished: bool,
    /// When its build had made all its disks.
    pub configured_ms: Option<i64>,
    pub source: Option<Vmid>,
    pub swap: Option<pb::Swap>,
    pub protection: pb::Protection,
}

impl History {
    pub fn open_swap(&self) -> Option<&pb::Swap> {
        self.swap.as_ref().filter(|swap| !swap.finished)
    }

    fn name_of(&self, drive: &Drive) -> Option<String> {
        drive.serial().filter(|name| self.data_disks.contains(name) || self.removed.contains(name))
    }

    /// `source` is the config of the template that it was cloned from, where that still exists.
    pub fn made_disks(
        &self,
        config: &Config,
        volumes: &[Volume],
        source: Option<&Config>,
    ) -> Vec<LedgerEntry> {
        let attached = || volumes.iter().filter(|it| it.is_attached());
        let is_data = |it: &Volume| self.name_of(&it.drive).is_some();
        let listed = |it: &Volume| self.system_disks.contains(&it.drive.key);
        let boot_key = config.boot_disk().map(|disk| disk.key).unwrap_or_default();
        let boot = attached().find(|it| {
            it.is_at(&boot_key) && !is_data(it) && (listed(it) || self.system_disks.is_empty())
        });
        // Creation times are evidence only while the boot disk is the one from the build, as a move makes all disks anew.
        let boot_born = boot.and_then(Volume::born_ms);
        let built_by = self.configured_ms.filter(|at| boot_born.is_some_and(|born| born <= *at));
        let came_with_build = |it: &Volume| {
            let by_settings = self.made_by_settings.contains(&it.drive.key);
            let original =
                source.into_iter().flat_map(disk_swap::disks).find(|o| o.key == it.drive.key);
            let is_linked = it.id().contains(":base-") || it.id().contains("/base-");
            match built_by.zip(it.born_ms()) {
                _ if self.unfinished => listed(it) || by_settings || self.system_disks.is_empty(),
                _ if !(listed(it) || by_settings || original.is_some()) => false,
                _ if is_linked => true,
                Some((built_by, born)) => born <= built_by,
                None => by_settings || original.is_some_and(|o| o.size() == it.drive.size()),
            }
        };

        let mut made = self.old_disks(volumes);
        for it in attached() {
            let is_boot = boot.is_some_and(|boot| boot.drive.key == it.drive.key);
            let known = made.iter().any(|disk| same_volume(&disk.volume, it.id()));
            if !known && (is_boot || is_data(it) || came_with_build(it)) {
                let name = self.name_of(&it.drive).unwrap_or_default();
                made.push(LedgerEntry { boot: is_boot, ..LedgerEntry::of(it, &name) });
            }
        }
        let is_hard_disk = |key: &&String| !key.starts_with("efi") && !key.starts_with("tpm");
        let slots = Vec::from_iter(self.system_disks.iter().filter(is_hard_disk));
        if slots.iter().all(|slot| config.get(slot).is_none()) && !made.iter().any(|it| it.boot) {
            made.extend(slots.first().map(|slot| LedgerEntry {
                slot: (*slot).clone(),
                stamp: Some(pb::Stamp::default()),
                boot: true,
                ..LedgerEntry::default()
            }));
        }
        made
    }

    /// Release 0.2 also took away an EFI or TPM disk that the new source does not bring, whoever had made it.
    fn old_disks(&self, volumes: &[Volume]) -> Vec<LedgerEntry> {
        let Some(swap) = self.open_swap() else { return Vec::new() };
        let boot = disk_swap::boot_key(&swap.old);
        let old = disk_swap::disks_in(&swap.old).into_iter().filter(|disk| {
            disk.kind() == Some(Kind::Data)
                || swap.new.contains_key(&disk.key)
                || self.made_by_settings.contains(&disk.key)
        });
        old.filter_map(|disk| {
            let it = volumes.iter().find(|it| disk_swap::is_old_by_name(swap, &disk, &it.drive))?;
            let name = self.name_of(&disk);
            Some(LedgerEntry {
                boot: boot.as_ref() == Some(&disk.key),
                bytes: disk.size().unwrap_or_default().0,
                slot: disk.key,
                ..LedgerEntry::of(it, &name.unwrap_or_default())
            })
        })
        .collect()
    }
}
