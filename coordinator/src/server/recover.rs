//! `recover`. As in an apply, the facts are gathered first; deciding and storing happen under one lock.

use drover_proto::pb::apply_reply::Outcome;
use drover_proto::{now_ms, pb};
use tonic::Status;

use super::hub::{Hub, State, internal};
use super::lookup::{self, Found};
use super::{apply, history, supply};
use crate::fleet::{self, Fleet};
use crate::plan::{self, Input, Recovered, Recovery};
use crate::store::{Change, FleetRecord, ImageSource, Role};

/// `parsed` is what `request.source` parses to.
pub async fn recover(
    hub: &Hub,
    operator: &str,
    parsed: fleet::Parsed,
    request: &pb::RecoverRequest,
) -> Result<pb::RecoverReply, Status> {
    let answer = |outcome: Outcome, plan, left| pb::RecoverReply {
        outcome: outcome.into(),
        plan: Some(plan),
        left,
    };
    let fleet::Parsed { fleet, errors, warnings, .. } = parsed;
    let mut reply = pb::PlanReply { errors, warnings, ..Default::default() };
    let (Some(fleet), Some(source), []) = (fleet, &request.source, &reply.errors[..]) else {
        return Ok(answer(Outcome::Refused, reply, Vec::new()));
    };
    reply.fleet = fleet.name.to_string();
    let inventories = hub.survey(None).await;
    let images = lookup::images(hub, &fleet, source, &inventories).await;
    hub.change(|state| {
        let input = Input {
            fleet: &fleet,
            records: &state.records,
            inventories: &inventories,
            images: &images.lookups,
            policy: &hub.settings.placement,
            secrets: &hub.secret_key,
            // Every guest keeps the id in its marker.
            nonce: [0; 16],
        };
        let mut recovered =
            match plan::recover(&input, &Recovery { from: &request.from, now_ms: now_ms() }) {
                Ok(recovered) => recovered,
                Err(errors) => {
                    reply.errors = errors;
                    return Ok(answer(Outcome::Refused, reply, Vec::new()));
                }
            };
        let (plan, left) = (&mut recovered.plan, recovered.left.clone());
        reply.warnings.append(&mut plan.warnings);
        (reply.actions, reply.unchanged) = (plan.actions.clone(), plan.unchanged);
        let shown = plan.guests.iter().zip(&plan.actions);
        let shown: String = shown.flat_map(|(it, action)| [it.uid.as_str(), &action.why]).collect();
        reply.digest = apply::digest(&shown, &reply.actions);
        if !request.digest.is_empty() {
            if request.digest != reply.digest {
                return Ok(answer(Outcome::Stale, reply, left));
            }
            store(hub, state, (&fleet, &images), recovered, operator)?;
        }
        Ok(answer(Outcome::Applied, reply, left))
    })
}

fn store(
    hub: &Hub,
    state: &mut State,
    (fleet, images): (&Fleet, &Found),
    Recovered { plan, forgotten, .. }: Recovered,
    operator: &str,
) -> Result<(), Status> {
    if plan.actions.is_empty() {
        return Ok(());
    }
    for (digest, secret) in &plan.secrets {
        hub.secrets.put(digest, secret.expose().as_bytes()).map_err(internal)?;
    }
    let mut changes: Vec<Change> = forgotten.into_iter().map(Change::DropGuest).collect();
    for image in images.records.values().filter(|it| !state.records.images.contains_key(&it.key)) {
        let holds =
            |role: &Role| matches!(role, Role::Base { image: key, .. } if *key == image.key);
        if let Some(stored) = hub.images.get(&image.key) {
            changes.push(Change::PutImage(supply::completed(
                &state.records,
                image.clone(),
                &stored,
            )));
        } else if !matches!(image.source, ImageSource::File { .. })
            || plan.guests.iter().any(|record| holds(&record.role))
        {
            changes.push(Change::PutImage(image.clone()));
        }
    }
    let name = &fleet.name.value;
    tracing::info!("{operator} recovers fleet {name}: {} guests", plan.guests.len());
    changes.push(history::entry(name, operator, "recover", &plan.actions));
    changes.push(Change::PutFleet(FleetRecord {
        name: name.clone(),
        operator: operator.to_owned(),
        since_ms: now_ms(),
        halts: Vec::new(),
    }));
    for record in plan.guests {
        changes.push(Change::log(&record.uid, format!("recovered by {operator}")));
        changes.push(record.into());
    }
    state.commit(changes)
}
