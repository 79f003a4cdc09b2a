//! The verbs of the second day as an operator sees them, and the history they leave.

use serde_json::{Value, json};

use crate::bed;

const FLEET: &str =
    "version: 1\nfleet: lab\ngroups:\n  web: { count: 2, template: base, vmid: 700, cores: 1 }\n";

#[test]
fn history_tells_of_every_command_and_outlives_the_fleet() {
    let bed = bed();
    let drover = |line: &str| bed.drover(&Vec::from_iter(line.split(' ')));
    bed.apply(FLEET, &[]).ok();
    bed.apply(FLEET, &[]).ok();
    drover("stop lab").exits(5);
    let stopped = drover("stop lab --yes").ok().says("2 stopped");
    assert!(!stopped.stderr.contains('\u{1b}'), "{:?}", stopped.stderr);
    assert_eq!([700, 701].map(|vmid| bed.process_of(vmid)), [None; 2]);
    drover("start lab/web --yes").ok().says("2 ready");

    let [first, second] = [700, 701].map(|vmid| bed.process_of(vmid).unwrap());
    drover("replace lab/web-1").exits(5).says("! REPLACE");
    drover("replace lab/web-1 --yes").ok();
    assert_ne!(bed.process_of(700).unwrap(), first);
    let released = drover("release lab/web-2 --yes").ok().says("Released 1 VM: 1 left running.");
    assert!(!(released.stdout + &released.stderr).to_lowercase().contains("delet"));
    drover("destroy lab --yes").ok();
    assert_eq!(bed.process_of(701), Some(second));

    bed.sandbox("kill", &["coordinator"]).ok();
    bed.sandbox("start", &["coordinator"]).ok();
    let history = drover("history lab --json").ok().json();
    let told = history["history"].as_array().unwrap().iter().map(|entry| {
        assert_eq!(entry["operator"], "admin");
        json!([entry["command"], entry["actions"][0]["kind"], entry["actions"][0]["names"]])
    });
    let expected = json!([
        ["apply", "create", ["web-1", "web-2"]],
        ["stop", "stop", ["web-1", "web-2"]],
        ["start", "start", ["web-1", "web-2"]],
        ["replace", "replace", ["web-1"]],
        ["release", "release", ["web-2"]],
        ["destroy", "delete", ["web-1"]],
    ]);
    assert_eq!(Value::from_iter(told), expected);
    assert_eq!(drover("history --limit 1").ok().says("delete web-1").stdout.lines().count(), 2);
    drover("history lap").exits(2).says("never been a fleet `lap`");
}

#[test]
fn drift_owed_restarts_and_removed_groups_are_said_aloud() {
    let bed = bed();
    bed.apply(FLEET, &[]).ok();
    let plan = || bed.drover(&["plan", "fleet.yaml"]).ok();
    let status = || bed.drover(&["status"]).ok();

    bed.qm("pve1", &["shutdown", "700"]).ok();
    bed.qm("pve1", &["set", "700", "--cores", "3"]).ok();
    bed.qm("pve1", &["start", "700"]).ok();
    bed.await_vm("web-1", |vm| vm.more["drifted"] == true && vm.phase == "Ready");
    status().says("drift: cores is 3, and the file says 1").says("1 drifted");
    plan().says("drift: cores 3 -> 1").says("Next: drover apply fleet.yaml --allow restart\n");

    // Proxmox keeps this pending while the VM runs.
    bed.qm("pve1", &["set", "700", "--cores", "1"]).ok();
    bed.await_vm("web-1", |vm| vm.more["restart_owed"] == true);
    status().says("restart owed: cores").says("`drover apply FILE --allow restart`");
    bed.apply(FLEET, &["--allow", "restart"]).ok();
    bed.await_vm("web-1", |vm| vm.more["drift"] == json!([]));
    assert_eq!(bed.guest(700).get("cores"), Some("1"));

    bed.write("fleet.yaml", FLEET.replace("web:", "www:").replace("700", "710"));
    plan().says("! GROUP GONE  2 VMs (web-1, web-2): group web is not in the file");
    bed.drover(&["doctor"]).says("certificate");
}
