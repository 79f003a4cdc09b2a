//! The part of the `qm set` that concerns disks. It detaches, and never erases.

use drover_proto::{Size, pb, tuning};

use super::{Diff, tune};
use crate::pve::drive::{DataSlot, Drive};
use crate::pve::props::Props;

impl Diff<'_> {
    pub(super) fn disks(&mut self, settings: &pb::Settings) -> Result<(), String> {
        let (slots, options) = (&self.extras.slots, settings.disk_options.unwrap_or_default());
        let boot = slots.boot_disk(self.config);
        let of_boot_disk = with_flags(&settings.boot_disk_options, options);
        boot.iter().for_each(|boot| self.set_options(boot.clone(), &of_boot_disk));
        if settings.bios.as_deref() == Some("ovmf") && self.resulting("efidisk0").is_none() {
            let disk = self.new_disk(&self.boot_storage("an EFI disk")?, Size::GIB);
            // With keys enrolled, Secure Boot would turn away every image that is not signed.
            self.want("efidisk0", format!("{disk},efitype=4m,pre-enrolled-keys=0"));
        }
        for slot in self.extras.remove.disks.iter().filter_map(|name| slots.data.get(name)) {
            if let Some(drive) = slot.key().and_then(|key| self.config.drive(key)) {
                self.changes.erases.push(drive.file().to_owned());
                self.changes.delete.insert(drive.key);
            }
        }
        // The guest surely has a driver for the bus it boots from.
        let bus = boot.as_ref().map_or("scsi", Drive::bus);
        let bus = if bus == "ide" { "sata" } else { bus };
        settings.data_disks.iter().try_for_each(|disk| {
            self.data_disk(disk, bus, &with_flags(&disk.options, options), &settings.data_disks)
        })
    }

    fn set_options(&mut self, mut drive: Drive, options: &str) {
        let (bus, before) = (drive.bus().to_owned(), drive.props.clone());
        apply_disk_options(&mut drive.props, &bus, options);
        if drive.props != before && !self.extras.slots.holds(&drive.key) {
            self.changes.trespasses.push(drive.key.clone());
        }
        self.want(&drive.key, drive.props);
    }

    fn data_disk(
        &mut self,
        disk: &pb::DataDisk,
        bus: &str,
        options: &str,
        all: &[pb::DataDisk],
    ) -> Result<(), String> {
        let (slots, vacated) = (&self.extras.slots, &self.extras.vacated);
        let (mut props, was_at) = match slots.data.get(&disk.name) {
            Some(DataSlot::Leaving(key)) => {
                self.changes.revert.insert(key.clone());
                return Ok(());
            }
            _ if let Some(drive) = slots.data_disk(self.config, &disk.name) => {
                self.set_options(drive, options);
                return Ok(());
            }
            Some(DataSlot::Detached { volume, was_at }) => {
                self.changes.reattaches.push(volume.clone());
                (Props::parse(volume), Some(was_at).filter(|key| !vacated.contains_key(*key)))
            }
            // Its attachment is pending, and this is the config as the guest has it now.
            Some(DataSlot::Attached(key)) => {
                (self.new_disk(&disk.storage, Size(disk.bytes)), Some(key))
            }
            None => {
                let was_at = vacated.iter().find(|(_, held)| held.as_ref() == Some(&disk.name));
                (self.new_disk(&disk.storage, Size(disk.bytes)), was_at.map(|(key, _)| key))
            }
        };
        let key = was_at.filter(|key| self.resulting(key).is_none()).cloned();
        let named = Some(disk.slot.clone()).filter(|slot| !slot.is_empty());
        if let Some(slot) =
            named.as_ref().filter(|slot| key.is_none() && self.resulting(slot).is_some())
        {
            return Err(format!(
                "it has another drive at {slot}, the `slot` of disk {}",
                disk.name
            ));
        }
        let unnamed = || self.free_slots(bus).find(|key| all.iter().all(|it| it.slot != *key));
        let key = (key.or(named).or_else(unnamed))
            .ok_or_else(|| format!("it has no free {bus} slot for disk {}", disk.name))?;
        props.set("serial", &disk.name);
        apply_disk_options(&mut props, key.trim_end_matches(|c: char| c.is_ascii_digit()), options);
        self.want(&key, props);
        Ok(())
    }

    /// `STORAGE:GiB`, in qcow2 where disks are files so that the VM can take snapshots.
    fn new_disk(&self, storage: &str, size: Size) -> Props {
        // A MiB is 0.0009765625 GiB, so ten decimals lose nothing.
        let decimals = format!("{:010}", size.mib() % 1024 * 9_765_625);
        let gib = format!("{}.{decimals}", size.mib() / 1024);
        let mut props =
            Props::parse(&format!("{storage}:{}", gib.trim_end_matches('0').trim_end_matches('.')));
        if self.extras.storages.iter().any(|known| known.id == storage && known.wants_qcow2()) {
            props.set("format", "qcow2");
        }
        props
    }
}

/// A disk's own options, and those of the four flags that all disks share which it does not name.
fn with_flags(own: &str, flags: pb::DiskOptions) -> String {
    let pb::DiskOptions { discard, ssd, iothread, backup } = flags;
    let flags = [("discard", discard), ("ssd", ssd), ("iothread", iothread), ("backup", backup)];
    let shared = flags.into_iter().filter(|(name, _)| tuning::value_in(own, name).is_none());
    let shared = shared.filter_map(|(name, on)| Some(format!("{name}={},", u8::from(on?))));
    String::from_iter(shared) + own
}

/// Proxmox refuses an option on a bus that cannot have it.
fn apply_disk_options(props: &mut Props, bus: &str, options: &str) {
    tune(props, tuning::read(tuning::DRIVE, options).filter(|(it, _)| it.buses.contains(&bus)));
}
