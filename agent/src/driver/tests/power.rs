//! `Start`, `Shutdown` and whether to probe.

use super::*;
use crate::driver::order::Power;

fn with_power(power: Power) -> Case {
    let mut case = Case::built(OperationKind::Update);
    case.guest.order.operation.set_power(power);
    case
}

#[test]
fn a_vm_is_started_if_it_should_run_and_does_not() {
    let mut case = with_power(Power::Keep);
    assert_eq!(case.need(Step::Start), "done");
    case.guest.entry.resume = true;
    assert_eq!(case.need(Step::Start), "qm start 100");
    case.node.running = true;
    assert_eq!(case.need(Step::Start), "done");
    assert_eq!(case.asked, ["Process"]);
    assert!(case.guest.has(Condition::Started));
    assert_eq!(with_power(Power::Off).need(Step::Start), "done");
}

#[test]
fn a_start_waits_for_cleanup_for_other_groups_and_for_ha() {
    let mut case = with_power(Power::On);
    case.node.cleanup_pid = Some(9);
    assert_eq!(
        case.need(Step::Start),
        "waiting: Proxmox is cleaning up after VM 100 (pid 9) [Locked]"
    );
    case.guest.order.start_after = vec!["db".into()];
    assert_eq!(case.need(Step::Start), "waiting for db to be ready");
    case.node.in_ha = true;
    assert_eq!(case.after("").need(Step::Start), "waiting for HA to start it [TaskFailed]");
}

#[test]
fn a_vm_without_all_its_disks_is_not_started() {
    let mut case = with_power(Power::On);
    case.set_config("unused0: s:vm-100-disk-0\n");
    assert_eq!(
        case.need(Step::Start),
        "GuestFailed: it has no boot disk: s:vm-100-disk-0 is detached, as unused0"
    );
    case.guest.entry.report.swap = Some(pb::Swap::default());
    assert_eq!(case.need(Step::Start), "TaskFailed: its disks are in the middle of being replaced");
}

#[test]
fn a_running_vm_is_shut_down_only_with_consent_and_a_cause() {
    for (may_restart, pending_drift, need) in [
        (false, true, "done"),
        (true, false, "done"),
        (true, true, "qm shutdown 100 --timeout 0 --forceStop 1"),
    ] {
        let mut case = with_power(Power::Keep);
        case.guest.order.operation.may_restart = may_restart;
        (case.node.running, case.node.pending_drift) = (true, pending_drift);
        assert_eq!(case.need(Step::Shutdown), need);
        assert_eq!(case.guest.entry.resume, need != "done");
        assert_eq!(case.asked.contains(&"HasPendingDrift".into()), may_restart);
    }
}

#[test]
fn a_pending_removal_is_a_cause_to_restart() {
    let mut case = with_power(Power::Keep);
    (case.guest.order.operation.may_restart, case.node.running) = (true, true);
    case.set_config(&format!("{VM}[PENDING]\ndelete: scsi1\n"));
    assert_eq!(case.need(Step::Shutdown), "done");
    case.guest.order.removals.disks = vec!["db".into()];
    assert!(case.need(Step::Shutdown).starts_with("qm shutdown"));
}

#[test]
fn one_that_ha_will_start_counts_as_running() {
    let mut case = with_power(Power::Off);
    assert_eq!(case.need(Step::Shutdown), "done");
    (case.node.in_ha, case.node.ha_keeps_running) = (true, true);
    assert!(case.need(Step::Shutdown).starts_with("qm shutdown"));
    assert_eq!(case.after("").need(Step::Shutdown), "waiting for HA to stop it [TaskFailed]");
}

#[test]
fn a_protected_vm_is_shut_down_only_to_revert() {
    let mut case = with_power(Power::Off);
    case.node.running = true;
    case.protect();
    assert_eq!(
        case.need(Step::Shutdown),
        "Protected: it has `protect: true`, and was not shut down"
    );
    case.guest.order.operation.set_kind(OperationKind::Revert);
    assert!(case.need(Step::Shutdown).starts_with("qm shutdown"));
}

#[test]
fn a_vm_that_stayed_ready_is_probed_only_on_new_disks() {
    let mut guest = with_power(Power::Keep).guest;
    assert_eq!([false, true].map(|running| steps::needs_probe(&guest, running)), [false, true]);
    guest.set(Condition::Ready, true);
    assert!(!steps::needs_probe(&guest, true));
    guest.entry.report.swap = Some(pb::Swap { installed: true, ..Default::default() });
    assert!(steps::needs_probe(&guest, true));
}
