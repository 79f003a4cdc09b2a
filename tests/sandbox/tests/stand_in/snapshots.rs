//! Snapshots, and what Proxmox refuses because of them.

use regex::Regex;

use crate::bed::{Bed, finish};

const DATA: &str = "local-lvm:vm-100-disk-1";

/// VM 100 with [`DATA`] at `scsi1`, and snapshot `one`.
fn snapshotted(flags: &str) -> Bed {
    let bed = Bed::up(flags);
    bed.ok("qm create 100 --scsi0 local-lvm:1 --scsi1 local-lvm:1 --tags old");
    bed.ok("qm snapshot 100 one --description 'first\nof two'");
    bed
}

#[test]
fn snapshots_form_a_tree_that_closes_over_a_deleted_one() {
    let bed = snapshotted("--nodes 1");
    bed.ok("qm snapshot 100 two");
    bed.run("qm snapshot 100 two").fails_with("snapshot name 'two' already used");
    bed.run("qm snapshot 100 current").fails_with("reserved name");
    let listing = bed.ok("qm listsnapshot 100");
    let tree = r"^`-> one +[-0-9]+ [:0-9]+ +first\n `-> two .* no-description\n  `-> current +You are here!\n$";
    assert!(Regex::new(tree).unwrap().is_match(&listing), "{listing}");
    bed.assert_config(&["[one]\n#first\n#of two\n", "snaptime: "], &["lock", "snapstate"]);
    bed.ok("qm delsnapshot 100 two");
    bed.assert_config(&["parent: one\n"], &["[two]", "parent: two", "unused"]);
    bed.ok("qm delsnapshot 100 one");
    bed.assert_config(&[], &["parent", "snaptime"]);
    bed.run("qm rollback 100 one").fails_with("snapshot 'one' does not exist");
}

#[test]
fn only_thin_zfs_and_qcow2_volumes_take_snapshots() {
    let bed = Bed::up("--nodes 1");
    for (disk, takes) in [
        ("local-zfs:1", true),
        ("nfs:1,format=qcow2", true),
        ("local:1", false),
        ("thick:1", false),
    ] {
        bed.ok(&format!("qm create 100 --scsi0 {disk} --ide2 thick:cloudinit"));
        let ran = bed.run("qm snapshot 100 one");
        if takes {
            drop(ran.succeeds())
        } else {
            ran.fails_with("snapshot feature is not available")
        }
        bed.ok("qm destroy 100");
    }
}

#[test]
fn each_task_holds_its_lock_and_only_a_failed_snapshot_cleans_up() {
    let bed = snapshotted("--nodes 1");
    for (verb, lock) in
        [("snapshot", "snapshot"), ("rollback", "rollback"), ("delsnapshot", "snapshot-delete")]
    {
        let (call, line) = (format!("qm {verb} 100 two"), format!("lock: {lock}\n"));
        bed.fault(&format!("fail {verb} 'disk trouble' --at stub"));
        bed.run(&call).fails_with("disk trouble");
        assert_eq!(bed.config(100).contains(&line), verb != "snapshot");
        bed.ok("qm unlock 100");

        bed.fault(&format!("pause {verb} stub"));
        let task = bed.spawn(&call);
        bed.paused(&format!("{verb} stub"));
        bed.run("qm set 100 --cores 2").fails_with(&format!("VM is locked ({lock})"));
        bed.fault(&format!("resume {verb} stub"));
        finish(task).succeeds();
        bed.assert_config(&[], &["lock"]);
        assert!(bed.read("pve1/var/log/pve/tasks/index").contains(&format!(":qm{verb}:100:")));
    }
}

#[test]
fn a_disk_that_a_snapshot_uses_cannot_be_erased_or_given_away() {
    let bed = snapshotted("--nodes 1");
    let in_use = format!("unable to delete '{DATA}' - volume is still in use (snapshot?)");
    bed.ok("qm create 101");
    bed.run("qm disk move 100 scsi1 --target-vmid 101").fails_with("used by a snapshot");
    bed.run("qm disk move 100 scsi1 thick --delete").fails_with("with snapshots and delete");
    bed.run("qm template 100").fails_with("VM contains snapshots");
    bed.run("qm set 100 --delete scsi1 --force --cores 2").fails_with(&in_use);
    bed.assert_config(&["cores: 2\n", "[PENDING]\ndelete: !scsi1\n\n"], &[]);
    bed.ok("qm start 100");
    bed.ok("qm set 100 --delete scsi1");
    bed.run("qm set 100 --delete unused0").fails_with(&in_use);
    bed.ok("qm delsnapshot 100 one");
    bed.ok("qm set 100 --delete unused0");
    assert_eq!(bed.volumes("pve1", "local-lvm").len(), 1);
}

