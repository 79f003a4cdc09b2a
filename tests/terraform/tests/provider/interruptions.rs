//! An apply or destroy that does not end well is picked up by the next.

use std::io::{BufRead, BufReader};
use std::process::Child;

use drover_e2e::Ran;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::{Workspace, lab};

const TWO: [&str; 2] = ["192.0.2.50", "192.0.2.51"];

/// Sends the signal to all of its processes, as a terminal does, once a `qm` call of this verb is held up.
fn interrupt(tf: &Workspace, command: &str, verb: &str, signal: Signal) {
    tf.bed.fault(&["pause", verb, "begin"]);
    let child = tf.spawn(&[command, "-auto-approve"]);
    tf.bed.fault(&["wait", verb, "begin"]);
    killpg(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
    let ran = Ran::from(child.wait_with_output().unwrap());
    assert!(ran.code != Some(0) && !ran.stderr.contains("bug in the provider"), "{ran:?}");
}

/// Lets the held-up call go on once this apply has been planned.
fn resume_under(tf: &Workspace, mut child: Child, verb: &str) {
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let has_begun = lines.any(|line| line.contains("Creating...") || line.contains("Modifying..."));
    tf.bed.fault(&["resume", verb, "begin"]);
    let rest = String::from_iter(lines);
    let ran = Ran::from(child.wait_with_output().unwrap()).ok();
    assert!(has_begun && rest.contains("Apply complete"), "{rest}{ran:?}");
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn after_ctrl_c_the_next_command_waits_for_the_work() {
    let tf = Workspace::with(&lab("web = { count = 2 }", ""));
    interrupt(&tf, "apply", "start", Signal::SIGINT);
    assert_eq!(Vec::from_iter(tf.instances().keys()), ["drover_fleet.lab"]);
    let uids = tf.uids();
    resume_under(&tf, tf.spawn(&["apply", "-auto-approve"]), "start");
    assert_eq!((tf.records(), tf.uids()), (TWO.map(String::from).into(), uids));

    // This time the work ends between the plan and its apply.
    interrupt(tf.write(&lab("web = { count = 3 }", "")), "apply", "start", Signal::SIGINT);
    tf.run(&["plan", "-out=saved"]).ok().says("Fleet lab is busy");
    tf.bed.fault(&["resume", "start", "begin"]);
    tf.bed.drover(&["watch", "lab"]).ok();
    tf.run(&["apply", "saved"]).ok();
    assert_eq!(tf.records().len(), 3);
    tf.assert_no_changes();

    interrupt(&tf, "destroy", "destroy", Signal::SIGINT);
    assert_eq!(Vec::from_iter(tf.instances().keys()), ["drover_fleet.lab"]);
    tf.bed.fault(&["resume", "destroy", "begin"]);
    tf.destroy().ok();
    assert_eq!((tf.bed.status().len(), tf.instances().len()), (0, 0));
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_first_apply_that_is_killed_is_found_by_the_next() {
    let tf = Workspace::with(&lab("web = { count = 2 }", ""));
    interrupt(&tf, "apply", "start", Signal::SIGKILL);
    let uids = tf.uids();
    assert_eq!((tf.instances().len(), uids.len()), (0, 2));
    resume_under(&tf, tf.spawn(&["apply", "-auto-approve"]), "start");
    assert_eq!((tf.records(), tf.uids()), (TWO.map(String::from).into(), uids));
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_vm_that_fails_fails_the_apply_and_costs_no_other_vm() {
    let tf = Workspace::with(&lab("web = { count = 2 }", ""));
    let fail = |vmid| tf.bed.fault(&["fail", "start", "the disk is on fire", "--vmid", vmid]);
    fail("701");
    tf.apply()
        .exits(1)
        .says("Fleet lab is not ready")
        .says("the disk is on fire")
        .says("drover destroy lab");
    assert_eq!(tf.instances().len(), 0);
    let uids = tf.uids();
    tf.apply().ok().says("Fleet lab exists already").says(r#""web-2" = "retry"#);
    assert_eq!((tf.records(), tf.uids()), (TWO.map(String::from).into(), uids));

    fail("702");
    tf.write(&lab("web = { count = 3 }", "")).apply().exits(1).says("the disk is on fire");
    assert_eq!(tf.instances()["drover_fleet.lab"]["vms"]["web-3"]["phase"], "Failed");
    assert_eq!(tf.records(), TWO);
    tf.apply().ok().says("1 added, 1 changed, 0 destroyed");
    assert_eq!([700, 701, 702].map(|vmid| tf.bed.boots(vmid)), [1; 3]);

    // VMs that something else has deleted are made again.
    tf.bed.drover(&["destroy", "lab/web-1", "--yes"]).ok();
    tf.apply().ok().says(r#""web-1" = "create""#);
    assert_eq!(tf.bed.status().len(), 3);
}
