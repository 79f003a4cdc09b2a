//! A `drover_fleet` as Terraform holds it in a configuration, a plan or a state, and how that is read from drover.

use std::collections::BTreeMap;

use drover::cli::describe::printable;
use drover_client::{Allow, Client, Consent, Consents, Error as ClientError, WatchState};
use drover_proto::{FleetName, pb};
use serde::{Deserialize, Serialize};

use crate::plugin::{Diagnostics, Result, Value};
use crate::provider::Provider;
use crate::vms::{self, Vms};

pub type Lines = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FleetState {
    /// Null in a fleet that has only been imported.
    pub definition: Value<String>,
    pub allow: Value<Vec<Value<String>>>,
    pub id: Value<String>,
    pub actions: Value<Lines>,
    pub erases: Value<Lines>,
    pub vms: Value<Vms>,
}

impl FleetState {
    pub fn from_stored(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).map_err(|error| damaged(&error.to_string()))
    }

    /// Checked, as it becomes the target of `destroy`, where a `*` would mean other fleets.
    pub fn fleet(&self) -> Result<FleetName> {
        let id = self.id.known().map_or("", String::as_str);
        id.parse().map_err(|_| damaged(&format!("its id `{}` is no fleet's name", printable(id))))
    }

    /// `None` while any of `allow` is unknown.
    pub fn consents(&self) -> Result<Option<Consents>> {
        let names = self.allow.known().map_or(&[][..], Vec::as_slice);
        let parse = |name: &String| {
            name.parse().map(Consent::Known).map_err(|_| {
                let known = Allow::names(Allow::ALL.iter().copied().chain([Allow::SkipHooks]));
                let summary = format!("`allow` has `{}`, which is no consent", printable(name));
                Diagnostics::error(summary, format!("The consents are {}.", known.join(", ")))
            })
        };
        let consents = names.iter().filter_map(Value::known).map(parse).collect::<Result<_>>()?;
        Ok(Some(consents)
            .filter(|_| !self.allow.is_unknown() && !names.iter().any(Value::is_unknown)))
    }
}

fn damaged(why: &str) -> Diagnostics {
    let detail = format!("{why}. Remove it with `state rm`, and import the fleet again.");
    Diagnostics::error("The state of this resource cannot be read", detail)
}

/// The fleet's own VMs: a status of a fleet that does not exist may be that of a VM of its name.
pub async fn vms_of(client: &Client, fleet: &FleetName) -> Result<Vec<pb::VmStatus>> {
    let mut vms = client.vms(fleet).await?;
    vms.retain(|vm| vm.fleet == fleet.as_str());
    Ok(vms)
}

/// The same, of a watch.
pub fn vms_in(watch: &WatchState, fleet: &FleetName) -> Vec<pb::VmStatus> {
    watch.vms().into_iter().filter(|vm| vm.fleet == fleet.as_str()).cloned().collect()
}

/// A fleet without VMs stays in the state, and its plan makes them again.
pub async fn refresh(
    provider: &Provider,
    state: FleetState,
    notes: &mut Diagnostics,
) -> Result<FleetState> {
    let fleet = state.fleet()?;
    provider.note_in_state(&fleet);
    if !provider.is_configured() {
        return Ok(state);
    }
    let vms = vms::by_name(&vms_of(&provider.connect(notes).await?, &fleet).await?).into();
    // Emptied, so that the next plan shows all of its own as new.
    Ok(FleetState { actions: Lines::new().into(), erases: Lines::new().into(), vms, ..state })
}

/// Terraform refreshes what this gives.
pub async fn import(provider: &Provider, id: &str, notes: &mut Diagnostics) -> Result<FleetState> {
    let missing = || {
        let detail = "The id is a fleet's name, as `drover status` lists it. \
                      For VMs that are not yet drover's, run `drover adopt` first.";
        Diagnostics::error(format!("There is no fleet `{}`", printable(id)), detail)
    };
    let fleet: FleetName = id.parse().map_err(|_| missing())?;
    match provider.connect(notes).await?.status(&fleet).await {
        Err(ClientError::NotFound(_)) => Err(missing()),
        Err(error) => Err(error.into()),
        Ok(status) if status.vms.iter().any(|vm| vm.fleet != id) => Err(missing()),
        Ok(_) => Ok(FleetState { id: id.to_owned().into(), ..FleetState::default() }),
    }
}
