//! What a node could not read proves nothing about what is unused or free.

use std::fs;
use std::os::unix::fs::symlink;

use drover_e2e::{Bed, Ran, eventually};

use crate::lab::*;

/// The first address of its range is that of VM 500.
const ADDRESSED: &str = "version: 1\nfleet: f\nnetworks:\n  \
    lan: { bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.10-192.0.2.20 }\ngroups:\n  \
    web: { image: ./old.qcow2, storage: local-lvm, networks: [lan] }\n";
const ORPHAN: &str = "nfs:600/vm-600-disk-0.raw";

/// Two nodes, [`ORPHAN`], and on `node` someone's VM 500 with an address and a disk on shared storage.
fn with_stranger_on(node: &str) -> Bed {
    let bed = with_images(Bed::up(&["--nodes", "2"]));
    let create = ["create", "500", "--scsi0", "nfs:1", "--ipconfig0", "ip=192.0.2.10/24"];
    bed.qm(node, &create).ok();
    bed.sandbox("run", &[node, "pvesm", "alloc", "nfs", "600", "vm-600-disk-0.raw", "4M"]).ok();
    bed
}

/// Leaves `/etc/pve` an empty folder there. The node's agent stays connected.
fn stop_pmxcfs(bed: &Bed, node: &str) {
    let folder = bed.on(node, "etc/pve");
    fs::rename(&folder, bed.on(node, "etc/pve.unmounted")).unwrap();
    fs::create_dir(folder).unwrap();
}

/// The cluster goes on listing the VM, whose config no node can read.
fn hide_config(bed: &Bed, node: &str, vmid: u32) {
    let folder = bed.on("pve1", "etc/pve/nodes").canonicalize().unwrap();
    let (config, link) = (folder.join(format!("{node}/qemu-server/{vmid}.conf")), bed.path("link"));
    symlink(&config, &link).unwrap();
    fs::rename(link, config).unwrap();
}

/// One field of each of the findings of this check.
fn findings(doctor: &Ran, check: &str, field: &str) -> Vec<String> {
    let json = doctor.json();
    let found = json["findings"].as_array().unwrap().iter().filter(|it| it["check"] == check);
    found.map(|it| it[field].as_str().unwrap().to_owned()).collect()
}

fn to_free(bed: &Bed) -> Vec<String> {
    findings(&drover(bed, "doctor --json"), "orphan", "command")
}

fn planned_address(bed: &Bed) -> String {
    let json = bed.plan(ADDRESSED, &[]).ok().json();
    let create = json["actions"].as_array().unwrap().iter().find(|it| it["name"] == "web-1");
    create.unwrap()["ips"][0].as_str().unwrap().to_owned()
}

#[test]
fn the_disks_of_a_node_without_pmxcfs_are_no_orphans() {
    for node in ["pve2", "pve1"] {
        let bed = with_stranger_on(node);
        stop_pmxcfs(&bed, node);
        assert_eq!(to_free(&bed), [format!("pvesm free {ORPHAN}")], "{node}");
    }
}

#[test]
fn the_addresses_of_a_node_without_pmxcfs_are_not_handed_out() {
    for node in ["pve2", "pve1"] {
        let bed = with_stranger_on(node);
        stop_pmxcfs(&bed, node);
        assert_eq!(planned_address(&bed), "192.0.2.11", "{node}");
    }
}

#[test]
fn doctor_says_what_a_guest_that_nobody_can_describe_keeps_it_from_checking() {
    let bed = with_stranger_on("pve2");
    hide_config(&bed, "pve2", 500);
    let doctor = drover(&bed, "doctor --json");
    assert_eq!(findings(&doctor, "orphan", "command"), [""; 0]);
    let unchecked = findings(&doctor, "unseen", "message").concat();
    assert!(unchecked.contains("nfs") && unchecked.contains("guest 500 on pve2"), "{unchecked}");
}

#[test]
fn no_address_is_handed_out_while_nobody_can_describe_a_guest() {
    let bed = with_stranger_on("pve2");
    hide_config(&bed, "pve2", 500);
    bed.plan(ADDRESSED, &[]).exits(2).says("guest 500 on pve2");

    let fixed = ADDRESSED.replace("[lan]", "[lan], overrides: { web-1: { ip: 192.0.2.15 } }");
    bed.plan(&fixed, &[]).ok().says("192.0.2.15 may be taken");
    bed.plan(&fleet(""), &[]).ok();
}

