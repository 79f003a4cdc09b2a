//! HA rules and groups, and the manager's migrations.

use serde_json::Value;

use crate::bed::{Bed, eventually};

/// VMs 100 to 102 under HA, one on each node.
fn managed(pve: u8, state: &str) -> Bed {
    let bed = Bed::up(&format!("--pve {pve}"));
    for (vmid, node) in (100..).zip(["pve1", "pve2", "pve3"]) {
        let start = u8::from(state == "started");
        bed.on(node, &format!("qm create {vmid} --scsi0 local-lvm:1 --start {start}")).succeeds();
        bed.ok(&format!("ha-manager add vm:{vmid} --state {state}"));
    }
    eventually("the manager has them", || settled_on(&bed, 102, "pve3"));
    bed
}

fn settled_on(bed: &Bed, vmid: u32, node: &str) -> bool {
    let status: Value =
        serde_json::from_str(&bed.read("pve1/etc/pve/ha/manager_status")).unwrap_or_default();
    let service = &status["service_status"][format!("vm:{vmid}")];
    service["node"] == node && service["state"] != "migrate"
}

fn migrations(bed: &Bed, node: &str) -> usize {
    bed.read(&format!("{node}/var/log/pve/tasks/index")).matches(":qmigrate:").count()
}

#[test]
fn rules_are_written_changed_and_purged() {
    let bed = managed(9, "stopped");
    let rules = |line: &str| bed.run(&format!("ha-manager rules {line}"));
    rules("add node-affinity home --resources vm:100 --nodes pve2:0,pve1:2 --strict --comment a:b")
        .succeeds();
    rules("add resource-affinity apart --resources vm:102,vm:101 --affinity negative").succeeds();
    rules("set node-affinity home --disable 1 --delete strict").succeeds();
    assert_eq!(
        bed.read("pve2/etc/pve/ha/rules.cfg"),
        "node-affinity: home\n\tcomment a%3Ab\n\tdisable\n\tnodes pve1:2,pve2\n\tresources vm:100\n\n\
         resource-affinity: apart\n\taffinity negative\n\tresources vm:101,vm:102\n\n"
    );
    rules("add node-affinity home --resources vm:101 --nodes pve1").fails_with("already defined");
    rules("set node-affinity home --resources vm:105").fails_with("unmanaged resource(s) vm:105.");
    rules("set node-affinity home --nodes pve7").fails_with("non-existent node(s) pve7.");

    bed.ok("qm destroy 100 --purge");
    bed.ok("ha-manager remove vm:101");
    let left: Value =
        serde_json::from_str(&rules("config --output-format json").succeeds()).unwrap();
    assert_eq!(left.as_array().unwrap().len(), 1);
    assert_eq!([&left[0]["resources"], &left[0]["state"]], ["vm:102", "ignored (conflicts)"]);
    rules("remove apart").succeeds();
    assert_eq!(bed.read("pve2/etc/pve/ha/rules.cfg"), "");
}

#[test]
fn a_rule_that_cannot_be_kept_is_refused() {
    let bed = managed(9, "stopped");
    let add = |id: &str, rule: &str| {
        let (how, resources) = rule.split_once(' ').unwrap();
        let (kind, key) =
            if how.starts_with("pve") { ("node", "nodes") } else { ("resource", "affinity") };
        bed.run(&format!(
            "ha-manager rules add {kind}-affinity {id} --{key} {how} --resources {resources}"
        ))
    };
    let (apart, together) = ("negative vm:100,vm:101", "positive vm:100,vm:101");
    for (existing, new, complaint) in [
        (&[][..], "negative vm:100", "less than two resources"),
        (&["pve1 vm:100"], "pve2 vm:100", "'vm:100' is already used in another node affinity rule"),
        (&[together, "positive vm:101,vm:102"], "negative vm:100,vm:102", "with a positive"),
        (&[apart], together, "with a negative"),
        (&[apart], "pve1:2,pve2 vm:100", "cannot be in a node affinity rule with multiple"),
        (&[apart], "pve1 vm:100,vm:101", "this rule would restrict these to less nodes"),
        (&["pve1 vm:100", "pve1 vm:101"], together, "in multiple node affinity rules"),
        (&["pve1 vm:100", "pve1 vm:101"], apart, "restricted to less nodes"),
    ] {
        std::fs::write(bed.path("pve1/etc/pve/ha/rules.cfg"), "").unwrap();
        for (number, rule) in existing.iter().enumerate() {
            add(&format!("old{number}"), rule).succeeds();
        }
        add("new", new).fails_with(complaint);
        assert!(!bed.read("pve1/etc/pve/ha/rules.cfg").contains("new"));
    }
}

