//! A message names the true cause, and one VM's trouble does not stop the rest.

use drover_e2e::{Bed, eventually};

use crate::from_image;
use crate::scene::*;

#[test]
fn a_failed_import_is_not_blamed_on_its_rollback_nor_called_cancelled() {
    let bed = Bed::up(&["--nodes", "1"]);
    let file = from_image(&bed, "web: { storage: local-lvm }");
    bed.fault(&["fail", "create", "qemu-img: Input/output error", "--at", "copying"]);
    assert_failed(&bed.apply(&file, &[]).exits(1).vms()[0], "TaskFailed", "Input/output error");
    let plan = bed.plan(&file, &[]).says("Input/output error");
    assert!(!plan.stdout.contains("cancelled"), "{}", plan.stdout);
}

#[test]
fn a_storage_that_hangs_is_not_called_inactive() {
    let bed = one_node(&["storage_timeout = \"1s\""]);
    add_hung_storage(&bed);
    let doctor = drover(&bed, "doctor").says("did not answer in 1 s");
    assert!(!doctor.stdout.contains("not active"), "{}", doctor.stdout);
}

/// pvestatd has never reported it.
fn add_hung_storage(bed: &Bed) {
    let switch = bed.dir().join("faults/nodes/pve1/storage-slow");
    std::os::unix::fs::symlink("hung", switch).unwrap();
    let file = bed.on("pve1", "etc/pve/storage.cfg");
    let text = std::fs::read_to_string(&file).unwrap();
    std::fs::write(file, text + "\ndir: slow\n\tpath /mnt/slow\n\tcontent iso\n").unwrap();
}

#[test]
fn a_vm_that_is_built_again_is_not_taken_for_a_new_count() {
    let bed = one_node(&[]);
    bed.apply(&fleet("count: 3"), &[]).ok();
    drover(&bed, "destroy f/web-2 --yes").ok();
    let plan = bed.plan(&fleet("count: 4"), &[]).json();
    assert_eq!(plan["actions"][0]["why"], "the file has it, and it is gone");
    drover(&bed, "destroy f/web-3 --yes").ok();
    let plan = bed.plan(&fleet("count: 3"), &[]).json();
    assert_eq!(plan["actions"][1]["why"], "count is 3, and the group has 1");
}

#[test]
fn a_destroy_on_a_silent_node_does_not_hold_up_the_rest_of_the_fleet() {
    let bed = cluster("2");
    let vms = bed.apply(&fleet("count: 2"), &[]).ok().vms();
    let far = vms.iter().find(|vm| vm.node == "pve2").unwrap();
    bed.sandbox("kill", &["pve2"]).ok();
    bed.await_vm(&far.name, |vm| vm.phase == "Unknown");
    drover(&bed, &format!("destroy f/{} --yes --detach", far.name)).ok();
    // The deletion holds the fleet for as long as the node may only be restarting.
    eventually("the third VM", || {
        let apply = bed.apply(&fleet("count: 3"), &["--detach"]);
        (apply.code == Some(0)).then(|| apply.says("left out until pve2 is back"))
    });
    bed.await_vm("web-3", |vm| vm.phase == "Ready");
}
