use super::*;
use crate::store::NodeRecord;

/// A ready VM on `pve1`, which is to move.
fn leaving(group: &str, index: u32, to: &str, max_unavailable: u32) -> GuestRecord {
    vm(group, index).reported(State::Ready).queued(0, max_unavailable).with(|it| {
        let errand = &mut it.queued.as_mut().unwrap().errand;
        errand.set_kind(pb::errand::Kind::Move);
        errand.destination =
            Some(pb::Destination { from: "pve1".into(), node: to.into(), ..Default::default() });
    })
}

fn node_record(name: &str, cordoned: bool) -> Change {
    let (certificate, certificate_expires_ms, lost, evictions) = Default::default();
    Change::PutNode(NodeRecord {
        id: node(name),
        certificate,
        certificate_expires_ms,
        cordoned,
        lost,
        evictions,
    })
}

fn bed(guests: impl IntoIterator<Item = GuestRecord>) -> Bed {
    let mut bed = Bed::of(guests);
    bed.apply(["pve1", "pve2", "pve3"].map(|name| node_record(name, false)).into());
    bed
}

impl Bed {
    fn moving(&self) -> Vec<&str> {
        self.names(|it| it.move_under_way().is_some())
    }
}

#[test]
fn a_group_moves_within_its_rollout_and_the_next_waits_until_the_last_is_ready() {
    let mut bed = bed((1..=3).map(|index| leaving("web", index, "pve2", 1)));
    assert_eq!(bed.reconcile().moving(), ["web-1"]);
    assert_eq!(bed.report("web-1", State::Working).moving(), ["web-1"]);
    assert_eq!(bed.report("web-1", State::Ready).moving(), ["web-2"]);
}

#[test]
fn a_node_takes_part_in_only_so_many_moves() {
    let mut bed = bed(["a", "b", "c"].map(|group| leaving(group, 1, "pve2", 9)));
    assert_eq!(bed.reconcile().moving(), ["a-1", "b-1"]);
    assert_eq!(bed.report("a-1", State::Ready).moving(), ["b-1", "c-1"]);
}

#[test]
fn a_move_waits_for_its_node_and_is_dropped_if_that_is_cordoned() {
    let mut bed = bed([leaving("web", 1, "pve2", 1)]);
    bed.disconnected = Some(node("pve2"));
    assert_eq!(bed.reconcile().queued(), ["web-1"]);
    bed.disconnected = None;
    bed.records.apply(node_record("pve2", true));
    assert_eq!((bed.reconcile().queued().len(), bed.moving().len()), (0, 0));
    assert_eq!(bed.halts(), ["web-1 was not moved to pve2: that node has since been cordoned"]);
}

#[test]
fn a_move_that_would_now_break_a_rule_is_dropped() {
    let spread = |vm: GuestRecord| {
        vm.with(|it| {
            let Role::Vm(role) = &mut it.role else { panic!("not a VM") };
            role.asked.insert("spread".into(), "node".into());
        })
    };
    let intruder =
        vm("db", 2).with(|it| (it.recipe.node, it.driver) = ("pve2".into(), node("pve2").name));
    let mut bed =
        bed([spread(leaving("db", 1, "pve2", 1)), spread(intruder.reported(State::Ready))]);
    assert_eq!(bed.reconcile().moving(), NONE);
    assert_eq!(
        bed.halts(),
        ["db-1 was not moved to pve2: it would now be on pve2 with db-2, against `spread: node`"]
    );
}

#[test]
fn a_failed_move_halts_the_rest_of_its_group() {
    let mut bed = bed((1..=2).map(|index| leaving("web", index, "pve2", 1)));
    bed.reconcile().fail("web-1", Reason::TaskFailed);
    assert_eq!((bed.queued().len(), bed.halts().len()), (0, 1));
}

#[test]
fn a_move_to_a_node_that_is_gone_is_dropped() {
    let mut bed = bed([leaving("web", 1, "pve9", 1)]);
    bed.disconnected = Some(node("pve9"));
    assert_eq!(bed.reconcile().halts(), ["web-1 was not moved to pve9: that node is gone"]);
}

#[test]
fn an_eviction_ends_when_its_node_is_back_and_has_the_vm() {
    let mut bed = bed([vm("web", 1).reported(State::Ready)]);
    let evictions = [100, 101].map(|vmid| pb::Eviction { vmid, lost_ms: 1 });
    bed.records.nodes.get_mut(&node("pve1")).unwrap().evictions = evictions.into();
    assert!(rollout::end_evictions(&bed.records, |_| false).is_empty());
    bed.apply(rollout::end_evictions(&bed.records, |_| true));
    assert_eq!(bed.records.nodes[&node("pve1")].evictions, evictions[1..]);
}
