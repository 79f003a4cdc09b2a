//! `node lost`, and `node remove --force`.

use drover_e2e::{Bed, eventually};

use crate::{drover, fleet, found, label, pause};

const ON_PVE2: &str = "\
shared: {vmid: 200, storage: nfs, onboot: true}
  local: {vmid: 201, storage: local-lvm, onboot: true, data_disks: [{name: data, size: 8M, keep: true, storage: nfs}]}";
const LOST: &str = "node lost pve2 --powered-off --yes";

fn on_pve2(groups: &str) -> Bed {
    let bed = Bed::with_template(&["--nodes", "3"]);
    let others =
        |verb| ["pve1", "pve3"].map(|node| drover(&bed, &format!("node {verb} {node}")).ok());
    others("cordon");
    bed.apply(&fleet(groups), &[]).ok();
    others("uncordon");
    bed
}

pub fn lose(bed: &Bed, fault: &str, node: &str) {
    bed.fault(&[fault, "--node", node]);
    let dry_run = format!("node lost {node} --dry-run");
    eventually("that node missed", || {
        (!drover(bed, &dry_run).stderr.contains("is alive")).then_some(())
    });
}

#[test]
fn a_dead_node_s_vms_come_back_on_the_others_and_it_returns_with_only_stale_disks() {
    let bed = on_pve2(ON_PVE2);
    label(&bed, 200, "scsi0", "system");
    label(&bed, 201, "scsi1", "accounts");
    let identity = || bed.guest(201).get("net0").map(str::to_owned);
    let before = identity();
    drover(&bed, LOST).exits(1).says("pve2 is alive: its agent is connected");
    bed.sandbox("kill", &["pve2"]).ok();
    bed.await_vm("local-1", |vm| vm.phase == "Unknown");
    drover(&bed, LOST).exits(1).says("sees it online");

    lose(&bed, "node-down", "pve2");
    drover(&bed, "node lost pve2 --yes").exits(2).says("--powered-off");
    drover(&bed, LOST).says("--allow replace");
    assert_eq!(bed.guest(200).node, "pve2");
    drover(&bed, &format!("{LOST} --allow replace")).ok();
    assert!(
        found(&bed, 200, "scsi0").ends_with("nfs system")
            && found(&bed, 201, "scsi1").ends_with("nfs accounts")
    );
    assert_eq!(identity(), before);
    assert!(bed.status().iter().all(|vm| vm.phase == "Ready" && vm.node != "pve2"));
    bed.plan(&fleet(ON_PVE2), &["--check"]).ok();

    bed.sandbox("start", &["pve2"]).ok();
    bed.await_agents();
    drover(&bed, "doctor").says("local-lvm:vm-201-disk-0").says("guest 201 was recovered on");
    assert_eq!(([200, 201].map(|vmid| bed.boots(vmid)), bed.strays()), ([2, 2], Vec::new()));
    drover(&bed, "node uncordon pve2 --return --yes").ok();
    assert_eq!(found(&bed, 201, "scsi1"), "pve2 nfs accounts");
    assert_eq!([200, 201].map(|vmid| bed.boots(vmid)), [2, 2]);
}

#[test]
fn a_node_that_was_only_cut_off_has_its_copies_stopped_when_it_reconnects() {
    let bed = on_pve2(ON_PVE2);
    lose(&bed, "isolate", "pve2");
    drover(&bed, &format!("{LOST} --allow replace")).ok();
    let processes = [200, 201].map(|vmid| bed.process_of(vmid));
    assert_eq!(bed.strays().len(), 2);
    bed.fault(&["rejoin", "--node", "pve2"]);
    eventually("no second copy", || bed.strays().is_empty().then_some(()));
    assert_eq!([200, 201].map(|vmid| bed.process_of(vmid)), processes);
}

