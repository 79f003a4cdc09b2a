//! The one place where a command's work meets the `before_` hooks, whichever command it is.
//! A change that is queued meets them at its turn instead.

use std::collections::HashMap;

use crate::fleet::Rollout;
use crate::plan::add_clause;
use crate::server::prelude::*;
use crate::store::{Cause, HookCall};

/// What a command says about the hooks of its work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hooks {
    Run,
    /// They run, and are told that the deletions are expiries.
    RunForExpiry,
    Skip,
    /// It gives no VM work, and so has no say in the hooks of earlier work.
    Leave,
}

/// Holds back each new revision that would stop or delete a VM with hooks for that. Hooks that had
/// failed may run again.
pub fn admit(records: &Records, changes: &mut [Change], hooks: Hooks) {
    for change in changes.iter_mut().filter(|_| hooks != Hooks::Leave) {
        let Change::PutGuest(next) = change else { continue };
        let held = records.guest(&next.uid);
        (next.hooks.skipped, next.hooks.refusal) = (hooks == Hooks::Skip, None);
        let had_failed = held.is_some_and(|it| it.hooks.failure.is_some());
        next.hooks.failure.take_if(|_| had_failed);
        let mut owed = std::mem::take(&mut next.hooks.after);
        owed.retain(|call| hooks != Hooks::Skip && next.hooks_for(call.event).contains(&call.hook));
        // It is out of service until that hook has passed, and so has its turn in the rollout again.
        next.settling |= had_failed
            && owed
                .iter()
                .any(|call| matches!(call.cause, Cause::Restart | Cause::Replace | Cause::Move));
        next.hooks.after = owed;
        if let Some(held) = held.filter(|held| next.revision > held.revision) {
            let cause = if hooks == Hooks::RunForExpiry { Cause::Expire } else { Cause::Delete };
            let calls = before_revision(next, cause);
            if !calls.is_empty() {
                hold_back(next, held);
                next.run_hooks_first(calls);
            }
        }
    }
}

fn before_revision(next: &GuestRecord, deletion: Cause) -> Vec<HookCall> {
    match next.goal {
        Goal::Absent => next.hooks_before_delete(deletion),
        Goal::Present => next.hooks_before(&next.errand),
        Goal::Cancelled | Goal::Released | Goal::Unspecified => Vec::new(),
    }
}

/// Turns the new revision into a queued change. Its agent goes on seeing the revision that it has.
fn hold_back(next: &mut GuestRecord, held: &GuestRecord) {
    let Some((role, held_role)) = next.vm().zip(held.vm()) else { return };
    let change = QueuedChange::new(
        next.version(role),
        next.errand.clone(),
        next.consent.clone(),
        Rollout::ALL,
    );
    next.queued = Some(Box::new(QueuedChange { deletes: next.goal == Goal::Absent, ..change }));
    next.install(held.version(held_role));
    let GuestRecord {
        revision,
        goal,
        verdict,
        errand,
        consent,
        previous,
        held_running,
        collisions,
        ..
    } = held.clone();
    (next.revision, next.goal, next.verdict, next.errand) = (revision, goal, verdict, errand);
    (next.consent, next.previous, next.held_running, next.collisions) =
        (consent, previous, held_running, collisions);
}

/// Says in each action which hooks must pass before it.
pub fn announce<'a>(
    records: &Records,
    planned: impl IntoIterator<Item = &'a GuestRecord>,
    actions: &mut [pb::Action],
) {
    let first = planned.into_iter().filter_map(|next| {
        let held = records.guest(&next.uid)?;
        let calls = match &next.queued {
            _ if next.revision > held.revision => before_revision(next, Cause::Delete),
            Some(queued) if next.queued != held.queued => next.hooks_before(&queued.errand),
            _ => return None,
        };
        let mut names = Vec::from_iter(calls.into_iter().map(|call| call.hook));
        names.dedup();
        (!names.is_empty()).then(|| ((next.cluster.to_string(), next.vmid.get()), names.join(", ")))
    });
    let first: HashMap<_, _> = first.collect();
    for action in actions.iter_mut().filter(|_| !first.is_empty()) {
        if let Some(names) = first.get(&(action.cluster.clone(), action.vmid)) {
            add_clause(action, &format!("after hook {names}"));
        }
    }
}
