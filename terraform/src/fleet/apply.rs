//! Applies a fleet, and decides what Terraform is to store when that does not end well.
//!
//! Terraform taints a new resource that comes back with both a state and an error, and would then destroy
//! it. So a first apply gives one or the other, and the next apply finds the fleet either way.

use drover::cli::describe::{self, printable};
use drover_client::{ApplyEvent, Error as ClientError, Health, Scope, Watch};
use drover_proto::{FleetName, pb};

use super::definition::{self, Definition};
use super::plan::add_to_allow;
use super::state::{self, FleetState, Lines};
use super::{erases, forecast};
use crate::plugin::{Diagnostics, Result, Value};
use crate::provider::Provider;
use crate::vms;

/// How far an apply has come. It outlives an apply that is interrupted.
#[derive(Default)]
struct Progress {
    /// Set once the coordinator may have taken the definition.
    submitted: Option<FleetName>,
    watch: Option<Watch>,
}

/// Gives the state to store.
pub async fn apply(
    provider: &Provider,
    planned: FleetState,
    prior: Option<FleetState>,
    notes: &mut Diagnostics,
) -> Option<FleetState> {
    let mut progress = Progress::default();
    let outcome =
        provider.until_interrupted(carry_out(provider, &planned, &mut progress, notes)).await;
    let Some(fleet) = progress.submitted else {
        notes.keep(outcome);
        return prior;
    };
    let heard = progress.watch.as_ref().map(Watch::state);
    let heard = heard.filter(|it| it.settled || !it.tracked.is_empty());
    let seen = heard.map(|it| vms::by_name(&state::vms_in(it, &fleet)));
    let seen = seen.or_else(|| prior.as_ref()?.vms.known().cloned()).unwrap_or_default();
    let vms = match (outcome, planned.vms.known()) {
        (Err(errors), _) if !provider.is_interrupted() => {
            notes.0.extend(errors.0);
            if prior.is_none() {
                notes.warn(
                    format!("Fleet {fleet} is not in the state yet"),
                    format!(
                        "Its VMs stay, and the next apply carries on with them. \
                         To give it up instead, run `drover destroy {fleet}`."
                    ),
                );
                return None;
            }
            seen
        }
        (outcome, forecast) => {
            if outcome.is_err() {
                notes.warn(
                    format!("The work on fleet {fleet} goes on"),
                    format!("The next apply waits for it. `drover cancel {fleet}` ends it."),
                );
            }
            forecast
                .map_or_else(|| seen.clone(), |it| forecast::fulfilled(it.clone(), seen.clone()))
        }
    };
    let actions = planned.actions.clone().or(Lines::new().into());
    Some(FleetState { id: fleet.to_string().into(), actions, vms: Value::Known(vms), ..planned })
}

async fn carry_out(
    provider: &Provider,
    planned: &FleetState,
    progress: &mut Progress,
    notes: &mut Diagnostics,
) -> Result<()> {
    let allow = planned.consents()?.unwrap_or_default();
    let text = planned.definition.known().cloned().unwrap_or_default();
    let definition = Definition::load(text, &allow).await?;
    let (fleet, shown) = (&definition.fleet, planned.erases.known().cloned().unwrap_or_default());
    let (client, applied) = loop {
        let plan = definition.plan(provider.connect(notes).await).await?;
        if plan.reply.busy.is_some() {
            Watch::new(&plan.client, fleet).until_settled().await?;
            continue;
        }
        erases::check_allowed(fleet, &plan.reply.actions, &allow, add_to_allow)?;
        erases::check_shown(&plan.reply.actions, &shown)?;
        let on_event = |event: ApplyEvent| {
            progress.submitted = matches!(event, ApplyEvent::Submitting).then(|| fleet.clone());
        };
        // VMIDs and nodes may change, as other fleets of this run are applied at the same time.
        match plan.apply(&allow, Scope::ThisFile, definition::local_path, on_event).await {
            Ok(applied) => break (plan.client, applied),
            Err(ClientError::Busy(..)) => progress.submitted = None,
            Err(error) => {
                progress.submitted.take_if(|_| !error.is_unreachable());
                return Err(definition::explain(error));
            }
        }
    };
    progress.submitted = Some(fleet.clone());

    let watch = progress.watch.insert(Watch::new(&client, fleet));
    while watch.next().await?.is_some() {}
    let failures = [watch.state().halts.as_slice(), &applied.skipped].concat();
    check_result(fleet, planned, &state::vms_in(watch.state(), fleet), &failures)
}

/// Fails wherever `drover apply` does, and where other resources would be given a wrong address.
fn check_result(
    fleet: &FleetName,
    planned: &FleetState,
    vms: &[pb::VmStatus],
    failures: &[pb::Failure],
) -> Result<()> {
    let unfinished = vms.iter().filter(|vm| Health::of(vm) == Health::InProgress);
    let mut others = Vec::from_iter(unfinished.map(|vm| format!("{}: {}", vm.name, vm.detail)));
    others.extend(planned.vms.known().into_iter().flat_map(|it| forecast::misses(it, vms)));
    let is_healthy = |vm| Health::of(vm) == Health::Healthy;
    if failures.is_empty() && others.is_empty() && vms.iter().all(is_healthy) {
        return Ok(());
    }
    let others = String::from_iter(others.iter().map(|line| format!("\n{}", printable(line))));
    let report = Diagnostics::verbatim(&(describe::failures(vms, failures) + &others));
    Err(Diagnostics::error(
        format!("Fleet {fleet} is not ready"),
        format!("{report}\n\nThe next apply tries again, and leaves the VMs that are ready alone."),
    ))
}
