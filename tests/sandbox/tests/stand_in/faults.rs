//! Injected faults, and what a killed command leaves.

use std::fs;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::bed::{Bed, eventually, finish, is_alive, signal};

/// The modes of the flocks that a process holds.
fn flocks(pid: &str) -> Vec<String> {
    let locks = fs::read_to_string("/proc/locks").unwrap();
    let rows = locks.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let mut modes: Vec<String> =
        rows.filter(|row| row[1] == "FLOCK" && row[4] == pid).map(|row| row[3].into()).collect();
    modes.sort();
    modes
}

#[test]
fn a_kill_at_each_point_leaves_what_proxmox_leaves() {
    let bed = Bed::up("--nodes 1");
    bed.template("local-lvm", "");
    let import = format!("--scsi0 local-lvm:0,import-from={}", bed.image());
    bed.ok("qm clone 9000 104");
    bed.ok("qm clone 9000 105");
    for (vmid, command, place, left, volumes) in [
        (100, format!("create 100 {import}"), "create stub", "lock: create\n", 0),
        (101, format!("create 101 {import}"), "create allocated", "lock: create\n", 1),
        (102, "clone 9000 102".into(), "clone stub", "# qmclone temporary file\nlock: clone\n", 0),
        (
            103,
            "clone 9000 103 --full".into(),
            "clone copying",
            "ide2: local-lvm:vm-103-cloudinit,media=cdrom,size=4M\nlock: clone\n",
            2,
        ),
        (104, "destroy 104".into(), "destroy freed", "scsi0: local-lvm:vm-104-disk-0", 0),
        (105, "destroy 105".into(), "destroy emptied", "lock: destroyed\n", 0),
    ] {
        let count = || bed.volumes("pve1", &format!("local-lvm --vmid {vmid}")).len();
        bed.fault(&format!("pause {place}"));
        let qm = bed.spawn(&format!("qm {command}"));
        bed.paused(place);
        bed.fault("power-cut --node pve1");
        assert!(!finish(qm).ok);
        assert!(bed.config(vmid).contains(left), "{place}: {}", bed.config(vmid));
        assert_eq!(count(), volumes, "{place}");
        bed.ok(&format!("qm destroy {vmid} --skiplock --purge --destroy-unreferenced-disks"));
        assert_eq!((bed.config(vmid), count()), (String::new(), 0), "{place}");
    }
}

#[test]
fn sigterm_rolls_a_copy_back() {
    let bed = Bed::up("--nodes 1");
    bed.fault("pause create copying");
    let qm = bed.spawn(&format!("qm create 100 --scsi0 local-zfs:0,import-from={}", bed.image()));
    let pids = bed.paused("create copying");
    signal(&pids["qm"], SIGTERM);
    finish(qm).fails_with("received interrupt");
    assert!(
        !is_alive(&pids["pid"])
            && bed.config(100).is_empty()
            && bed.volumes("pve1", "local-zfs").is_empty()
    );
}

#[test]
fn the_copy_outlives_a_killed_worker_and_holds_no_lock() {
    let bed = Bed::up("--nodes 1");
    bed.template("local-lvm", "");
    bed.fault("pause clone copying");
    let qm = bed.spawn("qm clone 9000 100 --full");
    let pids = bed.paused("clone copying");
    eventually("the worker holds both locks", || {
        flocks(&pids["worker"].to_string()) == ["READ", "WRITE"]
    });
    signal(&pids["qm"], SIGKILL);
    signal(&pids["worker"], SIGKILL);
    finish(qm);
    bed.ok("qm unlock 100");
    assert!(is_alive(&pids["pid"]));
    bed.fault("resume clone copying");
    eventually("the copy ends", || !is_alive(&pids["pid"]));
    bed.assert_holds_image("pve1", "local-lvm:vm-100-disk-0");
}

#[test]
fn a_copy_at_rate_zero_does_no_io_until_the_rate_rises() {
    let bed = Bed::up("--nodes 1");
    bed.fault("pause create copying");
    let mut qm =
        bed.spawn(&format!("qm create 100 --scsi0 local-lvm:0,import-from={}", bed.image()));
    let pids = bed.paused("create copying");
    bed.fault("copy-rate 0");
    bed.fault("resume create copying");
    let io = || {
        ["qm", "worker", "pid"]
            .map(|who| fs::read_to_string(format!("/proc/{}/io", pids[who])).unwrap())
    };
    eventually("all is still", || {
        let before = io();
        std::thread::sleep(std::time::Duration::from_millis(300));
        before == io()
    });
    assert!(qm.try_wait().unwrap().is_none());
    bed.fault("copy-rate unlimited");
    finish(qm).succeeds();
    bed.assert_holds_image("pve1", "local-lvm:vm-100-disk-0");
}

