use super::*;

/// Ready VMs, each with a restart queued.
fn rolling(group: &str, count: u32, canary: u32, max_unavailable: u32) -> Vec<GuestRecord> {
    let queued = |index| vm(group, index).reported(State::Ready).queued(canary, max_unavailable);
    (1..=count).map(queued).collect()
}

/// The same for a group that comes after another.
fn rolling_after(group: &str, earlier: &str) -> GuestRecord {
    vm(group, 1).after(earlier).reported(State::Ready).queued(0, 1)
}

/// Ready VMs with a replace queued, and their scratch VMs `new-INDEX`, which are still being made.
fn replacing(count: u32) -> Bed {
    Bed::of(rolling("web", count, 0, 1).into_iter().zip(1..).flat_map(|(mut vm, index)| {
        let scratch = guest(&format!("new-{index}"), Role::Scratch { vm: vm.uid.clone() })
            .with(|it| it.vmid = (900 + index).try_into().unwrap());
        let queued = vm.queued.as_mut().unwrap();
        queued.errand.set_kind(pb::errand::Kind::Replace);
        queued.errand.donor_uid = scratch.uid.to_string();
        queued.version.source = "the new image".into();
        queued.consent.as_mut().unwrap().volumes.push(pb::OwnedVolume::default());
        [vm, scratch]
    }))
}

fn wait_of(bed: &Bed, name: &str) -> String {
    rollout::Rollouts::of(&bed.records).describe_wait(bed.get(name))
}

#[test]
fn no_more_than_max_unavailable_are_down_and_they_go_by_index() {
    let mut bed = Bed::of(rolling("web", 5, 0, 2));
    assert_eq!(bed.reconcile().in_turn(), ["web-1", "web-2"]);
    assert_eq!(wait_of(&bed, "web-3"), "queued in its group's rollout");
    assert_eq!(bed.report("web-1", State::Working).in_turn(), ["web-1", "web-2"]);
    assert_eq!(bed.report("web-2", State::Ready).in_turn(), ["web-1", "web-3"]);
    assert_eq!(bed.queued(), ["web-4", "web-5"]);
}

#[test]
fn a_limit_of_zero_still_lets_one_go() {
    assert_eq!(Bed::of(rolling("web", 2, 0, 0)).reconcile().in_turn(), ["web-1"]);
}

#[test]
fn the_rest_wait_until_the_canaries_are_ready() {
    let mut bed = Bed::of(rolling("web", 6, 2, 3));
    assert_eq!(bed.reconcile().in_turn(), ["web-1", "web-2"]);
    assert_eq!(wait_of(&bed, "web-3"), "untouched until the canary is ready");
    assert_eq!(bed.report("web-1", State::Ready).in_turn(), ["web-2"]);
    assert_eq!(bed.report("web-2", State::Ready).in_turn(), ["web-3", "web-4", "web-5"]);
}

#[test]
fn canaries_keep_within_max_unavailable() {
    assert_eq!(Bed::of(rolling("web", 4, 3, 1)).reconcile().in_turn(), ["web-1"]);
}

#[test]
fn a_vm_that_stays_off_is_no_canary() {
    let mut bed = Bed::of(rolling("web", 4, 1, 3));
    assert_eq!(bed.reconcile().report("web-1", State::Stopped).in_turn(), ["web-2"]);
}

#[test]
fn a_vm_that_is_down_already_goes_first() {
    let mut bed = Bed::of(rolling("web", 3, 0, 1));
    bed.edit("web-3", |it| it.failed(Reason::GuestFailed));
    assert_eq!(bed.reconcile().in_turn(), ["web-3"]);
}

#[test]
fn a_vm_on_a_disconnected_node_is_passed_over_until_that_is_back() {
    let mut bed = Bed::of(rolling("web", 2, 0, 1));
    bed.edit("web-1", |it| it.with(|it| it.driver = node("pve2").name));
    bed.disconnected = Some(node("pve2"));
    assert_eq!(bed.reconcile().in_turn(), ["web-2"]);
    assert_eq!(bed.report("web-2", State::Ready).in_turn(), NONE);
    bed.disconnected = None;
    assert_eq!(bed.reconcile().in_turn(), ["web-1"]);
}

#[test]
fn a_failure_halts_its_group_and_those_after_it_and_no_other() {
    let later = [rolling_after("proxy", "web"), rolling_after("edge", "proxy")];
    let mut bed = Bed::of([rolling("web", 3, 0, 1), rolling("db", 2, 0, 1), later.into()].concat());
    let untouched = bed.get("web-2").clone().with(|it| it.queued = None);
    bed.reconcile().fail("web-1", Reason::GuestTimeout);
    let halt = "the rollout of shop/web halted at web-1, and 4 VMs are untouched: it broke";
    assert_eq!(bed.halts(), [halt]);
    assert_eq!((bed.in_turn(), bed.queued()), (vec!["db-1"], vec!["db-2"]));
    assert_eq!(*bed.get("web-2"), untouched);
}

