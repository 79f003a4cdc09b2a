//! The commands that act on existing VMs without a file. Each raises the revision of the VMs it concerns.

use std::borrow::Cow;
use std::collections::BTreeSet;

use drover_proto::pb::act_request::Verb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::apply_reply::Outcome;
use drover_proto::pb::errand::Power;
use drover_proto::pb::report::State as Said;
use drover_proto::pb::{Failure, Goal, Reason};
use drover_proto::{now_ms, pb};
use tonic::Status;

use super::apply::{digest, has_consent};
use super::hub::{Hub, internal, random};
use super::target::Target;
use crate::plan::{self, Inventories, Refusal, Snapshots};
use crate::store::{Change, FleetRecord, GuestRecord, Records, Scope};

/// What is to be done about one VM, and the records that say so.
type Decision = Result<Option<(pb::Action, Vec<GuestRecord>)>, Refusal>;

pub async fn act(
    hub: &Hub,
    operator: String,
    scope: &Scope,
    request: pb::ActRequest,
) -> Result<pb::ActReply, Status> {
    let (verb, path) = (request.verb(), request.target.clone().unwrap_or_default().path);
    if path.is_empty() || verb == Verb::Unspecified {
        return Err(Status::invalid_argument(
            "name a fleet, FLEET/GROUP or FLEET/VM, and what to do with it",
        ));
    }
    let target = Target::exact(&hub.look().records, scope, &path)?;
    let any_vm =
        |test: fn(&GuestRecord) -> bool| target.vms(&hub.look().records).into_iter().any(test);
    let may_erase = match verb {
        Verb::Destroy | Verb::Replace => true,
        Verb::Retry => any_vm(plan::retry_may_erase),
        Verb::Start | Verb::Stop => any_vm(GuestRecord::has_old_agent),
        _ => false,
    };
    let inventories = if may_erase { hub.survey(None).await } else { Inventories::new() };
    let snapshots = Snapshots::deleted_if(request.allow.iter().any(|it| it == "delete-snapshots"));
    let nonce = random().map_err(internal)?;
    hub.decide(|state| {
        let (mut reply, mut changes) = (pb::ActReply::default(), Vec::new());
        // Each scratch VM has to see the VMIDs and space that those before it have taken.
        let mut records = Cow::Borrowed(&state.records);
        // Another VM may have taken a name and VMID since the operator looked.
        let (mut uids, mut skipped) = (String::new(), Vec::new());
        for vm in target.vms(&state.records) {
            let decision = match verb {
                Verb::Replace => expect_at_rest(vm).map_err(Refusal::All).and_then(|()| {
                    let policy = &hub.settings.placement;
                    plan::replacement(vm, &records, &inventories, policy, nonce, snapshots)
                        .map(Some)
                }),
                Verb::Retry if vm.state() == Said::Failed && !vm.awaits_vmid() => {
                    plan::retry_erasure(vm, &records, &inventories, snapshots)
                        .map(|erasure| Some(retry(vm, &records, erasure)))
                }
                _ => decide(verb, vm, &inventories),
            };
            match decision {
                Ok(Some((action, revised))) => {
                    reply.actions.push(action);
                    uids.push_str(&vm.uid);
                    changes.push(Change::log(&vm.uid, format!("{} by {operator}", word(verb))));
                    for record in revised {
                        if verb == Verb::Replace {
                            records.to_mut().apply(record.clone().into());
                        }
                        changes.push(record.into());
                    }
                }
                Ok(None) => {}
                Err(Refusal::All(refusal)) => reply.refusals.push(refusal),
                Err(Refusal::Alone(refusal)) => skipped.push(refusal),
            }
        }
        let others_go_ahead = request.takes_skipped && !reply.actions.is_empty();
        let refused = !reply.refusals.is_empty() || !(skipped.is_empty() || others_go_ahead);
        reply.refusals.append(&mut skipped);
        reply.digest = digest(&uids, &reply.actions);
        reply.set_outcome(match () {
            () if refused => Outcome::Refused,
            () if request.dry_run => Outcome::Applied,
            () if !request.digest.is_empty() && request.digest != reply.digest => Outcome::Stale,
            () if !has_consent(&reply.actions, &request.allow) => Outcome::NeedsConsent,
            () => {
                changes.extend(super::history::of_act(&path, &operator, verb, &reply.actions));
                if let Some(vm) = target.vms(&state.records).first().and_then(|record| record.vm())
                {
                    let name = vm.fleet.clone();
                    changes.push(Change::PutFleet(FleetRecord {
                        name,
                        operator: operator.clone(),
                        since_ms: now_ms(),
                        halts: Vec::new(),
                    }));
                }
                tracing::info!("{operator}: {} {path}, {} VMs", word(verb), reply.actions.len());
                super::monitor::stints::begin(&mut changes);
                state.commit(changes).map(|()| Outcome::Applied)?
            }
        });
        Ok(reply)
    })
}

fn word(verb: Verb) -> String {
    format!("{verb:?}").to_lowercase()
}

/// These commands change no address, so they list none.
fn action(vm: &GuestRecord, kind: Kind, why: impl Into<String>) -> pb::Action {
    pb::Action { ips: Vec::new(), ..plan::action(kind, vm, why.into()) }
}

