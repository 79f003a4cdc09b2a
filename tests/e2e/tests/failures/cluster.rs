//! A cluster that is not whole, or not empty.

use drover_e2e::eventually;

use crate::scene::*;

#[test]
fn without_quorum_nothing_is_begun() {
    let bed = built(&[]);
    let ours = Likeness::of(&bed, 700);
    fault(&bed, "quorum lost");
    bed.plan(&fleet("count: 2"), &[]).exits(2).says("NoQuorum");
    bed.apply(&fleet("count: 0"), &["--allow", "delete"]).exits(2).says("NoQuorum");
    drover(&bed, "destroy f --yes").exits(1).says("no quorum").says("Nothing was changed");
    drover(&bed, "doctor").exits(1).says("pvecm status");
    fault(&bed, "quorum back");
    bed.plan(&fleet("count: 1"), &["--check"]).ok();
    ours.assert_untouched(&bed);
}

#[test]
fn work_goes_on_without_a_node_whose_vms_are_unknown() {
    let bed = cluster("3");
    let vms = bed.apply(&fleet("count: 3, clone: full"), &[]).ok().vms();
    let away = vms.iter().find(|vm| vm.node == "pve3").unwrap();
    let config = bed.guest(away.vmid);
    fault(&bed, "power-cut --node pve3");
    bed.await_vm(&away.name, |vm| vm.phase == "Unknown");

    let after = bed.apply(&fleet("count: 5, clone: full"), &[]).exits(1).vms();
    for vm in &after {
        let expected = if vm.name == away.name { "Unknown" } else { "Ready" };
        assert_eq!((vm.phase.as_str(), vm.node == "pve3"), (expected, vm.name == away.name));
    }
    assert_eq!((after.len(), bed.guests().len()), (5, 6));

    bed.sandbox("start", &["pve3"]).ok();
    bed.await_vm(&away.name, |vm| vm.phase == "Stopped");
    assert_eq!(bed.guest(away.vmid), config);
}

#[test]
fn containers_count_and_templates_do_not() {
    let bed = with_template(&["--nodes", "1", "--memory", "32G"], "local-lvm:base-9000-disk-0");
    bed.place("pve1", 9001, "memory: 65536\nname: huge\ntemplate: 1\n");
    let file = fleet("memory: 16G");
    bed.plan(&file, &[]).ok();

    let container = "hostname: ct\nmemory: 24576\nonboot: 1\n";
    std::fs::write(bed.on("pve1", "etc/pve/nodes/pve1/lxc/700.conf"), container).unwrap();
    eventually("the container in .vmlist", || {
        let list = std::fs::read_to_string(bed.on("pve1", "etc/pve/.vmlist")).ok()?;
        list.contains("lxc").then_some(())
    });
    bed.plan(&file, &[]).exits(2).says("Unschedulable").says("memory");
    assert_eq!(bed.plan(&fleet("count: 1"), &[]).ok().json()["actions"][0]["vmid"], 701);
}
