//! Consent, the gate, and the steps that erase.

use drover_proto::pb::Goal;
use drover_proto::pb::owned_volume::Role;

use super::*;
use crate::driver::executor::erase_gate;
use crate::driver::steps::erase_rules::refusal;
use crate::pve::call::Call;

const ALL: &[&str] = &["scsi0", "scsi1", "scsi2"];

fn disk(id: &str, role: Role) -> pb::OwnedVolume {
    pb::OwnedVolume { id: id.into(), role: role.into(), name: id.into(), ..Default::default() }
}

fn settled(goal: Goal, consent: Option<pb::Consent>) -> Guest {
    let mut guest = Case::new().guest;
    (guest.order.goal, guest.order.consent, guest.entry.report.settled_revision) =
        (goal, consent, 1);
    guest
}

/// Of a system, a data, a kept and an added disk.
fn passed(guest: &Guest) -> Vec<&'static str> {
    let roles = [Role::System, Role::Data, Role::Kept, Role::Added].into_iter();
    roles
        .filter(|role| refusal(guest, &disk(role.word(), *role)).is_none())
        .map(Role::word)
        .collect()
}

#[test]
fn only_what_the_consent_names_passes_and_nothing_of_a_protected_vm() {
    let volumes = vec![disk("data", Role::Data), disk("added", Role::Added)];
    let mut named = settled(Goal::Absent, Some(pb::Consent { volumes, ..Default::default() }));
    assert_eq!(passed(&named), ["data", "added"]);
    assert_eq!(passed(&settled(Goal::Absent, Some(Default::default()))), [""; 0]);
    named.entry.report.protection = Some(pb::Protection::new(true, [], 1));
    assert_eq!(passed(&named), [""; 0]);
}

