use super::*;

#[test]
fn a_failed_source_fails_the_unmade_vms_that_wait_for_it() {
    let base = base("noble");
    let made = vm("web", 2).reported(State::Ready).with(|it| it.revise(Goal::Present));
    let mut bed = Bed::of([vm("web", 1).cloned_from(&base), made.cloned_from(&base), base]);
    assert_eq!(bed.reconcile().verdict("web-1"), None);
    bed.fail("noble", Reason::StorageFull);
    assert_eq!([bed.verdict("web-1"), bed.verdict("web-2")], [Some(Reason::StorageFull), None]);
    assert_eq!(bed.get("web-1").lifecycle(), Lifecycle::Working(Work::CancelBuild));
    // It is kept for a retry.
    assert_eq!(bed.get("noble").goal, Goal::Present);
}

#[test]
fn a_source_that_is_gone_fails_them_too() {
    let mut bed = Bed::of([vm("web", 1).cloned_from(&base("noble"))]);
    assert_eq!(bed.reconcile().verdict("web-1"), Some(Reason::ImageUnavailable));
}

#[test]
fn a_source_that_only_awaits_another_vmid_fails_nothing() {
    let base = base("noble");
    let mut bed = Bed::of([vm("web", 1).cloned_from(&base), base]);
    assert_eq!(bed.fail("noble", Reason::VmidTaken).verdict("web-1"), None);
}

#[test]
fn an_import_that_nobody_waits_for_is_cancelled_and_then_dropped() {
    let mut bed = Bed::of([base("noble"), base("done").reported(State::Ready)]);
    assert_eq!(bed.reconcile().names(|it| it.goal == Goal::Cancelled), ["noble"]);
    assert_eq!(bed.fail("noble", Reason::Cancelled).names(|it| it.goal == Goal::Absent), ["noble"]);
    assert_eq!(bed.report("noble", State::Gone).names(|_| true), ["done"]);
}

#[test]
fn a_failed_preset_is_removed_only_if_it_was_never_finished() {
    let preset = |name| guest(name, Role::Preset { digest: String::new() }).reported(State::Ready);
    let half_made = preset("half").with(|it| it.report.as_mut().unwrap().settled_revision = 0);
    let mut bed = Bed::of([half_made, preset("whole")].map(|it| it.failed(Reason::TaskFailed)));
    assert_eq!(bed.reconcile().names(|it| it.goal == Goal::Absent), ["half"]);
}

#[test]
fn a_failure_in_an_earlier_group_fails_the_vms_that_have_yet_to_start() {
    let started = vm("web", 2).reported(State::Working).with(|it| {
        it.report.as_mut().unwrap().set_condition(drover_proto::Condition::Started, true, 1);
    });
    let stays_off = vm("web", 3).with(|it| it.recipe.start = false);
    let later = [vm("web", 1), started, stays_off].map(|it| it.after("db"));
    let mut bed = Bed::of(later.into_iter().chain([vm("db", 1)]));
    assert_eq!(bed.fail("db-1", Reason::TaskFailed).names(|it| it.verdict.is_some()), ["web-1"]);
    let verdict = bed.get("web-1").verdict.as_ref().unwrap();
    assert_eq!(verdict.reason(), Reason::DependencyFailed);
    assert_eq!(verdict.hint, "fix db-1, then run `drover retry shop`");
}

/// The verdict on the last, unmade VM of a group, once the others have ended so.
fn verdict_after(failures: &[Reason], ready: u32) -> Option<Reason> {
    let mut bed = Bed::of((0..=20).map(|index| vm("web", index)));
    (1..=ready).for_each(|index| _ = bed.report(&format!("web-{index}"), State::Ready));
    for (reason, index) in failures.iter().zip(11..) {
        bed.fail(&format!("web-{index}"), *reason);
    }
    bed.verdict("web-0")
}

#[test]
fn a_group_is_given_up_when_five_have_failed_alike_and_fewer_have_succeeded() {
    let alike = [Reason::TaskFailed; 5];
    assert_eq!(verdict_after(&alike, 4), Some(Reason::Halted));
    assert_eq!(verdict_after(&alike, 5), None);
    assert_eq!(verdict_after(&alike[1..], 0), None);
    assert_eq!(verdict_after(&[&alike[1..], &[Reason::Locked]].concat(), 0), None);
    assert_eq!(verdict_after(&[Reason::VmidTaken; 5], 0), None);
}
