//! drover's agent: runs `qm` on one Proxmox VE node.

mod cloud_init;
mod connection;
mod context;
mod disks;
mod driver;
pub mod images;
mod join;
pub mod journal;
pub mod pve;
mod queue;
mod settings;
mod supervisor;
mod vm_config;

use std::fs::File;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use anyhow::{Context as _, bail};
use drover_proto::{Credentials, service};
use tokio::signal::unix::{SignalKind, signal};

pub use self::join::{Join, join};
pub use self::journal::Step;
pub use self::settings::Paths;

// Released as unwind safe, which their kind of lock does not derive.
impl UnwindSafe for images::ImageCache {}
impl RefUnwindSafe for images::ImageCache {}
impl UnwindSafe for pve::plugins::Plugins {}
impl UnwindSafe for pve::runner::Runner {}
impl UnwindSafe for pve::stamps::Listings {}
impl RefUnwindSafe for pve::stamps::Listings {}
impl UnwindSafe for pve::volumes::Census {}
impl RefUnwindSafe for pve::volumes::Census {}
impl RefUnwindSafe for pve::volume_users::VolumeUsers {}

const DISCONNECTED: &str = "Not connected to the coordinator";

/// Runs until told to stop. Commands under way go on, and the next start picks them up.
pub async fn run(paths: &Paths) -> anyhow::Result<()> {
    if !paths.credentials().exists() {
        let (missing, hint) = (paths.credentials(), "run `drover-agent join TOKEN` first");
        bail!("this node has not joined: {} is missing; {hint}", missing.display());
    }
    let lock = File::create(paths.state.join("agent.lock"))?;
    lock.try_lock().with_context(|| {
        format!("another agent is already running on {}", paths.state.display())
    })?;

    let credentials = Credentials::load(&paths.credentials())?;
    let context = Arc::new(context::Context::open(paths, &credentials)?);
    // Lost together with the journal: without that, old orders would be carried out a second time.
    let assignment = paths.state.join("journal/assignment.json");
    let supervisor = supervisor::Supervisor::resume(context.clone(), assignment)?;
    let (assignments, offers) = tokio::sync::watch::channel(None);
    let connection = connection::Connection {
        context: context.clone(),
        credentials: paths.credentials(),
        assignments,
        held_epoch: supervisor.epoch(),
    };
    let mut terminate = signal(SignalKind::terminate())?;
    // It has accepted work to go on with, so starting does not wait for the coordinator.
    service::ready(DISCONNECTED);
    tokio::select! {
        () = show_connection(&context) => {}
        () = supervisor.run(offers) => {}
        () = supervisor::expire_journal(&context) => {}
        () = connection.run() => {}
        () = context.watcher.run(&context.node) => {}
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}

async fn show_connection(context: &context::Context) {
    let mut channel = context.channel.subscribe();
    loop {
        let connected = channel.borrow_and_update().is_some();
        service::status(if connected { "Connected to the coordinator" } else { DISCONNECTED });
        // The context holds the sender, so this cannot fail.
        _ = channel.changed().await;
    }
}