#[test]
fn held_locks_time_out_until_released() {
    let bed = Bed::up("--nodes 2 --lock-timeout 100ms");
    bed.ok("qm create 100");
    for (lock, message) in [
        ("vm 100", "can't lock file '/var/lock/qemu-server/lock-100.conf' - got timeout"),
        (
            "storage thick",
            "can't lock file '/var/lock/pve-manager/pve-storage-thick' - got timeout",
        ),
        ("storage nfs", "cfs-lock 'storage-nfs' error: got lock request timeout"),
    ] {
        let holder = bed.fault(&format!("hold {lock}"));
        assert!(is_alive(holder.trim()));
        bed.run("qm set 100 --scsi0 thick:1 --scsi1 nfs:1").fails_with(message);
        bed.fault(&format!("release {lock}"));
    }
    bed.fault("hold vm 100 --for 200ms");
    eventually("the lock is free", || bed.run("qm set 100 --scsi0 thick:1 --scsi1 nfs:1").ok);
}

#[test]
fn without_quorum_nothing_is_written_but_destroy_frees_disks() {
    let bed = Bed::up("--nodes 2");
    bed.ok("qm create 100 --scsi0 local-lvm:1");
    let before = bed.config(100);
    bed.fault("quorum lost --node pve1");
    assert_eq!(bed.json("pve1/etc/pve/.members")["cluster"]["quorate"], 0);
    assert_eq!(bed.json("pve2/etc/pve/.members")["nodelist"]["pve1"]["online"], 0);
    bed.run("qm create 101").fails_with("cluster not ready - no quorum?");
    bed.run("qm set 100 --cores 2").fails_with("Permission denied");
    bed.run("qm destroy 100").fails_with("Permission denied");
    assert_eq!((bed.config(100), bed.volumes("pve1", "local-lvm").len()), (before, 0));
    bed.fault("quorum back");
    bed.ok("qm create 101");
}

#[test]
fn a_storage_can_be_offline_full_or_hung() {
    let bed = Bed::up("--nodes 1 --pve 9");
    bed.ok("qm create 100 --scsi0 nfs:1");
    bed.fault("storage nfs full");
    bed.run("qm create 101 --scsi0 nfs:1").fails_with("No space left on device");
    bed.fault("storage nfs offline");
    bed.run("pvesm list nfs").fails_with("storage 'nfs' is not online");
    assert!(bed.ok("pvesm status --storage nfs").contains("inactive"));
    assert!(
        bed.ok("qm destroy 100")
            .contains("WARN: Could not remove disk 'nfs:100/vm-100-disk-0.raw'")
    );

    bed.fault("storage nfs hung");
    let mut listing = bed.spawn("pvesm list nfs");
    bed.ok("qm create 101 --scsi0 local:1");
    assert!(listing.try_wait().unwrap().is_none());
    bed.fault("clear");
    assert!(finish(listing).succeeds().contains("vm-100-disk-0.raw"));
}

#[test]
fn injected_endings_keep_each_verb_s_exit_status() {
    let bed = Bed::up("--nodes 1");
    let last_task = || bed.read("pve1/var/log/pve/tasks/index").lines().last().unwrap().to_owned();
    bed.fault("fail create 'out of luck' --count 2");
    for _ in 0..2 {
        bed.run("qm create 100 --scsi0 local:1")
            .fails_with("unable to create VM 100 - out of luck");
    }
    bed.ok("qm create 100 --scsi0 local:1");
    bed.fault("fail resize 'no way'");
    bed.ok("qm disk resize 100 scsi0 2G");
    assert!(last_task().ends_with(" no way") && bed.config(100).contains("size=1G"));
    bed.fault("warn start 'mind the gap'");
    assert_eq!(bed.ok("qm start 100"), "WARN: mind the gap\n");
    assert!(last_task().ends_with(" WARNINGS: 1"));
}
