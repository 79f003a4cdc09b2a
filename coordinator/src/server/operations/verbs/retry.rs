//! `retry`: gives a failed VM its last operation again.

use drover_proto::pb::action::Kind;
use drover_proto::pb::errand;

use super::operation::{Context, Decision, Operation, action, each, revised};
use crate::plan;
use crate::server::prelude::*;

pub const RETRY: Operation = Operation {
    decide: |vms, context| each(vms, |vm| decide(vm, context)),
    needs_inventories: plan::retry_may_erase,
};

fn decide(vm: &GuestRecord, context: &Context) -> Decision {
    if vm.lifecycle().end() != Some(EndState::Failed) {
        // Every command on a VM lets its hooks run again.
        let again =
            |failure: &Failure| (action(vm, Kind::Retry, &failure.message), vec![vm.clone()]);
        return Ok(vm.hooks.failure.as_ref().map(again));
    }
    let erasure = plan::retry_erasure(vm, context.records, context.inventories, context.snapshots)?;
    let (goal, what) = match vm.goal {
        Goal::Absent => (Goal::Absent, "deleting it failed"),
        Goal::Released => (Goal::Released, "releasing it failed"),
        _ => (Goal::Present, "failed"),
    };
    let why = format!("{what}: {}", vm.failure().cloned().unwrap_or_default());
    let mut action = action(vm, Kind::Retry, why);
    erasure.announce(&mut action);
    if goal == Goal::Present && vm.errand.moving().is_some_and(|to| !to.lost) {
        // It waits for a turn again, at which its rules are checked.
        let record =
            plan::moves::queue_move(vm, vm.errand.clone(), erasure.consent, context.records);
        return Ok(Some((action, vec![record])));
    }
    let mut records = vec![GuestRecord { consent: Some(erasure.consent), ..revised(vm, goal) }];
    if goal == Goal::Present && !vm.was_made() {
        let source = context.records.source_of(vm).filter(|source| needs_retry(source));
        records.extend(source.map(|source| revised(source, goal)));
    }
    Ok(Some((action, records)))
}

/// Whether the base or replica that a VM waits for has to be made again too.
fn needs_retry(source: &GuestRecord) -> bool {
    let has_failed = source.goal == Goal::Present && source.is_lost_cause();
    // One that was recovered from its marker has no origin to be made from.
    (has_failed || source.goal == Goal::Cancelled) && source.errand.kind() != errand::Kind::Adopt
}
