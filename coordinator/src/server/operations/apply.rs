//! `plan` and `apply`.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::apply_reply::Outcome;
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::task::block_in_place;

use super::facts::{self, Facts, needed_images};
use super::scaled_groups::{self, ScaledGroups};
use super::targets::Targets;
use super::{bakes, command, consent, history};
use crate::fleet::{self, Fleet, Redactions, Rollout};
use crate::plan::{self, Input, Plan, Snapshots, scaling};
use crate::server::auth::Caller;
use crate::server::hooks::gate;
use crate::server::prelude::*;
use crate::server::status::Activity;

/// A plan, and what the fleet's record is to say of its groups.
#[derive(Default)]
struct Decision {
    plan: Plan,
    rollouts: BTreeMap<GroupName, Rollout>,
    scaled: ScaledGroups,
}

pub async fn plan(
    coordinator: &Coordinator,
    caller: &Caller,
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
        decide(&facts, &redactions, caller, &records, &mut reply).map(|_| reply)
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
        let decision = decide(&facts, &redactions, caller, &state.records, &mut reply)?;
        let erases = reply.actions.iter().flat_map(|action| &action.erases);
        let stale = consent::is_stale(&request.digest, &reply.digest)
            || request.shown.as_ref().is_some_and(|shown| !shown.covers(erases));
        let outcome = match () {
            () if !reply.errors.is_empty() => Outcome::Refused,
            () if reply.busy.is_some() && (stale || !reply.actions.is_empty()) => Outcome::Busy,
            () if stale => Outcome::Stale,
            () if !consent::covers(&request.allow, &reply.actions) => Outcome::NeedsConsent,
            () if !reply.uploads.is_empty() => Outcome::NeedsUpload,
            () => store(state, &facts, decision, &caller.name, &request.allow)
                .map(|()| Outcome::Applied)?,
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
        facts::parse(coordinator, source);
    let mut reply = pb::PlanReply { errors, warnings, reads_layers: true, ..Default::default() };
    let Some(fleet) = fleet else { return (reply, None) };
    reply.fleet = fleet.name.to_string();
    reply.errors.extend(coordinator.settings.hooks.refusals(&fleet));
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
    caller: &Caller,
    records: &Records,
    reply: &mut pb::PlanReply,
) -> Result<Decision> {
    let fleet = &*scaling::with_members(&facts.fleet, records, &facts.source.counts, &[]);
    let (targets, nonce) = (Targets::new(facts.source, &fleet.name), random().map_err(internal)?);
    let held = records.commanded(&fleet.name, &caller.name);
    let scaled = scaled_groups::after_apply(facts, fleet, &targets, &held.scaled);
    let for_scaling =
        scaled.iter().filter(|(name, _)| targets.covers_group(name)).flat_map(|(_, it)| &it.images);
    let planned = bakes::plan_with_bakes(facts, fleet, records, &for_scaling.collect(), |fleet| {
        plan_targets(facts, &facts.input(fleet, records, nonce), &targets, &caller.scope, reply)
    });
    let mut plan = planned.unwrap_or_else(|errors| {
        reply.errors.extend(errors);
        Plan::default()
    });
    reply
        .errors
        .extend(bakes::request_error(facts, records).filter(|it| !reply.errors.contains(it)));
    reply.errors.extend(
        facts
            .over_quota(caller, records, &plan)
            .into_iter()
            .map(|it| fleet.name.place.problem(&it.message).because(it.reason()).hint(it.hint)),
    );
    reply.left.extend(scaled_groups::left(facts, fleet, &targets, &scaled));
    let rollouts = rollouts(fleet, &targets, &held);
    let mut lacking = images_to_hold(&plan, &scaled);
    lacking.retain(|key| facts.coordinator.images.get(key).is_none());
    let unobtainable = lacking.iter().filter_map(|it| facts.images.unobtainable(it, &facts.fleet));
    reply.errors.extend(unobtainable);
    redactions.apply(&mut reply.errors);
    if !reply.errors.is_empty() {
        reply.errors.sort_by_key(|error| (error.input, error.line, error.start));
        reply.busy = None;
        return Ok(Decision::default());
    }
    for image in lacking.into_iter().filter_map(|key| facts.images.records.get(key)) {
        if let ImageSource::File { path } = &image.source {
            reply.uploads.insert(path.clone(), image.key.to_string());
        }
    }
    redactions.apply(&mut plan.warnings);
    reply.warnings.append(&mut plan.warnings);
    reply.skipped.append(&mut plan.skipped);
    gate::announce(records, &plan.guests, &mut plan.actions);
    plan.actions.extend(scaled_groups::actions(
        fleet,
        records,
        (&held.scaled, &scaled),
        &plan.actions,
    ));
    let is_stored = records.fleets.contains_key(&fleet.name.value);
    reply.has_settings = !reply.uploads.is_empty()
        || (is_stored && (&rollouts, &scaled) != (&held.rollouts, &held.scaled));
    (reply.actions, reply.loads) = (plan.actions.clone(), plan.loads.clone());
    reply.digest = consent::digest(&inputs_digest(facts, records, &plan), &reply.actions);
    if let Some(key) = bakes::requested(facts) {
        (reply.baked_image, reply.is_baked) =
            (key.to_string(), facts.coordinator.images.get(key).is_some());
    }
    reply.removed_groups = removed_groups(&facts.fleet, &reply.actions);
    (reply.unchanged, reply.halted) = (plan.unchanged, is_halted(records, facts));
    Ok(Decision { plan, rollouts, scaled })
}

/// Plans what the targets cover, and tells in `reply` what that leaves.
fn plan_targets(
    facts: &Facts,
    input: &Input,
    targets: &Targets,
    scope: &Scope,
    reply: &mut pb::PlanReply,
) -> Result<Plan, Vec<pb::Problem>> {
    let snapshots = Snapshots::deleted_if(facts.source.delete_snapshots);
    let whole = || plan::plan_within(input, snapshots, scope);
    if targets.is_everything() {
        return whole();
    }
    let unknown = targets.check(input.fleet, input.records);
    if !unknown.is_empty() {
        return Err(unknown);
    }
    let baking = input.fleet.groups.iter().filter(|group| group.spec.bakes.is_some());
    let baking = BTreeSet::from_iter(baking.map(|group| group.name.as_str()));
    let covers = |group: &str, vm: &str| baking.contains(group) || targets.covers(group, vm);
    let mut plan = plan::plan_part(input, &Default::default(), snapshots, scope, Some(&covers))?;
    if targets.is_nothing {
        return Ok(plan);
    }
    match whole() {
        Ok(whole) => {
            reply.left = whole.actions;
            reply.left.retain(|it| !it.group.is_empty() && !covers(&it.group, &it.name));
        }
        Err(errors) => {
            plan.warnings.extend(errors.into_iter().map(|it| pb::Problem {
                message: format!("outside --target: {}", it.message),
                ..it
            }))
        }
    }
    Ok(plan)
}

fn is_halted(records: &Records, facts: &Facts) -> bool {
    records
        .fleets
        .get(&facts.fleet.name.value)
        .is_some_and(|fleet| fleet.troubles().next().is_some())
}

fn images_to_hold<'a>(plan: &'a Plan, scaled: &'a ScaledGroups) -> BTreeSet<&'a ImageKey> {
    needed_images(plan).into_iter().chain(scaled.values().flat_map(|group| &group.images)).collect()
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

/// Each group's rollout, which no plan shows. Where its VMs differ, the strictest holds.
fn rollouts(fleet: &Fleet, targets: &Targets, held: &FleetRecord) -> BTreeMap<GroupName, Rollout> {
    let strictest = |group: &fleet::Group| {
        let all = || group.possible_vms().map(|vm| vm.spec.rollout);
        let pause_seconds = all().map(|it| it.pause_seconds).max()?;
        let rollout = all().min_by_key(|it| (it.max_unavailable, it.canary))?;
        Some((group.name.value.clone(), Rollout { pause_seconds, ..rollout }))
    };
    let mut rollouts = held.rollouts.clone();
    rollouts.retain(|name, _| !targets.covers_group(name));
    let covered = fleet.groups.iter().filter(|group| targets.covers_group(&group.name));
    rollouts.extend(covered.filter_map(strictest).filter(|(_, it)| *it != Rollout::default()));
    rollouts
}

/// Lets go of forgotten VMs that have left their cluster.
fn without_gone(mut record: FleetRecord, facts: &Facts) -> FleetRecord {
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

fn store(
    state: &mut WriteGuard,
    facts: &Facts,
    Decision { plan, rollouts, scaled }: Decision,
    operator: &str,
    allow: &[String],
) -> Result<()> {
    let (records, fleet) = (&state.records, &facts.fleet.name.value);
    let mut images = images_to_hold(&plan, &scaled);
    images.extend(bakes::requested(facts));
    let mut changes = facts.image_changes(records, &images);
    scaled_groups::save_definition(facts, &scaled)?;
    facts.save_secrets(&plan)?;
    let mut fleet_record = records.fleets.get(fleet).cloned();
    if !plan.actions.is_empty() || is_halted(records, facts) {
        tracing::info!("{operator} applies fleet {fleet}: {} actions", plan.actions.len());
        let command = if facts.source.bake.is_some() { "image bake" } else { "apply" };
        changes.push(history::entry(fleet, operator, command, &plan.actions));
        // A bake touches no VM, so a halted rollout's message stands.
        let halts = fleet_record.filter(|_| facts.source.bake.is_some()).map(|it| it.halts);
        fleet_record = Some(FleetRecord {
            halts: halts.unwrap_or_default(),
            ..records.commanded(fleet, operator)
        });
    }
    let fleet_record =
        fleet_record.map(|it| without_gone(FleetRecord { rollouts, scaled, ..it }, facts));
    changes.extend(
        fleet_record.filter(|it| Some(it) != records.fleets.get(fleet)).map(Change::PutFleet),
    );
    for record in plan.guests {
        changes.push(Change::log(&record.uid, format!("applied by {operator}")));
        changes.push(record.into());
    }
    command::commit(state, changes, command::hooks(allow))
}
