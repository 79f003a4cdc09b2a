//! Tells work that can go on from work that is blocked by a disconnected node.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::server::prelude::*;
use crate::server::reconcile::dependencies::{UnreadyGroups, pending_source};
use crate::server::reconcile::rollout::Rollouts;

/// An answer that is the same for all that wait for one group, worked out once.
#[derive(Default)]
struct GroupCache<'a, T>(RefCell<HashMap<GroupKey<'a>, T>>);

impl<'a, T: Clone + Default> GroupCache<'a, T> {
    /// While `work` runs, the group's answer is the default, which ends any cycle.
    fn get(&self, group: GroupKey<'a>, work: impl FnOnce() -> T) -> T {
        if let Some(known) = self.0.borrow().get(&group) {
            return known.clone();
        }
        self.0.borrow_mut().insert(group, T::default());
        let answer = work();
        self.0.borrow_mut().insert(group, answer.clone());
        answer
    }
}

pub struct Activity<'a> {
    pub state: &'a State,
    pub rollouts: Rollouts<'a>,
    unready: UnreadyGroups<'a>,
    /// While every node is expected, which is nearly always, there is nothing to trace.
    any_disconnected: bool,
    blocking_nodes: GroupCache<'a, Option<NodeId>>,
    rollout_can_advance: GroupCache<'a, bool>,
}

impl<'a> Activity<'a> {
    pub fn of(state: &'a State) -> Self {
        let mut nodes = state.records.nodes.keys();
        // Comparing the two lists is much quicker than looking each node up.
        let all_connected = nodes.clone().eq(state.links.keys());
        Self {
            state,
            rollouts: Rollouts::of(&state.records),
            unready: UnreadyGroups::of(&state.records),
            any_disconnected: !all_connected && !nodes.all(|node| state.is_expected(node)),
            blocking_nodes: GroupCache::default(),
            rollout_can_advance: GroupCache::default(),
        }
    }

    /// Whether the guest has work that is worth waiting for.
    pub fn is_active(&self, record: &'a GuestRecord) -> bool {
        match (record.lifecycle(), record.vm()) {
            // The coordinator runs hooks and pauses itself.
            _ if record.settling || record.next_hook().is_some() => true,
            _ if record.is_baking() => self.blocking_node(record).is_none(),
            _ if record.hooks_in_turn().is_some() && record.queued_move().is_none() => true,
            _ if let Some(to) = record.queued_move() => self.can_move(record, to),
            (Lifecycle::Queued(_), Some(vm)) => {
                // Its turn comes only if all that its group waits for can go on.
                let can_advance =
                    || self.rollouts.awaited_by(record).iter().all(|it| self.is_active(it));
                self.state.is_expected(&record.driver_id())
                    && self.rollout_can_advance.get(vm.group_key(), can_advance)
            }
            (Lifecycle::Queued(_) | Lifecycle::Idle(_), _) if !record.awaits_protection() => false,
            _ => self.blocking_node(record).is_none(),
        }
    }

    /// Whether a queued move's turn can come.
    fn can_move(&self, record: &'a GuestRecord, to: &pb::Destination) -> bool {
        let (state, records) = (self.state, &self.state.records);
        let donor =
            record.queued.as_ref().and_then(|queued| records.guest(&queued.errand.donor_uid));
        let ahead = to
            .after
            .iter()
            .filter_map(|uid| records.guest(uid))
            .chain(donor)
            .filter(|it| it.is_busy());
        let beside = self
            .rollouts
            .in_turn_beside(record)
            .iter()
            .copied()
            .filter(|it| !to.lost && it.uid != record.uid);
        !self.any_disconnected
            || (state.is_expected(&record.next_driver_id())
                && record.node_id(&to.node).is_some_and(|node| state.is_expected(&node))
                && ahead.chain(beside).all(|other| {
                    self.blocking_node(other).is_none()
                        && other.pending_move().is_none_or(|to| {
                            other.node_id(&to.node).is_some_and(|it| state.is_expected(&it))
                        })
                }))
    }

    /// The disconnected node that the guest's work waits for, itself or through an earlier group.
    pub fn blocking_node(&self, record: &'a GuestRecord) -> Option<NodeId> {
        self.disconnected_node_of(record).or_else(|| {
            let fleet = record.fleet().filter(|_| self.any_disconnected)?;
            self.unready.blocking(record).find_map(|(group, unready)| {
                let find = || unready.vms.iter().find_map(|vm| self.blocking_node(vm));
                self.blocking_nodes.get((fleet, group), find)
            })
        })
    }

    /// Among its own node, that of its template, and the one that has or bakes the template's image.
    fn disconnected_node_of(&self, record: &GuestRecord) -> Option<NodeId> {
        let records = &self.state.records;
        let source = pending_source(records, record);
        let unbegun = source.filter(|source| source.current_report().is_none());
        let image_node = unbegun.and_then(|base| records.image_of(base)?.node().cloned());
        let needed = [Some(record.driver_id()), source.map(GuestRecord::driver_id), image_node];
        let baker = || records.baker_of(unbegun.filter(|_| self.any_disconnected)?.base_image()?);
        (needed.into_iter().flatten().find(|node| !self.state.is_expected(node)))
            .or_else(|| self.disconnected_node_of(baker()?))
    }
}
