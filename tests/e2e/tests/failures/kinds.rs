//! What is retried, what fails at once, and what only looks like failure.

use drover_e2e::eventually;

use crate::scene::*;

const LOCK_TIMEOUT: &str = "can't lock file '/var/lock/pve-manager/x' - got timeout";

#[test]
fn a_held_storage_lock_is_retried_in_plain_sight() {
    let options = ["--nodes", "1", "--lock-timeout", "200ms"];
    let bed = with_template(&options, "local-lvm:base-9000-disk-0");
    fault(&bed, "hold storage local-lvm");
    let apply = Background::apply(&bed, "apply", &fleet("count: 3, clone: full"));
    apply.await_text("of 12 after: qm clone");
    fault(&bed, "release storage local-lvm");
    apply.end().ok().says("got timeout");
    assert_eq!(vmids(&bed), [700, 701, 702, TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn copies_to_one_storage_take_turns() {
    let bed = one_node(&[]);
    fault(&bed, "copy-rate 0");
    let apply = Background::apply(&bed, "apply", &fleet("count: 5, clone: full"));
    eventually("two copies and three that wait", || {
        let waiting = bed.status().iter().filter(|vm| detail(vm).contains("queued behind")).count();
        (waiting == 3 && calls(&bed, "clone").len() == 2).then_some(())
    });
    fault(&bed, "copy-rate unlimited");
    apply.end().ok();
    assert_eq!(calls(&bed, "clone").len(), 5);
}

#[test]
fn what_may_pass_is_tried_a_bounded_number_of_times() {
    let bed = one_node(&["retries = 2"]);
    for (message, reason) in [
        (LOCK_TIMEOUT, "Locked"),
        ("cluster not ready - no quorum?", "NoQuorum"),
        ("storage 'local-lvm' is not online", "StorageUnavailable"),
    ] {
        let before = calls(&bed, "clone").len();
        bed.fault(&["fail", "clone", message, "--count", "3"]);
        let apply = bed.apply(&fleet("count: 1"), &[]).exits(1).says(message);
        assert_failed(&apply.vms()[0], reason, "(tried 3 times)");
        assert_eq!(calls(&bed, "clone").len() - before, 3);
    }
    drover(&bed, "retry f --yes").ok();
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn a_step_whose_rollback_undoes_the_one_before_is_bounded_too() {
    let bed = one_node(&["retries = 1"]);
    bed.fault(&["fail", "template", LOCK_TIMEOUT, "--at", "stub", "--count", "6"]);
    let apply = bed.apply(&image_fleet(&bed), &[]).exits(1);
    assert_failed(&apply.vms()[0], "Locked", "qm template");
    assert_eq!(calls(&bed, "template").len(), 2);
    assert_eq!(vmids(&bed), [TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}

/// Applies, with a fault that begins when the clone has been called.
fn spoil_clone<'a>(bed: &'a drover_e2e::Bed, line: &str) -> Background<'a> {
    fault(bed, "pause clone begin");
    let apply = Background::apply(bed, "apply", &fleet("clone: full"));
    fault(bed, "wait clone begin");
    fault(bed, line);
    fault(bed, "resume clone begin");
    apply
}

#[test]
fn a_storage_that_is_briefly_away_is_waited_for() {
    let bed = one_node(&[]);
    let apply = spoil_clone(&bed, "storage local-lvm offline");
    apply.await_text("of 12 after");
    fault(&bed, "storage local-lvm ok");
    apply.end().ok();
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn quorum_that_is_briefly_lost_is_waited_for() {
    let bed = one_node(&[]);
    let apply = spoil_clone(&bed, "quorum lost");
    apply.await_text("no quorum");
    fault(&bed, "quorum back");
    apply.end().ok();
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn quorum_that_stays_lost_ends_the_wait() {
    let bed = one_node(&["retries = 1", "lock_timeout = \"300ms\""]);
    assert_failed(&spoil_clone(&bed, "quorum lost").end().exits(1).vms()[0], "NoQuorum", "quorum");
    fault(&bed, "quorum back");
    drover(&bed, "retry f --yes").ok();
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn a_full_storage_fails_at_once() {
    let bed = one_node(&[]);
    let apply = spoil_clone(&bed, "storage local-lvm full").end().exits(1);
    assert_failed(&apply.vms()[0], "StorageFull", "qm clone");
    assert_eq!(calls(&bed, "clone").len(), 1);
    assert_eq!(vmids(&bed), [TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn a_value_that_proxmox_refuses_fails_at_once() {
    let bed = one_node(&[]);
    // No plan knows every slot that the VM will have.
    let apply = bed.apply(&fleet("options: { boot: order=scsi0;scsi29 }"), &[]).exits(1);
    assert_failed(&apply.vms()[0], "InvalidConfiguration", "scsi29");
    assert_eq!(calls(&bed, "set").len(), 2, "one asks about the value, and one sets it");
}

#[test]
fn one_failure_does_not_stop_the_rest() {
    let bed = one_node(&[]);
    fault(&bed, "fail start broken --vmid 701");
    let vms = bed.apply(&fleet("count: 3"), &[]).exits(1).vms();
    assert_eq!([&vms[0].phase, &vms[2].phase], ["Ready"; 2]);
    assert_failed(&vms[1], "TaskFailed", "broken");
    drover(&bed, "logs f/web-2").says("TASK ERROR: broken");
    drover(&bed, "retry f --yes").ok();
    assert_eq!(calls(&bed, "clone").len(), 3);
}

#[test]
fn many_alike_halt_the_group_and_are_reported_once() {
    let bed = one_node(&["copies_per_storage = 1"]);
    fault(&bed, "fail clone broken --count 5");
    // The sixth cannot end, so only the halt ends this apply.
    fault(&bed, "copy-rate 0");
    bed.write("fleet.yaml", fleet("count: 9, clone: full"));
    let apply = drover(&bed, "apply fleet.yaml --yes").exits(1);
    assert_eq!(apply.stderr.matches("broken").count(), 1, "{}", apply.stderr);
    assert_eq!(apply.stdout.matches("broken").count(), 1, "{}", apply.stdout);
    let count = |reason| bed.status().iter().filter(|vm| vm.reason.as_deref() == reason).count();
    assert_eq!((count(Some("TaskFailed")), count(Some("Halted"))), (5, 4));
    assert_eq!(vmids(&bed), [TEMPLATE]);

    fault(&bed, "clear");
    assert_eq!(drover(&bed, "retry f --yes --json").ok().vms().len(), 9);
}

#[test]
fn a_task_with_warnings_is_a_success_that_shows_them() {
    let bed = one_node(&[]);
    bed.fault(&["warn", "start", "iothread is ignored"]);
    bed.write("fleet.yaml", fleet("count: 1"));
    drover(&bed, "apply fleet.yaml --yes").ok().says("warning: ").says("iothread is ignored");
    assert!(bed.tasks("qmstart")[0].1.contains("TASK WARNINGS: 1"));
}

#[test]
fn exit_0_with_a_failed_task_is_a_failure() {
    let bed = one_node(&[]);
    fault(&bed, "fail resize broken --count 2");
    assert_failed(&bed.apply(&fleet("disk: 1G"), &[]).exits(1).vms()[0], "TaskFailed", "broken");
    // The same failure by hand, to show that `qm` does exit 0.
    admin(&bed, "qm disk resize 700 scsi0 1G").says("broken");
}

#[test]
fn a_vm_that_is_already_running_has_been_started() {
    let bed = one_node(&[]);
    fault(&bed, "pause start begin");
    let apply = Background::apply(&bed, "apply", &fleet("count: 1"));
    fault(&bed, "wait start begin");
    admin(&bed, "qm start 700");
    let process = bed.process_of(700);
    fault(&bed, "resume start begin");
    assert_eq!(apply.end().ok().vms()[0].phase, "Ready");
    assert!(bed.tasks("qmstart").iter().any(|(_, log)| log.contains("already running")));
    assert_eq!(bed.process_of(700), process);
}
