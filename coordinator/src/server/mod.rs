//! `drover serve`: the one writer of the store, between operators and agents.

mod access;
mod act;
mod agents;
mod apply;
mod assign;
mod auth;
mod catalog;
mod doctor;
mod enrolment;
mod history;
mod hub;
mod init;
mod inquire;
mod limited;
mod links;
mod listener;
mod lookup;
mod nodes;
mod operators;
mod pki;
mod reconcile;
mod renewal;
mod reports;
mod rollout;
mod rules;
mod settings;
mod status;
mod storage;
mod supply;
mod target;
mod term;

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
use drover_proto::pb::operators_server::OperatorsServer;
use drover_proto::pb::renewal_server::RenewalServer;
pub use init::{InitOptions, Initialised, init};
pub use storage::open_store;
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use self::hub::Hub;
use self::settings::Settings;
use crate::store::Store;

/// What each gRPC service is implemented on.
#[derive(Clone)]
struct Service(Arc<Hub>);

/// What lasts as long as the process, whether it leads or stands by.
struct Post {
    dir: PathBuf,
    listener: TcpListener,
}

impl Post {
    /// For the runtime that calls it.
    fn listener(&self) -> std::io::Result<tokio::net::TcpListener> {
        tokio::net::TcpListener::from_std(self.listener.try_clone()?)
    }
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
pub async fn serve(dir: &Path) -> anyhow::Result<()> {
    let settings = storage::settings(dir)?;
    let _lock = lock(dir)?;
    let listen = settings.listen;
    let listener = tokio::net::TcpListener::bind(listen)
        .await
        .with_context(|| format!("cannot listen on {listen}"))?;
    let post = Arc::new(Post { dir: dir.to_owned(), listener: listener.into_std()? });

    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        ended = terms(post, settings) => ended?,
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}

/// Every task and connection of a term ends with it.
async fn terms(post: Arc<Post>, settings: Settings) -> anyhow::Result<()> {
    let store = storage::sealing(&post.dir, open_store(&post.dir)?)?;
    term::run(lead(post, settings, store)).await
}

/// One term as the leader.
async fn lead(post: Arc<Post>, settings: Settings, store: Box<dyn Store>) -> anyhow::Result<()> {
    let hub = Arc::new(tokio::task::block_in_place(|| Hub::open(&post.dir, settings, store))?);
    let listen = hub.settings.listen;
    let incoming = TcpIncoming::from(post.listener()?).with_nodelay(Some(true));
    let service = Service(hub.clone());
    let server = Server::builder()
        .http2_keepalive_interval(Some(Duration::from_secs(5)))
        .http2_keepalive_timeout(Some(Duration::from_secs(15)))
        .initial_stream_window_size(4 << 20)
        .initial_connection_window_size(16 << 20)
        .add_service(AccessServer::new(service.clone()))
        .add_service(RenewalServer::new(service.clone()))
        .add_service(EnrolmentServer::new(service.clone()))
        .add_service(
            AgentsServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(OperatorsServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .serve_with_incoming(listener::accept(hub.clone(), incoming)?);
    tracing::info!("listening on {listen}");

    // A standby must say that it is ready and feed the watchdog too, or systemd restarts it.
    drover_proto::service::ready(&format!("Listening on {listen}"));
    // All work takes this lock, so a coordinator that is stuck either holds it or waits for it.
    let probed = hub.clone();
    let watchdog =
        drover_proto::service::Watchdog::start().feed_while(move || drop(probed.state()));
    tokio::select! {
        () = watchdog => {}
        served = server => served?,
        ended = tokio::spawn(reconcile::run(hub.clone())) => ended?,
        ended = tokio::spawn(reconcile::renumber(hub.clone())) => ended?,
    }
    Ok(())
}
