//! `move`, and the moves that a file asks for.

use drover_e2e::Bed;

use crate::{assert_tidy, drover, fleet, found, label, pause};

const DB: &str = "db: {vmid: 200, storage: local-lvm, pool: lab, cloud_init: {packages: [htop]}, \
                  data_disks: [{name: data, size: 8M, keep: true}]}";

/// `DB` on `pve1` of two nodes.
fn one_vm() -> Bed {
    let bed = Bed::with_template(&["--nodes", "2"]);
    bed.sandbox("run", &["pve1", "pvesh", "create", "/pools", "--poolid", "lab"]).ok();
    drover(&bed, "node cordon pve2").ok();
    bed.apply(&fleet(DB), &[]).ok();
    drover(&bed, "node uncordon pve2").ok();
    label(&bed, 200, "scsi1", "accounts");
    bed
}

#[test]
fn a_vm_moves_live_between_nodes_and_storages_and_its_kept_disk_stays_kept() {
    let bed = one_vm();
    drover(&bed, "move lab/db-1 --node pve2 --dry-run").ok().says("node pve1 -> pve2; live");
    for (how, place) in [
        ("--node pve2", "pve2 local-lvm"),
        ("--storage nfs", "pve2 nfs"),
        ("--node pve1 --storage local-zfs", "pve1 local-zfs"),
        ("--node pve2 --storage local-lvm", "pve2 local-lvm"),
    ] {
        drover(&bed, &format!("move lab/db-1 {how} --yes")).ok().says("Moved 1 VM");
        assert_eq!((found(&bed, 200, "scsi1"), bed.boots(200)), (format!("{place} accounts"), 1));
        assert_tidy(&bed);
        bed.plan(&fleet(DB), &["--check"]).ok();
    }
    // A cold start reads the snippet.
    drover(&bed, "stop lab --yes").ok();
    drover(&bed, "start lab --yes").ok();
    drover(&bed, "destroy lab --yes").says("delete-data");
    drover(&bed, "replace lab --yes").ok();
    assert_eq!(found(&bed, 200, "scsi1"), "pve2 local-lvm accounts");
}

#[test]
fn a_cancelled_move_leaves_the_vm_running_where_it_was_and_open_to_every_command() {
    let bed = one_vm();
    for (verb, point, how) in
        [("migrate", "memory", "--node pve2"), ("move", "allocated", "--storage nfs")]
    {
        pause(&bed, verb, point, &format!("move lab {how}"));
        drover(&bed, "move lab --storage local-zfs --yes").says("it is still being worked on");
        drover(&bed, "cancel lab --yes");
        bed.fault(&["clear"]);
        bed.await_vm("db-1", |vm| vm.phase == "Ready");
        assert_eq!(
            (found(&bed, 200, "scsi1").as_str(), bed.boots(200)),
            ("pve1 local-lvm accounts", 1)
        );
        assert_tidy(&bed);
        bed.plan(&fleet(DB), &["--check"]).ok();
    }
    drover(&bed, "replace lab --yes").ok();
    assert_eq!(found(&bed, 200, "scsi1"), "pve1 local-lvm accounts");
}

#[test]
fn a_cancel_that_comes_too_late_leaves_the_vm_running_on_its_new_node() {
    let bed = one_vm();
    pause(&bed, "migrate", "moved", "move lab --node pve2");
    drover(&bed, "cancel lab --yes");
    bed.fault(&["clear"]);
    bed.await_vm("db-1", |vm| vm.phase == "Ready" && vm.node == "pve2");
    assert!(!bed.is_paused("pve2", 200));
    assert_eq!(
        (found(&bed, 200, "scsi1").as_str(), bed.boots(200)),
        ("pve2 local-lvm accounts", 1)
    );
    assert_tidy(&bed);
}

#[test]
fn a_failed_move_says_why_and_is_retried() {
    let bed = one_vm();
    bed.fault(&["fail", "migrate", "the tunnel broke", "--at", "memory"]);
    drover(&bed, "move lab --node pve2 --yes").exits(1).says("the tunnel broke");
    assert_eq!((bed.guest(200).node.as_str(), bed.process_of(200).is_some()), ("pve1", true));
    assert_tidy(&bed);
    drover(&bed, "retry lab --yes").ok();
    assert_eq!(
        (found(&bed, 200, "scsi1").as_str(), bed.boots(200)),
        ("pve2 local-lvm accounts", 1)
    );
}

#[test]
fn the_command_that_frees_a_spare_volume_spares_its_namesake_on_the_vm_s_node() {
    let bed = one_vm();
    for name in ["vm-200-cloudinit", "vm-200-disk-1"] {
        bed.sandbox("run", &["pve2", "pvesm", "alloc", "local-lvm", "200", name, "4M"]).ok();
    }
    drover(&bed, "move lab --node pve2 --yes").says("pvesh delete /nodes/pve2/storage/local-lvm/");
    let report = drover(&bed, "doctor --json").json();
    for finding in
        report["findings"].as_array().unwrap().iter().filter(|it| it["check"] == "orphan")
    {
        bed.sandbox("run", &["pve1", "sh", "-c", finding["command"].as_str().unwrap()]).ok();
    }
    assert_eq!(bed.guest(200).volume("scsi1"), "local-lvm:vm-200-disk-1");
    assert_eq!(found(&bed, 200, "scsi1"), "pve1 local-lvm accounts");
    assert_tidy(&bed);
}

#[test]
fn a_move_shows_its_progress_in_bytes() {
    let bed = one_vm();
    pause(&bed, "migrate", "memory", "move lab --node pve2");
    let bytes = |vm: &drover_e2e::Vm| vm.more["progress"]["done_bytes"].as_u64();
    let vm = bed.await_vm("db-1", |vm| bytes(vm) >= Some(512 << 20));
    assert!(vm.more["progress"]["total_bytes"].as_u64() > Some(1 << 30), "{vm:?}");
}

#[test]
fn a_file_moves_a_vm_to_its_changed_node_and_storage() {
    let bed = one_vm();
    let changed = fleet(&DB.replace(
        "storage: local-lvm",
        "overrides: {db-1: {node: pve2}}, on_storage_change: move, storage: nfs",
    ));
    assert_eq!(bed.apply(&changed, &[]).ok().json()["actions"][0]["kind"], "move");
    assert_eq!((found(&bed, 200, "scsi1").as_str(), bed.boots(200)), ("pve2 nfs accounts", 1));
    bed.plan(&changed, &["--check"]).ok();
    assert_tidy(&bed);
}

#[test]
fn an_operator_of_some_fleets_moves_their_vms_and_drains_no_node() {
    let bed = one_vm();
    drover(&bed, "operator add ci --fleets lab --out ci.toml").ok();
    for command in [
        "node drain pve1",
        "rebalance",
        "node lost pve1 --powered-off",
        "node uncordon pve1 --return",
    ] {
        drover(&bed, &format!("{command} --yes --config ci.toml")).says("all fleets");
    }
    assert_eq!(bed.guest(200).node, "pve1");
    drover(&bed, "move lab --yes --config ci.toml").ok();
    assert_eq!(bed.guest(200).node, "pve2");
}
