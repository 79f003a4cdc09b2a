//! `drover serve`: the one writer of the store, between operators and agents.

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
mod links;
mod lookup;
mod nodes;
mod operators;
mod pki;
mod reconcile;
mod reports;
mod rollout;
mod rules;
mod settings;
mod status;
mod supply;
mod target;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use drover_proto::MAX_MESSAGE_BYTES;
use drover_proto::pb::agents_server::AgentsServer;
use drover_proto::pb::enrolment_server::EnrolmentServer;
use drover_proto::pb::operators_server::OperatorsServer;
pub use init::{InitOptions, Initialised, init};
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use self::hub::Hub;

/// What each gRPC service is implemented on.
#[derive(Clone)]
struct Service(Arc<Hub>);

/// Runs until told to stop. Agents go on with what they have accepted.
pub async fn serve(dir: &Path) -> anyhow::Result<()> {
    if !dir.join(settings::FILE).exists() {
        bail!("{} holds no coordinator; run `drover init` first, or pass --dir", dir.display());
    }
    let lock = File::create(dir.join("serve.lock"))
        .with_context(|| format!("cannot write in {}", dir.display()))?;
    lock.try_lock()
        .with_context(|| format!("another coordinator is already serving {}", dir.display()))?;

    let hub = Arc::new(Hub::open(dir)?);
    let listen = hub.settings.listen;
    let incoming = TcpIncoming::bind(listen)
        .with_context(|| format!("cannot listen on {listen}"))?
        .with_nodelay(Some(true));
    let service = Service(hub.clone());
    let server = Server::builder()
        .tls_config(hub.authority.server_tls()?)?
        .http2_keepalive_interval(Some(Duration::from_secs(5)))
        .http2_keepalive_timeout(Some(Duration::from_secs(15)))
        .initial_stream_window_size(4 << 20)
        .initial_connection_window_size(16 << 20)
        .add_service(EnrolmentServer::new(service.clone()))
        .add_service(
            AgentsServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(OperatorsServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .serve_with_incoming(incoming);
    tracing::info!("listening on {listen}");

    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        served = server => served?,
        ended = tokio::spawn(reconcile::run(hub.clone())) => ended?,
        ended = tokio::spawn(reconcile::renumber(hub.clone())) => ended?,
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}
