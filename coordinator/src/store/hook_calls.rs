//! Which hooks a VM's work calls for, and which one is next.

use drover_proto::pb::errand::Power;
use drover_proto::{Condition, pb};

use super::{Cause, EndState, GuestRecord, HookCall};
use crate::fleet::HookEvent;

impl GuestRecord {
    /// As last applied, which for a VM with a queued change is that change's version.
    pub(crate) fn hooks_for(&self, event: HookEvent) -> &[String] {
        let role = self.queued.as_ref().map(|queued| &queued.version.role).or(self.vm());
        role.and_then(|role| role.hooks.get(&event)).map_or(&[], Vec::as_slice)
    }

    fn calls(&self, event: HookEvent, cause: Cause) -> impl Iterator<Item = HookCall> {
        let hooks = self.hooks_for(event).iter().filter(|_| !self.hooks.skipped);
        hooks.map(move |hook| HookCall::new(&self.uid, event, hook, cause))
    }

    /// The hooks that must pass before the VM is given this operation.
    pub(crate) fn hooks_before(&self, operation: &pb::Errand) -> Vec<HookCall> {
        let stops = operation.power() == Power::Off
            || operation.may_restart
            || operation.moving().is_some_and(|to| to.stop);
        // A VM of a lost node is down already.
        let stops = stops && operation.recovering().is_none() && self.is_in_service();
        self.calls(HookEvent::BeforeStop, Cause::of(operation)).filter(|_| stops).collect()
    }

    /// The same for its deletion. Nobody has heard of a VM that was never made.
    pub(crate) fn hooks_before_delete(&self, cause: Cause) -> Vec<HookCall> {
        let stop = self.calls(HookEvent::BeforeStop, cause).filter(|_| self.is_in_service());
        stop.chain(self.calls(HookEvent::BeforeDelete, cause)).filter(|_| self.was_made()).collect()
    }

    fn is_in_service(&self) -> bool {
        let runs =
            |it: &pb::Report| it.is(Condition::Started) && it.state() != pb::report::State::Missing;
        self.report.as_ref().is_some_and(runs) && !self.hooks.drained
    }

    /// Adds the event's hooks to those that the VM owes, unless they are there.
    pub(crate) fn owe_hooks(&mut self, event: HookEvent, cause: Cause) {
        for call in Vec::from_iter(self.calls(event, cause)) {
            match self.hooks.after.iter_mut().find(|it| it.event == event && it.hook == call.hook) {
                Some(owed) => owed.cause = cause,
                None => self.hooks.after.push(call),
            }
        }
        self.hooks.after.sort_by_key(|call| call.event);
    }

    /// Gives the queued change its turn, in which these hooks run before it begins.
    pub(crate) fn run_hooks_first(&mut self, calls: Vec<HookCall>) {
        // Whatever becomes of the change, a VM that is up after `before_stop` is announced again.
        if let Some(call) = calls.iter().find(|call| call.event == HookEvent::BeforeStop) {
            self.owe_hooks(HookEvent::AfterReady, call.cause);
        }
        if let Some(queued) = &mut self.queued {
            queued.hooks = Some(calls);
        }
    }

    /// The `before_` hooks that its queued change still waits for. Unset until that has its turn.
    pub(crate) fn hooks_in_turn(&self) -> Option<&[HookCall]> {
        self.queued.as_ref()?.hooks.as_deref()
    }

    /// The hook that runs for it now, or will as soon as there is room.
    pub(crate) fn next_hook(&self) -> Option<&HookCall> {
        if let Some(before) = self.hooks_in_turn() {
            return before.first();
        }
        let is_due = |call: &&HookCall| match call.event {
            HookEvent::AfterCreate => self.has_succeeded(),
            _ => self.lifecycle().end() == Some(EndState::Ready),
        };
        self.hooks.after.iter().filter(|_| self.hooks.failure.is_none()).find(is_due)
    }

    /// Whether a run of this call may go on. A `before_` hook does not end an `after_` hook that has begun.
    pub(crate) fn awaits_call(&self, id: &str) -> bool {
        let after = self.hooks.after.iter().filter(|_| self.hooks.failure.is_none());
        after.chain(self.hooks_in_turn().unwrap_or_default()).any(|call| call.id == id)
    }

    /// Whether its deletion is ordered, or only waits for its hooks.
    pub(crate) fn is_to_leave(&self) -> bool {
        self.is_leaving() || self.queued.as_ref().is_some_and(|queued| queued.deletes)
    }
}
