//! What the planner needs to know of a guest, read off its config.

use drover_proto::pb::disk::Kind;
use drover_proto::{Vmid, pb};

use super::props::is_true;
use super::storage::{Storage, find};
use super::{Config, Drive};

/// All that the config alone tells.
pub fn describe(vmid: Vmid, config: &Config, storages: &[Storage]) -> pb::Guest {
    let drives = config.drives();
    let nics = config.numbered("net");
    let devices = config.numbered("hostpci");
    let mappings = devices.iter().filter_map(|(_, device)| device.get("mapping"));
    let snippets = config.props("cicustom");
    pb::Guest {
        vmid: vmid.get(),
        name: config.get("name").or(config.get("hostname")).unwrap_or_default().to_owned(),
        template: config.is_template(),
        onboot: config.flag("onboot"),
        memory_mib: config.memory_mib(),
        cores: config.number("cores").unwrap_or(1),
        sockets: config.number("sockets").unwrap_or(1),
        lock: config.lock().unwrap_or_default().to_owned(),
        protected: config.flag("protection"),
        digest: config.digest.clone(),
        smbios_uuid: config.uuid(),
        disks: drives.iter().filter_map(|drive| disk(drive, storages)).collect(),
        boot_disk: config.boot_disk().map(|disk| disk.key).unwrap_or_default(),
        guest_agent: config.has_guest_agent(),
        windows: config.is_windows(),
        citype: config.get("citype").unwrap_or_default().to_owned(),
        uefi: config.get("bios") == Some("ovmf"),
        bridges: nics.iter().map(|(_, it)| it.get("bridge").unwrap_or_default().into()).collect(),
        addresses: config.static_addresses().iter().map(ToString::to_string).collect(),
        pci_mappings: mappings.map(str::to_owned).collect(),
        clone_obstacles: clone_obstacles(config),
        migrate_obstacles: migrate_obstacles(config, storages),
        snippets: snippets.iter().map(|(part, volume)| (part.into(), volume.into())).collect(),
        volumes: config.volumes(),
        macs: config.macs(),
        pending: config.pending().into_iter().map(str::to_owned).collect(),
        hotplug: config.hotplug().into_iter().map(str::to_owned).collect(),
        tags: config.tags().into_iter().map(str::to_owned).collect(),
        snapshots: config.snapshots().try_into().unwrap_or(u32::MAX),
        config: start_settings(config),
        ..Default::default()
    }
}

/// What its next start would read. `args` and a key's options may hold a secret as well.
fn start_settings(config: &Config) -> String {
    const LEFT_OUT: [&str; 8] =
        ["args", "cipassword", "sshkeys", "description", "name", "tags", "meta", "vmgenid"];
    let next = config.sections.contains_key("PENDING").then(|| config.with_pending());
    let values = next.as_ref().unwrap_or(config).values.iter();
    values
        .filter(|(key, _)| !LEFT_OUT.contains(&key.as_str()))
        .flat_map(|(key, value)| [key, ": ", value, "\n"])
        .collect()
}

fn disk(drive: &Drive, storages: &[Storage]) -> Option<pb::Disk> {
    let (kind, storage) = (drive.kind()?, drive.storage()?);
    // Even a linked clone copies these two.
    let copied = matches!(kind, Kind::CloudInit | Kind::Tpm);
    let links = find(storages, Some(storage)).is_some_and(Storage::has_linked_clones);
    Some(pb::Disk {
        key: drive.key.clone(),
        kind: kind.into(),
        volume: drive.file().to_owned(),
        storage: storage.to_owned(),
        bytes: drive.size().unwrap_or_default().0,
        format: drive.format().to_owned(),
        linkable: copied || (links && drive.is_base()),
    })
}

pub fn clone_obstacles(config: &Config) -> Vec<String> {
    let mut obstacles: Vec<String> =
        config.lock().map(|lock| format!("it is locked ({lock})")).into_iter().collect();
    for drive in config.drives().iter().filter(|drive| drive.kind() == Some(Kind::Data)) {
        let (key, file) = (&drive.key, drive.file());
        if drive.storage().is_none() {
            obstacles.push(format!("{key} is the node's own disk {file}, passed through"));
        } else if config.owner_of(file).is_none() {
            obstacles.push(format!("{key} is {file}, which Proxmox cannot copy as a disk"));
        }
    }
    obstacles
}

