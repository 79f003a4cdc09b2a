//! What people and Proxmox do to our VMs.

use std::fs;

use drover_e2e::{Bed, eventually};

use crate::scene::*;

fn edit(bed: &Bed, change: impl Fn(&str) -> String) {
    let draft = bed.on("pve1", "etc/pve/.draft");
    fs::write(&draft, change(&bed.guest(700).text)).unwrap();
    fs::rename(draft, bed.config_path("pve1", 700)).unwrap();
}

#[test]
fn a_backup_is_waited_for() {
    let bed = built(&[]);
    admin(&bed, "qm set 700 --lock backup");
    let ours = Likeness::of(&bed, 700);
    let destroy = Background::destroy(&bed);
    destroy.await_text("waiting: VM 700 has `lock: backup`");
    ours.assert_untouched(&bed);
    admin(&bed, "qm unlock 700");
    destroy.end().ok();
    assert_eq!(vmids(&bed), [TEMPLATE]);
}

#[test]
fn a_lock_that_stays_is_named_and_never_removed() {
    let bed = built(&["lock_timeout = \"300ms\""]);
    admin(&bed, "qm set 700 --lock backup");
    let ours = Likeness::of(&bed, 700);
    let vms = drover(&bed, "destroy f --yes --json").exits(1).vms();
    assert_failed(&vms[0], "Locked", "`lock: backup`");
    drover(&bed, "doctor --fix").says("qm unlock 700");
    ours.assert_untouched(&bed);
}

#[test]
fn a_hibernated_vm_is_left_asleep() {
    let bed = built(&["lock_timeout = \"300ms\""]);
    admin(&bed, "qm stop 700 && qm set 700 --lock suspended");
    let ours = Likeness::of(&bed, 700);
    bed.apply(&fleet("count: 1"), &[]);
    let destroy = drover(&bed, "destroy f --yes --json").exits(1).says("qm resume 700");
    assert_failed(&destroy.vms()[0], "Locked", "hibernated");
    assert!(!drover(&bed, "doctor").stdout.contains("qm unlock"));
    ours.assert_untouched(&bed);
}

