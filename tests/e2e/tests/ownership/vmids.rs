//! A VMID says nothing of whose a VM is.

use std::fs;

use drover_e2e::{Bed, Ran, binary, eventually};
use nix::sys::signal::{Signal, kill};

use crate::scene::*;

#[test]
fn destroy_spares_a_stranger_under_our_old_vmid() {
    let bed = built(&[]);
    admin(&bed, "qm stop 700 && qm destroy 700");
    let theirs = stranger(&bed, 700);
    bed.await_vm("web-1", |vm| vm.phase == "Missing" && detail(vm).contains("another VM on pve1"));

    drover(&bed, "destroy f --yes").ok().says("already gone");
    theirs.assert_untouched(&bed);
    assert!(bed.status().is_empty());
}

#[test]
fn apply_builds_beside_a_stranger_under_our_old_vmid() {
    let bed = built(&[]);
    admin(&bed, "qm stop 700 && qm destroy 700");
    let theirs = stranger(&bed, 700);
    bed.await_vm("web-1", |vm| vm.phase == "Missing");

    assert_eq!(bed.apply(&fleet("count: 1"), &[]).ok().vms()[0].vmid, 701);
    theirs.assert_untouched(&bed);
}

#[test]
fn a_fixed_vmid_that_is_taken_is_refused_by_the_plan() {
    let bed = one_node(&[]);
    let theirs = stranger(&bed, 700);
    bed.apply(&fleet("vmid: 700"), &[]).exits(2).says("VmidTaken").says("VM 700 (theirs) on pve1");
    theirs.assert_untouched(&bed);
}

/// The stranger comes when our clone has been called and has yet to write anything.
fn lose_the_race(bed: &Bed, keys: &str) -> (Ran, Likeness) {
    fault(bed, "pause clone begin");
    let apply = Background::apply(bed, "apply", &fleet(keys));
    fault(bed, "wait clone begin");
    let theirs = stranger(bed, 700);
    fault(bed, "resume clone begin");
    (apply.end(), theirs)
}

#[test]
fn a_vmid_taken_after_the_plan_is_exchanged() {
    let bed = one_node(&[]);
    let (apply, theirs) = lose_the_race(&bed, "count: 1");
    assert_eq!(apply.ok().vms()[0].vmid, 701);
    drover(&bed, "explain f/web-1").says("takes VMID 701 instead of 700");
    drover(&bed, "destroy f --yes").ok();
    theirs.assert_untouched(&bed);
    assert_eq!(vmids(&bed), [700, TEMPLATE]);
}

#[test]
fn a_fixed_vmid_taken_after_the_plan_fails_and_is_never_acted_on() {
    let bed = one_node(&[]);
    let (apply, theirs) = lose_the_race(&bed, "vmid: 700");
    assert_failed(&apply.exits(1).vms()[0], "VmidTaken", "700");
    assert_failed(
        &drover(&bed, "retry f --yes --json").exits(1).vms()[0],
        "VmidTaken",
        "by another VM on pve1",
    );
    drover(&bed, "doctor --fix");
    drover(&bed, "destroy f --yes").ok();
    theirs.assert_untouched(&bed);
    assert_eq!(vmids(&bed), [700, TEMPLATE]);
}

#[test]
fn the_vmid_of_a_failed_clone_may_go_to_a_stranger() {
    let bed = one_node(&[]);
    fault(&bed, "fail clone broken");
    assert_failed(&bed.apply(&fleet("count: 1"), &[]).exits(1).vms()[0], "TaskFailed", "broken");
    let theirs = stranger(&bed, 700);
    assert_eq!(drover(&bed, "retry f --yes --json").ok().vms()[0].vmid, 701);
    theirs.assert_untouched(&bed);
}

#[test]
fn a_hand_made_clone_inherits_the_marker_and_is_not_ours() {
    let bed = built(&[]);
    admin(&bed, "qm clone 700 701 --full 1 --name web-2 && qm start 701");
    assert!(bed.guest(701).text.contains("fleet=f"));
    let copy = Likeness::of(&bed, 701);

    assert_eq!(bed.apply(&fleet("count: 2"), &[]).ok().vms()[1].vmid, 702);
    drover(&bed, "destroy f --yes").ok();
    copy.assert_untouched(&bed);
    assert_eq!(vmids(&bed), [701, TEMPLATE]);
}

#[test]
fn a_hand_made_clone_under_the_same_vmid_is_not_ours() {
    let bed = built(&[]);
    admin(&bed, "qm stop 700 && qm clone 700 701 --full 1 && qm destroy 700");
    admin(&bed, "qm clone 701 700 --full 1 --name web-1 && qm destroy 701 && qm start 700");
    assert!(bed.guest(700).text.contains("vmid=700"));
    let copy = Likeness::of(&bed, 700);
    bed.await_vm("web-1", |vm| vm.phase == "Missing" && detail(vm).contains("now belongs"));

    assert_eq!(bed.plan(&fleet("count: 1"), &[]).ok().json()["actions"][0]["vmid"], 701);

    let destroy = drover(&bed, "destroy f --yes").ok();
    copy.assert_untouched(&bed);
    assert!(!destroy.says("already gone").stdout.contains("erases"));
}

