//! Adds to what a plan says of a VM, whether or not it has an action for that VM yet.

use std::collections::HashMap;

use drover_proto::pb;
use drover_proto::pb::action::Kind;

use super::diff::{Diff, ExistingVm};
use super::model::{Plan, action};
use crate::store::GuestRecord;

pub struct Amendments<'p> {
    plan: &'p mut Plan,
    /// By a VM's name: where its action and its record are. Made when first needed.
    positions: Option<HashMap<String, (usize, usize)>>,
}

impl<'p> Amendments<'p> {
    pub fn new(plan: &'p mut Plan) -> Self {
        Self { plan, positions: None }
    }

    fn positions(&mut self) -> &mut HashMap<String, (usize, usize)> {
        self.positions.get_or_insert_with(|| {
            let actions = self
                .plan
                .actions
                .iter()
                .zip(0..)
                .map(|(it, at)| ((it.cluster.as_str(), it.vmid), at));
            let actions: HashMap<_, usize> = actions.collect();
            let vms = self.plan.guests.iter().zip(0..).filter(|(it, _)| it.vm().is_some());
            vms.filter_map(|(it, at)| {
                Some((
                    it.name.to_string(),
                    (*actions.get(&(it.cluster.as_str(), it.vmid.get()))?, at),
                ))
            })
            .collect()
        })
    }

    pub fn get(&mut self, vm: &str) -> Option<(&mut pb::Action, &mut GuestRecord)> {
        let (action, record) = *self.positions().get(vm)?;
        self.plan.actions.get_mut(action).zip(self.plan.guests.get_mut(record))
    }

    /// A VM that was to stay as it is gets an action of this kind.
    pub fn get_or_add(
        &mut self,
        existing: &ExistingVm,
        kind: Kind,
    ) -> Option<(&mut pb::Action, &mut GuestRecord)> {
        let (record, next) = (existing.record, (self.plan.actions.len(), self.plan.guests.len()));
        if *self.positions().entry(record.name.to_string()).or_insert(next) == next {
            self.plan.unchanged = self.plan.unchanged.saturating_sub(1);
            self.plan.add(action(kind, record, String::new()), record.clone());
        }
        self.get(&record.name)
    }

    /// Storing a VM's record is all it takes, since every command on a VM lets its hooks run again.
    pub fn retry_failed_hooks(&mut self, diff: &Diff) {
        for existing in diff.existing.iter().filter(|it| it.is_covered) {
            if let Some(failure) = &existing.record.hooks.failure
                && let Some((action, _)) = self.get_or_add(existing, Kind::Retry)
            {
                add_clause(action, &failure.message);
            }
        }
    }
}

pub fn add_clause(action: &mut pb::Action, clause: &str) {
    if !action.why.is_empty() {
        action.why += "; ";
    }
    action.why += clause;
}
