//! `ha: {rules: true}`.

use std::fs;

use drover_e2e::Bed;

use crate::{drover, fleet};

const GROUPS: &str = "\
db: {count: 2, vmid: 200, spread: node, ha: {rules: true}}
  log: {vmid: 210, nodes: [pve3, pve4], apart_from: [db], ha: {rules: true}}";

/// The settings of each entry that has this in its id, without their comments.
fn entries(bed: &Bed, file: &str, id: &str) -> Vec<String> {
    let text =
        fs::read_to_string(bed.on("pve1", format!("etc/pve/ha/{file}.cfg"))).unwrap_or_default();
    let settings = |entry: &str| {
        Vec::from_iter(entry.lines().skip(1).map(str::trim).filter(|it| !it.starts_with("comment")))
            .join("; ")
    };
    let mut entries = Vec::from_iter(
        text.split("\n\n").filter(|it| it.contains(&format!(": {id}"))).map(settings),
    );
    entries.sort();
    entries
}

fn ha_manager(bed: &Bed, line: &str) {
    bed.sandbox("run", &Vec::from_iter(["pve1", "ha-manager"].into_iter().chain(line.split(' '))))
        .ok();
}

#[test]
fn ve_9_gets_rules_that_follow_the_file_and_other_rules_stay() {
    let bed = Bed::with_template(&["--nodes", "4", "--pve", "9"]);
    bed.place("pve1", 500, "name: theirs\n");
    ha_manager(&bed, "add vm:500 --state stopped");
    ha_manager(&bed, "rules add node-affinity theirs --resources vm:500 --nodes pve1");
    let theirs = entries(&bed, "rules", "theirs");

    bed.apply(&fleet(GROUPS), &[]).ok();
    assert_eq!(
        entries(&bed, "rules", "drover-"),
        [
            "affinity negative; resources vm:200,vm:201",
            "affinity negative; resources vm:200,vm:210",
            "affinity negative; resources vm:201,vm:210",
            "nodes pve3,pve4; resources vm:210; strict 1",
        ]
    );

    let from = bed.guest(200).node;
    drover(&bed, &format!("node drain {from} --yes")).ok();
    assert_eq!((bed.guest(200).node == from, bed.boots(200)), (false, 1));

    let fewer =
        GROUPS.replace("count: 2", "count: 1").replace("[db], ha: {rules: true}", "[db], ha: true");
    bed.apply(&fleet(&fewer), &["--allow", "delete"]).ok();
    assert_eq!(entries(&bed, "rules", "drover-"), [""; 0]);
    assert_eq!((entries(&bed, "rules", "theirs"), theirs.len()), (theirs.clone(), 1));
}

#[test]
fn ve_8_gets_a_group_for_the_nodes_and_a_warning_for_the_rest() {
    let bed = Bed::with_template(&["--nodes", "4"]);
    bed.apply(&fleet(GROUPS), &[]).ok().says("on Proxmox VE 8 it knows `nodes`, but not `spread`");
    let groups = entries(&bed, "groups", "drover-");
    assert!(
        matches!(&groups[..], [only] if only.contains("pve3") && only.contains("restricted 1")),
        "{groups:?}"
    );
    assert!(entries(&bed, "resources", "210")[0].contains("group drover-"));
    drover(&bed, "release lab --yes").ok();
    assert_eq!(entries(&bed, "groups", "drover-"), [""; 0]);
}
