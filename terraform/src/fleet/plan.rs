//! Plans a fleet that is to be made or changed.
//!
//! Terraform calls this again during the apply, and stops if a value that was known has changed. That is
//! what binds an apply to `erases`, which is therefore never unknown.

use drover::cli::describe::{self, printable};
use drover_proto::pb::action::Kind;
use drover_proto::{FleetName, pb};

use super::definition::{self, Definition};
use super::state::{self, FleetState, Lines};
use super::{erases, forecast};
use crate::plugin::{Diagnostics, Result, Value};
use crate::provider::Provider;

pub async fn plan(
    provider: &Provider,
    config: FleetState,
    prior: Option<FleetState>,
    notes: &mut Diagnostics,
) -> Result<FleetState> {
    let held = prior.as_ref().map(FleetState::fleet).transpose()?;
    held.iter().try_for_each(|fleet| provider.note_planned(fleet, false))?;
    let known = config.definition.known().zip(config.consents()?);
    let Some((text, allow)) = known.filter(|_| provider.is_configured()) else {
        if held.is_none() {
            provider.note_unnamed()?;
        }
        return Ok(unforeseen(config, held, notes));
    };
    let definition = Definition::load(text.clone(), &allow).await?;
    let fleet = &definition.fleet;
    match &held {
        Some(held) if held != fleet => return Err(renamed(held, fleet)),
        Some(_) => {}
        None => provider.note_planned(fleet, true)?,
    }
    let plan = definition.plan(provider.connect(notes).await).await?;
    let (reply, present) = (&plan.reply, state::vms_of(&plan.client, fleet).await?);
    warn(notes, fleet, reply, if held.is_none() { present.len() } else { 0 });
    erases::check_allowed(fleet, &reply.actions, &allow, add_to_allow)?;

    let prior = prior.unwrap_or_default();
    let prior_vms = prior.vms.known().cloned().unwrap_or_default();
    let is_under_way = reply.busy.is_some() || !prior_vms.values().all(forecast::is_at_rest);
    let is_same = (&prior.definition, &prior.allow) == (&config.definition, &config.allow);
    let mut actions = lines(&reply.actions);
    if is_same && actions.is_empty() && !is_under_way {
        match other_work(reply) {
            Some(work) => actions.insert("(fleet)".into(), work.into()),
            None => return Ok(prior),
        };
    }
    Ok(FleetState {
        id: fleet.to_string().into(),
        // What is left once that work has ended cannot be told yet.
        actions: if is_under_way { Value::unknown() } else { actions.into() },
        erases: erases::of(&reply.actions).into(),
        vms: forecast::vms(fleet, &prior_vms, &present, &reply.actions).into(),
        ..config
    })
}

pub fn add_to_allow(consents: &str) -> String {
    format!("To go ahead, add {consents} to this resource's `allow`.")
}

/// The plan of a resource whose values, or whose provider's, are known only at apply.
fn unforeseen(config: FleetState, held: Option<FleetName>, notes: &mut Diagnostics) -> FleetState {
    if let Some(fleet) = &held {
        notes.warn(
            format!("What happens to fleet {fleet} is known only at apply"),
            "This plan shows no volume, so the apply may erase none. If it would, it stops with an \
             \"inconsistent final plan\" before it changes the fleet. Then plan again.",
        );
    }
    FleetState {
        id: held.map_or_else(Value::unknown, |fleet| fleet.to_string().into()),
        actions: Value::unknown(),
        erases: Lines::new().into(),
        vms: Value::unknown(),
        ..config
    }
}

fn renamed(held: &FleetName, fleet: &FleetName) -> Diagnostics {
    Diagnostics::error(
        format!("`fleet` is now {fleet}, but this resource is fleet {held}"),
        format!(
            "A fleet cannot be renamed. Write {held} again, and give {fleet} a resource of its own."
        ),
    )
}

/// `taken_over` counts the VMs of a fleet that exists, but is not in the state.
fn warn(notes: &mut Diagnostics, fleet: &FleetName, reply: &pb::PlanReply, taken_over: usize) {
    definition::warn(notes, &reply.warnings);
    if taken_over > 0 {
        notes.warn(
            format!("Fleet {fleet} exists already"),
            "This resource takes it over as it is, as it should after an apply that failed or was killed. \
             If that fleet is someone else's, give yours another name.",
        );
    }
    if let Some(holder) = &reply.busy {
        let then = if reply.actions.is_empty() {
            String::new()
        } else {
            describe::actions(&reply.actions)
        };
        let detail = format!(
            "{}. The apply waits for that work.\n\n{}",
            describe::holder(fleet, holder),
            Diagnostics::verbatim(&then)
        );
        notes.warn(format!("Fleet {fleet} is busy"), detail.trim_end());
    }
}

/// Leaves out the making of templates, which another fleet's apply may see to first.
fn lines(actions: &[pb::Action]) -> Lines {
    let mut lines = Lines::new();
    for action in actions.iter().filter(|it| !matches!(it.kind(), Kind::Import | Kind::Replicate)) {
        let line = lines.entry(printable(&action.name)).or_default();
        *line +=
            &format!("{}{}", if line.is_empty() { "" } else { "; " }, describe::action(action));
    }
    lines
}

/// A reason to apply although no VM has an action.
fn other_work(reply: &pb::PlanReply) -> Option<&'static str> {
    match () {
        () if !reply.actions.is_empty() => Some("make its templates"),
        () if !reply.skipped.is_empty() => Some("VMs are skipped, so the apply will fail"),
        () if reply.halted => Some("clear the halted rollout"),
        () if reply.has_settings => Some("store its settings and images"),
        () => None,
    }
}
