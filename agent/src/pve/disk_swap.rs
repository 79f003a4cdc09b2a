//! Which config lines a replace exchanges, and where a config stands in that exchange.

use std::collections::BTreeMap;

use drover_proto::pb::disk::Kind;
use drover_proto::{Vmid, pb};

use super::config::Values;
use super::{Config, Drive, Props, same_volume};

/// What an operating system is installed for, and so has to change with its disk.
const HARDWARE: [&str; 10] =
    ["arch", "bios", "machine", "cpu", "ostype", "scsihw", "boot", "bootdisk", "agent", "serial0"];

/// The drives that hold state, unlike CDs and the cloud-init drive.
pub fn disks(config: &Config) -> impl Iterator<Item = Drive> + use<> {
    let drives = config.drives().into_iter();
    drives.filter(|drive| matches!(drive.kind(), Some(Kind::Data | Kind::Efi | Kind::Tpm)))
}

pub fn unused(config: &Config) -> impl Iterator<Item = Drive> + use<> {
    let unused = config.numbered("unused").into_iter();
    unused.map(|(index, props)| Drive { key: format!("unused{index}"), props })
}

fn config_of(lines: &Values) -> Config {
    let values = lines.clone().into_iter().filter(|(_, line)| !line.is_empty());
    Config { values: values.collect(), ..Config::default() }
}

/// The disks among a swap's lines.
pub fn disks_in(lines: &Values) -> Vec<Drive> {
    disks(&config_of(lines)).collect()
}

pub fn boot_key(lines: &Values) -> Option<String> {
    config_of(lines).boot_disk().map(|disk| disk.key)
}

/// `going` are the slots of the disks to take away. The error says why the donor's cannot go into this VM.
pub fn prepare(
    vmid: Vmid,
    config: &Config,
    donor: &Config,
    going: &[String],
    settings: &pb::Settings,
) -> Result<pb::Swap, String> {
    let goes =
        |drive: &Drive| config.owner_of(drive.file()) == Some(vmid) && going.contains(&drive.key);
    let line = |config: &Config, key: &str| {
        (key.to_owned(), config.get(key).unwrap_or_default().to_owned())
    };
    let mut swap = pb::Swap {
        old: disks(config).filter(goes).map(|drive| line(config, &drive.key)).collect(),
        new: disks(donor).map(|drive| line(donor, &drive.key)).collect(),
        ..Default::default()
    };
    if swap.new.is_empty() {
        return Err("its new source has no disk".to_owned());
    }
    let must_stay = |key: &&String| config.get(key).is_some() && !swap.old.contains_key(*key);
    if let Some(key) = swap.new.keys().find(must_stay) {
        return Err(format!(
            "its new source has a disk at {key}, where the VM has a drive that must stay"
        ));
    }
    let named = [
        ("bios", settings.bios.is_some()),
        ("machine", settings.machine.is_some()),
        ("cpu", settings.cpu.is_some()),
        ("agent", settings.guest_agent),
    ];
    for key in HARDWARE {
        swap.old.extend([line(config, key)]);
        if !settings.options.contains_key(key) && !named.contains(&(key, true)) {
            swap.new.extend([line(donor, key)]);
        }
    }
    Ok(swap)
}

/// Whether this is one of the disks from before.
pub fn is_old(swap: &pb::Swap, volume: &str) -> bool {
    disks_in(&swap.old).iter().any(|old| same_volume(old.file(), volume))
}

/// Whether a drive is this old disk, in a swap from release 0.2, which noted no identities.
pub fn is_old_by_name(swap: &pb::Swap, old: &Drive, drive: &Drive) -> bool {
    let took_its_name = swap.moved.contains(&drive.key) && swap.installed;
    same_volume(old.file(), drive.file()) && !took_its_name
}

/// The slots of the old disks, each with the name of the data disk that was there.
pub fn vacated(swap: &pb::Swap) -> BTreeMap<String, Option<String>> {
    let old = disks_in(&swap.old).into_iter().filter(|_| !swap.finished);
    old.map(|drive| (drive.key.clone(), drive.serial())).collect()
}

/// The lines that the config lacks, and the keys that it should not have.
pub fn still_to_set(config: &Config, lines: &Values) -> (Vec<(String, String)>, Vec<String>) {
    let (mut set, mut delete) = (Vec::new(), Vec::new());
    let will_have = |device: &&str| {
        lines.get(*device).map_or(config.get(device).is_some(), |line| !line.is_empty())
    };
    let disks = disks_in(lines);
    for (key, line) in lines {
        let mut props = Props::parse(line);
        // Proxmox refuses an order that names a device the VM does not have.
        if let Some(order) = props.remove("order").filter(|_| key == "boot") {
            props.set("order", order.split(';').filter(will_have).collect::<Vec<_>>().join(";"));
        }
        let held = Drive { key: key.clone(), props: config.props(key) };
        match disks.iter().find(|disk| disk.key == *key) {
            _ if line.is_empty() => delete.extend(config.get(key).map(|_| key.clone())),
            Some(disk) if same_volume(disk.file(), held.file()) => {}
            None if held.props == props => {}
            _ => set.push((key.clone(), props.to_string())),
        }
    }
    (set, delete)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VM: &str = "bios: ovmf\nboot: order=scsi0;net0\nefidisk0: s:vm-100-disk-9\nscsi0: s:vm-100-disk-0\n\
                      scsi1: s:vm-100-cloudinit,media=cdrom\nscsi2: s:vm-100-disk-1,serial=db\nscsi3: s:vm-100-disk-2,serial=tmp\n\
                      scsi4: s:vm-100-disk-3\nscsi5: s:vm-9999-pvc-1\n";

    fn prepared(donor: &str) -> Result<pb::Swap, String> {
        prepare(
            Vmid::MIN,
            &Config::parse(VM.as_bytes()),
            &Config::parse(donor.as_bytes()),
            &["scsi0", "scsi3", "scsi5"].map(String::from),
            &pb::Settings::default(),
        )
    }

    #[test]
    fn kept_hand_added_and_foreign_disks_stay() {
        let swap = prepared("virtio0: s:vm-900-disk-0\nboot: order=virtio0;net3").unwrap();
        assert_eq!(
            disks_in(&swap.old).iter().map(|disk| disk.key.as_str()).collect::<Vec<_>>(),
            ["scsi0", "scsi3"]
        );
        let mut hardware = swap.new.clone();
        hardware.remove("virtio0");
        let moved = Config::parse(b"bios: ovmf\nboot: order=net0\nvirtio0: s:vm-100-disk-4\n");
        assert_eq!(
            still_to_set(&moved, &hardware),
            (vec![("boot".into(), "order=virtio0".into())], vec!["bios".into()])
        );
    }

    #[test]
    fn a_new_disk_never_takes_the_slot_of_one_that_stays() {
        let refusal = prepared("scsi0: s:vm-900-disk-0\nscsi2: s:vm-900-disk-1").unwrap_err();
        assert_eq!(
            refusal,
            "its new source has a disk at scsi2, where the VM has a drive that must stay"
        );
    }
}
