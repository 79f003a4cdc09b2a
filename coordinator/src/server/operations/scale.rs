//! `scale`: makes or deletes VMs of one group, by its definition as last applied, and touches no other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use drover_proto::pb::action::Kind;
use drover_proto::pb::apply_reply::Outcome;
use drover_proto::pb::{ScaleReply, ScaleRequest};

use super::facts::{self, Facts, needed_images};
use super::{command, consent, history, scaled_groups};
use crate::fleet::{Fleet, Group, Parsed, Redactions};
use crate::plan::{self, Joined, Plan, Snapshots, scaling};
use crate::server::auth::Caller;
use crate::server::hooks::gate;
use crate::server::prelude::*;
use crate::server::target::list;
use crate::store::ScaledGroup;

const ADDRESSES_TRUSTED_FOR: Duration = Duration::from_secs(600);

pub async fn run(
    coordinator: &Coordinator,
    caller: &Caller,
    request: &ScaleRequest,
) -> Result<ScaleReply> {
    let (held, size, source) = {
        let records = &coordinator.read().records;
        let held = find(records, &caller.scope, request)?;
        let Some(size) = request.size else { return Ok(reply(records, request, held)) };
        // Under the lock, so that no apply drops this definition first.
        (held.clone(), size, scaled_groups::load_definition(coordinator, held)?)
    };
    let ScaledGroup { min, max, .. } = held;
    if !(min..=max).contains(&size) {
        let ScaleRequest { fleet, group, .. } = request;
        return Err(Status::invalid_argument(format!(
            "{fleet}/{group} may have {min} to {max} VMs, not {size}; its `count` sets those bounds"
        )));
    }
    let Parsed { fleet, errors, redactions, .. } = facts::parse(coordinator, &source);
    let fleet = fleet.filter(|_| errors.is_empty()).ok_or_else(|| {
        Status::failed_precondition(
            "this release cannot read the fleet's files as last applied; apply them again",
        )
    })?;
    let skipped = unconcerned_clusters(&coordinator.read(), &fleet, &request.group);
    let facts = Facts::gather_from(coordinator, &source, fleet, |it| !skipped.contains(it)).await;

    coordinator.write(|state| {
        let records = &state.records;
        let now = find(records, &caller.scope, request)?;
        let mut reply = ScaleReply { size, ..reply(records, request, now) };
        if (&now.definition, now.min, now.max) != (&held.definition, min, max) {
            return Ok(ScaleReply { outcome: Outcome::Stale.into(), ..reply });
        }
        check_removals(records, request)?;
        let plan = match plan(&facts, &redactions, caller, state, request, size)? {
            Ok(plan) => plan,
            Err(refusals) => {
                return Ok(ScaleReply {
                    outcome: Outcome::Refused.into(),
                    refusals,
                    size: now.size,
                    ..reply
                });
            }
        };
        let vms = || plan.guests.iter().filter(|it| it.vm().is_some()).map(|it| it.uid.to_string());
        let deleted = String::from_iter(vms().filter(|uid| records.guest(uid).is_some()));
        reply.digest = consent::digest(&deleted, &plan.actions);
        (reply.actions, reply.uids) = (plan.actions.clone(), vms().collect());
        let is_unchanged = plan.actions.is_empty() && now.size == size;
        reply.set_outcome(match () {
            () if request.dry_run => Outcome::Applied,
            () if consent::is_stale(&request.digest, &reply.digest) => Outcome::Stale,
            () if !consent::covers(&request.allow, &reply.actions) => Outcome::NeedsConsent,
            () if is_unchanged => Outcome::Applied,
            () => store(state, &facts, plan, &caller.name, request, size)
                .map(|()| Outcome::Applied)?,
        });
        Ok(reply)
    })
}

