//! Several clusters under one coordinator, and clusters that are only partly enrolled.

use std::fs;

use drover_e2e::{Bed, eventually};

use crate::{HEAD, fleet, named, spread, template, template_config};

#[test]
fn clusters_with_namesake_nodes_each_have_their_own_vmids() {
    let bed = Bed::up(&["--nodes", "1", "--cluster", "edge:1", "--cluster", "solo:0"]);
    bed.image("os.qcow2", 4);
    let head = format!("{HEAD}defaults: {{image: ./os.qcow2}}\ngroups:\n");
    bed.plan(&format!("{head}  a: {{}}"), &[]).exits(2).says("edge, main");
    // A stand-alone node is a cluster of its own name.
    let groups = "  a: {cluster: main}\n  b: {cluster: edge, after: [a]}\n  c: {cluster: pve1}";
    let vms = bed.apply(&format!("{head}{groups}"), &[]).ok().vms();
    assert!(vms.iter().all(|vm| (vm.node.as_str(), vm.vmid) == ("pve1", 100)), "{vms:#?}");
    let config = |node| fs::read_to_string(bed.on(node, "etc/pve/qemu-server/100.conf")).ok();
    for (node, name) in [("pve1", "a-1"), ("edge-pve1", "b-1"), ("solo-pve1", "c-1")] {
        assert!(config(node).unwrap().contains(&format!("name: {name}\n")));
    }
    bed.drover(&["node", "cordon", "pve1"]).exits(2).says("edge/pve1");
    bed.drover(&["node", "cordon", "edge/pve1"]).ok();
    bed.drover(&["destroy", "lab/b", "--yes"]).ok();
    assert_eq!(
        ["pve1", "edge-pve1", "solo-pve1"].map(|node| config(node).is_some()),
        [true, false, true]
    );
}

#[test]
fn clusters_that_mount_one_share_leave_each_other_s_snippets_alone() {
    let bed = Bed::up(&["--nodes", "1", "--cluster", "edge:1"]);
    let [share, same] = ["pve1", "edge-pve1"].map(|node| bed.on(node, "mnt/pve/nfs/snippets"));
    fs::remove_dir(&same).unwrap();
    std::os::unix::fs::symlink(&share, same).unwrap();
    bed.image("os.qcow2", 4);
    let file = format!(
        "{HEAD}defaults: {{image: ./os.qcow2, cloud_init: {{packages: [curl]}}}}
groups: {{a: {{cluster: main}}, b: {{cluster: edge}}}}"
    );
    let vms = bed.apply(&file, &[]).ok().vms();
    let count = || fs::read_dir(&share).unwrap().count();
    assert_eq!(count(), 2);
    bed.drover(&["destroy", "lab/b", "--yes"]).ok();
    eventually("one snippet", || (count() == 1).then_some(()));
    let vmid = named(&vms, "a-1").vmid.to_string();
    bed.qm("pve1", &["stop", &vmid]).ok();
    bed.qm("pve1", &["start", &vmid]).ok();
}

#[test]
fn a_node_without_an_agent_gets_no_vms_and_keeps_its_vmids() {
    let bed = Bed::up(&["--no-agent", "pve2"]);
    template(&bed, 900, "local-lvm");
    bed.place("pve2", 100, template_config(100, "local-lvm"));
    bed.plan(&fleet("a: {template: t100}"), &[]).exits(2).says("pve2 has no connected agent");
    bed.plan(&fleet("a: {nodes: [pve2]}"), &[]).exits(2).says("agent");
    let vms = bed.apply(&fleet("a: {count: 2}"), &[]).ok().vms();
    assert_eq!(spread(&vms), [("pve1", 1), ("pve3", 1)]);
    assert_eq!(Vec::from_iter(vms.iter().map(|vm| vm.vmid)), [101, 102]);
}
