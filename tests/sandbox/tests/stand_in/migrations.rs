//! Live migration, and what each way of cutting it short leaves on both nodes.

use std::fs;
use std::io::Read;
use std::net::TcpStream;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::bed::{Bed, eventually, finish, is_alive, signal};

const MIGRATE: &str = "qm migrate 100 pve2 --online 1 --with-local-disks 1";

/// VM 100 runs on pve1, with a disk that holds data and a cloud-init drive.
fn running(flags: &str, options: &str) -> Bed {
    let bed = Bed::up(&format!("--nodes 2 {flags}"));
    let disks =
        format!("--scsi0 local-lvm:0,import-from={} --ide2 local-lvm:cloudinit", bed.image());
    bed.ok(&format!("qm create 100 {disks} {options} --start"));
    bed
}

/// Per node: its guest's state, whether it has the config and with a lock, and its volume count.
fn leftovers(bed: &Bed) -> [String; 2] {
    ["pve1", "pve2"].map(|node| {
        let config = match bed.read(&format!("{node}/etc/pve/qemu-server/100.conf")) {
            text if text.is_empty() => "-",
            text if text.contains("lock: migrate") => "locked",
            _ => "config",
        };
        format!("{} {config} {}", bed.guest_state(node, 100), bed.volumes(node, "local-lvm").len())
    })
}

#[test]
fn a_guest_migrates_without_a_boot_or_a_refused_connection() {
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let address = format!("127.{}.{b}.{c}", a | 192);
    let bed = Bed::up("--nodes 2 --pve 9");
    fs::write(bed.path("pve1/var/lib/vz/snippets/v.yaml"), "packages: [qemu-guest-agent]\n")
        .unwrap();
    bed.ok(&format!(
        "qm create 100 --scsi0 local-lvm:0,import-from={} --ide2 local:cloudinit --agent 1 --start \
         --net0 virtio,bridge=vmbr0 --ipconfig0 ip={address}/8 --cicustom vendor=local:snippets/v.yaml",
        bed.image()
    ));
    let connect = || TcpStream::connect((address.as_str(), 2222));
    eventually("the port is open", || connect().is_ok());
    let old = bed.read("pve1/var/run/qemu-server/100.pid");

    bed.fault("pause migrate moved");
    let migration = bed.spawn(&format!("{MIGRATE} --targetstorage local-lvm:local-zfs"));
    bed.paused("migrate moved");
    assert_eq!(bed.on("pve2", "qm status 100").succeeds(), "status: paused\n");
    let waiting = connect().unwrap();
    bed.fault("resume migrate moved");
    let mut greeting = String::new();
    (&waiting).read_to_string(&mut greeting).unwrap();
    assert!(greeting.starts_with("SSH-2.0"));

    let log = finish(migration).succeeds();
    for line in [
        "volume 'local-lvm:vm-100-disk-0' is 'local-zfs:vm-100-disk-0' on the target\n",
        "\nmirror-scsi0: transferred 1.0 GiB of 1.0 GiB (100.00%) in ",
        "migration active, transferred 256.0 MiB of 512.0 MiB VM-state",
    ] {
        assert!(log.contains(line), "no `{line}` in\n{log}");
    }
    assert_eq!(leftovers(&bed), ["stopped - 0", "running config 0"]);
    assert!(!is_alive(old.trim()) && connect().is_ok());
    bed.on("pve2", "qm guest cmd 100 ping").succeeds();
    bed.assert_holds_image("pve2", "local-zfs:vm-100-disk-0");
    assert_eq!(bed.read("logs/guests.log"), "boot 100 pve1\nresume 100 pve2\n");

    // Only a cold start reads the snippet, which stayed behind.
    bed.on("pve2", "qm reboot 100").fails_with("volume 'local:snippets/v.yaml' does not exist");
}

#[test]
fn a_refused_migration_leaves_the_vm_running_and_unlocked() {
    let bed = Bed::up("--nodes 2");
    bed.template("local", "");
    fs::write(bed.path("pve1/var/lib/vz/template/iso/a.iso"), "iso").unwrap();
    let mappings = "gpu\n\tmap node=pve1,path=0000:01:00\n\tmap node=pve2,path=0000:01:00\n";
    fs::write(bed.path("pve1/etc/pve/mapping/pci.cfg"), mappings).unwrap();
    let local = "--with-local-disks";
    let cases = [
        ("create ID --scsi0 local-lvm:1", "", "without with-local-disks option"),
        ("create ID --hostpci0 0000:01:00", "", "uses local devices: hostpci0"),
        ("create ID --hostpci0 mapping=gpu", "", "following mapped devices: hostpci0:gpu"),
        ("create ID --ide2 local:iso/a.iso,media=cdrom", local, "local cdrom image"),
        ("clone 9000 ID", local, "as it's a clone of 'base-9000-disk-0.raw'"),
        ("create ID --ide2 local:cloudinit", "--targetstorage thick", "unsupported format 'qcow2'"),
        ("create ID", "--targetstorage local:nfs,local:thick", "duplicate mapping for source"),
    ];
    for (vmid, (make, options, refusal)) in (100..).zip(cases) {
        bed.ok(&format!("qm {}", make.replace("ID", &vmid.to_string())));
        bed.ok(&format!("qm start {vmid}"));
        bed.run(&format!("qm migrate {vmid} pve2 --online {options}")).fails_with(refusal);
        assert_eq!(bed.ok(&format!("qm status {vmid}")), "status: running\n");
        assert!(!bed.config(vmid).contains("lock:"));
    }
}

