//! Consent is to the very volumes that a plan named, for as long as nobody takes it back.

use drover_e2e::Bed;

use crate::lab::*;

/// The destroy of `web-1` has reached its agent, which has gone down since.
fn destroy_in_waiting() -> Bed {
    let bed = built("");
    fingerprint(&bed, VM, "scsi0");
    qm(&bed, "set 100 --lock backup");
    drover(&bed, "destroy f --yes --detach").ok();
    bed.await_vm("web-1", |vm| vm.more["detail"].as_str().is_some_and(|it| it.contains("backup")));
    bed.sandbox("kill", &["pve1"]).ok();
    qm(&bed, "unlock 100");
    bed
}

#[test]
fn a_disk_added_after_the_plan_stops_a_destroy_before_the_vm_is_stopped() {
    let bed = destroy_in_waiting();
    qm(&bed, "set 100 --scsi5 local-lvm:1");
    fingerprint(&bed, VM, "scsi5");
    revive(&bed);
    let vm = at_rest(&bed);
    assert_intact(&bed, VM, "scsi5");
    assert!(bed.process_of(VM).is_some());
    assert_eq!(vm.reason.as_deref(), Some("Protected"));

    drover(&bed, "retry f --yes").exits(5).says("vm-100-disk-1 (1G), not made by drover");
    drover(&bed, "retry f --yes --allow delete").ok();
    assert_eq!(fingerprinted(&bed), [""; 0]);
}

#[test]
fn a_cancel_while_the_agent_is_down_holds_when_it_returns() {
    let bed = destroy_in_waiting();
    drover(&bed, "cancel f --yes --detach").ok();
    bed.sandbox("kill", &["coordinator"]).ok();
    bed.sandbox("start", &["pve1"]);
    drover_e2e::eventually("the agent at work alone", || {
        bed.process_of(VM).is_none().then_some(())
    });
    revive(&bed);
    assert_eq!(at_rest(&bed).reason.as_deref(), Some("Cancelled"));
    assert_intact(&bed, VM, "scsi0");
}

#[test]
fn a_vm_with_a_snapshot_is_left_out_of_a_replace_unless_that_may_go() {
    let bed = built("count: 2");
    qm(&bed, "snapshot 100 before --vmstate 1");
    let new = fleet("count: 2").replace("old.qcow2", "new.qcow2");
    let partly = bed.apply(&new, &["--allow", "replace"]).exits(1);
    assert!(boots(&bed, 100, OLD) && boots(&bed, 101, NEW));
    assert!(partly.json()["refused"][0]["message"].as_str().unwrap().contains("f/web-1"));
    drover(&bed, "replace f --yes")
        .exits(1)
        .says("--allow delete-snapshots")
        .says("replace  web-2");
    assert!(bed.guest(VM).text.contains("[before]"));

    let wholly = bed.apply(&new, &["--allow", "replace,delete-snapshots"]).ok();
    assert!(boots(&bed, 100, NEW) && !bed.guest(VM).text.contains("[before]"));
    assert_eq!(
        erases(&wholly),
        ["local-lvm:vm-100-disk-0 system", "local-lvm:vm-100-state-before added"]
    );
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn destroy_frees_a_disk_that_only_a_snapshot_names() {
    let bed = built("start: false");
    qm(&bed, "set 100 --scsi5 local-lvm:1");
    qm(&bed, "snapshot 100 before");
    qm(&bed, "set 100 --delete scsi5");
    let path = bed.config_path("pve1", VM);
    let lines = Vec::from_iter(bed.guest(VM).text.lines().map(str::to_owned));
    let without_unused = lines.iter().filter(|line| !line.starts_with("unused"));
    std::fs::write(path, without_unused.map(|line| format!("{line}\n")).collect::<String>())
        .unwrap();
    let destroyed = drover(&bed, "destroy f --yes --json").ok();
    assert_eq!(bed.leftovers(), [""; 0]);
    assert!(erases(&destroyed).contains(&"local-lvm:vm-100-disk-1 added".to_owned()));
}

#[test]
fn prune_names_a_disk_that_was_added_to_a_base() {
    let bed = built("start: false");
    drover(&bed, "destroy f --yes").ok();
    qm(&bed, "set 90000 --scsi5 local-lvm:1");
    drover(&bed, "image prune --yes").ok().says("-90000-disk-1 (1G), not made by drover");
    assert_eq!(bed.volumes().len(), 0);
}
