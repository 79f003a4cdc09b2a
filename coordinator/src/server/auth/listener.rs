//! Accepts TLS connections. tonic's own acceptor can neither change its certificate nor end a connection.

use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use drover_proto::Certificate;
use futures_util::{Stream, StreamExt, future};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::server::TcpIncoming;

use super::connection::Connection;
use crate::server::prelude::*;
use crate::store::Lease;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Accepting fails mostly for want of file descriptors, which takes a moment to pass.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The other end of a connection. Every request carries it as an `Arc`.
pub struct Peer {
    pub coordinator: Arc<Coordinator>,
    pub certificate: Certificate,
    /// Cancelling it ends the connection, and with that every call and stream on it.
    pub(super) revoked: CancellationToken,
    /// The peers of all open connections, this one included.
    pub(super) all: Peers,
}

type Peers = Arc<Mutex<Vec<Weak<Peer>>>>;

type Accepted = Connection<TlsStream<TcpStream>, Arc<Peer>>;

/// The leader's connections.
pub fn accept(
    coordinator: Arc<Coordinator>,
    incoming: TcpIncoming,
    lease: Lease,
) -> anyhow::Result<impl Stream<Item = Result<Accepted, Infallible>>> {
    let (issuer, peers) = (coordinator.clone(), Peers::default());
    let issue = move || issuer.authority.server_tls(issuer.settings.certificates.coordinator);
    let admit = move |stream: TlsStream<TcpStream>| {
        let certificate = Certificate::from_der(stream.get_ref().1.peer_certificates()?.first()?)?;
        let (coordinator, revoked) = (coordinator.clone(), CancellationToken::new());
        let peer = Arc::new(Peer { coordinator, certificate, revoked, all: peers.clone() });
        let mut all = peers.lock();
        all.retain(|peer| peer.strong_count() > 0);
        all.push(Arc::downgrade(&peer));
        Some(Ok(Connection::new(stream, lease.clone(), peer.revoked.clone(), peer)))
    };
    Ok(with_tls(incoming, issue)?.map(admit).filter_map(future::ready))
}

/// A client without a certificate of this CA does not get past the handshake.
pub fn with_tls(
    incoming: TcpIncoming,
    issue: impl Fn() -> anyhow::Result<(TlsAcceptor, Certificate)>,
) -> anyhow::Result<impl Stream<Item = TlsStream<TcpStream>>> {
    let (mut tls, mut certificate) = issue()?;
    let streams = incoming.filter_map(|accepted| async {
        if let Err(error) = &accepted {
            tracing::warn!("cannot accept a connection: {error}");
            tokio::time::sleep(RETRY_DELAY).await;
        }
        accepted.ok()
    });
    let handshakes = streams.map(move |stream| {
        // Only a handshake shows the certificate, so that is soon enough to renew it.
        if !(certificate.issued_ms..certificate.renewal_due_ms()).contains(&now_ms()) {
            match issue() {
                Ok(renewed) => (tls, certificate) = renewed,
                Err(why) => tracing::error!("cannot renew the coordinator's certificate: {why}"),
            }
        }
        tokio::spawn(handshake(tls.clone(), stream))
    });
    let ended = handshakes.buffer_unordered(usize::MAX);
    Ok(ended.filter_map(|stream| future::ready(stream.ok().flatten())))
}

async fn handshake(tls: TlsAcceptor, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
    let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await.ok()?;
    stream.inspect_err(|error| tracing::debug!("no handshake: {error}")).ok()
}
