use std::collections::BTreeSet;

use drover_proto::{Vmid, pb};

use super::identify::identify;
use super::volume::volumes_in;
use super::*;
use crate::pve::config::Config;
use crate::pve::drive::DataSlot;
use crate::pve::stamps::Stamps;

const VM: &str = "boot: order=scsi0\nscsi0: s:vm-100-disk-0,size=4G\nscsi1: s:vm-100-disk-1,size=1G\n\
                  scsi2: s:vm-100-disk-2,serial=db,size=1G\n";

/// Each volume's number, and the second in which it was made, which is its token too.
fn stamps(volumes: &[(u32, i64)]) -> Stamps {
    let stamp = |born: i64| pb::Stamp { token: born.to_string(), born_ms: born * 1000 };
    volumes.iter().map(|(disk, born)| (format!("s:vm-100-disk-{disk}"), stamp(*born))).collect()
}

fn history() -> History {
    History {
        data_disks: vec!["db".into()],
        system_disks: vec!["scsi0".into(), "scsi1".into()],
        configured_ms: Some(3000),
        protection: pb::Protection::new(false, ["db".into()], 0),
        ..History::default()
    }
}

fn without_ledger(config: &str, born: &[(u32, i64)], source: Option<&str>) -> Disks {
    let (config, history) = (Config::parse(config.as_bytes()), history());
    let volumes = volumes_in(Vmid::MIN, &config, &stamps(born));
    let source = source.map(|text| Config::parse(text.as_bytes()));
    let entries = history.made_disks(&config, &volumes, source.as_ref());
    identify(&entries, volumes, &history, |_, _, _| false)
}

/// For the tests of the driver's steps. Every volume is there, and stamped with its name.
pub fn disks_of(config: &Config, entries: Option<&[LedgerEntry]>, history: &History) -> Disks {
    let stamp = |volume: String| (volume.clone(), crate::pve::stamps::by_name(&volume));
    let stamps = config.volumes().into_iter().map(stamp).collect();
    let volumes = volumes_in(Vmid::MIN, config, &stamps);
    let made = history.made_disks(config, &volumes, None);
    identify(entries.unwrap_or(&made), volumes, history, |_, _, _| false)
}

fn built() -> Disks {
    without_ledger(VM, &[(0, 1), (1, 2), (2, 3)], None)
}

/// The VM after an administrator's changes.
fn later(config: &str, born: &[(u32, i64)], copied: bool) -> Disks {
    let volumes = volumes_in(Vmid::MIN, &Config::parse(config.as_bytes()), &stamps(born));
    identify(&built().entries(), volumes, &history(), |_, _, _| copied)
}

fn roles(disks: &Disks) -> String {
    Vec::from_iter(disks.infos().map(|it| format!("{} {}", it.key, it.role().word()))).join(", ")
}

fn ids(disks: &Disks) -> BTreeSet<&str> {
    disks.infos().map(|disk| disk.id.as_str()).collect()
}

#[test]
fn a_disk_is_known_in_any_slot_and_when_detached() {
    let config = "scsi0: s:vm-100-disk-0\nvirtio3: s:vm-100-disk-7\nunused0: s:vm-100-disk-2\n";
    let disks = later(config, &[(0, 1), (7, 2), (2, 3)], false);
    assert_eq!(roles(&disks), "scsi0 system, virtio3 system, unused0 kept");
    assert_eq!(ids(&disks), ids(&built()));
    let detached = DataSlot::Detached { volume: "s:vm-100-disk-2".into(), was_at: "scsi2".into() };
    assert_eq!(disks.slots(&Config::parse(config.as_bytes())).data["db"], detached);
}

#[test]
fn a_later_disk_of_the_same_name_slot_size_and_serial_is_another() {
    let disks = later(VM, &[(0, 1), (1, 8), (2, 9)], false);
    assert_eq!(roles(&disks), "scsi0 system, scsi1 added, scsi2 kept");
    assert_eq!(ids(&disks).intersection(&ids(&built())).count(), 1);
    assert!(disks.slots(&Config::parse(VM.as_bytes())).data.is_empty());
}

