use super::*;
use crate::server::reconcile::{reports::handovers, vmid_collisions};
use crate::server::state::AgentLink;

fn ordered(goal: Goal) -> Bed {
    let consent = pb::Consent { volumes: vec![Default::default()], ..Default::default() };
    Bed::of([vm("web", 1).reported(State::Ready).with(|it| it.revise_with(goal, consent))])
}

#[test]
fn a_node_that_is_ahead_of_the_store_voids_a_deletion_and_its_consent() {
    let mut bed = ordered(Goal::Absent);
    let ahead = pb::Report { revision: 9, ..report(bed.get("web-1"), State::Ready) };
    let vm = bed.take("web-1", ahead).get("web-1");
    assert_eq!((vm.goal, vm.revision), (Goal::Present, 9));
    assert_eq!(vm.consent, Some(pb::Consent::default()));
}

#[test]
fn a_deletion_whose_revision_the_node_has_used_is_ordered_again_without_consent() {
    let mut bed = ordered(Goal::Absent);
    let vm = bed.report("web-1", State::Ready).get("web-1");
    assert_eq!((vm.lifecycle(), vm.revision), (Lifecycle::Working(Work::Delete), 3));
    assert_eq!(vm.consent, Some(pb::Consent::default()));
}

#[test]
fn a_cancel_that_came_too_late_leaves_no_trace() {
    let mut bed = ordered(Goal::Cancelled);
    let vm = bed.report("web-1", State::Ready).get("web-1");
    assert_eq!((vm.goal, vm.lifecycle()), (Goal::Present, Lifecycle::Idle(EndState::Ready)));
}

#[test]
fn a_guest_that_has_moved_gets_its_new_node_as_driver() {
    let mut bed = Bed::of([vm("web", 1)]);
    let moved = pb::Report { node: "pve2".into(), ..report(bed.get("web-1"), State::Moved) };
    assert_eq!(bed.take("web-1", moved).get("web-1").driver_id(), node("pve2"));
}

#[test]
fn a_sighting_counts_only_while_the_driver_is_disconnected_and_only_in_its_cluster() {
    let driver_after = |seen_on: NodeId, connected: &[&str]| {
        let mut bed = Bed::of([vm("web", 1)]);
        let link = || AgentLink::new(String::new()).0;
        let mut seeing = link();
        seeing.sightings.push(bed.get("web-1").uid.to_string());
        let others = connected.iter().map(|name| (node(name), link()));
        bed.apply(handovers(&bed.records, &others.chain([(seen_on, seeing)]).collect()));
        bed.get("web-1").driver.to_string()
    };
    assert_eq!(driver_after(node("pve2"), &[]), "pve2");
    assert_eq!(driver_after(node("pve2"), &["pve1"]), "pve1");
    assert_eq!(
        driver_after(NodeId { cluster: "far".parse().unwrap(), ..node("pve2") }, &[]),
        "pve1"
    );
}

#[test]
fn a_guest_whose_vmid_was_taken_is_built_again_under_another() {
    let mut bed = Bed::of([vm("web", 1), vm("web", 2), vm("web", 3).with(|it| it.vmids = None)]);
    bed.fail("web-1", Reason::VmidTaken).fail("web-3", Reason::VmidTaken);
    assert_eq!(vmid_collisions::waiting(&bed.records, &Default::default()), []);
    let inventories = [(node("pve1"), pb::Inventory::default())].into();
    let waiting = vmid_collisions::waiting(&bed.records, &inventories);
    assert_eq!(waiting, [bed.get("web-1").clone()]);

    bed.apply(vmid_collisions::renumber(waiting[0].clone(), 101.try_into().ok()));
    let vm = bed.get("web-1");
    assert_eq!((vm.vmid.get(), vm.collisions), (101, 1));
    assert_eq!(vm.lifecycle(), Lifecycle::Working(Work::Build));
}

#[test]
fn without_a_free_vmid_the_collision_is_a_failure() {
    let mut bed = Bed::of([vm("web", 1).failed(Reason::VmidTaken)]);
    bed.apply(vmid_collisions::renumber(bed.get("web-1").clone(), None));
    assert_eq!(bed.get("web-1").lifecycle(), Lifecycle::Idle(EndState::Failed));
}