#[test]
fn a_silent_cluster_holds_up_only_the_subnets_that_it_is_known_to_use() {
    let bed = with_images(Bed::up(&["--nodes", "1", "--cluster", "far:1"]));
    bed.apply(&format!("cluster: far\n{}", ADDRESSED.replace("fleet: f", "fleet: g")), &[]).ok();
    bed.sandbox("kill", &["far-pve1"]).ok();
    bed.await_vm("web-1", |vm| vm.phase == "Unknown");

    let near = format!("cluster: main\n{ADDRESSED}");
    bed.plan(&near, &[]).exits(2).says("the guests of cluster far");
    bed.plan(&near.replace("192.0.2.", "198.51.100."), &[]).ok().says("only if cluster far uses");
}

#[test]
fn a_node_without_quorum_calls_nothing_an_orphan() {
    let bed = with_stranger_on("pve2");
    fault(&bed, "quorum lost --node pve1");
    assert_eq!(findings(&drover(&bed, "doctor --json"), "orphan", "node"), ["pve2"]);
    assert_eq!(planned_address(&bed), "192.0.2.11");
    fault(&bed, "quorum lost");
    assert_eq!(to_free(&bed), [""; 0]);
}

/// On `pve1`, a base on `storage` that no VM of drover's needs. Gives its VMID.
fn with_spare_base(storage: &str) -> (Bed, String) {
    let bed = with_images(Bed::up(&["--nodes", "2"]));
    bed.apply(&fleet("nodes: [pve1]").replace("local-lvm", storage), &[]).ok();
    drover(&bed, "destroy f --yes").ok();
    let base = bed.guests().into_keys().next().unwrap();
    (bed, base.to_string())
}

#[track_caller]
fn assert_not_pruned(bed: &Bed, why: &str) {
    let pruned = drover(bed, "image prune --dry-run --json").ok().json();
    assert_eq!(pruned["images"], serde_json::json!([]));
    drover(bed, "image list --json").ok().says(why);
}

#[test]
fn a_base_is_not_pruned_while_its_clone_cannot_be_seen() {
    let (bed, base) = with_spare_base("nfs");
    qm(&bed, &format!("clone {base} 500 --target pve2"));
    stop_pmxcfs(&bed, "pve2");
    assert_not_pruned(&bed, "VM 500");
    hide_config(&bed, "pve2", 500);
    assert_not_pruned(&bed, "guest 500 on pve2, which no node could describe");
}

#[test]
fn a_base_is_not_pruned_while_its_storage_or_cluster_cannot_be_seen() {
    let (bed, _) = with_spare_base("local-zfs");
    fault(&bed, "storage local-zfs offline");
    assert_not_pruned(&bed, "local-zfs, which could not be listed");
    fault(&bed, "clear");
    fault(&bed, "quorum lost");
    assert_not_pruned(&bed, "without quorum");
    fault(&bed, "quorum back");
    eventually("the base pruned", || {
        drover(&bed, "image prune --yes");
        bed.guests().is_empty().then_some(())
    });
}

#[test]
fn the_files_under_a_live_disk_are_no_orphans() {
    let bed = one_node();
    qm(&bed, "create 500 --scsi0 nfs:1,format=qcow2");
    let disk = bed.volume_path("pve1", bed.guest(500).volume("scsi0"));
    for name in ["snap-monday-vm-500-disk-0.qcow2", "vm-500-disk-7.qcow2"] {
        fs::copy(&disk, disk.with_file_name(name)).unwrap();
    }
    // A linked clone outlives the config of its template.
    qm(&bed, "create 900 --scsi0 nfs:1,format=qcow2");
    qm(&bed, "template 900");
    qm(&bed, "clone 900 501");
    fs::remove_file(bed.config_path("pve1", 900)).unwrap();
    let list = bed.on("pve1", "etc/pve/.vmlist");
    eventually("900 gone", || (!fs::read_to_string(&list).ok()?.contains("\"900\"")).then_some(()));

    assert_eq!(to_free(&bed), ["pvesm free nfs:500/vm-500-disk-7.qcow2"]);
}

#[test]
fn an_agent_that_cannot_read_its_assignment_says_so_and_does_not_start() {
    let bed = built("");
    let (file, log) = (assignment(&bed), bed.dir().join("logs/pve1.log"));
    let connected = || drover(&bed, "nodes --json").json()["nodes"][0]["connected"] == true;
    bed.sandbox("kill", &["pve1"]).ok();
    eventually("the agent gone", || (!connected()).then_some(()));
    fs::remove_file(&file).unwrap();
    symlink(&file, &file).unwrap();

    bed.sandbox("start", &["pve1"]).ok();
    let complaint = format!("cannot read {}", file.display());
    eventually("the agent's complaint", || {
        assert!(!connected(), "it goes on as if it had no assignment");
        fs::read_to_string(&log).ok()?.contains(&complaint).then_some(())
    });

    fs::remove_file(&file).unwrap();
    revive(&bed);
    bed.apply(&fleet("tags: [a]"), &[]).ok();
}