/// A fleet outside the scope is not found, whether or not it exists.
fn find<'a>(
    records: &'a Records,
    scope: &Scope,
    request: &ScaleRequest,
) -> Result<&'a ScaledGroup> {
    let ScaleRequest { fleet, group, .. } = request;
    let held = records.fleets.get(fleet.as_str()).filter(|it| scope.covers(&it.name));
    held.and_then(|it| it.scaled.get(group.as_str())).ok_or_else(|| {
        let visible = records.fleets.values().filter(|it| scope.covers(&it.name));
        let known = list(visible.flat_map(|it| it.scaled.keys().map(|group| format!("{}/{group}", it.name))));
        let known = if known.is_empty() { known } else { format!("; these can: {known}") };
        Status::not_found(format!("`{fleet}/{group}` is no group that can be scaled, which takes an `apply` of its file with `count: {{min: 1, max: 9}}`{known}"))
    })
}

fn members<'a>(
    records: &'a Records,
    request: &'a ScaleRequest,
) -> impl Iterator<Item = &'a GuestRecord> {
    records
        .of_fleet(&request.fleet)
        .filter(|it| it.vm().is_some_and(|vm| *vm.group == *request.group))
}

fn reply(
    records: &Records,
    request: &ScaleRequest,
    &ScaledGroup { min, max, size, .. }: &ScaledGroup,
) -> ScaleReply {
    let staying = members(records, request).filter(|it| !it.is_to_leave()).count();
    let vms_before = staying.try_into().unwrap_or(u32::MAX);
    ScaleReply {
        outcome: Outcome::Applied.into(),
        min,
        max,
        size: size.max(vms_before.min(max)),
        vms_before,
        ..Default::default()
    }
}

/// The clusters that need not be asked: each other one whose nodes have lately shown no address in the group's subnets.
fn unconcerned_clusters(state: &State, fleet: &Fleet, name: &str) -> BTreeSet<ClusterName> {
    let group = fleet.groups.iter().find(|group| group.name.as_str() == name);
    let group = group.filter(|it| it.possible_vms().all(|vm| vm.mac.is_none()));
    let Some((group, Ok(own))) = group.map(|it| (it, Joined::of(&state.records).cluster_of(it)))
    else {
        return BTreeSet::new();
    };
    let networks = group.specs().flat_map(|spec| spec.networks.iter().flatten());
    let subnets =
        BTreeSet::from_iter(networks.flat_map(|it| &it.pools).map(|pool| pool.subnet.value));
    let is_shared = |ip: IpAddr| subnets.iter().any(|subnet| subnet.contains(&ip));
    let mut clusters =
        BTreeSet::from_iter(state.links.keys().map(|node| &node.cluster).filter(|it| **it != own));
    if !subnets.is_empty() {
        for (node, link) in &state.links {
            let recent =
                link.addresses.as_ref().filter(|(at, _)| at.elapsed() < ADDRESSES_TRUSTED_FOR);
            if recent.is_none_or(|(_, ips)| ips.iter().copied().any(is_shared)) {
                clusters.remove(&node.cluster);
            }
        }
        for record in subnets.iter().flat_map(|subnet| state.records.in_subnet(*subnet)) {
            clusters.remove(&record.cluster);
        }
    }
    clusters.into_iter().cloned().collect()
}

/// A mistyped name must not cost the group another VM instead.
fn check_removals(records: &Records, request: &ScaleRequest) -> Result<()> {
    let names = BTreeSet::from_iter(members(records, request).map(|it| it.name.as_str()));
    match request.remove.iter().find(|name| !names.contains(name.as_str())) {
        None => Ok(()),
        Some(name) => {
            let ScaleRequest { fleet, group, .. } = request;
            Err(Status::not_found(format!(
                "{fleet}/{group} has no VM `{}`; `drover status {fleet}/{group}` lists its VMs",
                name.escape_debug()
            )))
        }
    }
}

