//! Who owns the VMID, what each step does about that, and adoption and release.

use drover_proto::pb::{Failure, Goal, Reason};

use super::*;
use crate::driver::observe::failure_at_rest;
use crate::pve::cluster::Holder;

fn foreign() -> Presence {
    Presence::Foreign("another VM on a".into())
}

#[test]
fn a_vm_is_ours_by_its_marker_and_once_made_by_its_uuid_too() {
    let mut guest = Case::new().guest;
    let uid = guest.order.uid.to_string();
    let (ours, copy) = ("name: x\nsmbios1: uuid=1\n", "name: x\nsmbios1: uuid=2\n");
    let here = |guest: &Guest, config| Presence::of(guest, Vmid::MIN, Holder::Here(config));
    assert!(matches!(here(&guest, marked(100, &uid, copy)), Presence::Ours(_)));
    for other in [config(ours), marked(101, &uid, ours), marked(100, "other", ours)] {
        assert_eq!(here(&guest, other), foreign());
    }
    guest.note_created(&config(ours));
    assert!(matches!(here(&guest, marked(100, &uid, ours)), Presence::Ours(_)));
    assert_eq!(here(&guest, marked(100, &uid, copy)), foreign());
    assert_eq!(here(&guest, config(ours)), Presence::MarkerLost);
    let elsewhere = Holder::Elsewhere("b".parse().unwrap(), marked(100, &uid, ours));
    assert_eq!(Presence::of(&guest, Vmid::MIN, elsewhere), Presence::Moved("b".parse().unwrap()));
}

#[test]
fn no_step_but_mark_runs_a_command_on_a_vm_that_is_not_ours() {
    use strum::IntoEnumIterator;
    let others = [
        foreign(),
        Presence::MarkerLost,
        Presence::Moved("b".parse().unwrap()),
        Presence::NoQuorum,
    ];
    for (step, presence) in Step::iter().flat_map(|step| others.clone().map(|it| (step, it))) {
        for (mut case, goal) in [Goal::Present, Goal::Absent]
            .into_iter()
            .flat_map(|goal| [(Case::new(), goal), (Case::built(OperationKind::Replace), goal)])
        {
            (case.presence, case.guest.order.goal, case.node.running) =
                (presence.clone(), goal, true);
            case.node.configs.insert(100, config(VM));
            assert!(!matches!(case.decision(step), Ok(Need::Run(_))), "{step} {presence:?}");
        }
    }
}

#[test]
fn a_guest_that_is_gone_is_not_built_again_unasked() {
    let mut case = Case::built(OperationKind::Build);
    case.presence = Presence::Absent;
    assert_eq!(case.need(Step::Clone), "Lost");
    case.guest.order.goal = Goal::Absent;
    assert_eq!(case.need(Step::Destroy), "done");
    assert_eq!(
        Case::new().need(Step::Start),
        "retry TaskFailed: VM 100 disappeared while it was being built"
    );
}

#[test]
fn a_stub_is_waited_for_only_while_our_lost_command_may_be_making_it() {
    let mut case = Case::new();
    case.presence = foreign();
    case.node.configs.insert(100, config("lock: clone"));
    let taken = "VmidTaken: VMID 100 is taken by another VM on a";
    case.node.worked_on = true;
    assert_eq!(case.need(Step::Clone), taken);
    case.guest.order.last_report.step = "clone".into();
    assert!(case.need(Step::Clone).starts_with("waiting: VM 100 has `lock: clone`"));
    assert_eq!(case.asked[..3], ["IsBeingWorkedOn", "ConfigOf", "Presence"]);
    case.node.worked_on = false;
    assert_eq!(case.need(Step::Clone), taken);
}

#[test]
fn another_s_lock_is_waited_for_and_named() {
    let mut case = Case::built(OperationKind::Update);
    case.set_config(&format!("{VM}lock: backup\n"));
    let wait = "waiting: VM 100 has `lock: backup`";
    assert_eq!(
        case.need(Step::Start),
        format!("{wait}, and no task on its node holds it [Locked]")
    );
    case.node.lock_holder = Some("task 1".into());
    assert_eq!(case.need(Step::Start), format!("{wait} by task 1 [Locked]"));
    assert_eq!(
        case.after("").need(Step::Start),
        "done",
        "a lock after our command does not undo it"
    );
}

