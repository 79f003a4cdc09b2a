//! Telling a volume from a later one of the same name.

use std::time::Duration;

use regex::Regex;

use crate::bed::{Bed, LVS, ZFS, finish};

fn volid(storage: &str, prefix: &str, vmid: u32) -> String {
    match storage {
        "local" => format!("local:{vmid}/{prefix}-{vmid}-disk-0.raw"),
        _ => format!("{storage}:{prefix}-{vmid}-disk-0"),
    }
}

#[test]
fn an_identity_outlives_renames_and_resizes_and_is_not_reused() {
    let bed = Bed::up("--nodes 1");
    for storage in ["local-lvm", "local-zfs", "thick", "local"] {
        let identity = |prefix, vmid| bed.identity("pve1", &volid(storage, prefix, vmid));
        bed.ok(&format!("qm create 100 --scsi0 {storage}:1"));
        let first = identity("vm", 100);
        bed.ok("qm disk resize 100 scsi0 +1G");
        assert_eq!(identity("vm", 100), first);
        bed.ok("qm create 101");
        bed.ok("qm disk move 100 scsi0 --target-vmid 101");
        bed.ok("qm template 101");
        assert_eq!(identity(if storage == "thick" { "vm" } else { "base" }, 101), first);
        bed.ok("qm destroy 101");
        bed.ok(&format!("qm set 100 --scsi0 {storage}:1"));
        assert_ne!(identity("vm", 100), first);
        bed.ok("qm destroy 100");
    }
}

#[test]
fn a_migrated_volume_is_a_new_one() {
    let bed = Bed::up("--nodes 2");
    bed.ok("qm create 100 --scsi0 local-lvm:1 --scsi1 local-zfs:1");
    let volids = ["local-lvm", "local-zfs"].map(|storage| volid(storage, "vm", 100));
    let before = volids.each_ref().map(|volid| bed.identity("pve1", volid));
    bed.ok("qm migrate 100 pve2");
    for (volid, before) in volids.iter().zip(before) {
        assert_ne!(bed.identity("pve2", volid), before);
    }
}

#[test]
fn lvs_and_zfs_list_one_storage_and_follow_its_faults() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --scsi0 local-lvm:1 --scsi1 local-zfs:1");
    bed.ok("qm create 101 --scsi0 thick:1");
    let row = r",\w{6}(-\w{4}){5}-\w{6},\d{10}\n";
    for (storage, command, shape, refusal) in [
        (
            "local-lvm",
            format!("{LVS} pve"),
            format!("  data{row}  vm-100-disk-0{row}"),
            "not found",
        ),
        ("thick", format!("{LVS} thick"), format!("  vm-101-disk-0{row}"), "not found"),
        (
            "local-zfs",
            format!("{ZFS} rpool/data"),
            r"rpool/data/vm-100-disk-0\t\d+\t\d{10}\n".to_owned(),
            "dataset does not exist",
        ),
    ] {
        let listing = bed.ok(&command);
        assert!(Regex::new(&format!("^{shape}$")).unwrap().is_match(&listing), "{listing}");
        bed.fault(&format!("storage {storage} offline"));
        bed.run(&command).fails_with(refusal);
        bed.fault(&format!("storage {storage} hung"));
        let mut waiting = bed.spawn(&command);
        std::thread::sleep(Duration::from_millis(300));
        assert!(waiting.try_wait().unwrap().is_none());
        bed.fault(&format!("storage {storage} ok"));
        assert_eq!(finish(waiting).succeeds(), listing);
    }
    bed.run("lvs pve").fails_with("The sandbox has: lvs --noheadings");
    assert!(!bed.read("pve1/var/log/calls.jsonl").contains("lvs"));
}
