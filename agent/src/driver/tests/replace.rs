//! A replace, and its revert.

use super::*;

/// The config after `Detach`, and after `Move`.
const DETACHED: &str =
    "scsi2: s:vm-100-disk-2,size=1G\nunused0: s:vm-100-disk-0\nunused1: s:vm-100-disk-1\n";
const NEW_DISK: &str = "scsi0: s:vm-100-disk-3,size=4G\n";
const DONOR: &str = "boot: order=scsi0\nscsi0: s:vm-900-disk-0,size=4G\n";

fn replace() -> Case {
    let mut case = Case::built(OperationKind::Replace);
    let operation = &mut case.guest.order.operation;
    (operation.donor_vmid, operation.donor_uid, operation.may_restart) =
        (900, "donor".into(), true);
    case.node.configs.insert(900, marked(900, "donor", DONOR));
    case.consent_to(&["scsi0", "scsi1"]);
    case
}

fn detached() -> Case {
    let mut case = replace();
    assert_eq!(case.need(Step::Detach), "qm set 100 --delete scsi0,scsi1 --description …");
    case.set_config(DETACHED);
    assert_eq!(case.need(Step::Detach), "done");
    case
}

fn installed() -> Case {
    let mut case = detached();
    assert_eq!(
        case.need(Step::Move),
        "qm disk move 900 scsi0 --target-vmid 100 --target-disk scsi0"
    );
    case.set_config(&format!("{DETACHED}{NEW_DISK}"));
    assert_eq!(case.need(Step::Move), "done");
    assert_eq!(case.need(Step::Fit), "qm set 100 --boot order=scsi0");
    case.set_config(&format!("{DETACHED}{NEW_DISK}boot: order=scsi0\n"));
    assert!(case.guest.is_half_swapped());
    assert_eq!(case.need(Step::Fit), "done");
    assert!(!case.guest.is_half_swapped());
    case.ledger = Some(case.disks().entries());
    case
}

#[test]
fn the_old_disks_are_erased_only_once_the_vm_is_ready_on_the_new() {
    let mut case = installed();
    case.node.running = true;
    assert_eq!(case.need(Step::Discard), "done");
    case.guest.entry.report.swap.as_mut().unwrap().proven = true;
    assert_eq!(case.need(Step::Discard), "qm set 100 --delete unused0,unused1");
    case.set_config(NEW_DISK);
    assert_eq!(case.need(Step::Discard), "done");
    assert_eq!(case.guest.open_swap(), None);
}

#[test]
fn an_old_disk_whose_consent_was_taken_back_stays_and_keeps_the_swap_open() {
    let mut case = installed();
    case.consent_to(&[]);
    assert_eq!(case.need(Step::Discard), "done");
    assert_eq!(case.guest.entry.report.warnings.len(), 2);
    assert!(case.guest.open_swap().is_some());
}

#[test]
fn a_replace_that_cannot_work_costs_no_downtime() {
    type Change = fn(&mut Case);
    let refusals: [(Change, &str); 5] = [
        (|it| it.consent_to(&["scsi0"]), "Protected: s:vm-100-disk-1"),
        (|it| it.set_config(&format!("{VM}protection: 1")), "Protected: VM 100 is protected"),
        (|it| it.set_config(&format!("{VM}[a]\nsnaptime: 1")), "Protected: its snapshot a"),
        (|it| _ = it.node.configs.insert(900, config(DONOR)), "TaskFailed: VM 900, which held"),
        (
            |it| _ = it.node.configs.insert(900, marked(900, "donor", "scsi2: s:vm-900-disk-0")),
            "InvalidConfiguration: its new source has a disk at scsi2",
        ),
    ];
    for (change, refusal) in refusals {
        let mut case = replace();
        case.node.running = true;
        assert!(case.need(Step::Shutdown).starts_with("qm shutdown"));
        change(&mut case);
        for step in [Step::Shutdown, Step::Detach] {
            assert!(case.need(step).starts_with(refusal), "{}", case.need(step));
        }
        assert_eq!(case.guest.entry.report.swap, None);
    }
}

#[test]
fn the_disks_of_a_running_vm_are_not_swapped() {
    let mut case = replace();
    case.node.running = true;
    assert!(case.need(Step::Detach).starts_with("retry TaskFailed: someone started it"));
}

