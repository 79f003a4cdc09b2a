//! A client for drover's coordinator. It never prints, prompts or exits.
//!
//! [`Client`] connects and makes the simple calls. A change is planned first and then carried out:
//! [`Plan`] for a fleet file, [`Operation`] for a verb such as `stop`, [`Moves`] for a drain and its like,
//! [`Scale`] for the size of a group.
//! [`Watch`] follows the work.
//!
//! ```no_run
//! use drover_client::{Client, Consents, Plan, Scope, Watch, pb};
//!
//! # async fn run(text: String) -> drover_client::Result<()> {
//! let client = Client::connect("config.toml".as_ref()).await?;
//! let plan = Plan::new(&client, pb::FleetSource { text, ..Default::default() }).await?;
//! let applied = plan.apply(&Consents::new(), Scope::ThisPlan, |path| path.into(), |_| ()).await?;
//! for vm in Watch::new(&client, &applied.fleet).until_settled().await?.vms() {
//!     println!("{} is {}", vm.name, vm.phase());
//! }
//! # Ok(()) }
//! ```
#![warn(missing_docs)]

mod access;
mod client;
mod config;
mod consent;
mod error;
mod moves;
mod operation;
mod plan;
mod renewal;
mod scale;
mod state;
mod upload;
mod version;
mod watch;

pub use access::rescue_operator;
pub use client::Client;
pub use config::default_config_path;
pub use consent::{Consent, Consents};
pub use drover_proto::{Allow, pb};
pub use error::{Error, Result};
pub use moves::Moves;
pub use operation::Operation;
pub use plan::{ApplyEvent, Plan, Scope};
pub use renewal::{RenewalNotice, RenewalOutcome};
pub use scale::Scale;
pub use state::{Changes, Health, RateMeter, TrackedVm, Update, WatchState};
pub use upload::{EarlyUpload, upload};
pub use version::Versions;
pub use watch::{RECONNECT_TIMEOUT, Subscription, Watch, WatchEvent};