fn plan(
    facts: &Facts,
    redactions: &Redactions,
    caller: &Caller,
    state: &State,
    request: &ScaleRequest,
    size: u32,
) -> Result<Result<Plan, Vec<Failure>>> {
    let records = &state.records;
    let sizes = BTreeMap::from([(request.group.clone(), size)]);
    let fleet = scaling::with_members(&facts.fleet, records, &sizes, &request.remove);
    let group = fleet.groups.iter().filter(|group| group.name.as_str() == request.group);
    let wanted =
        BTreeSet::from_iter(group.flat_map(|it: &Group| &it.vms).map(|vm| vm.name.as_str()));
    let had = BTreeSet::from_iter(
        members(records, request).filter(|it| !it.is_to_leave()).map(|it| it.name.as_str()),
    );
    if wanted.len() < size as usize {
        let message = "the group would be above its `max` until the removed VMs are gone";
        return Ok(Err(vec![Failure::new(
            Reason::Locked,
            message,
            "first scale down with --remove, and then up again",
        )]));
    }
    let changed = BTreeSet::from_iter(wanted.symmetric_difference(&had).copied());
    let input = facts.input(&fleet, records, random().map_err(internal)?);
    let refusals = |mut problems: Vec<pb::Problem>| {
        redactions.apply(&mut problems);
        let failure = |it: pb::Problem| {
            Failure::new(it.reason(), [&[it.message][..], &it.notes].concat().join("; "), it.hint)
        };
        Vec::from_iter(problems.into_iter().map(failure))
    };
    // Asked again under the lock, since another fleet may have taken an address meanwhile.
    let mut left_out = unconcerned_clusters(state, &fleet, &request.group);
    records.of_fleet(&request.fleet).for_each(|vm| _ = left_out.remove(&vm.cluster));
    let joined = Joined::of(records);
    fleet
        .groups
        .iter()
        .flat_map(|it| joined.cluster_of(it))
        .for_each(|it| _ = left_out.remove(&it));
    let mut plan = match plan::plan_part(
        &input,
        &left_out,
        Snapshots::SkipVm,
        &caller.scope,
        Some(&|_, vm| changed.contains(vm)),
    ) {
        Ok(plan) => plan,
        Err(errors) => return Ok(Err(refusals(errors))),
    };
    // The planner only warns of a VM that it leaves out, as on a disconnected node.
    if plan.guests.iter().filter(|it| it.vm().is_some()).count() < changed.len() {
        return Ok(Err(refusals(plan.warnings)));
    }
    for action in &mut plan.actions {
        if action.kind() == Kind::Create {
            // The apply that stored `expires` has agreed to it for the VMs to come.
            action.needs.clear();
        }
    }
    gate::announce(records, &plan.guests, &mut plan.actions);
    let mut failures = facts.over_quota(caller, records, &plan);
    let lacking =
        needed_images(&plan).into_iter().filter(|key| facts.coordinator.images.get(key).is_none());
    for image in lacking.filter_map(|key| facts.images.records.get(key)) {
        failures.extend(refusals(Vec::from_iter(facts.images.unobtainable(&image.key, &fleet))));
        let (name, verb) = match &image.source {
            ImageSource::File { path } => (path, "uploads"),
            ImageSource::Baked(_) if records.baker_of(&image.key).is_none() => {
                (&image.name, "bakes")
            }
            _ => continue,
        };
        let message = format!("this coordinator does not have the image {name}");
        let hint = format!("apply the fleet file, which {verb} it");
        failures.push(Failure::new(Reason::ImageUnavailable, message, hint));
    }
    Ok(if failures.is_empty() { Ok(plan) } else { Err(failures) })
}

fn store(
    state: &mut WriteGuard,
    facts: &Facts,
    plan: Plan,
    operator: &str,
    request: &ScaleRequest,
    size: u32,
) -> Result<()> {
    let (records, fleet) = (&state.records, &facts.fleet.name.value);
    tracing::info!("{operator} scales {fleet}/{} to {size}", request.group);
    facts.save_secrets(&plan)?;
    let mut record = records.commanded(fleet, operator);
    record.scaled.get_mut(request.group.as_str()).into_iter().for_each(|group| group.size = size);
    let mut changes = facts.image_changes(records, &needed_images(&plan));
    changes.extend([
        history::entry(fleet, operator, "scale", &plan.actions),
        Change::PutFleet(record),
    ]);
    for record in plan.guests {
        changes.extend([Change::log(&record.uid, format!("scaled by {operator}")), record.into()]);
    }
    command::commit(state, changes, command::hooks(&request.allow))
}
