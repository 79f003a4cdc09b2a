//! ZFS replication, and what it changes for the other commands.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::bed::{Bed, eventually};

const DISK: &str = "local-zfs:vm-100-disk-0";
const SNAPSHOTS: &str = "zfs list -Hp -t snapshot -d 2 -o name,guid,creation rpool/data";
const STATE: &str = "var/lib/pve-manager/pve-replication-state.json";

/// VM 100 on pve1, with job 100-0 to pve2, which has run once.
fn replicated() -> Bed {
    let bed = Bed::up("--nodes 3 --pve 9");
    bed.ok("qm create 100 --scsi0 local-zfs:1 --ide2 local-zfs:cloudinit");
    write(&bed, "pve1", b"first");
    bed.ok("pvesr create-local-job 100-0 pve2");
    bed.ok("pvesr run --id 100-0");
    bed
}

fn disk(bed: &Bed, node: &str) -> fs::File {
    let path = bed.path(&format!("{node}/dev/zvol/rpool/data/vm-100-disk-0"));
    fs::File::options().read(true).write(true).open(path).unwrap()
}

fn write(bed: &Bed, node: &str, data: &[u8; 5]) {
    disk(bed, node).write_all_at(data, 0).unwrap();
}

fn read(bed: &Bed, node: &str) -> [u8; 5] {
    let mut data = [0; 5];
    disk(bed, node).read_exact_at(&mut data, 0).unwrap();
    data
}

fn jobs(bed: &Bed) -> String {
    bed.read("pve3/etc/pve/replication.cfg")
}

#[test]
fn a_replica_has_the_data_of_the_last_run_and_a_guid_of_its_own() {
    let bed = replicated();
    bed.ok("pvesr update 100-0 --schedule 'mon..fri 8..17:*/5' --rate 500 --comment 'a: b'");
    assert_eq!(
        jobs(&bed),
        "local: 100-0\n\tcomment a%3A b\n\ttarget pve2\n\trate 500\n\tschedule mon..fri 8..17:*/5\n\tsource pve1\n\n"
    );
    assert_eq!(bed.volumes("pve2", "local-zfs"), [DISK]);
    let replica = bed.identity("pve2", DISK);
    assert_ne!(replica, bed.identity("pve1", DISK));
    write(&bed, "pve1", b"later");
    assert_eq!(&read(&bed, "pve2"), b"first");
    assert!(bed.ok("pvesr run --verbose").contains("incremental sync"));
    assert_eq!((&read(&bed, "pve2"), bed.identity("pve2", DISK)), (b"later", replica));

    let state = &bed.json(&format!("pve1/{STATE}"))["100"]["local/pve2"];
    let snapshots = bed.on("pve2", SNAPSHOTS).succeeds();
    let name = format!("rpool/data/vm-100-disk-0@__replicate_100-0_{}__\t", state["last_sync"]);
    assert!(snapshots.starts_with(&name) && snapshots.lines().count() == 1, "{snapshots}");
    assert_eq!(snapshots, bed.ok(SNAPSHOTS));
    assert!(bed.ok("pvesr status").ends_with(" 0 OK\n"));

    bed.fault("node-down --node pve2");
    bed.run("pvesr run --id 100-0").fails_with("pvesr prepare-local-job 100-0' failed");
    assert_eq!(bed.json(&format!("pve1/{STATE}"))["100"]["local/pve2"]["fail_count"], 1);
}

#[test]
fn a_job_and_its_vm_refuse_what_cannot_be_replicated() {
    let bed = replicated();
    bed.ok("qm create 101 --scsi0 local-lvm:1");
    for (line, refusal) in [
        ("pvesr create-local-job 101-0 pve2", "missing replicate feature on volume"),
        ("pvesr create-local-job 100-1 pve1", "Source and target must not be identical"),
        ("pvesr create-local-job 100-1 pve2", "to target 'local/pve2' already exists"),
        ("pvesr update 100-0 --schedule 25:00", "schedule: invalid format"),
        ("qm set 100 --scsi1 local-lvm:1", "cannot add non-replicatable volume"),
        ("qm disk move 101 scsi0 --target-vmid 100 --target-disk scsi1", "to a replicated VM"),
        ("qm destroy 100", "There is a replication job '100-0' for guest '100'"),
    ] {
        bed.run(line).fails_with(refusal);
    }
    bed.ok("qm set 100 --scsi1 local-lvm:1,replicate=0 --scsi2 nfs:1 --scsi3 local-zfs:1");
    bed.ok("pvesr run --id 100-0");
    assert_eq!(bed.volumes("pve2", "local-zfs").len(), 2);
    bed.ok("qm set 100 --delete scsi3 --force");
    bed.ok("pvesr run --id 100-0");
    assert_eq!(bed.volumes("pve2", "local-zfs"), [DISK]);
    // An unused disk has lost its `replicate=0`.
    bed.ok("qm set 100 --delete scsi1");
    bed.run("pvesr run --id 100-0").fails_with("missing replicate feature");
}

