//! drover follows its own disks wherever an administrator takes them, and writes to no others.

use drover_e2e::Bed;

use crate::lab::*;

#[track_caller]
fn assert_replaced_whole(bed: &Bed, kept: &str) {
    let new = fleet(&format!("start: false, {KEPT_DISK}")).replace("old.qcow2", "new.qcow2");
    let replaced = bed.apply(&new, &["--allow", "replace"]).ok();
    assert_intact(bed, VM, kept);
    assert!(boots(bed, VM, NEW));
    let erased = erases(&replaced);
    assert!(matches!(&erased[..], [only] if only.ends_with(" system")), "{erased:?}");
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn disks_are_followed_through_a_migration_there_and_back_that_no_agent_saw() {
    let bed = with_images(Bed::up(&["--nodes", "2"]));
    bed.apply(&fleet(&format!("start: false, {KEPT_DISK}")), &[]).ok();
    let key = fingerprint_data_disk(&bed, VM);
    let home = bed.guest(VM).node;
    let away = bed.nodes().into_iter().find(|node| *node != home).unwrap();
    bed.nodes().iter().for_each(|node| _ = bed.sandbox("kill", &[node]).ok());
    bed.qm(&home, &["migrate", "100", &away]).ok();
    bed.qm(&away, &["migrate", "100", &home]).ok();
    revive(&bed);
    assert_replaced_whole(&bed, &key);
}

#[test]
fn a_system_disk_is_followed_to_another_storage() {
    let bed = built(&format!("start: false, {KEPT_DISK}"));
    let key = fingerprint_data_disk(&bed, VM);
    qm(&bed, "disk move 100 scsi0 local-zfs --delete 1");
    assert_replaced_whole(&bed, &key);
}

#[test]
fn a_data_disk_that_was_detached_by_hand_is_attached_again() {
    let bed = built(PLAIN_DISK);
    let key = fingerprint_data_disk(&bed, VM);
    qm(&bed, &format!("set 100 --delete {key}"));
    bed.apply(&fleet(PLAIN_DISK), &[]).ok();
    assert_intact(&bed, VM, &key);
    assert!(!bed.guest(VM).text.contains("unused"));
}

#[test]
fn neither_a_lent_disk_nor_another_guest_s_with_its_serial_is_grown() {
    let file = |size: &str| fleet(&format!("start: false, {}", PLAIN_DISK.replace("1G", size)));
    let bed = one_node();
    bed.apply(&file("1G"), &[]).ok();
    let key = fingerprint_data_disk(&bed, VM);
    let own = bed.guest(VM).volume(&key).to_owned();
    let size = |volume: &str| std::fs::metadata(bed.volume_path("pve1", volume)).unwrap().len();
    qm(&bed, &format!("create 500 --scsi0 local-lvm:1 --scsi1 {own}"));
    bed.apply(&file("2G"), &[]).exits(1).says("guest 500 uses");
    assert_eq!(size(&own), 1 << 30);

    qm(&bed, "set 500 --delete scsi1");
    qm(&bed, &format!("set 100 --delete {key} --force 1"));
    qm(&bed, &format!("set 100 --{key} local-lvm:vm-500-disk-0,serial=data"));
    bed.apply(&file("2G"), &[]).exits(1).says("drover did not make the disk at");
    assert_eq!(size("local-lvm:vm-500-disk-0"), 1 << 30);
}
