//! Runs a verb on every VM of a target. What each verb does is in `verbs/`.

use std::borrow::Cow;

use drover_proto::Allow;
use drover_proto::pb::{ActReply, ActRequest, apply_reply::Outcome};

use super::verbs::{self, Context};
use super::{consent, history};
use crate::plan::{Refusal, Snapshots};
use crate::server::auth::Caller;
use crate::server::prelude::*;
use crate::server::target::Target;
use crate::server::{agents, timeline};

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
    let (needs_inventories, target) = {
        let records = &coordinator.read().records;
        let target = Target::exact(records, scope, &path)?;
        let mut vms = records.guests.values().filter(|vm| target.contains(vm));
        (vms.any(operation.needs_inventories), target)
    };
    let inventories =
        if needs_inventories { agents::inventories(coordinator).await } else { Inventories::new() };
    let deletes_snapshots = Allow::granted(&request.allow).contains(&Allow::DeleteSnapshots);
    coordinator.write(|state| {
        let mut context = Context {
            records: Cow::Borrowed(&state.records),
            inventories: &inventories,
            policy: &coordinator.settings.placement,
            snapshots: Snapshots::deleted_if(deletes_snapshots),
            nonce: random().map_err(internal)?,
        };
        let (vms, mut reply) = (target.vms(&state.records), ActReply::default());
        // The uids go into the digest: another VM may have taken a name and VMID since the operator looked.
        let (mut changes, mut uids, mut skipped) = (Vec::new(), String::new(), Vec::new());
        for vm in &vms {
            match (operation.decide)(vm, &context) {
                Ok(Some((action, revised))) => {
                    reply.actions.push(action);
                    uids.push_str(&vm.uid);
                    changes.push(Change::log(&vm.uid, format!("{verb} by {operator}")));
                    for record in revised {
                        if operation.reserves {
                            context.records.to_mut().apply(record.clone().into());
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
        reply.digest = consent::digest(&uids, &reply.actions);
        reply.set_outcome(match () {
            () if refused => Outcome::Refused,
            () if request.dry_run => Outcome::Applied,
            () if consent::is_stale(&request.digest, &reply.digest) => Outcome::Stale,
            () if !consent::covers(&request.allow, &reply.actions) => Outcome::NeedsConsent,
            () => {
                if let Some(fleet) = vms.first().and_then(|vm| vm.fleet()) {
                    let entry = || history::entry(fleet, operator, verb.name(), &reply.actions);
                    changes.extend((!reply.actions.is_empty()).then(entry));
                    changes.push(Change::PutFleet(state.records.commanded(fleet, operator)));
                }
                tracing::info!("{operator}: {verb} {path}, {} VMs", reply.actions.len());
                timeline::begin(&mut changes);
                state.commit(changes).map(|()| Outcome::Applied)?
            }
        });
        Ok(reply)
    })
}
