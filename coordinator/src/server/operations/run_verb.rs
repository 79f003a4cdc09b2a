//! Runs a verb on every VM of a target. What each verb does is in `verbs/`.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::Allow;
use drover_proto::pb::{ActReply, ActRequest, act_request::Verb, apply_reply::Outcome};

use super::verbs::{self, Context};
use super::{command, consent, history, scaled_groups};
use crate::period::Period;
use crate::plan::{Refusal, Snapshots};
use crate::server::agents;
use crate::server::auth::Caller;
use crate::server::hooks::gate;
use crate::server::prelude::*;
use crate::server::target::Target;

pub async fn run(
    coordinator: &Coordinator,
    caller: Caller,
    request: ActRequest,
) -> Result<ActReply> {
    let (operator, scope) = (&caller.name, &caller.scope);
    let (verb, path) = (request.verb(), request.target.clone().unwrap_or_default().path);
    let Some(operation) = verbs::operation(verb).filter(|_| !path.is_empty()) else {
        let message = "name a fleet, FLEET/GROUP or FLEET/VM, and what to do with it";
        return Err(Status::invalid_argument(message));
    };
    match verb {
        Verb::Release => caller.expect_no_quota("releasing a VM")?,
        Verb::Extend if request.seconds == 0 => {
            return Err(Status::invalid_argument("say by how long to extend"));
        }
        _ => {}
    }
    let (needs_inventories, target) = {
        let records = &coordinator.read().records;
        let target = Target::exact(records, scope, &path)?;
        (target.vms(records).into_iter().any(operation.needs_inventories), target)
    };
    let inventories =
        if needs_inventories { agents::inventories(coordinator).await } else { Inventories::new() };
    let deletes_snapshots = Allow::granted(&request.allow).contains(&Allow::DeleteSnapshots);
    coordinator.write(|state| {
        let context = Context {
            records: &state.records,
            inventories: &inventories,
            policy: &coordinator.settings.placement,
            snapshots: Snapshots::deleted_if(deletes_snapshots),
            nonce: random().map_err(internal)?,
            extension: Period(request.seconds),
        };
        let (vms, mut reply) = (target.vms(&state.records), ActReply::default());
        // The uids go into the digest: another VM may have taken a name and VMID since the operator looked.
        let (mut changes, mut uids, mut skipped) = (Vec::new(), String::new(), Vec::new());
        for (vm, decision) in vms.iter().zip((operation.decide)(&vms, &context)) {
            match decision {
                Ok(Some((mut action, revised))) => {
                    gate::announce(&state.records, &revised, std::slice::from_mut(&mut action));
                    reply.actions.push(pb::Action { fleet: vm.fleet_name().to_owned(), ..action });
                    uids.push_str(&vm.uid);
                    changes.push(Change::log(&vm.uid, format!("{verb} by {operator}")));
                    changes.extend(revised.into_iter().map(Change::from));
                }
                Ok(None) => {}
                Err(Refusal::All(refusal)) => reply.refusals.push(refusal),
                Err(Refusal::Alone(refusal)) => skipped.push(refusal),
            }
        }
        let fleets =
            fleet_records(&state.records, &target, &vms, verb, operator, &mut reply.actions);
        changes.extend(history_entries(operator, verb, &reply.actions).into_iter().chain(fleets));
        if !matches!(target, Target::Pattern { .. }) {
            reply.actions.iter_mut().for_each(|action| action.fleet.clear());
        }
        let others_go_ahead = request.takes_skipped && !reply.actions.is_empty();
        let refused = !reply.refusals.is_empty() || !(skipped.is_empty() || others_go_ahead);
        reply.refusals.append(&mut skipped);
        reply.digest = consent::digest(&uids, &reply.actions);
        reply.set_outcome(match () {
            () if refused => Outcome::Refused,
            () if request.dry_run => Outcome::Applied,
            () if consent::is_stale(&request.digest, &reply.digest) => Outcome::Stale,
            () if !consent::covers(&request.allow, &reply.actions) => Outcome::NeedsConsent,
            () => {
                tracing::info!("{operator}: {verb} {path}, {} VMs", reply.actions.len());
                let hooks = if verb == Verb::Extend {
                    gate::Hooks::Leave
                } else {
                    command::hooks(&request.allow)
                };
                command::commit(state, changes, hooks).map(|()| Outcome::Applied)?
            }
        });
        Ok(reply)
    })
}

fn history_entries(operator: &str, verb: Verb, actions: &[pb::Action]) -> Vec<Change> {
    let mut by_fleet = BTreeMap::<_, Vec<_>>::new();
    actions.iter().for_each(|it| by_fleet.entry(&it.fleet).or_default().push(it.clone()));
    Vec::from_iter(
        by_fleet
            .iter()
            .map(|(fleet, actions)| history::entry(fleet, operator, verb.name(), actions)),
    )
}

/// The records of the target's fleets after the command. One that is destroyed or released as a whole
/// loses its definition, and a scaled group of it that has no action gets one that says so.
fn fleet_records(
    records: &Records,
    target: &Target,
    vms: &[&GuestRecord],
    verb: Verb,
    operator: &str,
    actions: &mut Vec<pb::Action>,
) -> Vec<Change> {
    let names = BTreeSet::from_iter(vms.iter().filter_map(|vm| vm.fleet()));
    let ends =
        |fleet: &str| matches!(verb, Verb::Destroy | Verb::Release) && target.has_fleet(fleet);
    let names = BTreeSet::from_iter(records.fleets.keys().filter(|name| ends(name)).chain(names));
    let change = |name: &FleetName| {
        let mut record = records.commanded(name, operator);
        if ends(name) {
            for group in std::mem::take(&mut record.scaled).keys() {
                if !actions.iter().any(|it| it.fleet == name.as_str() && it.group == group.as_str())
                {
                    let action = scaled_groups::of_group_itself(
                        group,
                        "has no VMs, and can no longer be scaled".into(),
                    );
                    actions.push(pb::Action { fleet: name.to_string(), ..action });
                }
            }
            // A command without actions is never given.
            let has_failed = records.fleets.get(name).is_some_and(|it| !it.failed_bakes.is_empty());
            if has_failed && !actions.iter().any(|it| it.fleet == name.as_str()) {
                let why = "has no VMs, and its failed bake is forgotten".into();
                let action = scaled_groups::of_group_itself(name, why);
                actions.push(pb::Action {
                    fleet: name.to_string(),
                    group: String::new(),
                    ..action
                });
            }
        }
        Change::PutFleet(record)
    };
    // An extension gives no VM work, and so leaves a halted rollout's message standing.
    names.into_iter().filter(|_| verb != Verb::Extend).map(change).collect()
}
