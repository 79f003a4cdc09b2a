//! What the calls of one Terraform run share: the way to the coordinator, Ctrl-C, and the fleets seen so far.

use std::collections::BTreeSet;
use std::path::PathBuf;

use drover::cli::describe;
use drover_client::{Client, Error as ClientError, default_config_path};
use drover_proto::FleetName;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use crate::plugin::{Diagnostics, Result, Value};

#[derive(Default, Deserialize)]
pub struct ProviderConfig {
    config: Value<PathBuf>,
}

#[derive(Default)]
pub struct Provider {
    run: Mutex<Run>,
    interrupted: CancellationToken,
}

#[derive(Default)]
struct Run {
    settings: ProviderConfig,
    has_told_of_renewal: bool,
    in_state: BTreeSet<FleetName>,
    planned: BTreeSet<FleetName>,
    destroyed: Option<FleetName>,
    /// A new resource's `definition` is unknown, so it may be any fleet's.
    has_unnamed: bool,
}

impl Provider {
    pub fn configure(&self, settings: ProviderConfig) {
        *self.run.lock() = Run { settings, ..Run::default() };
    }

    /// False while `config` is known only after another resource is applied.
    pub fn is_configured(&self) -> bool {
        !self.run.lock().settings.config.is_unknown()
    }

    /// A new connection each time, as the leader may have changed during a long apply.
    pub async fn connect(&self, notes: &mut Diagnostics) -> Result<Client> {
        let unusable = |why: &str| Diagnostics::error("drover has no config file to use", why);
        let path = match self.run.lock().settings.config.clone() {
            Value::Known(path) => drover::fleet::local_path("".as_ref(), &path.to_string_lossy()),
            Value::Null => default_config_path().ok_or_else(|| unusable(GET_A_CONFIG))?,
            Value::Unknown(_) => return Err(unusable("The provider's `config` is not known yet.")),
        };
        let client = Client::connect(&path).await?;
        if let Some(notice) = &client.renewal_notice
            && !std::mem::replace(&mut self.run.lock().has_told_of_renewal, true)
        {
            notes.warn(
                "The operator's certificate was due for renewal",
                describe::renewal(notice, &path),
            );
        }
        Ok(client)
    }

    pub fn interrupt(&self) {
        self.interrupted.cancel();
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.is_cancelled()
    }

    /// Ends `work` at Ctrl-C. What the coordinator has accepted goes on.
    pub async fn until_interrupted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.interrupted.run_until_cancelled(work).await;
        outcome.unwrap_or_else(|| Err(Diagnostics::error("Interrupted", "")))
    }

    pub fn note_in_state(&self, fleet: &FleetName) {
        self.run.lock().in_state.insert(fleet.clone());
    }

    /// Refuses a run that would destroy a fleet and also keep it, or apply two files to it.
    pub fn note_planned(&self, fleet: &FleetName, is_new: bool) -> Result<()> {
        let mut run = self.run.lock();
        if run.planned.insert(fleet.clone()) && !(is_new && run.in_state.contains(fleet)) {
            return Ok(());
        }
        let ways = "Tainted or named in -replace:  run `untaint`; `drover replace` gives VMs new system disks\n\
                    Renamed:                       add a `moved` block\n\
                    In two resources:              give each a `fleet` of its own";
        Err(Diagnostics::error(
            format!("Fleet {fleet} would be destroyed and made again, or managed twice"),
            format!("Nothing was changed.\n\n{}", Diagnostics::verbatim(ways)),
        ))
    }

    pub fn note_destroyed(&self, fleet: &FleetName) -> Result<()> {
        self.note_planned(fleet, false)?;
        self.run.lock().destroyed = Some(fleet.clone());
        self.refuse_hidden_rename()
    }

    pub fn note_unnamed(&self) -> Result<()> {
        self.run.lock().has_unnamed = true;
        self.refuse_hidden_rename()
    }

    fn refuse_hidden_rename(&self) -> Result<()> {
        let run = self.run.lock();
        let Some(fleet) = run.destroyed.as_ref().filter(|_| run.has_unnamed) else { return Ok(()) };
        Err(Diagnostics::error(
            format!("Fleet {fleet} might be destroyed and made again"),
            "This plan also makes a fleet whose name is known only at apply. If that is the same fleet, \
             add a `moved` block. If not, apply the two changes one after the other.",
        ))
    }
}

const GET_A_CONFIG: &str = "`drover init` and `drover operator add` write an operator's config file. \
                            Name it in the provider's `config`, or in DROVER_CONFIG.";

impl From<ClientError> for Diagnostics {
    fn from(error: ClientError) -> Self {
        let detail = match error {
            ClientError::Config(message) => return Self::error(message, GET_A_CONFIG),
            ClientError::Stale => return Self::error(error, "Plan again."),
            _ => describe::error(error),
        };
        let text = detail.strip_prefix("error: ").unwrap_or(&detail);
        let (summary, rest) = text.split_once('\n').unwrap_or((text, ""));
        Self::error(summary, rest.trim_end())
    }
}