#[test]
fn only_a_run_of_a_marked_job_frees_the_replica() {
    let bed = replicated();
    bed.ok("pvesr delete 100-0");
    assert!(jobs(&bed).contains("\tremove_job full\n"));
    bed.run("qm migrate 100 pve2").fails_with("marked for removal");
    bed.ok("pvesr run");
    assert_eq!((jobs(&bed), bed.ok(SNAPSHOTS)), (String::new(), String::new()));
    assert!(bed.volumes("pve2", "local-zfs").is_empty());

    bed.ok("pvesr create-local-job 100-0 pve2");
    bed.ok("pvesr run");
    bed.ok("qm destroy 100 --purge");
    assert_eq!((jobs(&bed), bed.volumes("pve2", "local-zfs")), (String::new(), vec![DISK.into()]));
    bed.ok("qm create 100 --scsi0 local-zfs:1");
    bed.ok("pvesr create-local-job 100-0 pve2");
    bed.run("pvesr run --id 100-0").fails_with("No common base snapshot");
    assert_eq!(&read(&bed, "pve2"), b"first");
}

#[test]
fn a_migration_to_the_target_turns_the_job_and_keeps_both_volumes() {
    let bed = replicated();
    let before = ["pve1", "pve2"].map(|node| bed.identity(node, DISK));
    write(&bed, "pve1", b"later");
    bed.ok("qm migrate 100 pve2");
    assert_eq!(jobs(&bed), "local: 100-0\n\ttarget pve1\n\tsource pve2\n\n");
    assert_eq!(&read(&bed, "pve2"), b"later");
    assert!(bed.json(&format!("pve2/{STATE}"))["100"]["local/pve1"]["last_sync"].is_u64());

    bed.on("pve2", "qm start 100").succeeds();
    write(&bed, "pve2", b"third");
    bed.on("pve2", "qm migrate 100 pve3 --online --with-local-disks")
        .fails_with("not a replication target");
    bed.on("pve2", "qm migrate 100 pve1 --online --with-local-disks").succeeds();
    assert_eq!(&read(&bed, "pve1"), b"third");
    assert_eq!(["pve1", "pve2"].map(|node| bed.identity(node, DISK)), before);

    bed.ok("qm stop 100");
    bed.ok("qm migrate 100 pve3");
    assert_eq!(jobs(&bed), "local: 100-0\n\ttarget pve2\n\tsource pve3\n\n");
    bed.on("pve3", "pvesr run --id 100-0").succeeds();
}

#[test]
fn ha_recovers_onto_the_replica_and_the_job_then_overwrites_the_old_source() {
    let bed = replicated();
    bed.ok("ha-manager add vm:100");
    eventually("it runs", || bed.guest_state("pve1", 100) == "running");
    write(&bed, "pve1", b"never");
    bed.fault("ha-manager recovering");
    bed.fault("node-down --node pve1");
    eventually("it runs on pve2", || bed.guest_state("pve2", 100) == "running");
    assert_eq!(&read(&bed, "pve2"), b"first");

    bed.start("pve1");
    bed.on("pve2", "pvesr run --id 100-0").fails_with("unable to sync to local node");
    bed.on("pve2", "pvesr run").succeeds();
    assert_eq!(jobs(&bed), "local: 100-0\n\ttarget pve1\n\tsource pve2\n\n");
    assert_eq!(&read(&bed, "pve1"), b"first");
}

#[test]
fn a_rollback_leaves_the_job_its_snapshot_to_go_on_from() {
    let bed = replicated();
    bed.ok("qm snapshot 100 one");
    bed.ok("pvesr run --id 100-0");
    assert!(bed.ok("qm rollback 100 one").contains("removing replication snapshot"));
    bed.run("qm delsnapshot 100 one").fails_with("needed by replication job '100-0'");
    assert!(bed.ok("pvesr run --id 100-0 --verbose").contains("(one => __replicate_"));
    bed.ok("qm delsnapshot 100 one");
}

#[test]
fn a_linked_clone_needs_its_template_on_the_target() {
    let bed = Bed::up("--nodes 2");
    bed.template("local-zfs", "");
    bed.ok("qm clone 9000 100");
    bed.ok("pvesr create-local-job 100-0 pve2");
    bed.run("pvesr run --id 100-0 --verbose").fails_with("local origin for clone");
    bed.ok("pvesr create-local-job 9000-0 pve2");
    bed.ok("pvesr run --id 9000-0");
    bed.ok("pvesr run --id 100-0");
    bed.assert_holds_image("pve2", "local-zfs:base-9000-disk-0/vm-100-disk-0");
}
