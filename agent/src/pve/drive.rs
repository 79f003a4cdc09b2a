//! The drives of a VM and the volumes behind them.

use drover_proto::pb::disk::Kind;
use drover_proto::{Size, Vmid};

use super::props::{Props, decode};
pub use super::slots::{DataSlot, Slots};

/// Each bus with its number of slots, in the order Proxmox looks for a boot disk.
pub const BUSES: [(&str, u32); 4] = [("ide", 4), ("scsi", 31), ("virtio", 16), ("sata", 6)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drive {
    pub key: String,
    pub props: Props,
}

impl Drive {
    pub(crate) fn parse(key: &str, line: &str) -> Self {
        Self { key: key.to_owned(), props: Props::parse(line) }
    }

    /// A volume id, a host path, `none` or `cdrom`.
    pub fn file(&self) -> &str {
        self.props.main("file").or_else(|| self.props.get("volume")).unwrap_or_default()
    }

    pub fn bus(&self) -> &str {
        self.key.trim_end_matches(|c: char| c.is_ascii_digit())
    }

    pub fn storage(&self) -> Option<&str> {
        storage_of(self.file())
    }

    pub fn size(&self) -> Option<Size> {
        Size::parse(self.props.get("size")?, Size::BYTE).ok()
    }

    /// `None` for a CD drive, which a clone shares with its source.
    pub fn kind(&self) -> Option<Kind> {
        let (file, is_cd) = (self.file(), self.props.get("media") == Some("cdrom"));
        let stem = file_name(file).split('.').next().unwrap_or_default();
        match self.bus() {
            "efidisk" => Some(Kind::Efi),
            "tpmstate" => Some(Kind::Tpm),
            _ if stem.ends_with("cloudinit") && !file.contains(":iso/") => Some(Kind::CloudInit),
            _ if is_cd || matches!(file, "none" | "cdrom") => None,
            _ => Some(Kind::Data),
        }
    }

    /// A data disk's name.
    pub fn serial(&self) -> Option<String> {
        self.props.get("serial").map(decode)
    }

    pub fn is_base(&self) -> bool {
        file_name(self.file()).starts_with("base-")
    }

    pub fn format(&self) -> &str {
        let suffix = self.file().rsplit_once('.').map(|(_, suffix)| suffix);
        let by_suffix = suffix.filter(|suffix| ["qcow2", "vmdk"].contains(suffix));
        by_suffix.or(self.props.get("format")).unwrap_or("raw")
    }
}

pub fn storage_of(volume: &str) -> Option<&str> {
    volume.split_once(':').map(|(storage, _)| storage).filter(|_| !volume.starts_with('/'))
}

/// The last part of a volume id; a linked clone's begins with its base.
pub fn file_name(volume: &str) -> &str {
    volume.rsplit([':', '/']).next().unwrap_or(volume)
}

/// Proxmox's own plugins take a volume to belong to the VMID in its name, or in its folder's.
pub fn owner(volume: &str) -> Option<Vmid> {
    storage_of(volume)?;
    let mut parts = volume.rsplit([':', '/']);
    let name = parts.next()?;
    let folder =
        parts.next().filter(|_| volume.contains('/')).and_then(|folder| folder.parse().ok());
    folder.or_else(|| {
        let prefixes = ["vm-", "base-", "subvol-", "basevol-"];
        let rest = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix))?;
        rest.split('-').next()?.parse().ok()
    })
}

/// Whether two ids name one volume; only some spell out a linked clone's base.
pub fn same_volume(a: &str, b: &str) -> bool {
    (storage_of(a), owner(a), file_name(a)) == (storage_of(b), owner(b), file_name(b))
}

pub(crate) fn is_among(list: &[String], volume: &str) -> bool {
    list.iter().any(|listed| same_volume(listed, volume))
}

pub(crate) fn total_bytes<'a>(drives: impl Iterator<Item = &'a Drive>) -> u64 {
    drives.filter_map(Drive::size).fold(0, |sum, size| sum.saturating_add(size.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pve::config::Config;

    fn boot_disk(config: &str) -> Option<String> {
        Config::parse(config.as_bytes()).boot_disk().map(|disk| disk.key)
    }

    #[test]
    fn the_boot_disk_is_the_first_hard_disk_in_the_order() {
        let drives = "ide0: s:iso/a.img,size=1G\nide2: none,media=cdrom\nscsi0: s:vm-9-disk-0\n\
                      scsi1: s:vm-9-cloudinit,media=cdrom\nvirtio0: s:vm-9-disk-1\nsata0: s:vm-9-disk-2\n";
        assert_eq!(
            boot_disk(&format!("{drives}boot: order=ide2;scsi1;net0;sata0;scsi0")).unwrap(),
            "sata0"
        );
        assert_eq!(boot_disk(&format!("{drives}boot: cdn\nbootdisk: virtio0")).unwrap(), "virtio0");
        assert_eq!(boot_disk(drives).unwrap(), "scsi0");
        assert_eq!(boot_disk("efidisk0: s:vm-9-disk-0\nboot: order=net0"), None);
    }

    #[test]
    fn a_volume_belongs_to_the_vmid_in_its_last_part() {
        for (volume, vmid) in [
            ("lvm:vm-101-disk-0", Some(101)),
            ("zfs:base-900-disk-0/vm-101-disk-0", Some(101)),
            ("nfs:900/base-900-disk-0.qcow2/101/vm-101-disk-0.qcow2", Some(101)),
            ("dir:101/data.raw", Some(101)),
            ("ceph:vm-9999-pvc-1234", Some(9999)),
            ("local:iso/install.iso", None),
            ("/dev/disk/by-path/pci-0000:00:17/vm-101-disk-0", None),
        ] {
            assert_eq!(owner(volume).map(Vmid::get), vmid, "{volume}");
        }
    }

    #[test]
    fn volumes_in_snapshots_and_unused_ones_count() {
        let config = Config::parse(b"unused0: s:vm-100-disk-1\nide2: none\n[a]\nvmstate: s:vm-100-state-a\nscsi0: s:vm-100-disk-0\n");
        assert_eq!(config.volumes(), ["s:vm-100-disk-0", "s:vm-100-disk-1", "s:vm-100-state-a"]);
    }
}
