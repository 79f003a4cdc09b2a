//! `plan` and `apply`. The facts are gathered first. An apply then plans and stores under one lock.

use std::collections::BTreeSet;

use drover_proto::pb::apply_reply::Outcome;
use drover_proto::{FleetName, ImageKey, NodeId, now_ms, pb};
use prost::Message;
use sha2::{Digest, Sha256};
use tonic::Status;

use super::hub::{Hub, State, Turn, internal, random};
use super::links::Link;
use super::lookup::{self, Found};
use super::{history, status, supply};
use crate::fleet::{self, Fleet};
use crate::plan::{self, Input, Inventories, Plan, Snapshots};
use crate::store::{Change, FleetRecord, ImageSource, Records, Role};

struct Facts {
    fleet: Fleet,
    /// Has the file's own errors and warnings.
    reply: pb::PlanReply,
    inventories: Inventories,
    images: Found,
    nonce: [u8; 16],
}

/// The inner error is the reply for a file too broken to check further.
async fn gather(
    hub: &Hub,
    source: &pb::FleetSource,
) -> Result<Result<Facts, pb::PlanReply>, Status> {
    let parsed = tokio::task::block_in_place(|| fleet::parse(source));
    let reply =
        pb::PlanReply { errors: parsed.errors, warnings: parsed.warnings, ..Default::default() };
    let Some(fleet) = parsed.fleet else { return Ok(Err(reply)) };
    let inventories = hub.survey(None).await;
    let images = lookup::images(hub, &fleet, source, &inventories).await;
    let mut reply = pb::PlanReply { fleet: fleet.name.to_string(), ..reply };
    reply.warnings.extend(unanswered(&hub.look(), &inventories));
    Ok(Ok(Facts { fleet, reply, inventories, images, nonce: random().map_err(internal)? }))
}

/// The planner knows only that such a node is silent.
fn unanswered(state: &State, inventories: &Inventories) -> Vec<pb::Problem> {
    let silent = state.links.iter().filter(|(node, _)| !inventories.contains_key(node));
    let problem = |(node, link): (&NodeId, &Link)| {
        let message = format!("{} is connected, but {}", node.name, link.unsurveyed.as_ref()?);
        let hint = format!("see `journalctl -u drover-agent` on {}", node.name);
        Some(fleet::Place::default().problem(message).hint(hint))
    };
    silent.filter_map(problem).collect()
}

pub async fn plan(hub: &Hub, source: &pb::FleetSource) -> Result<pb::PlanReply, Status> {
    let facts = match gather(hub, source).await? {
        Ok(facts) => facts,
        Err(reply) => return Ok(reply),
    };
    // On a copy, so that looking holds up nobody's work.
    Ok(tokio::task::block_in_place(|| {
        let (records, busy) = {
            let state = hub.look();
            (state.records.clone(), holder(&state, &facts.fleet.name))
        };
        decide(hub, (&records, busy), &facts, source).0
    }))
}

fn decide(
    hub: &Hub,
    (records, busy): (&Records, Option<pb::Holder>),
    facts: &Facts,
    source: &pb::FleetSource,
) -> (pb::PlanReply, Plan) {
    let mut reply = facts.reply.clone();
    let input = Input {
        fleet: &facts.fleet,
        records,
        inventories: &facts.inventories,
        images: &facts.images.lookups,
        policy: &hub.settings.placement,
        secrets: &hub.secret_key,
        nonce: facts.nonce,
    };
    let snapshots = Snapshots::deleted_if(source.delete_snapshots);
    let mut plan = plan::plan_with(&input, snapshots).unwrap_or_else(|errors| {
        reply.errors.extend(errors);
        Plan::default()
    });
    let lacking = needed_images(&plan).into_iter().filter(|key| hub.images.get(key).is_none());
    reply.errors.extend(lacking.filter_map(|key| facts.images.unobtainable(key, &facts.fleet)));
    if !reply.errors.is_empty() {
        reply.errors.sort_by_key(|error| (error.line, error.start));
        return (reply, Plan::default());
    }
    for key in needed_images(&plan).into_iter().filter(|key| hub.images.get(key).is_none()) {
        if let Some(ImageSource::File { path }) =
            facts.images.records.get(key).map(|image| &image.source)
        {
            reply.uploads.insert(path.clone(), key.to_string());
        }
    }
    reply.warnings.append(&mut plan.warnings);
    reply.skipped.append(&mut plan.skipped);
    (reply.actions, reply.loads, reply.unchanged) =
        (plan.actions.clone(), plan.loads.clone(), plan.unchanged);
    reply.digest = digest(&inputs(hub, records, facts, source, &plan), &reply.actions);
    reply.removed_groups = removed_groups(&facts.fleet, &reply.actions);
    (reply.halted, reply.busy) = (is_halted(records, facts), busy);
    (reply, plan)
}

fn is_halted(records: &Records, facts: &Facts) -> bool {
    records.fleets.get(&facts.fleet.name.value).is_some_and(|fleet| !fleet.halts.is_empty())
}

fn needed_images(plan: &Plan) -> BTreeSet<&ImageKey> {
    plan.guests
        .iter()
        .filter_map(
            |record| if let Role::Base { image, .. } = &record.role { Some(image) } else { None },
        )
        .collect()
}

