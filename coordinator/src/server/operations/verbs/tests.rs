use drover_proto::Condition;
use drover_proto::pb::report::State;
use drover_proto::pb::{Goal, Reason};

use super::*;
use crate::plan::Snapshots;
use crate::store::tests::{Edit, base, records, vm};
use crate::store::{EndState, GuestRecord, Lifecycle, Role, Work};

/// The records that the verb would store, or `None` if it refuses.
fn decide(verb: Verb, vm: &GuestRecord, others: &[GuestRecord]) -> Option<Vec<GuestRecord>> {
    let context = Context {
        records: &records(others.iter().chain([vm]).cloned()),
        inventories: &Default::default(),
        policy: &Default::default(),
        snapshots: Snapshots::deleted_if(false),
        extension: crate::period::Period(60),
        nonce: [0; 16],
    };
    let decision = (operation(verb).unwrap().decide)(&[vm], &context).remove(0).ok()?;
    Some(decision.map(|(_, records)| records).unwrap_or_default())
}

fn lifecycles(verb: Verb, vm: &GuestRecord) -> Option<Vec<Lifecycle>> {
    Some(decide(verb, vm, &[])?.iter().map(GuestRecord::lifecycle).collect())
}

fn ready() -> GuestRecord {
    let ready = vm("web", 1).reported(State::Ready);
    ready.with(|it| it.report.as_mut().unwrap().set_condition(Condition::Configured, true, 1))
}

#[test]
fn cancel_ends_work_or_drops_what_is_queued_and_otherwise_does_nothing() {
    let cancelling = vm("web", 1).with(|it| it.revise(Goal::Cancelled));
    let cancel = |vm| lifecycles(Verb::Cancel, &vm).unwrap();
    assert_eq!(cancel(vm("web", 1).queued(0, 1)), [Lifecycle::Working(Work::CancelBuild)]);
    assert_eq!(cancel(ready().queued(0, 1)), [Lifecycle::Idle(EndState::Ready)]);
    assert_eq!([cancel(ready()), cancel(cancelling)], [[]; 2]);
}

#[test]
fn a_verb_that_needs_an_idle_vm_refuses_one_with_work_under_way_or_queued() {
    for verb in [Verb::Start, Verb::Stop, Verb::Release, Verb::Replace] {
        assert_eq!(lifecycles(verb, &vm("web", 1)), None, "{verb}");
        assert_eq!(lifecycles(verb, &ready().queued(0, 1)), None, "{verb}");
    }
    assert_eq!(lifecycles(Verb::Release, &ready()).unwrap(), [Lifecycle::Working(Work::Release)]);
}

#[test]
fn stop_overrides_the_file_until_start() {
    assert_eq!(lifecycles(Verb::Start, &ready()).unwrap(), []);
    let stopped = decide(Verb::Stop, &ready(), &[]).unwrap().remove(0).reported(State::Stopped);
    assert_eq!(stopped.held_running, Some(false));
    assert_eq!(decide(Verb::Start, &stopped, &[]).unwrap()[0].held_running, None);
}

#[test]
fn stop_refuses_a_protected_vm_and_skips_one_that_never_ran() {
    let mut protected = ready();
    let Role::Vm(role) = &mut protected.role else { panic!() };
    role.protect = true;
    assert_eq!(lifecycles(Verb::Stop, &protected), None);
    assert_eq!(lifecycles(Verb::Stop, &vm("web", 1).failed(Reason::TaskFailed)).unwrap(), []);
}

#[test]
fn retry_takes_only_failed_vms_and_their_failed_source() {
    assert_eq!(lifecycles(Verb::Retry, &ready()).unwrap(), []);
    assert_eq!(lifecycles(Verb::Retry, &vm("web", 1).failed(Reason::VmidTaken)).unwrap(), []);
    let failed = vm("web", 1).cloned_from(&base("noble")).failed(Reason::StorageFull);
    let retried = |source| decide(Verb::Retry, &failed, &[source]).unwrap().len();
    assert_eq!(retried(base("noble").reported(State::Ready)), 1);
    assert_eq!(retried(base("noble").failed(Reason::StorageFull)), 2);
}
