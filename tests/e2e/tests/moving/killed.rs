//! Live migrations whose worker is killed, of a VM whose disks change names with each other on the way.

use std::process::Stdio;

use drover_e2e::{Bed, eventually};

use crate::{assert_tidy, drover, fleet, found, label, pause};

/// The target numbers `efidisk0` before `scsi0`.
fn one_vm() -> Bed {
    let bed = Bed::with_template(&["--nodes", "2"]);
    drover(&bed, "node cordon pve2").ok();
    bed.apply(&fleet("db: {vmid: 200, storage: local-lvm, bios: ovmf}"), &[]).ok();
    drover(&bed, "node uncordon pve2").ok();
    assert_eq!(bed.guest(200).volume("scsi0"), "local-lvm:vm-200-disk-0");
    label(&bed, 200, "scsi0", "system");
    bed
}

#[track_caller]
fn assert_moved_whole(bed: &Bed) {
    bed.await_vm("db-1", |vm| vm.phase == "Ready" && vm.node == "pve2");
    assert_eq!((found(bed, 200, "scsi0").as_str(), bed.boots(200)), ("pve2 local-lvm system", 1));
    assert_eq!((bed.is_paused("pve2", 200), bed.guest(200).get("lock")), (false, None));
    eventually("no second process", || bed.strays().is_empty().then_some(()));
}

#[test]
fn a_config_that_names_the_copies_goes_to_them() {
    let bed = one_vm();
    let worker = pause(&bed, "migrate", "rewritten", "move lab --node pve2");
    assert_eq!(bed.guest(200).volume("scsi0"), "local-lvm:vm-200-disk-1");
    bed.kill(worker);
    assert_moved_whole(&bed);
    eventually("the originals' end", || bed.leftovers().is_empty().then_some(()));
    assert_tidy(&bed);
}

#[test]
fn without_its_journal_the_vm_runs_once_and_no_disk_is_freed() {
    for point in ["switched", "rewritten", "moved"] {
        let bed = one_vm();
        let worker = pause(&bed, "migrate", point, "move lab --node pve2");
        bed.sandbox("kill", &["pve1"]).ok();
        bed.kill(worker);
        bed.journals("pve1").into_iter().try_for_each(std::fs::remove_file).unwrap();
        bed.sandbox("start", &["pve1"]).ok();
        assert_moved_whole(&bed);
        let spare = bed.leftovers();
        assert_eq!(
            spare.iter().filter(|it| it.contains("-disk-")).count(),
            2,
            "{point}: {spare:?}"
        );
        drover(&bed, "doctor").says("local-lvm:vm-200-disk-0");
    }
}

#[test]
fn a_node_that_boots_without_journal_or_quorum_ends_the_process_on_its_target() {
    let bed = one_vm();
    pause(&bed, "migrate", "started", "move lab --node pve2");
    bed.power_cut("pve1");
    bed.journals("pve1").into_iter().try_for_each(std::fs::remove_file).unwrap();
    bed.fault(&["quorum", "lost"]);
    bed.sandbox("start", &["pve1"]).ok();
    bed.await_vm("db-1", |vm| vm.more["detail"].to_string().contains("quorum"));
    assert_eq!(bed.strays(), [("pve2".into(), 200)]);
    bed.fault(&["clear"]);
    bed.await_vm("db-1", |vm| vm.phase == "Ready" && vm.node == "pve2");
    assert_eq!((found(&bed, 200, "scsi0").as_str(), bed.boots(200)), ("pve2 local-lvm system", 2));
}

#[test]
fn the_lock_of_someone_else_s_migration_stays() {
    let bed = one_vm();
    bed.fault(&["fail", "migrate", "the tunnel broke", "--at", "memory"]);
    drover(&bed, "move lab --node pve2 --yes").exits(1);
    bed.fault(&["pause", "migrate", "memory"]);
    let line = ["pve1", "migrate", "200", "pve2", "--online", "--with-local-disks"];
    let mut command = bed.sandbox_command("qm", &line);
    let mut migration = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let paused = bed.fault(&["wait", "migrate", "memory"]).json();
    bed.kill(paused["worker"].as_u64().unwrap().try_into().unwrap());
    migration.wait().unwrap();
    drover(&bed, "retry lab --yes --detach").ok();
    bed.await_vm("db-1", |vm| {
        vm.more["detail"].to_string().contains("no task on its node holds it")
    });
    assert_eq!(bed.guest(200).get("lock"), Some("migrate"));
}