#[test]
fn a_failure_of_the_last_vm_halts_nothing() {
    let mut bed = Bed::of(rolling("web", 1, 0, 1));
    assert_eq!(bed.reconcile().fail("web-1", Reason::GuestTimeout).halts(), NONE);
}

#[test]
fn a_vm_that_fails_after_its_turn_halts_nothing() {
    let mut bed = Bed::of(rolling("web", 3, 0, 1));
    bed.reconcile().report("web-1", State::Ready).fail("web-1", Reason::GuestFailed);
    assert_eq!((bed.halts(), bed.queued()), (vec![], vec!["web-3"]));
}

#[test]
fn a_rollout_resumes_from_its_stored_records() {
    let mut bed = Bed::of(rolling("web", 5, 1, 2));
    bed.reconcile().report("web-1", State::Ready);
    let stored = |it| serde_json::from_str(&serde_json::to_string(it).unwrap()).unwrap();
    let mut restarted = Bed::of(bed.records.guests.values().map(stored));
    assert_eq!(restarted.reconcile().records.guests, bed.records.guests);
    assert_eq!(restarted.report("web-2", State::Ready).in_turn(), ["web-3", "web-4"]);
}

#[test]
fn a_group_waits_for_earlier_ones_even_through_one_that_does_not_roll() {
    let between = vm("app", 1).after("db").reported(State::Ready);
    let mut bed =
        Bed::of([rolling("db", 2, 0, 1), vec![between, rolling_after("web", "app")]].concat());
    assert_eq!(bed.reconcile().in_turn(), ["db-1"]);
    assert_eq!(wait_of(&bed, "web-1"), "untouched until group db is done");
    assert_eq!(bed.report("db-1", State::Ready).in_turn(), ["db-2"]);
    assert_eq!(bed.report("db-2", State::Ready).in_turn(), ["web-1"]);
}

#[test]
fn groups_that_wait_for_each_other_both_roll() {
    let mut bed = Bed::of([rolling_after("a", "b"), rolling_after("b", "a")]);
    assert_eq!(bed.reconcile().in_turn(), ["a-1", "b-1"]);
}

#[test]
fn no_vm_is_replaced_before_all_new_disks_are_made() {
    let mut bed = replacing(2);
    let consent = bed.get("web-1").queued.as_ref().unwrap().consent.clone();
    assert_eq!(bed.report("new-1", State::Stopped).in_turn(), NONE);
    assert_eq!(wait_of(&bed, "web-1"), "untouched until the new disks are made");
    assert_eq!(bed.report("new-2", State::Stopped).in_turn(), ["web-1"]);
    let vm = bed.get("web-1");
    assert_eq!((vm.errand.donor_vmid, &*vm.source, &vm.consent), (901, "the new image", &consent));
    assert_eq!(vm.previous.as_ref().unwrap().source, "");

    bed.report("web-1", State::Ready);
    assert_eq!(bed.get("web-1").previous, None);
    assert_eq!(bed.names(|it| it.goal == Goal::Absent), ["new-1"]);
}

#[test]
fn new_disks_that_cannot_be_made_halt_the_rollout_and_are_removed() {
    let mut bed = replacing(2);
    bed.fail("new-2", Reason::StorageFull);
    let halt = "the rollout of shop/web halted at web-2, and 2 VMs are untouched: \
                its new disks could not be made: it broke";
    assert_eq!((bed.halts(), bed.in_turn(), bed.queued()), (vec![halt], vec![], vec![]));
    assert_eq!(bed.names(|it| it.goal == Goal::Absent), ["new-1", "new-2"]);
}

#[test]
fn a_failed_replace_keeps_its_scratch_vm_and_its_way_back() {
    let mut bed = replacing(1);
    bed.report("new-1", State::Stopped).fail("web-1", Reason::TaskFailed);
    assert_eq!(bed.get("new-1").goal, Goal::Present);
    assert!(bed.get("web-1").previous.is_some());
}

#[test]
fn a_replace_cancelled_before_any_disk_was_touched_is_withdrawn() {
    let mut bed = replacing(1);
    bed.report("new-1", State::Stopped)
        .edit("web-1", |it| it.with(|it| it.revise(Goal::Cancelled)));
    let vm = bed.fail("web-1", Reason::Cancelled).get("web-1");
    assert_eq!(
        (vm.goal, vm.errand.kind(), &*vm.source),
        (Goal::Present, pb::errand::Kind::Power, "")
    );
    assert_eq!(bed.get("new-1").goal, Goal::Absent);
}

#[test]
fn a_replace_that_failed_because_the_vm_had_migrated_is_queued_again() {
    let mut bed = replacing(2);
    bed.report("new-1", State::Stopped).report("new-2", State::Stopped);
    bed.edit("web-1", |it| it.with(|it| it.driver = node("pve2").name));
    bed.fail("web-1", Reason::TaskFailed).report("web-1", State::Ready);
    assert_eq!((bed.halts(), bed.queued()), (vec![], vec!["web-1"]));
    assert!(bed.get("web-1").needs_another_donor(&bed.records));
    assert_eq!(bed.report("web-2", State::Ready).in_turn(), NONE);
}