#[test]
fn a_kept_disk_that_went_with_the_node_takes_its_own_consent_and_nothing_is_done_without_quorum() {
    let bed = on_pve2(&ON_PVE2.replace("keep: true, storage: nfs", "keep: true"));
    lose(&bed, "node-down", "pve2");
    drover(&bed, &format!("{LOST} --allow replace")).says("delete-data");
    bed.fault(&["node-down", "--node", "pve3"]);
    eventually("no quorum", || {
        drover(&bed, "node lost pve2 --dry-run").stderr.contains("has quorum").then_some(())
    });
    drover(&bed, &format!("{LOST} --allow replace,delete-data")).exits(1);
    assert_eq!(bed.guest(201).node, "pve2");
    bed.sandbox("start", &["pve3"]).ok();
    eventually("quorum", || {
        (drover(&bed, "node lost pve2 --dry-run").code == Some(0)).then_some(())
    });
    drover(&bed, &format!("{LOST} --allow replace,delete-data")).ok();
    assert!(bed.guest(201).volume("scsi1").starts_with("local-lvm:"));
}

#[test]
fn a_fleet_can_be_planned_and_applied_after_its_node_was_removed_by_force() {
    let groups = "a: {}\n  pinned: {vmid: 200}";
    let bed = on_pve2(groups);
    lose(&bed, "node-down", "pve2");
    drover(&bed, "node remove pve2").says("drover node lost pve2 --powered-off");
    drover(&bed, "node remove pve2 --force").ok();
    let vms = bed.apply(&fleet(groups), &[]).ok().says("pinned-1").vms();
    assert_eq!(Vec::from_iter(vms.iter().map(|vm| (&*vm.name, &*vm.phase))), [("a-1", "Ready")]);
}

#[test]
fn the_originals_stay_when_a_migration_s_target_dies_as_it_takes_over() {
    let bed = on_pve2("a: {vmid: 200, storage: local-lvm}");
    label(&bed, 200, "scsi0", "system");
    let worker = pause(&bed, "migrate", "moved", "move lab --node pve3");
    lose(&bed, "node-down", "pve3");
    bed.kill(worker);
    eventually("a warning", || {
        drover(&bed, "status").stdout.contains("kept there: local-lvm:vm-200-disk-0").then_some(())
    });
    assert_eq!(bed.label_of("pve2", "local-lvm:vm-200-disk-0"), "system");
}

#[test]
fn a_vm_whose_node_died_while_it_migrated_is_started_afresh_and_runs_once() {
    for other in ["pve1", "pve3"] {
        let bed = on_pve2("a: {vmid: 200}");
        pause(&bed, "migrate", "started", "move lab --node pve3");
        lose(&bed, "node-down", "pve2");
        drover(&bed, &format!("node cordon {other}")).ok();
        drover(&bed, LOST).ok();
        eventually("no second process", || bed.strays().is_empty().then_some(()));
        assert_eq!((bed.boots(200), bed.is_paused(&bed.guest(200).node, 200)), (2, false));
    }
}

#[test]
fn a_vm_is_recovered_again_when_the_node_that_took_it_dies_too() {
    let bed = Bed::with_template(&["--nodes", "5"]);
    bed.apply(&fleet("a: {vmid: 200, nodes: [pve2, pve3, pve4]}"), &[]).ok();
    lose(&bed, "node-down", "pve2");
    pause(&bed, "start", "begin", "node lost pve2 --powered-off");
    lose(&bed, "node-down", "pve3");
    drover(&bed, "node lost pve3 --powered-off --yes").ok();
    assert_eq!((bed.guest(200).node.as_str(), bed.boots(200)), ("pve4", 2));
}

#[test]
fn a_recovered_vm_can_move_on_before_it_has_started() {
    let bed = on_pve2("a: {vmid: 200, storage: local-lvm, start: false, cloud_init: {user: ops}}");
    lose(&bed, "node-down", "pve2");
    drover(&bed, &format!("{LOST} --allow replace")).ok().says("Recovered 1 VM");
    let guest = bed.guest(200);
    assert!(bed.volume_path(&guest.node, "local-lvm:vm-200-cloudinit").exists(), "{guest:?}");
    drover(&bed, "move lab --yes").ok();
}
