//! Destroys a fleet, as far as Terraform's plan has shown.
//!
//! The plan of a destroy has no attributes. So its volumes are shown in a warning, and travel to the apply in the
//! plan's private data. The destroy in a replace is planned by no call, and so has none.

use drover::cli::describe;
use drover_client::{Allow, Client, Consent, Consents, Error as ClientError, Operation, Watch};
use drover_proto::FleetName;
use drover_proto::pb::act_request::Verb;

use super::erases;
use super::state::{self, FleetState, Lines};
use crate::plugin::{Diagnostics, Result};
use crate::provider::Provider;

/// Gives the plan's private data.
pub async fn plan(
    provider: &Provider,
    prior: &FleetState,
    notes: &mut Diagnostics,
) -> Result<Vec<u8>> {
    let fleet = prior.fleet()?;
    provider.note_destroyed(&fleet)?;
    let client = provider.connect(notes).await?;
    let operation = dry_run(&client, &fleet, &consents(prior)?).await?;
    let actions = operation.map(|it| it.reply.actions).unwrap_or_default();
    if !actions.is_empty() {
        let list = Diagnostics::verbatim(&describe::actions(&actions));
        notes.warn(format!("Destroying fleet {fleet} erases its disks"), list);
    }
    serde_json::to_vec(&erases::of(&actions))
        .map_err(|error| Diagnostics::error("The plan cannot be saved", error))
}

/// Gives the state to store: none, if the fleet is gone.
pub async fn apply(
    provider: &Provider,
    prior: FleetState,
    private: &[u8],
    notes: &mut Diagnostics,
) -> Option<FleetState> {
    let outcome = provider.until_interrupted(carry_out(provider, &prior, private, notes)).await;
    notes.keep(outcome).is_none().then_some(prior)
}

async fn carry_out(
    provider: &Provider,
    prior: &FleetState,
    private: &[u8],
    notes: &mut Diagnostics,
) -> Result<()> {
    let (fleet, allow) = (prior.fleet()?, consents(prior)?);
    let shown: Lines = serde_json::from_slice(private).map_err(|_| {
        Diagnostics::error(
            format!("The plan did not show what destroying fleet {fleet} erases"),
            "Nothing was changed. A fleet is never replaced as a whole: if it is tainted, run `untaint`. \
             To destroy one, use OpenTofu, or Terraform 1.3 or later.",
        )
    })?;
    let client = provider.connect(notes).await?;
    let Some(operation) = dry_run(&client, &fleet, &allow).await? else { return Ok(()) };
    erases::check_shown(&operation.reply.actions, &shown)?;
    operation.apply(&allow).await?;

    let end = Watch::new(&client, &fleet).until_settled().await?;
    let left = state::vms_in(&end, &fleet);
    if left.is_empty() {
        return Ok(());
    }
    let report = Diagnostics::verbatim(&describe::failures(&left, &end.halts));
    Err(Diagnostics::error(
        format!("Fleet {fleet} is not yet destroyed"),
        format!("{report}\n\nIt stays in the state, and the next destroy carries on."),
    ))
}

/// As with `drover destroy`, asking for it is the consent to delete.
fn consents(prior: &FleetState) -> Result<Consents> {
    let mut consents = prior.consents()?.unwrap_or_default();
    consents.insert(Consent::Known(Allow::Delete));
    Ok(consents)
}

/// `None` if the fleet is gone already.
async fn dry_run(
    client: &Client,
    fleet: &FleetName,
    allow: &Consents,
) -> Result<Option<Operation>> {
    let granted = Vec::from_iter(Allow::granted(&Consent::names(allow)));
    let operation = match Operation::plan(client, Verb::Destroy, fleet, &granted).await {
        Err(ClientError::NotFound(_)) => return Ok(None),
        planned => planned?,
    };
    if !operation.reply.refusals.is_empty() {
        return Err(ClientError::OperationRefused(operation.reply.refusals).into());
    }
    erases::check_allowed(fleet, &operation.reply.actions, allow, |consents| {
        format!(
            "A destroy goes by the `allow` that was last applied. Add {consents} to it, apply, and then destroy."
        )
    })?;
    Ok(Some(operation))
}