fn removed_groups(fleet: &Fleet, actions: &[pb::Action]) -> Vec<String> {
    let deletes = actions.iter().filter(|action| action.kind() == pb::action::Kind::Delete);
    let mut groups: BTreeSet<&str> = deletes.map(|action| action.group.as_str()).collect();
    for group in &fleet.groups {
        groups.remove(group.name.as_str());
    }
    groups.into_iter().map(str::to_owned).collect()
}

/// Stands for the file, all it resolves to, and the very VMs that the plan touches.
/// Keyed, because a plan's digest is passed around and must be no way to test guesses at a password.
fn inputs(
    hub: &Hub,
    records: &Records,
    facts: &Facts,
    source: &pb::FleetSource,
    plan: &Plan,
) -> String {
    let content = pb::FleetSource { file_name: String::new(), ..source.clone() };
    let mut hash = Sha256::new_with_prefix(content.encode_length_delimited_to_vec());
    facts.images.lookups.values().flatten().for_each(|image| hash.update(image.key.as_str()));
    let held = plan.guests.iter().filter(|record| records.guests.contains_key(&record.uid));
    held.for_each(|record| hash.update(record.uid.as_str()));
    hub.secret_key.digest(&fleet::Secret::new(hex::encode(hash.finalize())))
}

/// Names what an operator was shown. The reasons are left out: they quote free space, which never stands still.
pub fn digest(context: &str, actions: &[pb::Action]) -> String {
    let mut hash = Sha256::new_with_prefix(context);
    for action in actions {
        let why = if action.kind() == pb::action::Kind::Delete {
            action.why.clone()
        } else {
            String::new()
        };
        hash.update(pb::Action { why, ..action.clone() }.encode_length_delimited_to_vec());
    }
    hex::encode(hash.finalize())
}

pub fn has_consent(actions: &[pb::Action], allow: &[String]) -> bool {
    actions.iter().flat_map(|action| &action.needs).all(|need| allow.contains(need))
}

fn holder(state: &State, fleet: &FleetName) -> Option<pb::Holder> {
    let (record, activity) = (state.records.fleets.get(fleet)?, status::Activity::of(state));
    let vms = state
        .records
        .guests
        .values()
        .filter(|guest| guest.vm().is_some_and(|vm| vm.fleet == *fleet));
    let unfinished = vms.filter(|vm| activity.is_active(vm)).count().try_into().unwrap_or(u32::MAX);
    (unfinished > 0).then(|| pb::Holder {
        operator: record.operator.clone(),
        since_ms: record.since_ms,
        unfinished,
    })
}

pub async fn apply(
    hub: &Hub,
    operator: String,
    request: pb::ApplyRequest,
) -> Result<pb::ApplyReply, Status> {
    let source = request.source.unwrap_or_default();
    let answer =
        |outcome: Outcome, plan| pb::ApplyReply { outcome: outcome.into(), plan: Some(plan) };
    let facts = match gather(hub, &source).await? {
        Ok(facts) => facts,
        Err(reply) => return Ok(answer(Outcome::Refused, reply)),
    };
    hub.decide(|state| {
        let busy = holder(state, &facts.fleet.name);
        let (reply, plan) = decide(hub, (&state.records, busy), &facts, &source);
        let erases = reply.actions.iter().flat_map(|action| &action.erases);
        let stale = (!request.digest.is_empty() && request.digest != reply.digest)
            || request.shown.as_ref().is_some_and(|shown| !shown.covers(erases));
        let outcome = match () {
            () if !reply.errors.is_empty() => Outcome::Refused,
            () if reply.busy.is_some() && (stale || !reply.actions.is_empty()) => Outcome::Busy,
            () if stale => Outcome::Stale,
            () if !has_consent(&reply.actions, &request.allow) => Outcome::NeedsConsent,
            () if !reply.uploads.is_empty() => Outcome::NeedsUpload,
            () => store(hub, state, &facts, plan, operator).map(|()| Outcome::Applied)?,
        };
        Ok(answer(outcome, reply))
    })
}

fn store(
    hub: &Hub,
    state: &mut Turn,
    facts: &Facts,
    plan: Plan,
    operator: String,
) -> Result<(), Status> {
    let mut changes = Vec::new();
    let needed = needed_images(&plan);
    for image in facts.images.records.values() {
        let (held, stored) = (state.records.images.get(&image.key), hub.images.get(&image.key));
        if held.is_some() || needed.contains(&image.key) {
            let image = stored.map_or_else(
                || image.clone(),
                |stored| supply::completed(&state.records, image.clone(), &stored),
            );
            changes.extend((held != Some(&image)).then_some(Change::PutImage(image)));
        }
    }
    for (digest, secret) in &plan.secrets {
        hub.secrets.put(digest, secret.expose().as_bytes()).map_err(internal)?;
    }
    if !plan.actions.is_empty() || is_halted(&state.records, facts) {
        tracing::info!(
            "{operator} applies fleet {}: {} actions",
            facts.fleet.name.value,
            plan.actions.len()
        );
        changes.push(history::entry(&facts.fleet.name, &operator, "apply", &plan.actions));
        changes.push(Change::PutFleet(FleetRecord {
            name: facts.fleet.name.value.clone(),
            operator: operator.clone(),
            since_ms: now_ms(),
            halts: Vec::new(),
        }));
    }
    for record in plan.guests {
        changes.push(Change::log(&record.uid, format!("applied by {operator}")));
        changes.push(record.into());
    }
    super::monitor::stints::begin(&mut changes);
    state.commit(changes)
}