#[test]
fn a_vm_that_migrates_while_it_is_started_or_stopped_is_followed() {
    let bed = cluster("2");
    fault(&bed, "pause start begin");
    let apply = Background::apply(&bed, "apply", &fleet("clone: full, nodes: [pve1]"));
    fault(&bed, "wait start begin");
    admin(&bed, "qm migrate 700 pve2");
    fault(&bed, "resume start begin");
    let vm = apply.end().ok().vms().remove(0);
    assert_eq!((vm.node.as_str(), vm.phase.as_str()), ("pve2", "Ready"));
    assert!(bed.process_of(700).is_some());
    assert_eq!(vmids(&bed), [700, TEMPLATE]);

    fault(&bed, "pause stop begin");
    let destroy = Background::destroy(&bed);
    fault(&bed, "wait stop begin");
    bed.qm("pve2", &["migrate", "700", "pve1", "--online"]).ok();
    fault(&bed, "resume stop begin");
    destroy.end().ok();
    assert_eq!(vmids(&bed), [TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn a_migrated_vm_is_not_made_again() {
    let (bed, file) = (cluster("2"), fleet("clone: full"));
    let from = bed.apply(&file, &[]).ok().vms().remove(0).node;
    let to = if from == "pve1" { "pve2" } else { "pve1" };
    bed.qm(&from, &["migrate", "700", to, "--online"]).ok();
    bed.plan(&file, &["--check"]).ok();
    bed.await_vm("web-1", |vm| vm.node == to && vm.phase == "Ready");
    bed.apply(&file, &[]).ok();
    assert_eq!(vmids(&bed), [700, TEMPLATE]);
}

/// Gives the line that the hint says to put back.
fn lose_marker(bed: &Bed) -> String {
    admin(bed, "qm set 700 --description mine");
    let vm = bed.await_vm("web-1", |vm| vm.phase == "Failed");
    assert_failed(&vm, "MarkerLost", "VM 700");
    vm.more["hint"].as_str().unwrap().split_once("notes: ").unwrap().1.to_owned()
}

#[test]
fn a_vm_without_its_marker_is_left_alone_until_that_is_back() {
    let bed = built(&[]);
    let marker = lose_marker(&bed);
    let ours = Likeness::of(&bed, 700);
    bed.apply(&fleet("count: 1"), &[]).exits(1).says("MarkerLost");
    drover(&bed, "retry f --yes").exits(1).says("MarkerLost");
    ours.assert_untouched(&bed);
    assert_eq!(vmids(&bed), [700, TEMPLATE]);

    bed.qm("pve1", &["set", "700", "--description", &marker]).ok();
    bed.await_vm("web-1", |vm| vm.phase == "Ready");
}

#[test]
fn putting_a_marker_back_does_not_set_off_a_refused_destroy() {
    let bed = built(&[]);
    let marker = lose_marker(&bed);
    let ours = Likeness::of(&bed, 700);
    assert_failed(&drover(&bed, "destroy f --yes --json").exits(1).vms()[0], "MarkerLost", "700");
    ours.assert_untouched(&bed);

    bed.qm("pve1", &["set", "700", "--description", &marker]).ok();
    bed.await_vm("web-1", |vm| vm.message.as_ref().is_some_and(|it| it.contains("is back")));
    assert!(bed.process_of(700).is_some());
    drover(&bed, "destroy f --yes").ok().says("erases local-lvm:vm-700-disk-0");
    assert_eq!(vmids(&bed), [TEMPLATE]);
}

#[test]
fn a_protected_vm_is_refused_before_it_is_stopped() {
    let bed = built(&[]);
    admin(&bed, "qm set 700 --protection 1");
    let ours = Likeness::of(&bed, 700);
    drover(&bed, "destroy f --yes").exits(1).says("qm set 700 --protection 0");
    bed.apply(&fleet("count: 0"), &["--allow", "delete"]).exits(2).says("Protected");
    ours.assert_untouched(&bed);
}

#[test]
fn protection_that_comes_after_the_plan_counts_too() {
    let bed = built(&[]);
    let process = bed.process_of(700);
    fault(&bed, "hold vm 700");
    let destroy = Background::destroy(&bed);
    destroy.await_text("VM 700 is locked by");
    edit(&bed, |config| format!("{config}protection: 1\n"));
    fault(&bed, "release vm 700");
    assert_failed(&destroy.end().exits(1).vms()[0], "Protected", "VM 700");
    assert_eq!(bed.process_of(700), process);
}

#[test]
fn an_ha_resource_leaves_ha_before_it_is_destroyed() {
    let bed = cluster("1");
    bed.apply(&fleet("clone: full"), &[]).ok();
    admin(&bed, "ha-manager add vm:700");
    let resources = || fs::read_to_string(bed.on("pve1", "etc/pve/ha/resources.cfg")).unwrap();
    assert!(resources().contains("700"));
    drover(&bed, "destroy f --yes").ok();
    assert!(!resources().contains("700"));
    assert_eq!(vmids(&bed), [TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn a_vm_deleted_by_hand_stays_so_until_the_next_apply() {
    let (bed, file) = (built(&[]), fleet("count: 1"));
    admin(&bed, "qm stop 700 && qm destroy 700");
    bed.await_vm("web-1", |vm| vm.phase == "Missing");
    assert_eq!(bed.plan(&file, &["--check"]).exits(3).json()["actions"][0]["kind"], "create");
    assert_eq!(vmids(&bed), [TEMPLATE]);
    assert_eq!(bed.apply(&file, &[]).ok().vms()[0].phase, "Ready");

    admin(&bed, "qm stop 700 && qm destroy 700");
    drover(&bed, "destroy f --yes").ok();
    eventually("no record", || bed.status().is_empty().then_some(()));
}