fn revised(record: &GuestRecord, goal: Goal) -> GuestRecord {
    let mut record = GuestRecord { collisions: 0, queued: None, ..record.clone() };
    record.revise(goal);
    record
}

fn decide(verb: Verb, vm: &GuestRecord, inventories: &Inventories) -> Decision {
    Ok(match verb {
        Verb::Destroy => {
            let (action, record) = plan::delete_now(vm, "destroyed", inventories)?;
            Some((action, vec![record]))
        }
        Verb::Cancel if vm.is_underway() && vm.goal != Goal::Cancelled => {
            let what = match vm.goal {
                Goal::Absent => "deleted",
                _ if vm.errand.kind() == pb::errand::Kind::Build => "built",
                _ => "changed",
            };
            Some((
                action(vm, Kind::Cancel, format!("still being {what}")),
                vec![revised(vm, Goal::Cancelled)],
            ))
        }
        Verb::Cancel if vm.queued.is_some() => Some((
            action(vm, Kind::Cancel, "its turn has not come; it stays as it is"),
            vec![GuestRecord { queued: None, ..vm.clone() }],
        )),
        Verb::Start | Verb::Stop => return power(vm, verb == Verb::Start, inventories),
        Verb::Release => {
            expect_at_rest(vm)?;
            if vm.open_swap().is_some() && vm.state() != Said::Missing {
                return Err(mid_replace(vm).into());
            }
            Some((
                action(vm, Kind::Release, "left as it is, and no longer managed"),
                vec![revised(vm, Goal::Released)],
            ))
        }
        _ => None,
    })
}

/// With the base or replica it waits for, if that has failed too.
fn retry(
    vm: &GuestRecord,
    records: &Records,
    erasure: plan::Erasure,
) -> (pb::Action, Vec<GuestRecord>) {
    let (goal, what) = match vm.goal {
        Goal::Absent => (Goal::Absent, "deleting it failed"),
        Goal::Released => (Goal::Released, "releasing it failed"),
        _ => (Goal::Present, "failed"),
    };
    let source = vm
        .source_uid()
        .filter(|_| goal == Goal::Present && !vm.was_made())
        .and_then(|uid| records.guests.get(uid));
    // One that was recovered from its marker has no origin to be made from.
    let stopped =
        source.filter(|source| source.errand.kind() != pb::errand::Kind::Adopt).filter(|source| {
            source.goal == Goal::Cancelled
                || (source.goal == Goal::Present && source.is_lost_cause())
        });
    let why = format!("{what}: {}", vm.failure().cloned().unwrap_or_default());
    let (mut action, mut again) = (action(vm, Kind::Retry, why), revised(vm, goal));
    erasure.announce(&mut action);
    again.consent = Some(erasure.consent);
    (action, [again].into_iter().chain(stopped.map(|source| revised(source, goal))).collect())
}

fn mid_replace(vm: &GuestRecord) -> Failure {
    let message = format!("the disks of {} are in the middle of being replaced", vm.name);
    let hint = "`drover retry` or the new file finishes that; applying the old file goes back";
    Failure::new(Reason::Locked, message, hint)
}

/// A new errand would take the place of the one under way.
fn expect_at_rest(vm: &GuestRecord) -> Result<(), Failure> {
    let fleet = vm.vm().map(|vm| vm.fleet.as_str()).unwrap_or_default();
    let busy = vm.is_underway() || vm.queued.is_some();
    let hint = format!("`drover watch {fleet}` waits for that; `drover cancel {fleet}` ends it");
    if busy {
        Err(Failure::new(Reason::Locked, format!("{} is still being worked on", vm.name), hint))
    } else {
        Ok(())
    }
}

fn power(vm: &GuestRecord, on: bool, inventories: &Inventories) -> Decision {
    expect_at_rest(vm)?;
    let conditions: BTreeSet<&str> = vm
        .report
        .iter()
        .flat_map(|report| &report.conditions)
        .map(|held| held.r#type.as_str())
        .collect();
    let usable = vm.was_made() && (vm.recipe.adopted || conditions.contains("Configured"));
    let already = vm.state() == if on { Said::Ready } else { Said::Stopped }
        && vm.held_running.unwrap_or(vm.recipe.start) == on;
    // One that never got as far as running has nothing to stop, and only `retry` or `apply` can start it.
    if already
        || !usable
        || vm.state() == Said::Missing
        || matches!(vm.goal, Goal::Absent | Goal::Released)
    {
        return Ok(None);
    }
    let mut record = revised(vm, Goal::Present);
    if !record.abandon_replace() && record.is_mid_swap() {
        return Err(mid_replace(vm).into());
    }
    if !on && plan::protection_of(vm, None).protect {
        return Err(plan::protected(vm, "be stopped").into());
    }
    plan::check_old_agent_power(vm, on, inventories)?;
    // Back in line with the file, it follows the file again.
    record.held_running = Some(on).filter(|on| *on != vm.recipe.start);
    record.errand = pb::Errand { kind: pb::errand::Kind::Power.into(), ..Default::default() };
    record.errand.set_power(if on { Power::On } else { Power::Off });
    let why = if on {
        "started".to_owned()
    } else {
        format!(
            "shut down, by force after {} s; it stays off until `drover start`",
            vm.recipe.stop_timeout_seconds
        )
    };
    Ok(Some((action(vm, if on { Kind::Start } else { Kind::Stop }, why), vec![record])))
}