#[test]
fn snapshots_that_the_plan_named_are_deleted() {
    let mut case = replace();
    assert_eq!(case.need(Step::DeleteSnapshots), "done");
    case.set_config(&format!("{VM}[a]\nsnaptime: 1\n"));
    case.guest.order.consent.as_mut().unwrap().snapshots = case.config().snapshot_list();
    assert_eq!(case.need(Step::DeleteSnapshots), "qm delsnapshot 100 a");
}

#[test]
fn a_new_disk_is_moved_only_from_the_donor_into_a_free_slot() {
    let mut case = detached();
    case.node.flock = Some((900, false));
    assert_eq!(case.need(Step::Move), "waiting: VM 900 is locked by pid 7 [Locked]");
    case.node.flock = None;
    case.node.configs.insert(900, marked(900, "donor", "scsi0: s:vm-900-disk-5"));
    assert_eq!(
        case.need(Step::Move),
        "TaskFailed: its new disk s:vm-900-disk-0 is no longer in VM 900"
    );
    case.set_config(&format!("{DETACHED}{NEW_DISK}"));
    assert!(
        case.need(Step::Move).starts_with("NotOurs: the disk at scsi0 is not drover's to erase")
    );
}

#[test]
fn a_disk_that_was_renamed_but_not_attached_is_found_by_its_stamp() {
    let (mut case, stamp) = (replace(), pb::Stamp { token: "uuid".into(), born_ms: 1 });
    case.node.stamps = [("s:vm-900-disk-0".into(), stamp.clone())].into();
    case.action(Step::Detach);
    case.set_config(DETACHED);
    case.node.stamps = [("s:vm-100-disk-3".into(), stamp)].into();
    assert_eq!(case.need(Step::Move), "qm set 100 --scsi0 s:vm-100-disk-3,size=4G");
}

fn revert() -> Case {
    let mut case = installed();
    case.guest.order.operation.set_kind(OperationKind::Revert);
    case.consent_to(&["scsi0"]);
    case
}

#[test]
fn a_revert_detaches_and_erases_the_new_disks_and_then_attaches_the_old() {
    let mut case = revert();
    case.protect();
    assert_eq!(case.need(Step::Restore), "qm set 100 --delete scsi0 --description …");
    case.set_config(&format!("{DETACHED}unused2: s:vm-100-disk-3\n"));
    assert_eq!(case.need(Step::Restore), "qm set 100 --delete unused2 --description …");
    case.set_config(DETACHED);
    let attach = "--scsi0 s:vm-100-disk-0,size=4G --scsi1 s:vm-100-disk-1,serial=db,size=1G";
    assert_eq!(case.need(Step::Restore), format!("qm set 100 --boot order=scsi0 {attach}"));
    case.set_config(VM);
    assert_eq!(case.need(Step::Restore), "done");
    let report = &case.guest.entry.report;
    assert_eq!((&report.swap, &report.system_disks), (&None, &vec!["scsi0".into()]));
}

#[test]
fn a_revert_that_cannot_end_well_erases_nothing() {
    let mut case = revert();
    case.set_config(&format!("{NEW_DISK}unused1: s:vm-100-disk-1\n"));
    assert_eq!(
        case.need(Step::Restore),
        "TaskFailed: its old disk s:vm-100-disk-0 is no longer in the VM"
    );
    case.set_config(&format!("{DETACHED}{NEW_DISK}scsi1: s:vm-100-disk-8\n"));
    assert!(case.need(Step::Restore).starts_with("NotOurs: the disk at scsi1"));
    case.set_config(&format!("{DETACHED}{NEW_DISK}"));
    case.consent_to(&[]);
    assert!(case.need(Step::Restore).starts_with("Protected: s:vm-100-disk-3"));
}

#[test]
fn a_cancel_forgets_a_swap_only_if_it_has_changed_nothing() {
    let mut guest = detached().guest;
    guest.forget_unstarted_swap(&config(DETACHED));
    assert!(guest.open_swap().is_some());
    guest.forget_unstarted_swap(&config(VM));
    assert_eq!(guest.open_swap(), None);
}
