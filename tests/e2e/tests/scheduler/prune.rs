//! `image list` and `image prune`.

use drover_e2e::Bed;
use serde_json::Value;

use crate::{fleet, template};

fn entries(bed: &Bed) -> Vec<Value> {
    bed.drover(&["image", "list", "--json"]).ok().json()["images"].as_array().unwrap().clone()
}

/// What is left, as `KIND STORAGE`.
pub fn prune(bed: &Bed) -> Vec<String> {
    bed.drover(&["image", "prune", "--yes"]).ok();
    let label = |it: &Value| {
        format!("{} {}", it["kind"].as_str().unwrap(), it["storage"].as_str().unwrap_or("-"))
    };
    let mut left = Vec::from_iter(entries(bed).iter().map(label));
    left.sort();
    left
}

#[test]
fn only_what_no_linked_clone_needs_is_pruned() {
    let bed = Bed::up(&["--nodes", "2"]);
    template(&bed, 900, "local-lvm");
    bed.image("os.qcow2", 4);
    let file = fleet(
        "thin: {image: ./os.qcow2, storage: local-lvm, nodes: [pve1]}
  zfs: {image: ./os.qcow2, storage: local-zfs, clone: linked, nodes: [pve1]}
  full: {image: ./os.qcow2, storage: thick, nodes: [pve1]}
  far: {nodes: [pve2]}",
    );
    bed.apply(&file, &[]).ok();
    bed.drover(&["image", "list"]).ok().says("lab/thin-1").says("lab/far-1").says("template 900");
    let guests = bed.guests();
    bed.drover(&["image", "prune", "--dry-run"]).ok().says("thick");
    assert_eq!(bed.guests(), guests);
    let needed = ["base local-lvm", "base local-zfs", "replica local-lvm", "stored -"];
    assert_eq!(prune(&bed), needed);
    bed.plan(&file, &["--check"]).ok();

    let mut by_hand = Vec::new();
    for (vmid, entry) in (500..).zip(entries(&bed).iter().filter(|it| it["kind"] != "stored")) {
        let (node, vmid) = (entry["node"].as_str().unwrap().to_owned(), format!("{vmid}"));
        bed.qm(&node, &["clone", &entry["vmid"].to_string(), &vmid]).ok();
        by_hand.push((node, vmid));
    }
    bed.drover(&["destroy", "lab", "--yes"]).ok();
    assert_eq!(prune(&bed), needed);

    for (node, vmid) in by_hand {
        bed.qm(&node, &["destroy", &vmid]).ok();
    }
    assert_eq!(prune(&bed), [""; 0]);
    assert_eq!(Vec::from_iter(bed.guests().into_keys()), [900]);
    assert_eq!(bed.leftovers(), [""; 0]);
    assert_eq!(bed.apply(&file, &[]).ok().vms().len(), 4);
}

#[test]
fn nothing_is_pruned_on_a_silent_node_and_a_base_deleted_by_hand_is_made_again() {
    let bed = Bed::up(&["--nodes", "0"]);
    bed.image("os.qcow2", 4);
    let file = |count| fleet(&format!("a: {{image: ./os.qcow2, storage: thick, count: {count}}}"));
    bed.apply(&file(1), &[]).ok();
    bed.sandbox("kill", &["pve1"]).ok();
    bed.await_vm("a-1", |vm| vm.phase == "Unknown");
    assert_eq!(prune(&bed), ["base thick", "stored -"]);
    bed.qm("pve1", &["destroy", "90000"]).ok();
    bed.sandbox("start", &["pve1"]).ok();
    bed.await_vm("a-1", |vm| vm.phase == "Ready");
    assert_eq!(bed.apply(&file(2), &[]).ok().vms().len(), 2);
    assert_eq!(prune(&bed), [""; 0]);
}
