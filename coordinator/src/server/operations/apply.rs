//! `plan` and `apply`.

use std::collections::BTreeSet;

use drover_proto::pb::apply_reply::Outcome;
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::task::block_in_place;

use super::facts::Facts;
use super::{consent, history};
use crate::fleet::{self, Fleet, Redactions};
use crate::plan::{self, Plan, Snapshots};
use crate::server::auth::Caller;
use crate::server::images::fetch;
use crate::server::prelude::*;
use crate::server::status::Activity;
use crate::server::timeline;

pub async fn plan(
    coordinator: &Coordinator,
    scope: &Scope,
    source: &pb::FleetSource,
) -> Result<pb::PlanReply> {
    let (mut reply, facts) = prepare(coordinator, source).await;
    let Some((facts, redactions)) = facts else { return Ok(reply) };
    // On a copy, so that a plan holds up nobody's work.
    block_in_place(|| {
        let records = {
            let state = coordinator.read();
            reply.busy = running_command(&state, &facts.fleet.name);
            state.records.clone()
        };
        decide(&facts, &redactions, scope, &records, &mut reply).map(|_| reply)
    })
}

pub async fn apply(
    coordinator: &Coordinator,
    caller: &Caller,
    request: pb::ApplyRequest,
) -> Result<pb::ApplyReply> {
    let source = request.source.unwrap_or_default();
    let answer =
        |outcome: Outcome, plan| pb::ApplyReply { outcome: outcome.into(), plan: Some(plan) };
    let (mut reply, facts) = prepare(coordinator, &source).await;
    let Some((facts, redactions)) = facts else { return Ok(answer(Outcome::Refused, reply)) };
    coordinator.write(|state| {
        reply.busy = running_command(state, &facts.fleet.name);
        let plan = decide(&facts, &redactions, &caller.scope, &state.records, &mut reply)?;
        let erases = reply.actions.iter().flat_map(|action| &action.erases);
        let stale = consent::is_stale(&request.digest, &reply.digest)
            || request.shown.as_ref().is_some_and(|shown| !shown.covers(erases));
        let outcome = match () {
            () if !reply.errors.is_empty() => Outcome::Refused,
            () if reply.busy.is_some() && (stale || !reply.actions.is_empty()) => Outcome::Busy,
            () if stale => Outcome::Stale,
            () if !consent::covers(&request.allow, &reply.actions) => Outcome::NeedsConsent,
            () if !reply.uploads.is_empty() => Outcome::NeedsUpload,
            () => store(state, &facts, plan, &caller.name).map(|()| Outcome::Applied)?,
        };
        Ok(answer(outcome, reply))
    })
}

