use super::*;
use crate::driver::rollback::plan::{DiskInUse, disk_in_use};
use crate::pve::monitor::Mirrors;

fn moving(to: pb::Destination) -> Case {
    let mut case = Case::built(OperationKind::Move);
    case.guest.order.operation.destination = Some(pb::Destination { from: "a".into(), ..to });
    case
}

fn to_node(node: &str) -> pb::Destination {
    pb::Destination { node: node.into(), ..Default::default() }
}

#[test]
fn a_migration_answers_for_every_local_disk_and_is_done_on_its_target() {
    let mut case = moving(to_node("b"));
    assert_eq!(case.need(Step::MoveVm), "qm migrate 100 b --online 1 --with-local-disks 1");
    let action = case.action(Step::MoveVm);
    assert_eq!((action.footprint.erases.len(), action.total_bytes), (3, 6 << 30));
    assert_eq!(moving(to_node("a")).need(Step::MoveVm), "done");
}

#[test]
fn a_migration_by_ha_is_asked_for_once_and_then_followed() {
    let mut case = moving(to_node("b"));
    case.node.in_ha = true;
    assert_eq!(case.action(Step::MoveVm).footprint.erases, [""; 0]);
    case.node.lock_holder = Some("a task".into());
    assert_eq!(case.after("").need(Step::MoveVm), "HA is moving it to b");
    case.node.lock_holder = None;
    assert_eq!(case.need(Step::MoveVm), "waiting for HA to move it [TaskFailed]");
    case.node.ha_is_overdue = true;
    assert_eq!(case.need(Step::MoveVm), "retry TaskFailed: HA has not begun to move it");
    case.node.ha_failure = Some(Failure::new(pb::Reason::TaskFailed, "no route", ""));
    assert_eq!(case.need(Step::MoveVm), "TaskFailed: no route");
}

#[test]
fn disks_move_one_by_one_on_the_node_that_the_plan_chose_and_none_of_another_vm() {
    let keys = |keys: &[&str]| keys.iter().map(ToString::to_string).collect();
    let (disks_before, disks_after) = (keys(&["scsi0", "scsi1"]), keys(&["scsi2"]));
    let mut case = moving(pb::Destination {
        storage: "nas".into(),
        disks_before,
        disks_after,
        ..to_node("b")
    });
    assert_eq!(case.need(Step::MoveDisk), "qm disk move 100 scsi0 nas --format qcow2 --delete 1");
    case.set_config(
        "scsi0: nas:100/vm-100-disk-0.qcow2\nscsi1: s:vm-200-disk-0\nscsi2: s:vm-100-disk-2\n",
    );
    assert_eq!(case.need(Step::MoveDisk), "done");
}

#[test]
fn a_vm_is_not_taken_from_a_node_that_is_online_nor_with_a_disk_that_no_plan_lists() {
    let claim = |listed: &[&str], is_online| {
        let lost_volumes = listed.iter().map(ToString::to_string).collect();
        let to = pb::Destination { from: "b".into(), lost_volumes, ..to_node("a") };
        let config = config(
            "ide2: s:vm-100-cloudinit,media=cdrom\nscsi0: s:vm-100-disk-0\nscsi1: nas:100/vm-100-disk-0.raw\n",
        );
        describe(
            steps::check_claim(&to, &config, &storage::parse(STORAGES), is_online)
                .map(|()| Need::Done),
        )
    };
    assert_eq!(claim(&["s:vm-100-disk-0"], false), "done");
    assert!(claim(&["s:vm-100-disk-0"], true).ends_with("which is online again"));
    assert!(
        claim(&[], false).ends_with("it would lose s:vm-100-disk-0, which no approved plan lists")
    );
}

#[test]
fn the_disk_that_a_vm_uses_after_a_killed_move_is_told_by_its_mirror_and_the_log() {
    use {DiskInUse::*, Mirrors as M};
    let (began, switching) =
        ("drive mirror is starting", "drive mirror is starting\nCompleting block job");
    let cases = [
        ("", None, Original),
        ("", Some(M::None), Original),
        (began, Some(M::Unfinished), Original),
        (began, Some(M::Concluded), Copy),
        (began, Some(M::None), Unknown),
        (began, None, Original),
        (switching, Some(M::Unfinished), Original),
        (switching, Some(M::None), Copy),
        (switching, None, Copy),
        ("drive mirror is starting\nCancelling block job", Some(M::Concluded), Original),
        ("Completing block job\nCancelling block job", Some(M::None), Unknown),
    ];
    for (log, mirrors, wanted) in cases {
        assert_eq!(disk_in_use(log, mirrors), wanted, "{log:?} and {mirrors:?}");
    }
}
