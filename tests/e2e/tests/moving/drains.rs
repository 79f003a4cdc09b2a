//! `node drain`, `uncordon --return` and `rebalance`.

use std::collections::BTreeMap;
use std::fs;

use drover_e2e::Bed;

use crate::{assert_tidy, drover, fleet};

const SIXTY: &str = "\
cp: {count: 3, spread: node, storage: local-lvm}
  db: {count: 2, spread: node, storage: local-zfs, data_disks: [{name: data, size: 8M, keep: true}]}
  cache: {count: 1, apart_from: [db]}
  edge: {count: 6, nodes: [pve1, pve2], rollout: {max_unavailable: 3}}
  web: {count: 48, rollout: {max_unavailable: 4}}";

/// Goes through every start and switch-over that the nodes have logged.
fn assert_rules_always_held(bed: &Bed) {
    let groups =
        BTreeMap::from_iter(bed.status().into_iter().map(|vm| (vm.vmid.to_string(), vm.group)));
    let log = fs::read_to_string(bed.dir().join("logs/guests.log")).unwrap();
    let mut nodes = BTreeMap::new();
    for line in log.lines() {
        let [_, vmid, node] = Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
        nodes.insert(vmid, node);
        let count = |group: &str| {
            nodes.iter().filter(|(vmid, on)| groups[**vmid] == group && **on == node).count()
        };
        assert!(count("cp") <= 1 && count("db") + count("cache") <= 1, "after `{line}`");
        assert!(count("edge") == 0 || ["pve1", "pve2"].contains(&node), "after `{line}`");
    }
}

#[test]
fn every_node_is_drained_and_returned_in_turn_with_no_rule_broken_and_no_vm_stopped() {
    let bed = Bed::with_template(&["--nodes", "4"]);
    let homes = || BTreeMap::from_iter(bed.guests().into_iter().map(|(vmid, it)| (vmid, it.node)));
    let vms = bed.apply(&fleet(SIXTY), &[]).ok().vms();
    let (before, replicas) = (homes(), bed.tasks("qmigrate").len());
    for node in bed.nodes() {
        drover(&bed, &format!("node drain {node} --yes")).ok();
        assert!(homes().iter().all(|(vmid, on)| *on != node || *vmid >= 900));
        drover(&bed, &format!("node uncordon {node} --return --yes")).ok();
        assert_eq!(homes(), before);
    }
    assert_rules_always_held(&bed);
    assert_eq!(Vec::from_iter(vms.iter().map(|vm| bed.boots(vm.vmid))), [1; 60]);
    assert_eq!(bed.tasks("qmigrate").len() - replicas, 120);
    bed.plan(&fleet(SIXTY), &["--check"]).ok();
    assert_tidy(&bed);
}

#[test]
fn a_group_that_would_break_its_rule_stays_until_relaxed_and_is_then_reported_until_mended() {
    let (bed, file) = (
        Bed::with_template(&["--nodes", "2"]),
        fleet("cp: {count: 2, spread: node}\n  web: {count: 2}"),
    );
    bed.apply(&file, &[]).ok();
    drover(&bed, "node drain pve2 --yes")
        .exits(1)
        .says("`spread: node` would not hold, so nothing of group cp moves");
    let on_pve2 = || {
        Vec::from_iter(
            drover(&bed, "status --node pve2 --json").vms().into_iter().map(|vm| vm.group),
        )
    };
    assert_eq!(on_pve2(), ["cp"]);
    drover(&bed, "node drain pve2 --relax --yes").ok();

    let rule = "on pve1 with cp-2, against `spread: node`";
    bed.plan(&file, &[]).ok().says(rule);
    drover(&bed, "status").says(rule);
    drover(&bed, "doctor").says(rule);
    assert_eq!(bed.status()[0].more["broken_rules"], serde_json::json!(["spread"]));

    drover(&bed, "node uncordon pve2").ok();
    drover(&bed, "rebalance --yes").ok().says("no longer on pve1 with cp-");
    assert_eq!(on_pve2(), ["cp"]);
    assert_eq!(drover(&bed, "rebalance --yes --json").ok().json()["changed"], false);
}

#[test]
fn a_vm_that_cannot_move_live_is_stopped_only_with_consent() {
    let bed = Bed::with_template(&["--nodes", "2", "--node", "pve2:cpu=milan"]);
    bed.apply(&fleet("a: {vmid: 200, cpu: host}"), &[]).ok();
    let drain = format!("node drain {} --yes", bed.guest(200).node);
    drover(&bed, &drain).says("--allow restart");
    assert!(bed.tasks("qmigrate").is_empty());
    drover(&bed, &format!("{drain} --allow restart")).ok().says("another kind of CPU");
    assert_eq!((bed.boots(200), bed.tasks("qmigrate").len()), (2, 1));
}
