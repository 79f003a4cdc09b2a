//! The files of `/etc/pve`, pools and HA.

use std::fs;

use crate::bed::{Bed, eventually};

#[test]
fn the_vm_list_follows_qm_at_once_and_hand_changes_soon() {
    let bed = Bed::up("--nodes 2");
    let holder = |vmid: &str| bed.json("pve2/etc/pve/.vmlist")["ids"][vmid]["node"].clone();
    bed.ok("qm create 100");
    assert_eq!(holder("100"), "pve1");
    assert_eq!(
        bed.json("pve2/etc/pve/.version")["vmlist"],
        bed.json("pve1/etc/pve/.vmlist")["version"]
    );
    bed.on("pve2", "qm create 100").fails_with("VM 100 already exists on node 'pve1'");

    let moved = bed.path("pve2/etc/pve/qemu-server/100.conf");
    fs::rename(bed.path("pve1/etc/pve/qemu-server/100.conf"), &moved).unwrap();
    eventually("the VM is listed on pve2", || holder("100") == "pve2");
    fs::remove_file(moved).unwrap();
    eventually("the VM is not listed", || holder("100").is_null());
    fs::write(bed.path("pve2/etc/pve/lxc/101.conf"), "memory: 512\n").unwrap();
    eventually("the container is listed", || holder("101") == "pve2");
    bed.run("qm create 101").fails_with("CT 101 already exists on node 'pve2'");
}

#[test]
fn a_copied_config_can_be_cloned_at_once() {
    let bed = Bed::up("--nodes 1");
    let config = "sata0: local-lvm:base-900-disk-0,size=500G\ntemplate: 1\n";
    fs::write(bed.path("pve1/etc/pve/qemu-server/900.conf"), config).unwrap();
    bed.ok("qm clone 900 100 --full --storage local-zfs");
    assert!(bed.config(100).contains("sata0: local-zfs:vm-100-disk-0,size=500G"));
    assert_eq!(bed.config(900), config);
}

#[test]
fn capacity_is_reported_under_each_version_s_keys() {
    for (pve, node_key, storage_key) in
        [(8, "pve2-node", "pve2-storage"), (9, "pve-node-9.0", "pve-storage-9.0")]
    {
        let bed =
            Bed::up(&format!("--nodes 2 --pve {pve} --node pve2:cores=8,memory=1G,storage=100G"));
        let values = |key: String| {
            let report = bed.read("pve1/etc/pve/.rrd");
            let line = report.lines().find_map(|line| line.strip_prefix(&key)).unwrap();
            line.split(':').map(|value| value.parse().unwrap_or(0)).collect::<Vec<u64>>()
        };
        let node = values(format!("{node_key}/pve2:"));
        assert_eq!((node[4], node[7]), (8, 1 << 30));
        bed.on("pve2", "qm create 100 --scsi0 thick:10").succeeds();
        eventually("the disk counts as used", || {
            values(format!("{storage_key}/pve2/thick:"))[1..] == [100 << 30, 10 << 30]
        });
        assert!(bed.ok("pveversion").starts_with(&format!("pve-manager/{pve}.")));
    }
}

#[test]
fn clusters_have_their_own_vmids_and_members() {
    let bed = Bed::up("--nodes 1 --cluster edge:2 --cluster solo:0");
    for node in ["pve1", "edge-pve2", "solo-pve1"] {
        bed.on(node, "qm create 100").succeeds();
    }
    let members = bed.json("edge-pve2/etc/pve/.members");
    assert_eq!(
        (&members["nodename"], &members["cluster"]["name"]),
        (&"pve2".into(), &"edge".into())
    );
    assert!(bed.json("solo-pve1/etc/pve/.members").get("cluster").is_none());
}

#[test]
fn a_pool_takes_a_vm_once_and_loses_it_on_destroy() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100");
    bed.run("pvesh set /pools --poolid web --vms 100").fails_with("pool 'web' does not exist");
    bed.ok("pvesh create /pools --poolid web");
    bed.ok("pvesh set /pools --poolid web --vms 100");
    bed.run("pvesh set /pools --poolid web --vms 101,100")
        .fails_with("VM 100 is already a pool member");
    assert!(bed.read("pve1/etc/pve/user.cfg").contains("pool:web::100::\n"));
    bed.ok("qm destroy 100");
    assert!(bed.read("pve1/etc/pve/user.cfg").contains("pool:web::::\n"));
}

#[test]
fn under_ha_commands_queue_and_the_manager_acts() {
    let bed = Bed::up("--nodes 2");
    bed.ok("qm create 100 --scsi0 nfs:1");
    bed.ok("ha-manager add vm:100 --state stopped");
    let is = |node, state| bed.on(node, "qm status 100").stdout == format!("status: {state}\n");
    assert_eq!(bed.ok("qm start 100"), "Requesting HA start for VM 100\n");
    eventually("it runs", || is("pve1", "running"));
    bed.ok("qm migrate 100 pve2 --online");
    eventually("it runs on pve2", || is("pve2", "running"));
    assert_eq!(bed.on("pve2", "qm stop 100").succeeds(), "Requesting HA stop for VM 100\n");
    eventually("it is stopped", || is("pve2", "stopped"));
    bed.on("pve2", "qm destroy 100").fails_with("used in HA resources");
    bed.on("pve2", "qm destroy 100 --purge").succeeds();
    assert_eq!(bed.read("pve1/etc/pve/ha/resources.cfg"), "");
}

#[test]
fn nodes_can_have_unlike_cpus() {
    let bed = Bed::up("--node pve2:cpu=milan,cores=4 --node 'pve3:cpu=Some Chip'");
    let [usual, milan, other] =
        ["pve1", "pve2", "pve3"].map(|it| bed.read(&format!("{it}/proc/cpuinfo")));
    assert_eq!(milan.matches("model name\t: AMD EPYC").count(), 4);
    assert!(usual.contains(" avx512f ") && !milan.contains("avx512f"));
    assert!(other.contains("model name\t: Some Chip\n"));
}