#[test]
fn a_negative_rule_needs_a_manager_that_has_counted_the_nodes() {
    let bed = Bed::up("--pve 9");
    bed.fault("ha-manager stalled");
    for vmid in [100, 101] {
        bed.ok(&format!("qm create {vmid}"));
        bed.ok(&format!("ha-manager add vm:{vmid}"));
    }
    let add = "ha-manager rules add resource-affinity apart --affinity negative --resources vm:100,vm:101";
    bed.run(add).fails_with("rule defines more resources than available nodes");
    bed.fault("ha-manager ok");
    eventually("the rule is taken", || bed.run(add).ok);
    eventually("they are apart", || settled_on(&bed, 100, "pve2") != settled_on(&bed, 101, "pve2"));
}

#[test]
fn resource_rules_block_a_migration_or_take_partners_along() {
    let bed = managed(9, "started");
    bed.ok("ha-manager rules add resource-affinity apart --affinity negative --resources vm:100,vm:101");
    bed.run("qm migrate 100 pve2 --online").fails_with("resource 'vm:101' on target node 'pve2'");
    assert_eq!(
        bed.ok("qm migrate 100 pve3 --online"),
        "Requesting HA migration for VM 100 to node pve3\n"
    );
    eventually("it has moved", || settled_on(&bed, 100, "pve3"));
    assert_eq!(migrations(&bed, "pve1"), 1);

    bed.ok(
        "ha-manager rules add resource-affinity pair --affinity positive --resources vm:100,vm:102",
    );
    bed.on("pve3", "qm migrate 102 pve2 --online").fails_with("in negative affinity");
    assert!(bed.on("pve3", "qm migrate 102 pve1 --online").succeeds().contains("also migrate"));
    eventually("both have moved", || {
        settled_on(&bed, 100, "pve1") && settled_on(&bed, 102, "pve1")
    });
    assert_eq!(bed.read("logs/guests.log").matches("boot").count(), 3);
}

#[test]
fn a_vm_that_leaves_its_group_s_nodes_is_moved_back() {
    let bed = managed(8, "started");
    bed.run("ha-manager set vm:100 --group home").fails_with("HA group 'home' does not exist");
    bed.ok("ha-manager groupadd home --nodes pve1:2,pve3");
    bed.ok("ha-manager groupset home --restricted 1");
    bed.ok("ha-manager set vm:100 --group home");
    assert_eq!(
        bed.read("pve1/etc/pve/ha/groups.cfg"),
        "group: home\n\tnodes pve3,pve1:2\n\trestricted 1\n\n"
    );
    bed.ok("qm migrate 100 pve2 --online");
    eventually("it is back", || migrations(&bed, "pve2") == 1 && settled_on(&bed, 100, "pve1"));

    bed.run("ha-manager groupremove home").fails_with("ha group is used by service 'vm:100'");
    bed.ok("ha-manager set vm:100 --delete group");
    bed.ok("ha-manager groupremove home");
    assert_eq!(bed.read("pve1/etc/pve/ha/groups.cfg"), "");
}

#[test]
fn each_version_refuses_the_other_s_commands() {
    let add = "ha-manager rules add node-affinity home --resources vm:100 --nodes pve1";
    Bed::up("--nodes 1").run(add).fails_with("unknown command");
    let bed = Bed::up("--nodes 1 --pve 9");
    bed.run("ha-manager groupadd home --nodes pve1").fails_with("have been migrated to rules");
    bed.run("ha-manager set vm:100 --group home").fails_with("invalid parameter 'group'");
    std::fs::write(bed.path("pve1/etc/pve/ha/groups.cfg"), "group: old\n\tnodes pve1\n").unwrap();
    bed.run(add).fails_with("ha groups have not been migrated yet");
}
