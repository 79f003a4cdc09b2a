//! The reconciler's rules, run on records alone.

mod assignments;
mod giving_up;
mod moves;
mod reports;
mod rollouts;

use std::collections::BTreeSet;

use drover_proto::pb::report::State;
use drover_proto::pb::{self, Goal, Reason};
use drover_proto::{FleetName, GroupName, NodeId};

use super::{give_up, rollout};
use crate::store::tests::{Edit, base, guest, records, report, vm};
use crate::store::{Change, EndState, GuestRecord, Lifecycle, Records, Role, Work};

fn node(name: &str) -> NodeId {
    NodeId { cluster: "lab".parse().unwrap(), name: name.parse().unwrap() }
}

/// Records, and agents that report what they are told to.
struct Bed {
    records: Records,
    disconnected: Option<NodeId>,
    groups_with_failures: BTreeSet<(FleetName, GroupName)>,
}

impl Bed {
    fn of(guests: impl IntoIterator<Item = GuestRecord>) -> Self {
        Self { records: records(guests), disconnected: None, groups_with_failures: BTreeSet::new() }
    }

    fn get(&self, name: &str) -> &GuestRecord {
        self.records.guests.values().find(|it| *it.name == *name).unwrap()
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(GuestRecord) -> GuestRecord) {
        self.records.apply(edit(self.get(name).clone()).into());
    }

    fn apply(&mut self, changes: Vec<Change>) -> bool {
        let any = !changes.is_empty();
        changes.into_iter().for_each(|change| self.records.apply(change));
        any
    }

    /// Runs passes until one changes nothing.
    fn reconcile(&mut self) -> &mut Self {
        for _ in 0..20 {
            let groups = std::mem::take(&mut self.groups_with_failures);
            let gave_up = self.apply(give_up::changes(&self.records, &groups));
            let is_connected = |node: &NodeId| self.disconnected.as_ref() != Some(node);
            let (rollouts, moves) = (
                rollout::advance(&self.records, is_connected),
                rollout::advance_moves(&self.records, is_connected, 2),
            );
            let changes = if rollouts.is_empty() { moves } else { rollouts };
            if !self.apply(changes) && !gave_up {
                return self;
            }
        }
        panic!("the records never came to rest");
    }

    fn take(&mut self, name: &str, report: pb::Report) -> &mut Self {
        let effects = super::reports::effects(&self.records, self.get(name).clone(), report);
        self.groups_with_failures.extend(effects.failure_in);
        self.apply(effects.changes);
        self.reconcile()
    }

    fn report(&mut self, name: &str, state: State) -> &mut Self {
        self.take(name, report(self.get(name), state))
    }

    fn fail(&mut self, name: &str, reason: Reason) -> &mut Self {
        self.take(name, self.get(name).clone().failed(reason).report.unwrap())
    }

    fn names(&self, which: impl Fn(&GuestRecord) -> bool) -> Vec<&str> {
        let chosen = self.records.guests.values().filter(|it| which(it));
        BTreeSet::from_iter(chosen.map(|it| it.name.as_str())).into_iter().collect()
    }

    fn in_turn(&self) -> Vec<&str> {
        self.names(|it| it.lifecycle() == Lifecycle::Working(Work::Update))
    }

    fn queued(&self) -> Vec<&str> {
        self.names(|it| it.queued.is_some())
    }

    fn halts(&self) -> Vec<&str> {
        self.records.fleets["shop"].halts.iter().map(|halt| halt.message.as_str()).collect()
    }

    fn verdict(&self, name: &str) -> Option<Reason> {
        self.get(name).verdict.as_ref().map(pb::Failure::reason)
    }
}

const NONE: [&str; 0] = [];