#[test]
fn a_refused_forced_delete_erases_once_the_snapshot_is_gone() {
    let bed = snapshotted("--nodes 1");
    bed.run("qm set 100 --delete scsi1 --force").fails_with("still in use");
    bed.ok("qm delsnapshot 100 one");
    assert_eq!(bed.volumes("pve1", "local-lvm").len(), 2);
    bed.ok("qm start 100");
    assert_eq!(bed.volumes("pve1", "local-lvm").len(), 1);
}

#[test]
fn a_rollback_restores_all_but_the_description_and_remakes_thin_volumes() {
    let bed = snapshotted("--nodes 1");
    let before = bed.identity("pve1", DATA);
    bed.ok("qm set 100 --delete scsi1 --scsi2 local-zfs:1 --tags new --description kept");
    bed.ok("qm disk resize 100 scsi0 2G");
    bed.ok("qm start 100");
    bed.ok("qm set 100 --cores 2");
    bed.ok("qm rollback 100 one");
    bed.assert_config(
        &["#kept\n", "unused1: local-zfs:vm-100-disk-0\n"],
        &["scsi2", "unused0", "tags: new", "cores", "size=2G"],
    );
    assert_eq!(bed.ok("qm status 100"), "status: stopped\n");
    assert_ne!(bed.identity("pve1", DATA), before);
    assert!(!bed.ok("pvesm list local-lvm").contains("2147483648"));
}

#[test]
fn zfs_rolls_back_only_to_its_latest_snapshot_and_keeps_the_volume() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --scsi0 local-zfs:1");
    let before = bed.identity("pve1", "local-zfs:vm-100-disk-0");
    bed.ok("qm snapshot 100 one");
    bed.ok("qm snapshot 100 two");
    bed.run("qm rollback 100 one").fails_with("'one' is not most recent snapshot");
    bed.ok("qm rollback 100 two");
    assert_eq!(bed.identity("pve1", "local-zfs:vm-100-disk-0"), before);
}

#[test]
fn saved_memory_is_a_volume_that_resumes_the_vm_and_goes_with_it() {
    let bed = snapshotted("--nodes 1");
    bed.ok("qm start 100");
    bed.ok("qm snapshot 100 two --vmstate");
    bed.ok("qm snapshot 100 three --vmstate");
    bed.assert_config(&["vmstate: local-lvm:vm-100-state-two\n", "runningmachine: "], &[]);
    bed.ok("qm delsnapshot 100 three");
    bed.ok("qm rollback 100 two");
    assert_eq!(bed.ok("qm status 100"), "status: running\n");
    bed.ok("qm stop 100");
    bed.ok("qm disk rescan");
    bed.assert_config(&[], &["unused"]);
    assert_eq!(bed.volumes("pve1", "local-lvm").len(), 3);
    bed.ok("qm destroy 100");
    assert!(bed.volumes("pve1", "local-lvm").is_empty());
}

#[test]
fn destroy_leaves_a_disk_that_only_a_snapshot_names() {
    for (option, left) in [("", &[DATA][..]), ("--destroy-unreferenced-disks", &[])] {
        let bed = snapshotted("--nodes 1");
        let config = bed.config(100).replacen(&format!("scsi1: {DATA},size=1G\n"), "", 1);
        std::fs::write(bed.path("pve1/etc/pve/qemu-server/100.conf"), config).unwrap();
        bed.ok(&format!("qm destroy 100 {option}"));
        assert_eq!(bed.volumes("pve1", "local-lvm"), left);
    }
}

#[test]
fn snapshots_migrate_only_offline_and_not_on_lvm() {
    let bed = snapshotted("--nodes 2");
    bed.run("qm migrate 100 pve2").fails_with("non-migratable snapshot exists");
    bed.ok("qm create 101 --scsi0 local-zfs:1 --start");
    bed.ok("qm snapshot 101 one --vmstate");
    bed.run("qm migrate 101 pve2 --online --with-local-disks")
        .fails_with("not possible if non-replicated snapshot exists");
    bed.ok("qm stop 101");
    bed.ok("qm migrate 101 pve2");
    assert_eq!(bed.volumes("pve2", "local-zfs").len(), 2);
    assert!(bed.volumes("pve1", "local-zfs").is_empty());
    bed.on("pve2", "qm rollback 101 one").succeeds();
}
