//! Sending the volumes that no guest writes to. This never changes a volume's format.

use anyhow::{Result, anyhow, bail};

use super::{Migration, log};
use crate::pve::copier::Image;
use crate::pve::copy;
use crate::pve::storage::{Family, Storage};
use crate::pve::volume::Volume;

fn transfer_failure(volume: &Volume, how: &str) -> String {
    format!("command 'set -o pipefail && pvesm export {}' failed: {how}", volume.id())
}

impl<'a> Migration<'a> {
    pub(super) fn send_offline(&mut self) -> Result<()> {
        let offline = self.locals.values().filter(|local| !local.mirrored && !local.replicated);
        let volumes: Vec<Volume> = offline.map(|local| local.volume.clone()).collect();
        if !volumes.is_empty() {
            log("copying local disk images");
        }
        for volume in volumes {
            let (volid, storage) = (volume.id(), self.map.target(self.target, &volume.storage)?);
            let copy = self.send(&volume, &storage).map_err(|error| {
                anyhow!(
                    "storage migration for '{volid}' to storage '{}' failed - {error:#}",
                    storage.id()
                )
            })?;
            self.note_copy(volid, copy);
        }
        Ok(())
    }

    fn send(&self, volume: &Volume, storage: &Storage<'a>) -> Result<Volume<'a>> {
        let (from, to, vmid) = (&volume.storage.entry.kind, &storage.entry.kind, self.vmid);
        let format = if storage.supports(&volume.format) { &volume.format } else { "raw" };
        if format != volume.format && from != "btrfs" {
            bail!("unsupported format '{}' for storage type {to}", volume.format);
        }
        let sends_qcow2 = volume.format == "qcow2";
        let crosses_zfs = (volume.storage.family == Family::Zfs) != (storage.family == Family::Zfs);
        if crosses_zfs || (sends_qcow2 && from == "btrfs") {
            bail!("cannot migrate from storage type '{from}' to '{to}'");
        }
        if sends_qcow2 && volume.storage.entry.flag("snapshot-as-volume-chain") {
            log("cannot export volumes together with their snapshots in PVE::Storage::DirPlugin");
            bail!(transfer_failure(volume, "exit code 255"));
        }
        if volume.is_base() && storage.family == Family::Lvm {
            bail!("illegal name '{}' - should be 'vm-{vmid}-*'", volume.name);
        }
        let bytes = volume.existing_size()?;
        let stem = volume.name.split('.').next().unwrap_or_default();
        let name = storage.file_name(&stem.replacen("base-", "vm-", 1), format);
        let same = |other: &Volume| other.name.replacen("base-", "vm-", 1) == name;
        let is_free = !storage.images(Some(vmid)).iter().any(same);
        if !is_free && stem.ends_with("-cloudinit") {
            log(format!("file '{}' already exists", storage.image(vmid, &name)?.shown_path()));
            bail!(transfer_failure(volume, "exit code 255"));
        }
        if !is_free && storage.family == Family::Files {
            let path = storage.image(vmid, &name)?.shown_path();
            log(format!("file '{path}' already exists - importing with a different name"));
        }
        // Where disks are files, a base arrives under its own name, and stays writable.
        let as_file = storage.family == Family::Files;
        let name = if as_file { storage.file_name(stem, format) } else { name };
        let copy = storage.allocate(vmid, format, is_free.then_some(&name), bytes)?;
        if as_file {
            copy.set_mode(0o644)?;
        }
        let limit = self.limit_kib();
        let report = |hundredths| log(format!("{} bytes copied", copy::share(bytes, hundredths)));
        // The receiving end is cut off with its SSH session, and so frees nothing.
        copy::run(self.node, Image::of(volume), &copy, limit, report)
            .map_err(|error| anyhow!(transfer_failure(volume, &format!("{error:#}"))))?;
        copy.set_snapshots(&volume.snapshots())?;
        let copy = if volume.is_base() { copy.into_base()? } else { copy };
        log(format!("successfully imported '{}'", copy.id()));
        Ok(copy)
    }
}