#[test]
fn a_command_is_held_back_by_a_flock_a_changed_config_or_lost_quorum() {
    let recheck = |change: fn(&mut Node)| {
        let mut case = Case::built(OperationKind::Update);
        change(&mut case.node);
        let presence = case.presence.clone();
        let wait = case.decide(|guest, seen| steps::recheck(&presence, guest, seen)).unwrap();
        wait.map(|wait| describe(Ok(wait))).unwrap_or_default()
    };
    assert_eq!(recheck(|_| {}), "");
    assert_eq!(
        recheck(|it| it.flock = Some((100, false))),
        "waiting: VM 100 is locked by pid 7 [Locked]"
    );
    assert_eq!(
        recheck(|it| _ = it.configs.insert(100, config("cores: 9"))),
        "checking VM 100 again"
    );
    assert_eq!(
        recheck(|it| it.no_quorum = true),
        "waiting for the cluster to regain quorum [NoQuorum]"
    );
}

fn adoption(found: Config) -> Case {
    let mut case = Case::new();
    (case.presence, case.guest.order.operation.digest) = (foreign(), found.digest.clone());
    case.node.configs.insert(100, found);
    case
}

#[test]
fn only_the_very_vm_that_was_planned_is_adopted() {
    let mut case = adoption(config(VM));
    assert_eq!(case.need(Step::Mark), "qm set 100 --description …");
    case.node.configs.insert(100, config("cores: 9"));
    let refused = "NotOurs: VM 100 was not adopted:";
    assert_eq!(
        case.need(Step::Mark),
        format!("{refused} it has changed, moved or gone since the plan")
    );
    let mut full = adoption(Config { description: "x".repeat(8190), ..config(VM) });
    assert_eq!(
        full.need(Step::Mark),
        format!("{refused} its notes have no room for drover's marker")
    );
    assert!(
        adoption(config("[PENDING]\ncores: 4"))
            .need(Step::Mark)
            .starts_with("NotOurs: someone's change")
    );
    assert!(adoption(config("lock: backup")).need(Step::Mark).starts_with("waiting"));
}

#[test]
fn another_coordinator_s_vm_is_adopted_only_if_that_one_is_named_as_lost() {
    let mut case = adoption(marked(100, Case::new().guest.order.uid.as_str(), VM));
    case.guest.ca = "new".into();
    assert!(case.need(Step::Mark).ends_with("another drover coordinator manages it"));
    case.guest.order.operation = pb::Errand { former_ca: "ca".into(), ..Default::default() };
    assert_eq!(case.need(Step::Mark), "qm set 100 --description …");
}

#[test]
fn a_release_removes_only_what_drover_added() {
    let mut case = Case::built(OperationKind::Update);
    case.presence = Presence::Ours(marked(100, "uid", "tags: a;drover\n"));
    assert_eq!(case.need(Step::Unmark), "qm set 100 --tags a --delete description");
    case.guest.order.spec.adopted = true;
    assert_eq!(case.need(Step::Unmark), "qm set 100 --delete description");
    case.guest.entry.report.swap = Some(pb::Swap::default());
    assert!(case.need(Step::Unmark).starts_with("Locked: it was not released"));
    case.presence = Presence::MarkerLost;
    assert_eq!(case.need(Step::Unmark), "done");
}

#[test]
fn putting_the_marker_back_ends_the_failure_but_deletes_nothing() {
    for (goal, still_failed) in [(Goal::Present, false), (Goal::Absent, true)] {
        let Case { mut guest, presence, .. } = Case::built(OperationKind::Update);
        (guest.order.goal, guest.entry.failure) =
            (goal, Some(Failure::new(Reason::MarkerLost, "", "")));
        assert!(failure_at_rest(&mut guest, &Presence::MarkerLost, None).is_some());
        assert_eq!(failure_at_rest(&mut guest, &presence, None).is_some(), still_failed);
        assert_eq!(guest.has_work(), !still_failed);
    }
}
