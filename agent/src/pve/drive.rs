//! The drives of a VM and the volumes behind them.

use std::collections::BTreeMap;

use drover_proto::pb::disk::Kind;
use drover_proto::{Size, Vmid};

use super::config::{Config, Values};
use super::props::Props;

/// Each bus with its number of slots, in the order Proxmox looks for a boot disk.
pub const BUSES: [(&str, u32); 4] = [("ide", 4), ("scsi", 31), ("virtio", 16), ("sata", 6)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drive {
    pub key: String,
    pub props: Props,
}

impl Drive {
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
        match self.bus() {
            "efidisk" => Some(Kind::Efi),
            "tpmstate" => Some(Kind::Tpm),
            _ if file_name(self.file())
                .split('.')
                .next()
                .is_some_and(|stem| stem.ends_with("cloudinit"))
                && !self.file().contains(":iso/") =>
            {
                Some(Kind::CloudInit)
            }
            _ if self.props.get("media") == Some("cdrom")
                || matches!(self.file(), "none" | "cdrom") =>
            {
                None
            }
            _ => Some(Kind::Data),
        }
    }

    /// A data disk's name.
    pub fn serial(&self) -> Option<String> {
        self.props.get("serial").map(super::config::decode)
    }

    pub fn is_base(&self) -> bool {
        file_name(self.file()).starts_with("base-")
    }

    pub fn format(&self) -> &str {
        let suffix = self.file().rsplit_once('.').map(|(_, suffix)| suffix);
        suffix
            .filter(|suffix| ["qcow2", "vmdk"].contains(suffix))
            .or(self.props.get("format"))
            .unwrap_or("raw")
    }
}

/// Where the disks are that drover made. It writes to no others.
#[derive(Clone, Debug, Default)]
pub struct Slots {
    pub boot: Option<String>,
    /// By name.
    pub data: BTreeMap<String, DataSlot>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DataSlot {
    Attached(String),
    /// Its detachment is pending.
    Leaving(String),
    Detached {
        volume: String,
        was_at: String,
    },
}

impl DataSlot {
    pub fn key(&self) -> Option<&str> {
        match self {
            Self::Attached(key) | Self::Leaving(key) => Some(key),
            Self::Detached { .. } => None,
        }
    }
}

impl Slots {
    pub fn holds(&self, key: &str) -> bool {
        self.boot.as_deref() == Some(key) || self.data.values().any(|it| it.key() == Some(key))
    }

    /// drover's own, or else the one that has taken its place.
    pub fn boot_disk(&self, config: &Config) -> Option<Drive> {
        let own = self.boot.as_ref().and_then(|key| config.drive(key));
        own.or_else(|| config.boot_disk().filter(|disk| !self.holds(&disk.key)))
    }

    /// drover's own, or else one that has its name for a serial.
    pub fn data_disk(&self, config: &Config, name: &str) -> Option<Drive> {
        match self.data.get(name) {
            Some(slot) => config.drive(slot.key()?),
            None => config.data_disk(name),
        }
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
        let rest = ["vm-", "base-", "subvol-", "basevol-"]
            .iter()
            .find_map(|prefix| name.strip_prefix(prefix))?;
        rest.split('-').next()?.parse().ok()
    })
}

/// Whether two ids name one volume; only some spell out a linked clone's base.
pub fn same_volume(a: &str, b: &str) -> bool {
    (storage_of(a), owner(a), file_name(a)) == (storage_of(b), owner(b), file_name(b))
}

fn drives_in(values: &Values) -> impl Iterator<Item = Drive> {
    let buses = BUSES.into_iter().chain([("efidisk", 1), ("tpmstate", 1)]);
    let keys = buses.flat_map(|(bus, slots)| (0..slots).map(move |slot| format!("{bus}{slot}")));
    keys.filter_map(|key| Some(Drive { props: Props::parse(values.get(&key)?), key }))
}

impl Config {
    /// The owner of one of its volumes, on any storage.
    pub fn owner_of(&self, volume: &str) -> Option<Vmid> {
        self.owners.get(volume).copied().or_else(|| owner(volume))
    }

    pub fn drives(&self) -> Vec<Drive> {
        drives_in(&self.values).collect()
    }

    pub fn drive(&self, key: &str) -> Option<Drive> {
        Some(Drive { key: key.to_owned(), props: Props::parse(self.get(key)?) })
    }

    pub fn data_disk(&self, name: &str) -> Option<Drive> {
        self.drives().into_iter().find(|drive| drive.serial().as_deref() == Some(name))
    }

    /// The first hard disk in the boot order, old style or new; failing that, the first there is.
    pub fn boot_disk(&self) -> Option<Drive> {
        let mut disks = self.drives();
        disks.retain(|drive| drive.kind() == Some(Kind::Data) && !drive.file().contains(":iso/"));
        let boot = self.props("boot");
        let mut named =
            boot.get("order").unwrap_or_default().split(';').chain(self.get("bootdisk"));
        named.find_map(|key| disks.iter().find(|disk| disk.key == key)).or(disks.first()).cloned()
    }

    /// Every volume it names anywhere: attached, unused, pending or in a snapshot; a container's too.
    pub fn volumes(&self) -> Vec<String> {
        let mut volumes = Vec::new();
        for values in std::iter::once(&self.values).chain(self.sections.values()) {
            volumes.extend(drives_in(values).map(|drive| drive.file().to_owned()));
            for (key, value) in values {
                let stem = key.trim_end_matches(|c: char| c.is_ascii_digit());
                if ["unused", "vmstate", "rootfs", "mp"].contains(&stem) {
                    volumes.push(
                        Drive { key: key.clone(), props: Props::parse(value) }.file().to_owned(),
                    );
                } else if key == "fleecing-images" {
                    volumes.extend(value.split(',').map(str::to_owned));
                }
            }
        }
        volumes.retain(|volume| storage_of(volume).is_some());
        volumes.sort();
        volumes.dedup();
        volumes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
