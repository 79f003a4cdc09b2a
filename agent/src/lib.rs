//! drover's agent: runs `qm` on one Proxmox VE node.

mod admission;
mod board;
mod changes;
mod context;
mod disks;
mod driver;
mod expectation;
mod freshness;
pub mod images;
mod join;
pub mod journal;
mod link;
mod marker;
mod password;
mod peers;
pub mod pve;
mod retention;

mod settings;
mod snippets;
mod supervisor;
mod survey;

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context as _, bail};
use drover_proto::{Credentials, service};
use tokio::signal::unix::{SignalKind, signal};

pub use self::driver::Step;
pub use self::join::{Join, join};
pub use self::settings::Paths;

const ALONE: &str = "Not connected to the coordinator";

/// Runs until told to stop. Commands under way go on, and the next start picks them up.
pub async fn run(paths: &Paths) -> anyhow::Result<()> {
    if !paths.credentials().exists() {
        bail!(
            "this node has not joined: {} is missing; run `drover-agent join TOKEN` first",
            paths.credentials().display()
        );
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
    let link = link::Link {
        context: context.clone(),
        credentials: paths.credentials(),
        assignments,
        held_epoch: supervisor.epoch(),
    };
    let mut terminate = signal(SignalKind::terminate())?;
    // It has accepted work to go on with, so starting does not wait for the coordinator.
    service::ready(ALONE);
    tokio::select! {
        () = show_connection(&context) => {}
        () = supervisor.run(offers) => {}
        () = retention::run(&context) => {}
        () = link.run() => {}
        () = context.changes.follow(&context.node) => {}
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}

async fn show_connection(context: &context::Context) {
    let mut channel = context.channel.subscribe();
    loop {
        let connected = channel.borrow_and_update().is_some();
        service::status(if connected { "Connected to the coordinator" } else { ALONE });
        // The context holds the sender, so this cannot fail.
        _ = channel.changed().await;
    }
}

/// The data behind these locks stays whole even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
