//! Nodes that die or are cut off, and the VMs taken from them.

use std::fs;

use crate::bed::{Bed, eventually};

/// The `online` of each node, then `quorate`, as `viewer` has them.
fn members(bed: &Bed, viewer: &str) -> String {
    let members = bed.json(&format!("{viewer}/etc/pve/.members"));
    let online =
        members["nodelist"].as_object().unwrap().values().map(|it| it["online"].to_string());
    format!("{} {}", online.collect::<String>(), members["cluster"]["quorate"])
}

/// Moves a config from pve3 to pve1.
fn take(bed: &Bed, vmid: u32) {
    let file = |node: &str| bed.path(&format!("pve1/etc/pve/nodes/{node}/qemu-server/{vmid}.conf"));
    fs::rename(file("pve3"), file("pve1")).unwrap();
    let holder = || bed.json("pve2/etc/pve/.vmlist")["ids"][vmid.to_string()]["node"].clone();
    eventually("the VM is listed on pve1", || holder() == "pve1");
}

#[test]
fn a_dead_node_is_offline_and_boots_the_onboot_vms_it_still_has() {
    let bed = Bed::up("");
    for line in ["100 --onboot 1", "101 --onboot 1", "102"] {
        bed.on("pve3", &format!("qm create {line} --start")).succeeds();
    }
    bed.fault("node-down --node pve3");
    assert_eq!(members(&bed, "pve1"), "110 1");
    bed.on("pve3", "qm list").fails_with("pve3 is down");
    take(&bed, 101);
    bed.run("qm migrate 101 pve3").fails_with("Can't connect to destination address");

    bed.fault("node-down --node pve2");
    assert_eq!(members(&bed, "pve1"), "100 0");
    bed.run("qm start 101").fails_with("no quorum");
    bed.start("pve3");
    assert_eq!(members(&bed, "pve1"), "101 1");
    let states = [100, 101, 102].map(|vmid| bed.guest_state("pve3", vmid));
    assert_eq!(states, ["running", "stopped", "stopped"]);
}

#[test]
fn onboot_waits_for_quorum() {
    let bed = Bed::up("--nodes 2");
    bed.ok("qm create 100 --onboot 1");
    bed.fault("node-down");
    bed.start("pve1");
    assert_eq!(bed.guest_state("pve1", 100), "stopped");
    bed.start("pve2");
    assert_eq!(bed.guest_state("pve1", 100), "running");
}

#[test]
fn an_isolated_node_runs_a_guest_whose_config_has_left() {
    let bed = Bed::up("");
    bed.on("pve3", "qm create 100 --scsi0 nfs:1 --start").succeeds();
    bed.fault("isolate --node pve3");
    assert_eq!([members(&bed, "pve1"), members(&bed, "pve3")], ["110 1", "001 0"]);
    take(&bed, 100);
    bed.ok("qm start 100");
    bed.fault("rejoin --node pve3");
    assert_eq!(members(&bed, "pve3"), "111 1");
    assert_eq!(["pve1", "pve3"].map(|node| bed.guest_state(node, 100)), ["running"; 2]);
    assert_eq!(bed.on("pve3", "qm list").succeeds(), "");
    bed.on("pve3", "qm stop 100 --skiplock 1 --migratedfrom pve1").succeeds();
    assert_eq!(["pve1", "pve3"].map(|node| bed.guest_state(node, 100)), ["running", "stopped"]);
}

#[test]
fn a_taken_vm_lacks_its_local_volumes_and_gets_a_new_cloud_init_one() {
    let bed = Bed::up("");
    let disks =
        "--scsi0 nfs:1 --scsi1 local-lvm:1 --scsi2 local-zfs:1 --scsi3 thick:1 --scsi4 local:1";
    bed.on("pve3", &format!("qm create 100 {disks} --ide2 local-lvm:cloudinit")).succeeds();
    bed.fault("node-down --node pve3");
    take(&bed, 100);
    bed.run("qm start 100").fails_with("no such logical volume pve/vm-100-disk-0");
    assert_eq!(bed.volumes("pve1", "local-lvm"), ["local-lvm:vm-100-cloudinit"]);

    bed.ok("qm set 100 --delete scsi1,scsi2,scsi4 --force 1");
    bed.ok("qm set 100 --delete scsi3");
    bed.run("qm set 100 --delete unused0").fails_with("Failed to find logical volume");
    bed.ok("qm start 100");
    bed.ok("qm stop 100");
    assert!(bed.ok("qm destroy 100").contains("Could not remove disk 'thick:vm-100-disk-0'"));
    bed.start("pve3");
    assert_eq!(bed.volumes("pve3", "local-lvm").len(), 2);
}
