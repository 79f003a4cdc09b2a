//! `cancel`, `retry`, `destroy`, `explain` and `doctor` on work that is under way or has gone wrong.

use drover_e2e::Bed;
use serde_json::Value;

use crate::scene::*;

fn cancel_then_retry(bed: &Bed, file: &str, verb: &str) {
    fault(bed, &format!("pause {verb} copying"));
    let apply = Background::apply(bed, "apply", file);
    fault(bed, &format!("wait {verb} copying"));
    assert_failed(&drover(bed, "cancel f --yes --json").ok().vms()[0], "Cancelled", "cancelled");
    apply.end().exits(1);
    assert_eq!(vmids(bed), [TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
    // A second signal would have cut Proxmox's own rollback short, and left it to drover.
    let (_, log) = bed.tasks(&format!("qm{verb}")).remove(0);
    assert!(log.contains("TASK ERROR") && log.contains("interrupt"), "{log}");
    assert_eq!(calls(bed, "destroy"), [Value::Null; 0]);

    fault(bed, "clear");
    assert_eq!(drover(bed, "retry f --yes --json").ok().vms()[0].phase, "Ready");
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn an_import_can_be_cancelled_and_retried() {
    let bed = one_node(&[]);
    cancel_then_retry(&bed, &image_fleet(&bed), "create");
}

#[test]
fn a_clone_can_be_cancelled_and_retried() {
    cancel_then_retry(&one_node(&[]), &fleet("clone: full"), "clone");
}

#[test]
fn destroy_overtakes_an_apply() {
    let bed = one_node(&[]);
    fault(&bed, "pause clone copying --vmid 701");
    let apply = Background::apply(&bed, "apply", &fleet("count: 3, clone: full"));
    fault(&bed, "wait clone copying");
    bed.await_vm("web-1", |vm| vm.phase == "Ready");
    drover(&bed, "destroy f --yes").ok();
    assert_eq!(vmids(&bed), [TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
    apply.end().exits(1).says("another command removed 3 VMs");
}

#[test]
fn a_killed_apply_is_finished_by_the_next() {
    let bed = one_node(&[]);
    fault(&bed, "pause clone end");
    let first = Background::apply(&bed, "first", &fleet("count: 1"));
    fault(&bed, "wait clone end");
    drop(first);
    let second = Background::apply(&bed, "second", &fleet("count: 1"));
    second.await_text("web-1 on pve1");
    fault(&bed, "resume clone end");
    assert_eq!(second.end().ok().vms()[0].phase, "Ready");
    assert_eq!(calls(&bed, "clone").len(), 1);
}

#[test]
fn explain_names_the_holder_of_a_lock_and_its_task() {
    let bed = built(&[]);
    fault(&bed, "pause resize stub");
    let mut resize = bed.sandbox_command("qm", &["pve1", "disk", "resize", "700", "scsi0", "1G"]);
    let resize = Background::of(&bed, "resize", &mut resize);
    let worker = fault(&bed, "wait resize stub").json()["worker"].clone();
    let destroy = Background::destroy(&bed);
    destroy.await_text("is locked by");
    let (upid, _) = bed.tasks("resize").remove(0);
    drover(&bed, "explain f/web-1").says(&format!("locked by pid {worker} (task {upid})"));
    fault(&bed, "resume resize stub");
    resize.end().ok();
    destroy.end().ok();
}

fn troubles(bed: &Bed, command: &str) -> Vec<Value> {
    let mut findings = drover(bed, command).json()["findings"].as_array().unwrap().clone();
    findings.retain(|finding| finding["level"] != "ok");
    findings
}

#[test]
fn doctor_lists_what_other_tools_left_with_commands_that_clear_it() {
    let bed = cluster("2");
    bed.place("pve2", 300, "lock: create\n");
    bed.place("pve1", 301, "lock: backup\nname: kept\nscsi0: local-lvm:vm-301-disk-0,size=4M\n");
    loose_volume(&bed, 300, "disk-0");
    admin(&bed, "pvesm alloc nfs 302 vm-302-disk-0.raw 4M");
    let before = (bed.guests(), bed.volumes());

    let findings = troubles(&bed, "doctor --fix --json");
    assert_eq!((bed.guests(), bed.volumes()), before);
    assert_eq!(findings.len(), 4, "{findings:#?}");
    for finding in &findings {
        assert!(finding["ours"] == false && finding["fixed"] == false, "{finding}");
        let [node, command] = ["node", "command"].map(|key| finding[key].as_str().unwrap());
        bed.sandbox("run", &[node, "sh", "-c", command]).ok();
    }
    assert_eq!(troubles(&bed, "doctor --json"), [Value::Null; 0]);
    assert_eq!(bed.leftovers(), NOTHING);
    assert_eq!(vmids(&bed), [301, TEMPLATE]);
}

#[test]
fn doctor_fixes_our_own_failed_rollback_and_nothing_else() {
    let bed = one_node(&["retries = 1"]);
    bed.place("pve1", 300, "lock: clone\n");
    fault(&bed, "pause clone allocated");
    fault(&bed, "fail free broken --count 50");
    let apply = Background::apply(&bed, "apply", &fleet("clone: full"));
    kill_call(&fault(&bed, "wait clone allocated").json());
    assert_failed(&apply.end().exits(1).vms()[0], "TaskFailed", "did not remove it");
    assert_eq!(bed.leftovers().len(), 3, "{:?}", bed.leftovers());
    let ours = troubles(&bed, "doctor --json").iter().filter(|it| it["ours"] == true).count();
    assert_eq!(ours, 2);

    fault(&bed, "clear");
    for finding in troubles(&bed, "doctor --fix --json") {
        assert_eq!(finding["fixed"], finding["ours"], "{finding}");
    }
    assert_eq!(bed.leftovers(), ["300 has lock clone"]);
    drover(&bed, "retry f --yes").ok();
}
