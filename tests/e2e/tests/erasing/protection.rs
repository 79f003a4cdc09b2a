//! `keep` and `protect` hold from the apply on, against every verb.

use crate::lab::*;

#[test]
fn keep_holds_for_a_vm_whose_turn_in_a_halted_rollout_never_came() {
    let group = "count: 2, rollout: { canary: 1, max_unavailable: 1 }";
    let bed = built(&format!("{group}, cores: 1, {PLAIN_DISK}"));
    let key = fingerprint_data_disk(&bed, 101);
    fault(&bed, "fail start refused --vmid 100");
    let kept = fleet(&format!("{group}, cores: 2, {KEPT_DISK}"));
    bed.apply(&kept, &["--allow", "restart"]).exits(1).says("halted at web-1");
    drover(&bed, "retry f --yes");
    assert_eq!((at_rest(&bed).phase.as_str(), bed.guest(101).get("cores")), ("Ready", Some("1")));

    let system = bed.guest(101).volume("scsi0").to_owned();
    let replace = drover(&bed, "replace f/web-2 --yes --json");
    assert_intact(&bed, 101, &key);
    assert_eq!(erases(&replace.ok()), [format!("{system} system")]);
    drover(&bed, "destroy f/web-2 --yes").exits(5).says("delete-data");
}

#[test]
fn a_protected_vm_is_not_stopped() {
    let bed = built("protect: true");
    let process = bed.process_of(VM).unwrap();
    let stop = drover(&bed, "stop f --yes --json");
    assert_eq!(bed.process_of(VM), Some(process), "it was stopped");
    stop.exits(1).says("Protected");

    bed.apply(&fleet("protect: false"), &[]).ok();
    drover(&bed, "stop f --yes").ok();
    assert_eq!(bed.process_of(VM), None);
}
