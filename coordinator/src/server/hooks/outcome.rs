//! What the end of a hook's run means for its VM.

use crate::fleet::HookEvent;
use crate::period::Period;
use crate::plan;
use crate::server::prelude::*;
use crate::server::reconcile::rollout;
use crate::server::target::full_name;
use crate::server::timeline;
use crate::store::{Cause, HookCall};

const RUNS_KEPT: usize = 6;
/// Nobody is there to give an expiry's command again.
const EXPIRY_RETRY: Period = Period(600);
const QUOTED_CHARACTERS: usize = 200;

pub fn changes(
    records: &Records,
    vm: &GuestRecord,
    call: &HookCall,
    run: pb::HookRun,
) -> Vec<Change> {
    let (mut next, HookCall { event, hook, id, .. }) = (vm.clone(), call);
    let error = Some(run.error.as_str()).filter(|error| !error.is_empty());
    let mut changes =
        vec![Change::log(&vm.uid, format!("hook {hook} ({event}) {}", error.unwrap_or("passed")))];
    if vm.awaits_call(id) {
        timeline::note_hook(&mut next, &run);
        match error {
            None => {
                let before = next.queued.iter_mut().flat_map(|queued| &mut queued.hooks);
                before
                    .chain([&mut next.hooks.after])
                    .for_each(|calls| calls.retain(|it| it.id != *id));
                if call.cause == Cause::Expire {
                    take_back_if_suspended(&mut next);
                }
            }
            Some(error) => {
                let message = format!("hook {hook} ({event}) {error}{}", last_line(&run.output));
                tracing::warn!("{}: {message}", full_name(vm));
                changes.extend(fail(records, &mut next, call, message));
            }
        }
    }
    next.hooks.runs.push(run);
    next.hooks.runs.drain(..next.hooks.runs.len().saturating_sub(RUNS_KEPT));
    changes.push(next.into());
    changes
}

/// A VM may gain a disk while the hooks of its expiry run.
fn take_back_if_suspended(vm: &mut GuestRecord) {
    let mut kept = GuestRecord { queued: None, ..vm.clone() };
    kept.expiry.iter_mut().for_each(|expiry| expiry.voided = None);
    if vm.queued.as_ref().is_some_and(|it| it.deletes) && plan::expiry::obstacle(&kept).is_some() {
        *vm = kept;
    }
}

fn last_line(output: &str) -> String {
    let line = output.lines().map(str::trim).rfind(|line| !line.is_empty());
    line.map(|line| format!(": {}", String::from_iter(line.chars().take(QUOTED_CHARACTERS))))
        .unwrap_or_default()
}

fn fail(records: &Records, vm: &mut GuestRecord, call: &HookCall, message: String) -> Vec<Change> {
    let target = full_name(vm);
    let hint = |again: &str| {
        format!(
            "`drover logs {target}` shows its output; {again}, with `--allow skip-hooks` if the hook cannot pass"
        )
    };
    if matches!(call.event, HookEvent::AfterCreate | HookEvent::AfterReady) {
        vm.hooks.failure = Some(Failure::new(
            Reason::HookFailed,
            message,
            hint(&format!("run `drover retry {target}`")),
        ));
        return Vec::new();
    }
    if call.event == HookEvent::BeforeStop && vm.hooks_for(call.event).first() == Some(&call.hook) {
        // No hook has taken it out of service, so none need put it back.
        vm.hooks.after.retain(|owed| owed.event != HookEvent::AfterReady);
    }
    let dropped = vm.queued.take();
    vm.hooks.refusal = Some(format!("left as it is, because {message}"));
    if let Some(expiry) = vm.expiry.as_mut().filter(|_| call.cause == Cause::Expire) {
        (expiry.voided, expiry.waiting) = (None, Some(EXPIRY_RETRY.0));
        return Vec::new();
    }
    let failure = Failure::new(Reason::HookFailed, message, hint("run the command again"));
    rollout::halt_at_hook(records, vm, &failure, dropped.is_some_and(|it| !it.deletes))
}
