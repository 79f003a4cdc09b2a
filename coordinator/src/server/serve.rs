//! The process from start to stop: it stands by if it shares its store, and leads when it may.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use drover_proto::service;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::admin::cleanup;
use super::auth::listener;
use super::data_dir::{self, Location, settings, stores};
use super::monitor::Probes;
use super::process::ProcessState;
use super::reconcile::control_loop;
use super::standby::election;
use super::state::Coordinator;
use super::{expiry, rpc};
use crate::store::{Lease, Store};

/// Runs until told to stop. Agents go on with what they have accepted.
pub async fn serve(dir: &Path, store: Option<&str>) -> Result<()> {
    let settings = settings::read(dir)?;
    let store = Location::chosen(store, &settings)?;
    let _lock = data_dir::lock(dir)?;
    let listen = settings.listen;
    let listener = tokio::net::TcpListener::bind(listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {listen}"))?.into_std()?;
    let (probes, roster) = (Probes::start(&settings.metrics).await?, watch::Sender::default());
    let process = ProcessState { dir: dir.to_owned(), settings, listener, roster, probes };

    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        ended = stand_by_and_lead(Arc::new(process), store) => ended?,
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}

async fn stand_by_and_lead(process: Arc<ProcessState>, location: Location) -> Result<()> {
    let Location::Postgres(url) = location else {
        let store = Box::new(stores::open_sqlite(&process.dir)?);
        return on_own_runtime(lead(process, store, Lease::open())).await;
    };
    let mut starting = true;
    loop {
        let standing_by = election::stand_by(process.clone(), url.clone(), starting);
        let store = on_own_runtime(standing_by).await?;
        let lease = store.lease();
        tracing::info!("taking the lead on {url}");
        let ended = on_own_runtime(lead(process.clone(), Box::new(store), lease.clone())).await;
        if !lease.was_lost() {
            return ended;
        }
        tracing::warn!("no longer leading: {}", lease.ended().await);
        // The store has the secrets, and a standby would not drop the files of those that go out of use.
        data_dir::secret_files(&process.dir)?.keep_only(&Default::default())?;
        starting = false;
    }
}

/// Serves as the leader until the lease is lost.
async fn lead(process: Arc<ProcessState>, mut store: Box<dyn Store>, lease: Lease) -> Result<()> {
    let (dir, listen) = (&process.dir, process.settings.listen);
    block_in_place(|| stores::begin_serving(dir, store.as_mut()))?;
    let store = stores::with_sealed_secrets(dir, store)?;
    raise_open_files_limit();
    let (settings, roster) = (process.settings.clone(), process.roster.subscribe());
    let coordinator = Arc::new(block_in_place(|| Coordinator::open(dir, settings, roster, store))?);
    let incoming = listener::accept(coordinator.clone(), process.incoming()?, lease.clone())?;
    let _leading = process.probes.lead(&coordinator);
    let server = process.grpc_server(rpc::leader_routes(&coordinator), true);
    let server = server.serve_with_incoming(incoming);
    tracing::info!("listening on {listen}");

    service::ready(&format!("Listening on {listen}"));
    // All work takes this lock, so a coordinator that is stuck either holds it or waits for it.
    let probed = coordinator.clone();
    let watchdog = service::Watchdog::start().feed_while(move || drop(probed.lock()));
    tokio::select! {
        () = watchdog => {}
        () = lease.lost() => {}
        served = server => served?,
        ended = tokio::spawn(cleanup::run(coordinator.clone())) => ended?,
        ended = tokio::spawn(expiry::run(coordinator.clone())) => ended?,
        ended = tokio::spawn(control_loop::run(coordinator.clone())) => ended?,
        ended = tokio::spawn(control_loop::resolve_collisions(coordinator.clone())) => ended?,
        ended = tokio::spawn(control_loop::replan_stranded(coordinator.clone())) => ended?,
    }
    Ok(())
}

/// Each agent takes a file descriptor, and a service starts with a soft limit of 1,024.
fn raise_open_files_limit() {
    let files = Resource::RLIMIT_NOFILE;
    if let Err(error) = getrlimit(files).and_then(|(_, hard)| setrlimit(files, hard, hard)) {
        tracing::warn!("cannot raise the limit on open files, which also limits nodes: {error}");
    }
}

/// How long the next period waits for work that cannot be cancelled, such as a write to disk.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// A runtime that may be dropped within another.
struct NestedRuntime(Option<Runtime>);

impl Drop for NestedRuntime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Runs one period as leader or standby, so that none of its tasks, streams or connections outlives it.
async fn on_own_runtime<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let runtime = Runtime::new()?;
    let task = runtime.spawn(work);
    let mut nested = NestedRuntime(Some(runtime));
    let ended = task.await;
    if let Some(runtime) = nested.0.take() {
        tokio::task::spawn_blocking(|| runtime.shutdown_timeout(SHUTDOWN_TIMEOUT)).await?;
    }
    ended?
}
