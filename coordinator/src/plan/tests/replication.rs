//! Where replicas go, and what `ha` can do with them.

use drover_proto::pb::action::Kind;

use super::testbed::*;
use crate::plan::Plan;
use crate::plan::model::settings_of;

fn on_zfs(keys: &str) -> String {
    web(&format!("{IMAGE}, storage: local-zfs, {keys}"))
}

fn holders(plan: &Plan) -> Vec<String> {
    plan.vms()
        .map(|it| settings_of(&it.recipe).replication.as_ref().unwrap().nodes.join("+"))
        .collect()
}

#[test]
fn replicas_are_spread_and_skip_a_node_that_cannot_hold_them() {
    let mut bed = Testbed::new(3);
    assert_eq!(
        holders(&bed.plan(&on_zfs("count: 3, replicate: true"))),
        ["pve1+pve2", "pve2+pve3", "pve1+pve3"]
    );
    bed.node("pve2").storages.retain(|it| it.id != "local-zfs");
    assert_eq!(holders(&bed.plan(&on_zfs("replicate: true"))), ["pve1+pve3"]);
    says(
        &bed.error(&on_zfs("replicate: {to: 2}")).message,
        "pve2: it has no usable storage `local-zfs`",
    );
    says(&bed.error(&on_zfs("replicate: {to: [pve9]}")).message, "no node of cluster main");
    says(
        &bed.error(&cloud("replicate: true")).message,
        "`replicate` needs ZFS, but `local-lvm` is lvmthin",
    );
}

#[test]
fn a_vm_keeps_its_replicas_until_their_node_leaves_the_cluster() {
    let mut bed = Testbed::new(3);
    bed.apply(&on_zfs("replicate: true"));
    assert_eq!(
        holders(&bed.plan(&on_zfs("replicate: {schedule: 'mon..fri 22:30'}"))),
        ["pve1+pve2"]
    );
    says(&bed.plan(&on_zfs("")).action().why, "Proxmox erases its replica on pve2");
    bed.disconnect("pve2");
    assert_eq!(bed.plan(&on_zfs("replicate: true")).kinds(), []);
    bed.records.nodes.remove(&id("pve2"));
    let mended = bed.plan(&on_zfs("replicate: true"));
    assert_eq!(
        (mended.kinds(), holders(&mended)),
        (vec![Kind::Change], vec!["pve1+pve3".to_owned()])
    );
}

#[test]
fn ha_takes_replicated_zfs_and_warns_of_what_it_is_not_told() {
    let bed = Testbed::new(3);
    says(&bed.error(&on_zfs("ha: true")).hint, "add `replicate: true`");
    says(
        &bed.plan(&on_zfs("ha: true, replicate: true")).warning().message,
        "not told which nodes have a replica",
    );
    says(
        &bed.plan(&web(&format!(
            "{IMAGE}, storage: nfs, ha: true, spread: node, nodes: [pve1, pve2]"
        )))
        .warning()
        .message,
        "`nodes`, `spread`",
    );
    for keys in ["ha: {rules: true}, replicate: true", "ha: true, replicate: {to: 2}"] {
        assert_eq!(bed.plan(&on_zfs(keys)).warnings, [], "{keys}");
    }
    let scratch = "data_disks: [{name: tmp, size: 1, options: {replicate: false}}]";
    says(
        &bed.error(&on_zfs(&format!("ha: true, replicate: true, {scratch}"))).message,
        "data disk tmp",
    );
}

#[test]
fn a_new_schedule_keeps_the_holders_of_a_vm_that_has_moved_to_its_replica() {
    let mut bed = Testbed::new(3);
    bed.apply(&on_zfs("replicate: {to: pve2}"));
    bed.migrate_by_hand("web-1", "pve2");
    assert_eq!(
        holders(&bed.plan(&on_zfs("replicate: {to: pve2, schedule: daily}"))),
        ["pve1+pve2"]
    );
}
