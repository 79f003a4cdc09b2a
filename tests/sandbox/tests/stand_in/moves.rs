//! Moving a disk to another storage.

use nix::sys::signal::Signal::SIGKILL;

use crate::bed::{Bed, finish, signal};

fn with_image(storage: &str) -> Bed {
    let bed = Bed::up("--nodes 1");
    bed.ok(&format!("qm create 100 --scsi0 {storage}:0,import-from={},ssd=1", bed.image()));
    bed
}

#[test]
fn a_moved_disk_is_a_copy_whose_source_is_kept_or_freed() {
    let bed = with_image("local-lvm");
    let (thin, zfs) = ("local-lvm:vm-100-disk-0", "local-zfs:vm-100-disk-0");
    let first = bed.identity("pve1", thin);
    bed.run("qm disk move 100 scsi0 local-lvm").fails_with("same storage with same format");
    bed.run("qm disk move 100 scsi0").fails_with("either needs to be set");
    bed.ok("qm disk move 100 scsi0 local-zfs --delete 1");
    bed.assert_config(&[&format!("scsi0: {zfs},size=1G,ssd=1\n")], &["local-lvm"]);
    assert!(bed.read("pve1/var/log/pve/tasks/index").contains(":qmmove:100:"));

    bed.ok("qm start 100");
    bed.ok("qm move-disk 100 scsi0 local-lvm");
    bed.assert_config(&[&format!("scsi0: {thin},"), &format!("unused0: {zfs}\n")], &[]);
    bed.assert_holds_image("pve1", thin);
    assert_ne!(bed.identity("pve1", thin), first);

    bed.ok("qm disk move 100 unused0 local --format qcow2 --delete");
    bed.assert_config(&["unused0: local:100/vm-100-disk-0.qcow2\n"], &["local-zfs"]);
    assert!(bed.volumes("pve1", "local-zfs").is_empty());
}

#[test]
fn a_failed_move_frees_its_copy_and_a_finished_one_frees_the_source_last() {
    let bed = with_image("local");
    let before = bed.config(100);
    bed.fault("fail move 'cable cut' --at stub");
    bed.run("qm disk move 100 scsi0 thick --delete")
        .fails_with("storage migration failed: cable cut");
    assert_eq!((bed.config(100), bed.volumes("pve1", "thick").len()), (before, 0));

    bed.fault("pause move freed");
    let moving = bed.spawn("qm disk move 100 scsi0 thick --delete");
    bed.paused("move freed");
    bed.assert_config(&["scsi0: thick:"], &["local:"]);
    assert_eq!(bed.volumes("pve1", "local").len(), 1);
    bed.fault("resume move freed");
    finish(moving).succeeds();
    assert!(bed.volumes("pve1", "local").is_empty());
}

#[test]
fn tpm_state_moves_only_while_the_vm_is_stopped() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --tpmstate0 local-lvm:1 --start");
    bed.run("qm disk move 100 tpmstate0 local-zfs").fails_with("cannot move TPM state while");
    bed.ok("qm stop 100");
    bed.ok("qm disk move 100 tpmstate0 local-zfs");
    bed.assert_config(&["tpmstate0: local-zfs:vm-100-disk-0,size=4M\n"], &[]);
}

#[test]
fn a_running_vm_s_disk_is_mirrored_and_a_linked_clone_becomes_whole() {
    let bed = Bed::up("--nodes 1");
    bed.template("local-zfs", "--efidisk0 local-zfs:1");
    bed.ok("qm clone 9000 100");
    bed.ok("qm start 100");
    for key in ["scsi0", "efidisk0"] {
        let log = bed.ok(&format!("qm disk move 100 {key} local-lvm --delete 1"));
        assert!(log.contains(&format!("drive-{key}: mirror-job finished\n")), "{log}");
    }
    bed.assert_config(&["scsi0: local-lvm:vm-100-disk-0,"], &["base-", "unused"]);
    bed.assert_holds_image("pve1", "local-lvm:vm-100-disk-0");
}

#[test]
fn a_cloud_init_volume_is_never_kept_and_stays_open_in_a_running_vm() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --ide2 local:cloudinit");
    bed.ok("qm disk move 100 ide2 local-lvm");
    bed.assert_config(&["ide2: local-lvm:vm-100-cloudinit,"], &["unused"]);
    assert!(bed.volumes("pve1", "local").is_empty());
    bed.ok("qm start 100");
    assert!(bed.ok("qm disk move 100 ide2 local-zfs --delete 1").contains("in use"));
    assert_eq!(bed.volumes("pve1", "local-lvm").len(), 1);
}

#[test]
fn a_killed_move_of_a_running_vm_leaves_its_copy_and_a_job_that_fails_one_retry() {
    let (bed, line) = (with_image("local"), "qm disk move 100 scsi0 local-lvm --delete 1");
    bed.ok("qm start 100");
    bed.fault("pause move copying");
    let moving = bed.spawn(line);
    signal(&bed.paused("move copying")["worker"], SIGKILL);
    bed.fault("resume move copying");
    finish(moving);
    bed.run(line).fails_with("Need a root block node");
    bed.ok(line);
    bed.assert_config(&["scsi0: local-lvm:vm-100-disk-1,"], &["lock:"]);
    assert_eq!(bed.volumes("pve1", "local-lvm").len(), 2);
}