fn migrate_obstacles(config: &Config, storages: &[Storage]) -> Vec<String> {
    let mut obstacles = Vec::new();
    for drive in config.drives().iter().filter(|it| it.kind().is_none() && it.file() != "none") {
        if !find(storages, drive.storage()).is_some_and(Storage::is_shared) {
            obstacles.push(format!("{} holds the local CD {}", drive.key, drive.file()));
        }
    }
    obstacles.extend(node_devices(config));
    obstacles
}

/// The devices that it names by their address on its node, and not through a mapping.
fn node_devices(config: &Config) -> Vec<String> {
    let mut obstacles = Vec::new();
    for stem in ["hostpci", "usb", "serial", "parallel"] {
        for (index, device) in config.numbered(stem) {
            let is_virtual = matches!(device.main("host"), Some("spice" | "socket"));
            if device.get("mapping").is_none() && !is_virtual {
                obstacles.push(format!("{stem}{index} is a device of its node"));
            }
        }
    }
    obstacles
}

/// `ha` says that Proxmox's HA manages it. `PVE::QemuMigrate::Helpers` refuses the same devices.
pub(crate) fn mobility(config: &Config, ha: bool) -> pb::Mobility {
    let (mut pinned_by, mut live_obstacles) = (node_devices(config), Vec::new());
    for drive in config.drives() {
        let is_shared = drive.props.get("shared").is_some_and(is_true);
        if drive.storage().is_none() && drive.file() != "none" && !is_shared {
            pinned_by.push(format!("{} is {} of its node", drive.key, drive.file()));
        }
    }
    pinned_by.extend(config.get("ivshmem").map(|_| "ivshmem is memory of its node".to_owned()));
    for stem in ["hostpci", "usb", "virtiofs"] {
        let mapped = config
            .numbered(stem)
            .into_iter()
            .filter(|(_, it)| stem == "virtiofs" || it.get("mapping").is_some());
        live_obstacles.extend(mapped.map(|(index, _)| format!("{stem}{index} is passed through")));
    }
    let encrypted = ["amd-sev", "intel-tdx"].into_iter().find(|key| config.get(key).is_some());
    live_obstacles.extend(encrypted.map(|key| format!("{key} encrypts its memory")));
    if config.props("vga").get("clipboard") == Some("vnc") {
        live_obstacles.push("it has a VNC clipboard".to_owned());
    }
    let host_cpu = matches!(config.props("cpu").main("cputype"), Some("host" | "max"));
    pb::Mobility { pinned_by, live_obstacles, host_cpu, ha, ..Default::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pve::storage;

    fn describe_text(config: &str) -> pb::Guest {
        let storages = storage::parse("lvmthin: thin\n\nlvm: thick\n\nnfs: nas\n");
        describe(Vmid::MIN, &Config::parse(config.as_bytes()), &storages)
    }

    #[test]
    fn only_a_base_volume_on_the_right_storage_links() {
        let guest = describe_text(
            "scsi0: thin:base-100-disk-0,size=1T\nscsi1: thin:vm-100-disk-1\nscsi2: thick:vm-100-disk-2\n\
             scsi3: thick:vm-100-cloudinit,media=cdrom\nscsi4: nas:iso/a.iso,media=cdrom\n",
        );
        assert_eq!(
            guest.disks.iter().map(|disk| disk.linkable).collect::<Vec<_>>(),
            [true, false, false, true]
        );
        assert_eq!(guest.disks[0].bytes, 1 << 40);
        assert!(guest.clone_obstacles.is_empty() && guest.migrate_obstacles.is_empty());
    }

    #[test]
    fn what_stands_in_the_way_is_named() {
        let guest = describe_text(
            "lock: backup\nscsi0: /dev/sdb\nide2: local:iso/a.iso,media=cdrom\nusb0: host=1-2\nusb1: spice\nserial0: socket\n",
        );
        assert_eq!(
            guest.clone_obstacles,
            ["it is locked (backup)", "scsi0 is the node's own disk /dev/sdb, passed through"]
        );
        assert_eq!(
            guest.migrate_obstacles,
            ["ide2 holds the local CD local:iso/a.iso", "usb0 is a device of its node"]
        );
    }
}