#[test]
fn a_copy_that_proxmox_made_is_the_same_disk_and_its_original_is_not() {
    assert_eq!(ids(&later(VM, &[(0, 7), (1, 8), (2, 9)], true)), ids(&built()));
    let config = VM.replace("disk-1", "disk-5") + "unused0: s:vm-100-disk-1\n";
    let disks = later(&config, &[(0, 1), (1, 2), (2, 3), (5, 9)], true);
    assert_eq!(roles(&disks), "scsi0 system, scsi1 system, scsi2 kept, unused0 added");
    assert_eq!(ids(&disks).len(), 4);
}

#[test]
fn the_copy_of_a_data_disk_is_never_taken_for_a_system_disk_that_is_gone() {
    // The roles after a migration, with the data disk recorded where the boot disk once was, or not yet recorded.
    let copied = |config: &str, is_recorded: bool| {
        let mut entries = built().entries();
        entries.sort_by_key(|it| it.name.clone());
        let data = entries.pop().filter(|_| is_recorded);
        let (slot, volume) = ("scsi0".to_owned(), "s:vm-100-disk-0".to_owned());
        entries.extend(data.map(|it| LedgerEntry { slot, volume, ..it }));
        let volumes = volumes_in(Vmid::MIN, &Config::parse(config.as_bytes()), &stamps(&[(0, 9)]));
        roles(&identify(&entries, volumes, &history(), |_, _, _| true))
    };
    let attached = "scsi0: s:vm-100-disk-0,serial=db,size=4G\n";
    assert_eq!(copied(attached, true), "scsi0 kept");
    assert_eq!(copied(attached, false), "scsi0 kept");
    assert_eq!(copied("unused0: s:vm-100-disk-0\n", true), "unused0 kept");
}

#[test]
fn without_a_ledger_a_disk_that_is_younger_than_the_build_stays() {
    assert_eq!(roles(&built()), "scsi0 system, scsi1 system, scsi2 kept");
    let config = format!("{VM}tpmstate0: s:vm-100-disk-3\n");
    let disks = without_ledger(&config, &[(0, 1), (1, 8), (2, 3), (3, 9)], None);
    assert_eq!(roles(&disks), "scsi0 system, scsi1 added, scsi2 kept, tpmstate0 added");
}

#[test]
fn without_a_ledger_or_ages_only_the_source_vouches_for_a_disk() {
    let role_of_second = |source| {
        let disks = without_ledger(VM, &[(0, 7), (1, 8), (2, 9)], source);
        disks.all[1].info.role().word()
    };
    assert_eq!(role_of_second(Some("scsi1: s:base-900-disk-1,size=1G")), "system");
    assert_eq!(role_of_second(Some("scsi1: s:base-900-disk-1,size=2G")), "added");
    assert_eq!(role_of_second(None), "added");
}

#[test]
fn a_vm_lacks_its_boot_disk_unless_it_has_been_given_another() {
    let lack = |config: &str, born: &[(u32, i64)]| {
        later(config, born, false).missing_boot_disk(&Config::parse(config.as_bytes()))
    };
    assert_eq!(lack(VM, &[(0, 1), (1, 2), (2, 3)]), None);
    assert_eq!(lack(VM, &[(0, 9), (1, 2), (2, 3)]), None);
    let freed = lack(VM, &[(1, 2), (2, 3)]).unwrap();
    assert_eq!(freed, "it has no boot disk: s:vm-100-disk-0 is no longer on its storage");
    let detached = lack("unused0: s:vm-100-disk-0\nscsi1: s:vm-100-disk-1\n", &[(0, 1), (1, 2)]);
    assert_eq!(detached.unwrap(), "it has no boot disk: s:vm-100-disk-0 is detached, as unused0");
    let erased = lack("scsi1: s:vm-100-disk-1\n", &[(1, 2)]);
    assert_eq!(erased.unwrap(), "it has no boot disk: the one at scsi0 is gone");
}
