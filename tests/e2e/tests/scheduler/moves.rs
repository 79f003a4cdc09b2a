//! A VM is its cluster, VMID and marker, not its node.

use std::fs;

use drover_e2e::Bed;

use crate::{fleet, named, template};

const ONE: &str = "a: {vmid: 200, nodes: [pve1]}";

fn seen(bed: &Bed, node: &str, phase: &str) {
    bed.await_vm("a-1", |vm| vm.node == node && vm.phase == phase);
}

#[test]
fn a_vm_migrated_by_hand_is_followed_and_is_no_drift() {
    let bed = Bed::up(&["--no-agent", "pve3"]);
    template(&bed, 900, "local-lvm");
    bed.apply(&fleet(ONE), &[]).ok();
    for (from, to, phase) in
        [("pve1", "pve2", "Ready"), ("pve2", "pve3", "Unknown"), ("pve3", "pve2", "Ready")]
    {
        bed.qm(from, &["migrate", "200", to, "--online", "--with-local-disks"]).ok();
        seen(&bed, to, phase);
        bed.plan(&fleet(ONE), &["--check"]).ok();
    }
    bed.drover(&["explain", "lab/a-1"]).ok().says("moved from pve1 to pve2");
    assert_eq!(bed.tasks("qmclone").len(), 1);
    bed.drover(&["destroy", "lab", "--yes"]).ok();
    assert_eq!(Vec::from_iter(bed.guests().into_keys()), [900]);
}

#[test]
fn a_vm_recovered_from_a_dead_node_is_found_on_its_new_one() {
    let bed = Bed::up(&["--nodes", "2"]);
    template(&bed, 900, "nfs");
    bed.apply(&fleet(ONE), &[]).ok();
    bed.fault(&["power-cut", "--node", "pve1"]);
    seen(&bed, "pve1", "Unknown");
    fs::rename(bed.config_path("pve1", 200), bed.config_path("pve2", 200)).unwrap();
    seen(&bed, "pve2", "Stopped");
    bed.qm("pve2", &["start", "200"]).ok();
    seen(&bed, "pve2", "Ready");

    // The old node comes back with its old orders.
    bed.sandbox("start", &["pve1"]).ok();
    bed.await_agents();
    let vms = bed.apply(&fleet(&format!("{ONE}\n  b: {{nodes: [pve1]}}")), &[]).ok().vms();
    assert_eq!((named(&vms, "a-1").node.as_str(), bed.tasks("qmclone").len()), ("pve2", 2));
}

#[test]
fn a_silent_node_s_vms_are_unknown_and_nothing_is_rebuilt() {
    let bed = Bed::up(&["--nodes", "2"]);
    template(&bed, 900, "nfs");
    let vms = bed.apply(&fleet("a: {count: 2}"), &[]).ok().vms();
    let far = vms.iter().find(|vm| vm.node == "pve2").unwrap();
    let process = bed.process_of(far.vmid);
    bed.sandbox("kill", &["pve2"]).ok();
    bed.await_vm(&far.name, |vm| vm.phase == "Unknown");
    bed.drover(&["status"]).says("the agent on pve2 is not connected");
    bed.plan(&fleet("a: {count: 2}"), &["--check"]).ok().says("pve2");

    bed.apply(&fleet("a: {count: 3}"), &["--detach"]).ok();
    assert_eq!(bed.await_vm("a-3", |vm| vm.phase == "Ready").node, "pve1");
    bed.sandbox("start", &["pve2"]).ok();
    bed.await_vm(&far.name, |vm| vm.phase == "Ready");
    assert_eq!((bed.process_of(far.vmid), bed.tasks("qmclone").len()), (process, 3));
}