#[test]
fn consent_given_during_a_build_covers_only_what_that_build_makes() {
    let consent = pb::Consent { building_ms: 1_000_000, ..Default::default() };
    let mut guest = settled(Goal::Absent, Some(consent));
    let long_ago = pb::Condition { r#type: "Configured".into(), status: true, since_ms: 5 };
    guest.entry.report.conditions = vec![long_ago];
    assert_eq!(passed(&guest), [""; 0]);
    guest.entry.report = pb::Report::default();
    assert_eq!(passed(&guest), ["system", "data", "kept"]);
}

#[test]
fn a_scratch_vm_takes_no_disk_with_it_that_someone_added() {
    let mut scratch = settled(Goal::Absent, Some(Default::default()));
    scratch.order.spec.scratch = true;
    assert_eq!(passed(&scratch), ["system"]);
}

#[test]
fn an_order_of_release_0_2_erases_what_its_plan_said() {
    let mut old = settled(Goal::Absent, None);
    assert_eq!(passed(&old), ["system", "data", "added"]);
    old.order.goal = Goal::Present;
    assert_eq!(passed(&old), [""; 0]);
    old.order.operation.set_kind(OperationKind::Replace);
    assert_eq!(passed(&old), ["system", "data"]);
}

fn deletion(consented: &[&str]) -> Case {
    let mut case = Case::built(OperationKind::Build);
    (case.guest.order.goal, case.node.running) = (Goal::Absent, true);
    case.consent_to(consented);
    case
}

#[test]
fn a_delete_leaves_ha_stops_and_destroys() {
    let mut case = deletion(ALL);
    assert_eq!(case.need(Step::LeaveHa), "done");
    case.node.in_ha = true;
    assert_eq!(case.need(Step::LeaveHa), "ha-manager remove vm:100");
    assert_eq!(case.need(Step::Stop), "qm stop 100");
    assert_eq!(case.after("").need(Step::Stop), "waiting for HA to stop it [TaskFailed]");
    case.node.running = false;
    assert_eq!(case.need(Step::Stop), "done");
    assert_eq!(case.need(Step::Destroy), "qm destroy 100 --purge 1");
    assert_eq!(case.asked, ["OtherUser", "Disks"]);
    assert_eq!(case.action(Step::Destroy).footprint.erases.len(), 3);
}

#[test]
fn a_vm_with_a_disk_that_outlives_it_is_shut_down_cleanly() {
    for disk in ["/dev/sdb", "s:vm-9999-pvc-1"] {
        let mut case = deletion(ALL);
        case.set_config(&format!("{VM}scsi3: {disk}\n"));
        assert!(case.need(Step::Stop).starts_with("qm shutdown"), "{disk}");
        assert_eq!(case.action(Step::Destroy).footprint.erases.len(), 3);
    }
}

#[test]
fn a_vm_that_must_stay_is_not_even_stopped() {
    type Change = fn(&mut Case);
    let refusals: [(Change, &str); 6] = [
        (
            |it| it.consent_to(&ALL[..2]),
            "Protected: s:vm-100-disk-2 (1G), not made by drover, was not erased: no approved plan lists it",
        ),
        (
            Case::protect,
            "Protected: s:vm-100-disk-0 (4G), system disk, was not erased: the VM has `protect: true`",
        ),
        (
            |it| it.set_config(&format!("{VM}protection: 1")),
            "Protected: VM 100 is protected in Proxmox",
        ),
        (
            |it| it.set_config(&format!("{VM}template: 1")),
            "Protected: someone has made VM 100 a template",
        ),
        (
            |it| it.node.shared_volume = Some("s:vm-100-disk-1"),
            "NotOurs: guest 200 uses s:vm-100-disk-1, which would be erased",
        ),
        (|it| it.node.storage_down = true, "retry StorageUnavailable: down"),
    ];
    for (change, refusal) in refusals {
        let mut case = deletion(ALL);
        change(&mut case);
        for step in [Step::LeaveHa, Step::Stop, Step::Destroy] {
            assert_eq!(case.need(step), refusal);
        }
    }
}

#[test]
fn only_a_disposable_guest_has_its_protection_lifted() {
    let mut case = deletion(ALL);
    case.guest.order.spec.template = true;
    case.set_config(&format!("{VM}protection: 1\ntemplate: 1"));
    assert_eq!(case.need(Step::Stop), "qm set 100 --protection 0");
}

fn removal_of_db() -> Case {
    let mut case = Case::built(OperationKind::Update);
    case.guest.order.settings.data_disks.clear();
    case.guest.order.removals.disks = vec!["db".into()];
    case
}

#[test]
fn a_data_disk_is_detached_only_if_it_may_then_be_erased() {
    let mut case = removal_of_db();
    assert!(
        case.need(Step::Configure).starts_with("Protected: s:vm-100-disk-1 (1G), data disk db")
    );
    case.consent_to(&["scsi1"]);
    assert_eq!(case.need(Step::Configure), "qm set 100 --description … --delete scsi1");
    case.node.shared_volume = Some("s:vm-100-disk-1");
    assert!(case.need(Step::Configure).starts_with("NotOurs: guest 200 uses"));
}

#[test]
fn discard_erases_a_removed_disk_with_consent_and_no_other_unused_one() {
    let mut case = removal_of_db();
    case.set_config("scsi0: s:vm-100-disk-0\nunused0: s:vm-100-disk-2\nunused1: s:vm-100-disk-1\n");
    assert_eq!(case.need(Step::Discard), "done");
    assert!(
        case.guest.entry.report.warnings[0]
            .ends_with("stays as unused1 until an approved plan lists it")
    );
    case.consent_to(&["unused0", "unused1"]);
    assert_eq!(case.need(Step::Discard), "qm set 100 --delete unused1");
    case.guest.order.removals.disks.clear();
    assert_eq!(case.need(Step::Discard), "done");
    assert_eq!(case.asked, [""; 0]);
}

fn gate(case: &mut Case, call: &Call) -> String {
    let (effects, disks) = (call.effects(Vmid::MIN, &case.config(), false).unwrap(), case.disks());
    describe(
        case.decide(|guest, seen| erase_gate::check(guest, &effects, &disks, seen))
            .map(|()| Need::Done),
    )
}

#[test]
fn the_gate_passes_a_command_only_if_all_that_it_erases_is_named_and_ours_alone() {
    let (mut case, destroy) = (deletion(&ALL[1..]), Call::destroy(Vmid::MIN));
    assert!(gate(&mut case, &destroy).starts_with("Protected: s:vm-100-disk-0"));
    case.consent_to(ALL);
    assert_eq!(gate(&mut case, &destroy), "done");
    case.node.shared_volume = Some("s:vm-100-disk-2");
    assert!(gate(&mut case, &destroy).starts_with("NotOurs: guest 200 uses"));
}

#[test]
fn the_gate_stops_a_start_that_would_carry_out_a_forced_delete() {
    let mut case = Case::built(OperationKind::Power);
    case.set_config(&format!("{VM}[PENDING]\ndelete: !scsi2\n"));
    let refusal = gate(&mut case, &Call::start(Vmid::MIN));
    assert!(refusal.starts_with("NotOurs: a forced deletion of scsi2 is pending"), "{refusal}");
}

#[test]
fn the_gate_passes_only_the_very_snapshot_that_was_planned() {
    let (mut case, call) =
        (Case::built(OperationKind::Replace), Call::delete_snapshot(Vmid::MIN, "a"));
    case.set_config(&format!("{VM}[a]\nsnaptime: 1\n"));
    let snapshots = case.config().snapshot_list();
    case.guest.order.consent = Some(pb::Consent { snapshots, ..Default::default() });
    assert_eq!(gate(&mut case, &call), "done");
    case.set_config(&format!("{VM}[a]\nsnaptime: 2\n"));
    assert!(gate(&mut case, &call).starts_with("Protected: its snapshot a"));
}
