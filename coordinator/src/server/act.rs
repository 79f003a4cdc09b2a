//! `destroy`, `retry` and `cancel`: each raises the revision of the VMs it concerns.

use std::collections::BTreeSet;

use drover_proto::pb::Goal;
use drover_proto::pb::act_request::Verb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::apply_reply::Outcome;
use drover_proto::pb::report::State as Said;
use drover_proto::{now_ms, pb};
use tonic::Status;

use super::apply::{digest, has_consent};
use super::hub::Hub;
use super::target::Target;
use crate::plan::{self, Inventories};
use crate::store::{Change, FleetRecord, GuestRecord, Records};

pub async fn act(
    hub: &Hub,
    operator: String,
    request: pb::ActRequest,
) -> Result<pb::ActReply, Status> {
    let (verb, path) = (request.verb(), request.target.clone().unwrap_or_default().path);
    if path.is_empty() || verb == Verb::Unspecified {
        return Err(Status::invalid_argument(
            "name a fleet, FLEET/GROUP or FLEET/VM, and what to do with it",
        ));
    }
    let target = Target::exact(&hub.state().records, &path)?;
    let inventories =
        if verb == Verb::Destroy { hub.survey(None).await } else { Inventories::new() };
    hub.change(|state| {
        let mut reply = pb::ActReply::default();
        let mut revised = Vec::new();
        for vm in target.vms(&state.records) {
            match decide(verb, vm, &inventories) {
                Ok(Some((action, goal))) => {
                    reply.actions.push(action);
                    revised.push((vm, goal));
                }
                Ok(None) => {}
                Err(refusal) => reply.refusals.push(refusal),
            }
        }
        // Another VM may have taken a name and VMID since the operator looked.
        reply.digest = digest(
            &revised.iter().map(|(vm, _)| vm.uid.as_str()).collect::<String>(),
            &reply.actions,
        );
        reply.set_outcome(match () {
            () if !reply.refusals.is_empty() => Outcome::Refused,
            () if request.dry_run => Outcome::Applied,
            () if !request.digest.is_empty() && request.digest != reply.digest => Outcome::Stale,
            () if !has_consent(&reply.actions, &request.allow) => Outcome::NeedsConsent,
            () => {
                let mut changes = changes(&state.records, &revised, verb, &operator);
                changes.extend(super::history::of_act(&path, &operator, verb, &reply.actions));
                tracing::info!("{operator}: {verb:?} {path}, {} VMs", reply.actions.len());
                state.commit(changes).map(|()| Outcome::Applied)?
            }
        });
        Ok(reply)
    })
}

fn decide(
    verb: Verb,
    vm: &GuestRecord,
    inventories: &Inventories,
) -> Result<Option<(pb::Action, Goal)>, pb::Failure> {
    let action = |kind: Kind, why: String| pb::Action {
        kind: kind.into(),
        name: vm.name.to_string(),
        group: vm.vm().map(|vm| vm.group.to_string()).unwrap_or_default(),
        cluster: vm.cluster.to_string(),
        node: vm.node().to_owned(),
        vmid: vm.vmid.get(),
        why,
        ..Default::default()
    };
    Ok(match verb {
        Verb::Destroy => Some((plan::delete_action(vm, "destroyed", inventories)?, Goal::Absent)),
        Verb::Retry if vm.state() == Said::Failed && !vm.awaits_vmid() => {
            let (goal, what) = if vm.goal == Goal::Absent {
                (Goal::Absent, "deleting it failed")
            } else {
                (Goal::Present, "failed")
            };
            Some((
                action(
                    Kind::Retry,
                    format!("{what}: {}", vm.failure().cloned().unwrap_or_default()),
                ),
                goal,
            ))
        }
        Verb::Cancel if vm.is_underway() && vm.goal != Goal::Cancelled => {
            let what = if vm.goal == Goal::Absent { "deleted" } else { "built" };
            Some((action(Kind::Cancel, format!("still being {what}")), Goal::Cancelled))
        }
        _ => None,
    })
}

fn changes(
    records: &Records,
    revised: &[(&GuestRecord, Goal)],
    verb: Verb,
    operator: &str,
) -> Vec<Change> {
    let again =
        |record: &GuestRecord, goal| GuestRecord { collisions: 0, ..record.clone() }.revised(goal);
    let mut changes = Vec::new();
    for (vm, goal) in revised {
        changes.extend([
            Change::log(&vm.uid, format!("{verb:?} by {operator}").to_lowercase()),
            again(vm, *goal),
        ]);
    }
    let to_build = revised.iter().filter(|(vm, goal)| *goal == Goal::Present && !vm.was_made());
    let sources: BTreeSet<&str> = to_build.filter_map(|(vm, _)| vm.source_uid()).collect();
    let stopped = |source: &&GuestRecord| {
        source.goal == Goal::Cancelled || (source.goal == Goal::Present && source.is_lost_cause())
    };
    changes.extend(
        sources
            .into_iter()
            .filter_map(|uid| records.guests.get(uid))
            .filter(stopped)
            .map(|source| again(source, Goal::Present)),
    );
    if let Some(vm) = revised.first().and_then(|(vm, _)| vm.vm()) {
        changes.push(Change::PutFleet(FleetRecord {
            name: vm.fleet.clone(),
            operator: operator.to_owned(),
            since_ms: now_ms(),
        }));
    }
    changes
}
