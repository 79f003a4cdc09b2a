//! Starts the hooks that are due, within their limits, and stops those that nothing waits for any more.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use drover_proto::pb::Phase;
use serde_json::json;

use super::{outcome, process, request};
use crate::server::data_dir::hook_settings::Hook;
use crate::server::prelude::*;
use crate::server::state::HookTask;
use crate::server::status::{Activity, vm_status};
use crate::store::HookCall;
use crate::vm_document;

pub fn start_and_stop(coordinator: &Arc<Coordinator>, state: &mut WriteGuard) -> Result<()> {
    let (records, mut running) = (&state.records, HashMap::<&str, u16>::new());
    for (uid, task) in &state.hook_tasks {
        *running.entry(&task.call.hook).or_default() += 1;
        if !records.guest(uid).is_some_and(|vm| vm.awaits_call(&task.call.id)) {
            task.stop.cancel();
        }
    }
    let due = records.restless().filter_map(|vm| Some((vm, vm.next_hook()?)));
    let mut due = Vec::from_iter(due.filter(|(vm, _)| !state.hook_tasks.contains_key(&vm.uid)));
    // By index first, so that a large fleet does not keep a small one waiting.
    due.sort_by_key(|(vm, _)| vm.vm().map(|role| role.index));
    let hook_of = |vm: &GuestRecord, call: &HookCall| {
        coordinator.settings.hooks.get(vm.fleet_name(), &call.hook)
    };
    due.retain(|(vm, call)| {
        let running = running.entry(&call.hook).or_default();
        let has_room = hook_of(vm, call).is_none_or(|hook| *running < hook.at_once.get());
        *running = running.saturating_add(has_room.into());
        has_room
    });
    if due.is_empty() {
        return Ok(());
    }

    let activity = Activity::of(state);
    let starts = Vec::from_iter(due.into_iter().map(|(vm, call)| {
        (
            vm.uid.clone(),
            HookTask::new(call.clone()),
            hook_of(vm, call).cloned(),
            input(&activity, vm, call),
        )
    }));
    // This also stores a call that a report has just added, so that its id outlasts this process.
    let events = starts.iter().map(|(uid, HookTask { call, .. }, ..)| {
        Change::log(uid, format!("hook {} ({}) begins", call.hook, call.event))
    });
    state.commit(events.collect())?;
    for (uid, task, hook, input) in starts {
        state.edit(|state| state.hook_tasks.insert(uid.clone(), task.clone()));
        tokio::spawn(run(coordinator.clone(), uid, task, hook, input));
    }
    Ok(())
}

/// The VM is as `status --json` would show it if it had no hook to wait for.
fn input<'a>(activity: &Activity<'a>, record: &'a GuestRecord, call: &HookCall) -> String {
    let mut vm = pb::VmStatus { detail: String::new(), ..vm_status(activity, record) };
    match record.lifecycle().end() {
        Some(EndState::Ready) => vm.set_phase(Phase::Ready),
        Some(EndState::Stopped) => vm.set_phase(Phase::Stopped),
        _ => {}
    }
    format!(
        "{}\n",
        json!({"event": call.event, "id": call.id, "cause": call.cause, "vm": vm_document::vm(&vm)})
    )
}

async fn run(
    coordinator: Arc<Coordinator>,
    uid: Uid,
    task: HookTask,
    hook: Option<Hook>,
    input: String,
) {
    let began = Instant::now();
    let result = match &hook {
        None => Err("is not defined for this fleet in this coordinator's settings".to_owned()),
        Some(hook) => {
            let cut_short = async {
                match tokio::time::timeout(hook.timeout.into(), task.stop.cancelled()).await {
                    Ok(()) => "was cancelled".to_owned(),
                    Err(_) => format!("timed out after {}", hook.timeout),
                }
            };
            match &hook.url {
                Some(url) => tokio::select! {
                    answered = request::post(&coordinator.settings.images, url, input, &task) => answered,
                    why = cut_short => Err(why),
                },
                None => process::run(&hook.command, &input, &task, cut_short).await,
            }
        }
    };
    let took_ms = Some(began.elapsed().as_millis().try_into().unwrap_or(u32::MAX));
    let run = pb::HookRun { took_ms, error: result.err().unwrap_or_default(), ..task.so_far() };
    or_log(coordinator.write(|state| {
        state.edit(|state| state.hook_tasks.remove(&uid));
        let vm = state.records.guest(&uid);
        let changes = vm.map(|vm| outcome::changes(&state.records, vm, &task.call, run));
        state.commit(changes.unwrap_or_default())
    }));
}
