//! `recover`: makes records again for the marked guests of a fleet.

use drover_proto::pb::{RecoverReply, apply_reply::Outcome};

use super::facts::{self, Facts};
use super::{consent, history};
use crate::fleet;
use crate::plan::{self, Recovered, Recovery};
use crate::server::images::fetch;
use crate::server::prelude::*;
use crate::server::timeline;

/// A request without a digest is a dry run.
pub async fn recover(
    coordinator: &Coordinator,
    operator: &str,
    request: &pb::RecoverRequest,
) -> Result<RecoverReply> {
    let answer = |outcome: Outcome, plan, left| RecoverReply {
        outcome: outcome.into(),
        plan: Some(plan),
        left,
    };
    let source = request.source.clone().unwrap_or_default();
    let fleet::Parsed { fleet, errors, warnings, redactions, .. } =
        facts::parse(coordinator, &source);
    let mut reply = pb::PlanReply { errors, warnings, reads_layers: true, ..Default::default() };
    let (Some(mut fleet), []) = (fleet, &reply.errors[..]) else {
        return Ok(answer(Outcome::Refused, reply, Vec::new()));
    };
    reply.fleet = fleet.name.to_string();
    // Any VM that a scaled group may have is looked for.
    fleet.groups.iter_mut().for_each(|group| group.choose_vms(|_| true));
    let facts = Facts::gather(coordinator, &source, fleet).await;
    coordinator.edit(|state| {
        // No nonce is needed: every guest keeps the id in its marker.
        let input = facts.input(&facts.fleet, &state.records, [0; 16]);
        let recovery = Recovery { from: &request.from, now_ms: now_ms() };
        let mut recovered = match plan::recover(&input, &recovery) {
            Ok(recovered) => recovered,
            Err(errors) => {
                reply.errors = errors;
                redactions.apply(&mut reply.errors);
                return Ok(answer(Outcome::Refused, reply, Vec::new()));
            }
        };
        let (plan, left) = (&mut recovered.plan, recovered.left.clone());
        redactions.apply(&mut plan.warnings);
        reply.warnings.append(&mut plan.warnings);
        (reply.actions, reply.unchanged) = (plan.actions.clone(), plan.unchanged);
        let shown = plan.guests.iter().zip(&plan.actions);
        let shown: String = shown.flat_map(|(it, action)| [it.uid.as_str(), &action.why]).collect();
        reply.digest = consent::digest(&shown, &reply.actions);
        if consent::is_stale(&request.digest, &reply.digest) {
            return Ok(answer(Outcome::Stale, reply, left));
        }
        if !request.digest.is_empty() && !reply.actions.is_empty() {
            store(state, &facts, recovered, operator)?;
        }
        Ok(answer(Outcome::Applied, reply, left))
    })
}

fn store(state: &mut State, facts: &Facts, recovered: Recovered, operator: &str) -> Result<()> {
    let (Recovered { plan, forgotten, .. }, records) = (recovered, &state.records);
    facts.save_secrets(&plan)?;
    let mut changes: Vec<Change> = forgotten.into_iter().map(Change::DropGuest).collect();
    for image in facts.images.records.values().filter(|it| !records.images.contains_key(&it.key)) {
        if let Some(stored) = facts.coordinator.images.get(&image.key) {
            changes.push(Change::PutImage(fetch::completed(records, image.clone(), &stored)));
        } else if !matches!(image.source, ImageSource::File { .. })
            || plan.guests.iter().any(|record| record.base_image() == Some(&image.key))
        {
            changes.push(Change::PutImage(image.clone()));
        }
    }
    let fleet = &facts.fleet.name.value;
    tracing::info!("{operator} recovers fleet {fleet}: {} guests", plan.guests.len());
    changes.push(history::entry(fleet, operator, "recover", &plan.actions));
    changes.push(Change::PutFleet(records.commanded(fleet, operator)));
    for record in plan.guests {
        changes.push(Change::log(&record.uid, format!("recovered by {operator}")));
        changes.push(record.into());
    }
    timeline::begin(state, &mut changes);
    state.commit(changes)
}
