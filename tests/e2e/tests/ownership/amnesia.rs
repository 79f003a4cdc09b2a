//! An agent or coordinator that has forgotten what it did.

use std::fs;
use std::process::Command;

use drover_e2e::{Bed, Ran, eventually};

use crate::scene::*;

fn wipe_journal(bed: &Bed) {
    fs::remove_dir_all(bed.on("pve1", "var/lib/drover-agent/journal")).unwrap();
}

/// Copies a folder while the coordinator is down.
fn copy_state(bed: &Bed, from: &str, to: &str) {
    bed.sandbox("kill", &["coordinator"]).ok();
    _ = fs::remove_dir_all(bed.path(to));
    Ran::of(Command::new("cp").arg("-a").args([bed.path(from), bed.path(to)])).ok();
    bed.sandbox("start", &["coordinator"]).ok();
    bed.await_agents();
}

fn back_up(bed: &Bed) {
    copy_state(bed, "sandbox/coordinator", "backup");
}

fn restore(bed: &Bed) {
    copy_state(bed, "backup", "sandbox/coordinator");
}

/// Returns once the agent has acted on all it was sent: it has built a VM ordered after that.
fn catch_up(bed: &Bed) {
    bed.apply(&fleet("vmid: 790").replace("fleet: f", "fleet: later").replace("web:", "x:"), &[])
        .ok();
    drover(bed, "destroy later --yes").ok();
}

#[test]
fn without_its_journal_an_agent_leaves_settled_vms_as_they_are() {
    let bed = one_node(&[]);
    bed.apply(&fleet("count: 3"), &[]).ok();
    bed.sandbox("kill", &["pve1"]).ok();
    admin(&bed, "qm stop 701 && qm stop 702 && qm destroy 702");
    let kept = [Likeness::of(&bed, 700), Likeness::of(&bed, 701)];
    wipe_journal(&bed);
    bed.sandbox("start", &["pve1"]).ok();

    for (name, phase) in [("web-1", "Ready"), ("web-2", "Stopped"), ("web-3", "Missing")] {
        bed.await_vm(name, |vm| vm.phase == phase);
    }
    catch_up(&bed);
    kept.iter().for_each(|vm| vm.assert_untouched(&bed));
    assert_eq!(vmids(&bed), [700, 701, TEMPLATE]);
    drover(&bed, "destroy f --yes").ok();
    assert_eq!(vmids(&bed), [TEMPLATE]);
}

/// Applies, and returns while the clone copies its first disk. Its config has no marker yet.
fn begin_clone(bed: &Bed) -> Background<'_> {
    fault(bed, "pause clone copying");
    let apply = Background::apply(bed, "apply", &fleet("clone: full"));
    fault(bed, "wait clone copying");
    bed.await_vm("web-1", |vm| vm.more["progress"].is_object());
    apply
}

fn cut_power_and_forget(bed: &Bed) {
    fault(bed, "power-cut");
    wipe_journal(bed);
    bed.sandbox("start", &["pve1"]).ok();
}

#[test]
fn without_its_journal_an_agent_waits_for_its_running_clone() {
    let bed = one_node(&[]);
    let apply = begin_clone(&bed);
    bed.sandbox("kill", &["pve1"]).ok();
    wipe_journal(&bed);
    bed.sandbox("start", &["pve1"]).ok();
    bed.await_vm("web-1", |vm| detail(vm).contains("`lock: clone`"));
    fault(&bed, "resume clone copying");

    apply.end().ok();
    assert_eq!(vmids(&bed), [700, TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
    assert_eq!(calls(&bed, "clone").len(), 1);
}

#[test]
fn without_its_journal_an_agent_redoes_a_dead_clone_that_has_its_marker() {
    let bed = one_node(&[]);
    let second_disk = "scsi1: local-lvm:base-9000-disk-1,size=4M\n";
    bed.place("pve1", TEMPLATE, bed.guest(TEMPLATE).text + second_disk);
    let apply = begin_clone(&bed);
    fault(&bed, "pause clone allocated");
    fault(&bed, "resume clone copying");
    fault(&bed, "wait clone allocated");
    assert!(bed.guest(700).text.contains("fleet=f"));
    cut_power_and_forget(&bed);

    apply.end().ok();
    assert_eq!(vmids(&bed), [700, TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn without_its_journal_an_agent_leaves_a_dead_stub_that_might_be_anyone_s() {
    let bed = one_node(&[]);
    let apply = begin_clone(&bed);
    let stub = bed.guest(700);
    cut_power_and_forget(&bed);

    assert_eq!(apply.end().ok().vms()[0].vmid, 701);
    drover(&bed, "doctor --fix").says("qm unlock 700").says("/content/local-lvm:vm-700-disk-0");
    assert_eq!(bed.guest(700), stub);
}

#[test]
fn an_old_store_rebuilds_duplicates_and_deletes_nothing() {
    let bed = one_node(&[]);
    bed.apply(&fleet("count: 2"), &[]).ok();
    back_up(&bed);
    bed.apply(&fleet("count: 3"), &[]).ok();
    drover(&bed, "destroy f/web-1 --yes").ok();
    let kept = [Likeness::of(&bed, 701), Likeness::of(&bed, 702)];
    restore(&bed);

    eventually("web-1 gone from the records", || (bed.status().len() == 1).then_some(()));
    catch_up(&bed);
    bed.apply(&fleet("count: 3"), &[]).exits(2).says("no record");
    drover(&bed, "doctor --fix").says("guest 702 on pve1 is marked as f/web-3");
    kept.iter().for_each(|vm| vm.assert_untouched(&bed));
    assert_eq!(vmids(&bed), [701, 702, TEMPLATE]);
}

#[test]
fn an_old_store_does_not_resurrect_what_it_was_still_building() {
    let bed = one_node(&[]);
    fault(&bed, "pause clone begin");
    bed.apply(&fleet("count: 1"), &["--detach"]).ok();
    fault(&bed, "wait clone begin");
    back_up(&bed);
    fault(&bed, "resume clone begin");
    bed.await_vm("web-1", |vm| vm.phase == "Ready");
    drover(&bed, "destroy f --yes").ok();
    restore(&bed);

    eventually("no record", || bed.status().is_empty().then_some(()));
    assert_eq!(vmids(&bed), [TEMPLATE]);
}

#[test]
fn an_old_store_does_not_carry_out_a_deletion_that_was_called_off() {
    let bed = built(&[]);
    admin(&bed, "qm set 700 --lock backup");
    drover(&bed, "destroy f --yes --detach").ok();
    bed.await_vm("web-1", |vm| detail(vm).contains("`lock: backup`"));
    back_up(&bed);
    drover(&bed, "cancel f --yes").ok();
    admin(&bed, "qm unlock 700");
    drover(&bed, "retry f --yes").ok();
    let ours = Likeness::of(&bed, 700);
    restore(&bed);

    catch_up(&bed);
    ours.assert_untouched(&bed);
    bed.await_vm("web-1", |vm| vm.phase == "Ready");
}