/// A reply with the file's own problems, and the facts unless the file is too broken to check further.
async fn prepare<'a>(
    coordinator: &'a Coordinator,
    source: &'a pb::FleetSource,
) -> (pb::PlanReply, Option<(Facts<'a>, Redactions)>) {
    let fleet::Parsed { fleet, errors, warnings, redactions, .. } =
        block_in_place(|| fleet::parse(source));
    let mut reply = pb::PlanReply { errors, warnings, reads_layers: true, ..Default::default() };
    let Some(fleet) = fleet else { return (reply, None) };
    reply.fleet = fleet.name.to_string();
    let facts = Facts::gather(coordinator, source, fleet).await;
    reply.warnings.extend(missing_inventories(&coordinator.read(), &facts.inventories));
    (reply, Some((facts, redactions)))
}

/// The planner takes a node without an inventory for disconnected, so these warnings say what happened.
fn missing_inventories(state: &State, inventories: &Inventories) -> Vec<pb::Problem> {
    let missing = state.links.iter().filter(|(node, _)| !inventories.contains_key(node));
    let problems = missing.filter_map(|(node, link)| {
        let message = format!("{} is connected, but {}", node.name, link.inventory_error.as_ref()?);
        let hint = format!("see `journalctl -u drover-agent` on {}", node.name);
        Some(fleet::Span::default().problem(message).hint(hint))
    });
    problems.collect()
}

/// Runs the planner and completes `reply`. If there are errors, the reply tells only of problems.
fn decide(
    facts: &Facts,
    redactions: &Redactions,
    scope: &Scope,
    records: &Records,
    reply: &mut pb::PlanReply,
) -> Result<Plan> {
    let input = facts.input(records, random().map_err(internal)?);
    let snapshots = Snapshots::deleted_if(facts.source.delete_snapshots);
    let mut plan = plan::plan_within(&input, snapshots, scope).unwrap_or_else(|errors| {
        reply.errors.extend(errors);
        Plan::default()
    });
    let mut lacking = needed_images(&plan);
    lacking.retain(|key| facts.coordinator.images.get(key).is_none());
    let unobtainable = lacking.iter().filter_map(|it| facts.images.unobtainable(it, &facts.fleet));
    reply.errors.extend(unobtainable);
    redactions.apply(&mut reply.errors);
    if !reply.errors.is_empty() {
        reply.errors.sort_by_key(|error| (error.input, error.line, error.start));
        reply.busy = None;
        return Ok(Plan::default());
    }
    for image in lacking.into_iter().filter_map(|key| facts.images.records.get(key)) {
        if let ImageSource::File { path } = &image.source {
            reply.uploads.insert(path.clone(), image.key.to_string());
        }
    }
    redactions.apply(&mut plan.warnings);
    reply.warnings.append(&mut plan.warnings);
    reply.skipped.append(&mut plan.skipped);
    (reply.actions, reply.loads) = (plan.actions.clone(), plan.loads.clone());
    reply.digest = consent::digest(&inputs_digest(facts, records, &plan), &reply.actions);
    reply.removed_groups = removed_groups(&facts.fleet, &reply.actions);
    (reply.unchanged, reply.halted) = (plan.unchanged, is_halted(records, facts));
    Ok(plan)
}

fn is_halted(records: &Records, facts: &Facts) -> bool {
    records.fleets.get(&facts.fleet.name.value).is_some_and(|fleet| !fleet.halts.is_empty())
}

fn needed_images(plan: &Plan) -> BTreeSet<&ImageKey> {
    plan.guests.iter().filter_map(GuestRecord::base_image).collect()
}

fn removed_groups(fleet: &Fleet, actions: &[pb::Action]) -> Vec<String> {
    let deletes = actions.iter().filter(|action| action.kind() == pb::action::Kind::Delete);
    let mut groups: BTreeSet<&str> = deletes.map(|action| action.group.as_str()).collect();
    for group in &fleet.groups {
        groups.remove(group.name.as_str());
    }
    groups.into_iter().map(str::to_owned).collect()
}

/// Stands for the files and `--set`, all they resolve to, and the very VMs that the plan touches.
/// Keyed, because a plan's digest is passed around and must be no way to test guesses at a password.
fn inputs_digest(facts: &Facts, records: &Records, plan: &Plan) -> String {
    // Where the files lie is no part of it, as they may move between a plan and its apply.
    let (file_name, set_folder) = Default::default();
    let mut content = pb::FleetSource { file_name, set_folder, ..facts.source.clone() };
    content.layers.iter_mut().for_each(|it| (it.file_name, it.folder) = Default::default());
    let mut hash = Sha256::new_with_prefix(content.encode_length_delimited_to_vec());
    facts.images.lookups.values().flatten().for_each(|image| hash.update(image.key.as_str()));
    let existing = plan.guests.iter().filter(|record| records.guests.contains_key(&record.uid));
    existing.for_each(|record| hash.update(record.uid.as_str()));
    facts.coordinator.secret_key.digest(&fleet::Secret::new(hex::encode(hash.finalize())))
}

/// Set while an earlier command on the fleet is still being carried out.
fn running_command(state: &State, fleet: &FleetName) -> Option<pb::Holder> {
    let &FleetRecord { ref operator, since_ms, .. } = state.records.fleets.get(fleet)?;
    let activity = Activity::of(state);
    let active =
        state.records.vms().filter(|(it, vm)| vm.fleet == *fleet && activity.is_active(it));
    let unfinished = active.count().try_into().unwrap_or(u32::MAX);
    (unfinished > 0).then(|| pb::Holder { operator: operator.clone(), since_ms, unfinished })
}

/// Notes each group's rollout, which no plan shows, and lets go of forgotten VMs that have left their cluster.
fn with_file(mut record: FleetRecord, facts: &Facts) -> FleetRecord {
    let strictest = |group: &fleet::Group| {
        let all = group.vms.iter().map(|vm| vm.spec.rollout);
        Some((group.name.value.clone(), all.min_by_key(|it| (it.max_unavailable, it.canary))?))
    };
    record.rollouts = facts
        .fleet
        .groups
        .iter()
        .filter_map(strictest)
        .filter(|(_, it)| *it != Default::default())
        .collect();
    let guests = || facts.inventories.values().flat_map(|it| &it.guests);
    let is_complete = |cluster| {
        plan::UnreadGuests::of(cluster, &facts.inventories).describe(|_, _| true).is_none()
    };
    if !record.forgotten.is_empty()
        && facts.inventories.keys().all(|it| is_complete(&it.cluster))
        && guests().next().is_some()
    {
        record.forgotten.retain(|uid| {
            guests().any(|it| it.mark.as_ref().is_some_and(|mark| mark.uid == uid.as_str()))
        });
    }
    record
}

fn store(state: &mut WriteGuard, facts: &Facts, plan: Plan, operator: &str) -> Result<()> {
    let (records, fleet) = (&state.records, &facts.fleet.name.value);
    let (mut changes, needed) = (Vec::new(), needed_images(&plan));
    for image in facts.images.records.values() {
        let held = records.images.get(&image.key);
        if held.is_some() || needed.contains(&image.key) {
            let image = match facts.coordinator.images.get(&image.key) {
                Some(stored) => fetch::completed(records, image.clone(), &stored),
                None => image.clone(),
            };
            changes.extend((held != Some(&image)).then_some(Change::PutImage(image)));
        }
    }
    facts.save_secrets(&plan)?;
    let mut fleet_record = records.fleets.get(fleet).cloned();
    if !plan.actions.is_empty() || is_halted(records, facts) {
        tracing::info!("{operator} applies fleet {fleet}: {} actions", plan.actions.len());
        changes.push(history::entry(fleet, operator, "apply", &plan.actions));
        fleet_record = Some(records.commanded(fleet, operator));
    }
    let fleet_record = fleet_record.map(|it| with_file(it, facts));
    changes.extend(
        fleet_record.filter(|it| Some(it) != records.fleets.get(fleet)).map(Change::PutFleet),
    );
    for record in plan.guests {
        changes.push(Change::log(&record.uid, format!("applied by {operator}")));
        changes.push(record.into());
    }
    timeline::begin(&mut changes);
    state.commit(changes)
}
