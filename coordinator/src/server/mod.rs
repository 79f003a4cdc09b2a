//! `drover serve`: the one writer of the store, between operators and agents.

mod access;
mod act;
mod agents;
mod apply;
mod assign;
mod auth;
pub mod backup;
mod catalog;
mod doctor;
mod enrolment;
mod folder;
mod history;
mod hub;
mod init;
mod inquire;
mod leased;
mod limited;
mod links;
mod listener;
mod lookup;
mod monitor;
mod nodes;
mod operators;
mod orphans;
mod pki;
mod reconcile;
mod recover;
mod relocate;
mod renewal;
mod reports;
mod retention;
mod rollout;
mod rules;
mod settings;
mod standby;
mod status;
mod storage;
mod supply;
mod sweep;
mod target;
mod term;
mod twin;
mod upkeep;
mod versions;

use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use drover_proto::MAX_MESSAGE_BYTES;
use drover_proto::pb::access_server::AccessServer;
use drover_proto::pb::agents_server::AgentsServer;
use drover_proto::pb::enrolment_server::EnrolmentServer;
use drover_proto::pb::monitor_server::MonitorServer;
use drover_proto::pb::operators_server::OperatorsServer;
use drover_proto::pb::renewal_server::RenewalServer;
use drover_proto::pb::upkeep_server::UpkeepServer;
use futures_util::TryStreamExt;
pub use init::{InitOptions, Initialised, init, owner_credentials};
pub use relocate::{Moved, move_store};
pub use storage::{Location, open_store};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
pub use twin::{export_standby, join_standby};

use self::hub::Hub;
use self::leased::Leased;
use self::settings::Settings;
use crate::store::{Lease, RosterEntry, Store};

/// What each gRPC service is implemented on.
#[derive(Clone)]
struct Service(Arc<Hub>);

/// What lasts as long as the process, whether it leads or stands by.
struct Post {
    dir: PathBuf,
    settings: Settings,
    listener: TcpListener,
    probes: monitor::Probes,
    /// The coordinators that share the store.
    roster: watch::Sender<Vec<RosterEntry>>,
}

impl Post {
    /// For the runtime that calls it.
    fn incoming(&self) -> std::io::Result<TcpIncoming> {
        let listener = tokio::net::TcpListener::from_std(self.listener.try_clone()?)?;
        Ok(TcpIncoming::from(listener).with_nodelay(Some(true)))
    }
}

fn grpc() -> Server {
    Server::builder()
        .http2_keepalive_interval(Some(Duration::from_secs(5)))
        .http2_keepalive_timeout(Some(Duration::from_secs(15)))
        .initial_stream_window_size(4 << 20)
        .initial_connection_window_size(16 << 20)
}

/// Keeps every other coordinator out of the folder until it is dropped.
fn lock(dir: &Path) -> anyhow::Result<File> {
    let lock = File::create(dir.join("serve.lock"))
        .with_context(|| format!("cannot write in {}", dir.display()))?;
    lock.try_lock()
        .with_context(|| format!("another coordinator is already serving {}", dir.display()))?;
    Ok(lock)
}

/// Runs until told to stop. Agents go on with what they have accepted.
pub async fn serve(dir: &Path, store: Option<&str>) -> anyhow::Result<()> {
    let settings = storage::settings(dir)?;
    let store = Location::chosen(store, &settings)?;
    let _lock = lock(dir)?;
    let listen = settings.listen;
    let listener = tokio::net::TcpListener::bind(listen)
        .await
        .with_context(|| format!("cannot listen on {listen}"))?;
    let (listener, roster) = (listener.into_std()?, watch::Sender::default());
    let probes = monitor::Probes::start(&settings.metrics).await?;
    let post = Arc::new(Post { dir: dir.to_owned(), settings, listener, roster, probes });

    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        ended = terms(post, store) => ended?,
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}

/// Every task and connection of a term ends with it.
async fn terms(post: Arc<Post>, location: Location) -> anyhow::Result<()> {
    let Location::Postgres(url) = location else {
        let store = Box::new(storage::sqlite(&post.dir)?);
        return term::run(lead(post, store, Lease::open())).await;
    };
    let mut starting = true;
    loop {
        let store = term::run(standby::stand_by(post.clone(), url.clone(), starting)).await?;
        let lease = store.lease();
        tracing::info!("taking the lead on {url}");
        let ended = term::run(lead(post.clone(), Box::new(store), lease.clone())).await;
        if !lease.was_lost() {
            return ended;
        }
        tracing::warn!("no longer leading: {}", lease.ended().await);
        // The store has them, and from here on nothing would drop those that go out of use.
        storage::secret_files(&post.dir)?.keep_only(&Default::default())?;
        starting = false;
    }
}

/// One term as the leader.
async fn lead(post: Arc<Post>, mut store: Box<dyn Store>, lease: Lease) -> anyhow::Result<()> {
    block_in_place(|| storage::begin_serving(&post.dir, store.as_mut()))?;
    let store = storage::sealing(&post.dir, store)?;
    let (settings, roster) = (post.settings.clone(), post.roster.subscribe());
    let hub = Arc::new(block_in_place(|| Hub::open(&post.dir, settings, roster, store))?);
    let listen = hub.settings.listen;
    let incoming = listener::accept(hub.clone(), post.incoming()?)?
        .map_ok(|connection| Leased { connection, lease: lease.clone() });
    let service = Service(hub.clone());
    let _leading = post.probes.lead(&hub);
    let server = grpc()
        .add_service(standby::herald(&post, true))
        .add_service(AccessServer::new(service.clone()))
        .add_service(RenewalServer::new(service.clone()))
        .add_service(post.probes.health(true))
        .add_service(MonitorServer::new(service.clone()))
        .add_service(EnrolmentServer::new(service.clone()))
        .add_service(
            UpkeepServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(
            AgentsServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(OperatorsServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .serve_with_incoming(incoming);
    tracing::info!("listening on {listen}");

    drover_proto::service::ready(&format!("Listening on {listen}"));
    // All work takes this lock, so a coordinator that is stuck either holds it or waits for it.
    let probed = hub.clone();
    let watchdog =
        drover_proto::service::Watchdog::start().feed_while(move || drop(probed.state()));
    tokio::select! {
        () = watchdog => {}
        () = lease.lost() => {}
        served = server => served?,
        ended = tokio::spawn(retention::run(hub.clone())) => ended?,
        ended = tokio::spawn(reconcile::run(hub.clone())) => ended?,
        ended = tokio::spawn(sweep::run(hub.clone())) => ended?,
        ended = tokio::spawn(reconcile::renumber(hub.clone())) => ended?,
        ended = tokio::spawn(reconcile::follow_migrations(hub.clone())) => ended?,
    }
    Ok(())
}