const STUB: &str = "lock: create\n";

fn base_vmid(bed: &Bed) -> u32 {
    let images = drover(bed, "image list --json").json();
    let vmid = images["images"].as_array().unwrap().iter().find_map(|it| it["vmid"].as_u64());
    vmid.unwrap().try_into().unwrap()
}

#[track_caller]
fn assert_stub_was_left(bed: &Bed, vmid: u32) {
    assert_ne!(base_vmid(bed), vmid);
    drover(bed, "doctor --fix").says(&format!("qm unlock {vmid}"));
    drover(bed, "destroy f --yes").ok();
    drover(bed, "image prune --yes").ok();
    assert_eq!(bed.guest(vmid).text, STUB);
    assert_eq!(bed.leftovers(), [format!("{vmid} has lock create")]);
}

#[test]
fn a_stub_that_was_there_before_is_left() {
    let bed = one_node(&[]);
    let vmid = drover_proto::VmidRange::BASES.first().get();
    bed.place("pve1", vmid, STUB);
    bed.apply(&image_fleet(&bed), &[]).ok();
    assert_stub_was_left(&bed, vmid);
}

#[test]
fn a_stub_that_comes_between_intent_and_call_is_left() {
    let bed = one_node(&[]);
    let apply = apply_until(&bed, &image_fleet(&bed), "import:before");
    let vmid = drover_proto::VmidRange::BASES.first().get();
    bed.place("pve1", vmid, STUB);
    kill(agent_pid(&bed), Signal::SIGCONT).unwrap();
    // It stops again before its import under the next VMID.
    await_stopped(&bed);
    kill(agent_pid(&bed), Signal::SIGCONT).unwrap();
    apply.end().ok();
    assert_stub_was_left(&bed, vmid);
}

#[test]
fn a_stub_that_comes_after_the_intent_of_an_agent_that_dies_is_left() {
    let bed = one_node(&[]);
    let apply = apply_until(&bed, &image_fleet(&bed), "import:before");
    let vmid = drover_proto::VmidRange::BASES.first().get();
    bed.place("pve1", vmid, STUB);
    bed.sandbox("kill", &["pve1"]).ok();
    bed.sandbox("start", &["pve1"]).ok();
    apply.end().ok();
    assert_stub_was_left(&bed, vmid);
}

#[test]
fn two_coordinators_share_a_cluster_and_a_fleet_name() {
    let bed = built(&[]);
    let ours = Likeness::of(&bed, 700);

    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let other = |line: &str| {
        let mut command = bed.drover_command(&line.split(' ').collect::<Vec<_>>());
        command.env("DROVER_CONFIG", bed.path("other.toml"));
        command
    };
    Ran::of(&mut other(&format!("init --dir other --listen {port} --address {port}"))).ok();
    let _serve = Background::of(&bed, "serve", &mut other("serve --dir other"));
    let token = eventually("the second coordinator", || {
        let ran = Ran::of(&mut other("token --json"));
        (ran.code == Some(0)).then(|| ran.json()["token"].as_str().unwrap().to_owned())
    });
    let paths = [binary("drover-agent"), bed.on("pve1", ""), bed.path("other-agent")];
    let [program, root, state] = paths.each_ref().map(|path| path.to_str().unwrap());
    let agent = |words: &[&str]| {
        bed.sandbox_command("run", &[&["pve1", program, "--root", root], words].concat())
    };
    Ran::of(&mut agent(&["join", &token])).exits(1).says("pass --state");
    Ran::of(&mut agent(&["join", &token, "--state", state])).ok();
    let _agent = Background::of(&bed, "agent", &mut agent(&["run", "--state", state]));
    eventually("the second agent", || {
        (Ran::of(&mut other("nodes --json")).json()["nodes"][0]["connected"] == true).then_some(())
    });

    fs::copy(bed.path("fleet.yaml"), bed.path("same.yaml")).unwrap();
    let take = format!("recover same.yaml --yes --from {}", crate::recovery::ca_of(&bed, 700));
    Ran::of(&mut other(&take)).exits(2).says("is not lost");
    assert_eq!(Ran::of(&mut other("apply same.yaml --yes --json")).ok().vms()[0].vmid, 701);
    let theirs = Likeness::of(&bed, 701);
    ours.assert_untouched(&bed);
    drover(&bed, "destroy f --yes").ok();
    drover(&bed, "doctor --fix").ok();
    theirs.assert_untouched(&bed);
    Ran::of(&mut other("destroy f --yes")).ok();
    assert_eq!(vmids(&bed), [TEMPLATE]);
}