#[test]
fn a_target_that_cannot_start_the_guest_keeps_the_disks_it_made() {
    let bed = running("--node pve2:bridges=vmbr0", "--net0 virtio,bridge=vmbr1");
    bed.run(MIGRATE).fails_with("[pve2] bridge 'vmbr1' does not exist");
    assert_eq!(leftovers(&bed), ["running config 2", "stopped - 1"]);
}

#[test]
fn sigterm_undoes_a_migration_or_else_leaves_its_guest_paused() {
    let bed = running("", "");
    for point in ["stub", "started", "memory", "switched", "rewritten"] {
        bed.fault(&format!("pause migrate {point}"));
        let migration = bed.spawn(MIGRATE);
        signal(&bed.paused(&format!("migrate {point}"))["qm"], SIGTERM);
        let ran = finish(migration);
        if point == "rewritten" {
            ran.fails_with("received interrupt - delayed");
            assert_eq!(leftovers(&bed), ["stopped - 0", "paused config 2"]);
        } else {
            ran.fails_with(if point == "stub" {
                "migration aborted"
            } else {
                "migration problems"
            });
            assert_eq!(leftovers(&bed), ["running config 2", "stopped - 0"], "{point}");
        }
    }
}

fn killed_at(point: &str) -> Bed {
    let bed = running("", "");
    bed.fault(&format!("pause migrate {point}"));
    let migration = bed.spawn(MIGRATE);
    signal(&bed.paused(&format!("migrate {point}"))["worker"], SIGKILL);
    assert!(!finish(migration).ok);
    bed
}

#[test]
fn a_killed_worker_leaves_the_lock_and_every_volume() {
    for (point, expected) in [
        ("memory", ["running locked 2", "stopped - 2"]),
        ("switched", ["postmigrate locked 2", "paused - 2"]),
        ("resumed", ["postmigrate - 2", "running locked 2"]),
        ("freed", ["stopped - 0", "running locked 2"]),
    ] {
        let bed = killed_at(point);
        eventually(&format!("{point} leaves {expected:?}"), || leftovers(&bed) == expected);
    }
}

#[test]
fn the_leftovers_of_an_early_kill_are_cleared_on_both_nodes() {
    let bed = killed_at("started");
    assert_eq!(leftovers(&bed), ["running locked 2", "inmigrate - 2"]);
    bed.run(MIGRATE).fails_with("VM is locked (migrate)");
    bed.ok("qm unlock 100");
    let there = |line: &str| bed.on("pve2", line);
    assert!(format!("{:?}", there("pvesm free local-lvm:vm-100-disk-0")).contains("in use"));
    there("qm stop 100 --skiplock 1").fails_with("unable to find configuration file");
    there("qm stop 100 --migratedfrom pve2").fails_with("for VM 100 on node 'pve2'");
    there("qm stop 100 --skiplock 1 --migratedfrom pve1").succeeds();
    there("pvesm free local-lvm:vm-100-cloudinit").succeeds();

    bed.ok(MIGRATE);
    assert!(
        there("qm config 100").succeeds().contains("scsi0: local-lvm:vm-100-disk-1,format=raw")
    );
    assert_eq!(leftovers(&bed), ["stopped - 0", "running config 3"]);
}

#[test]
fn the_leftovers_of_a_late_kill_are_cleared_on_both_nodes() {
    let bed = killed_at("moved");
    assert_eq!(leftovers(&bed), ["postmigrate - 2", "paused locked 2"]);
    bed.on("pve2", "qm resume 100").fails_with("VM is locked (migrate)");
    bed.on("pve2", "qm unlock 100").succeeds();
    bed.on("pve2", "qm resume 100").succeeds();
    bed.ok("qm stop 100 --skiplock 1 --migratedfrom pve2");
    assert_eq!(leftovers(&bed), ["stopped - 2", "running config 2"]);
}

#[test]
fn a_node_that_dies_during_a_migration_leaves_the_target_s_volumes() {
    for (dead, expected) in [
        ("pve2", ["running config 2", "stopped - 2"]),
        ("pve1", ["stopped locked 2", "inmigrate - 2"]),
    ] {
        let bed = Bed::up("--nodes 3");
        bed.ok("qm create 100 --scsi0 local-lvm:1 --ide2 local-lvm:cloudinit --start");
        bed.fault("pause migrate memory");
        let migration = bed.spawn(MIGRATE);
        bed.paused("migrate memory");
        bed.fault(&format!("node-down --node {dead}"));
        bed.fault("resume migrate memory");
        assert!(!finish(migration).ok);
        bed.start(dead);
        assert_eq!(leftovers(&bed), expected);
    }
}

#[test]
fn a_mirror_left_by_a_killed_worker_fails_one_retry_on_ve_8_and_all_on_ve_9() {
    for (pve, failures, complaint) in [(8, 1, "mirroring error"), (9, 2, "Duplicate nodes")] {
        let bed = Bed::up(&format!("--nodes 2 --pve {pve}"));
        bed.ok("qm create 100 --scsi0 local-lvm:1 --start");
        bed.fault("pause migrate memory");
        let migration = bed.spawn(MIGRATE);
        signal(&bed.paused("migrate memory")["worker"], SIGKILL);
        finish(migration);
        eventually("the target's guest exits", || bed.guest_state("pve2", 100) == "stopped");
        bed.ok("qm unlock 100");
        (0..failures).for_each(|_| bed.run(MIGRATE).fails_with(complaint));
        if pve == 9 {
            bed.ok("qm reboot 100");
        }
        bed.ok(MIGRATE);
    }
}
