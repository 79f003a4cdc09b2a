//! Accepts TLS connections. tonic's own acceptor can neither change its certificate nor end a connection.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use drover_proto::{Certificate, now_ms};
use futures_util::{Stream, StreamExt, future};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tonic::transport::server::{Connected, TcpIncoming};

use super::hub::Hub;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// Accepting fails mostly for want of file descriptors, which takes a moment to pass.
const AFTER_ERROR: Duration = Duration::from_millis(100);

/// The other end of a connection. Every request carries it as an `Arc`.
pub struct Peer {
    pub hub: Arc<Hub>,
    pub certificate: Certificate,
    cut: CancellationToken,
    all: Peers,
}

type Peers = Arc<Mutex<Vec<Weak<Peer>>>>;

impl Peer {
    /// Those of all open connections, this one included.
    pub fn all(&self) -> Vec<Arc<Self>> {
        let all = self.all.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter_map(Weak::upgrade).collect()
    }

    /// Ends the connection, and with it every call and stream on it.
    pub fn cut(&self) {
        self.cut.cancel();
    }
}

pub fn accept(
    hub: Arc<Hub>,
    incoming: TcpIncoming,
) -> anyhow::Result<impl Stream<Item = Result<Connection, Infallible>>> {
    let (issuer, peers) = (hub.clone(), Peers::default());
    let issue = move || issuer.authority.server_tls(issuer.settings.certificates.coordinator);
    let admit = move |stream| future::ready(admit(hub.clone(), &peers, stream).map(Ok));
    Ok(secured(incoming, issue)?.filter_map(admit))
}

/// A client without a certificate of this CA does not get past the handshake.
pub fn secured(
    incoming: TcpIncoming,
    issue: impl Fn() -> anyhow::Result<(TlsAcceptor, Certificate)>,
) -> anyhow::Result<impl Stream<Item = TlsStream<TcpStream>>> {
    let (mut tls, mut certificate) = issue()?;
    let streams = incoming.filter_map(|accepted| async {
        if let Err(error) = &accepted {
            tracing::warn!("cannot accept a connection: {error}");
            tokio::time::sleep(AFTER_ERROR).await;
        }
        accepted.ok()
    });
    let handshakes = streams.map(move |stream| {
        // Only a handshake shows the certificate, so that is soon enough to renew it.
        if !(certificate.issued_ms..certificate.renewal_due_ms()).contains(&now_ms()) {
            match issue() {
                Ok(renewed) => (tls, certificate) = renewed,
                Err(error) => {
                    tracing::error!("cannot renew the coordinator's certificate: {error}")
                }
            }
        }
        tokio::spawn(shake_hands(tls.clone(), stream))
    });
    let ended = handshakes.buffer_unordered(usize::MAX);
    Ok(ended.filter_map(|stream| future::ready(stream.ok().flatten())))
}

async fn shake_hands(tls: TlsAcceptor, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
    let stream = tokio::time::timeout(HANDSHAKE_LIMIT, tls.accept(stream)).await.ok()?;
    stream.inspect_err(|error| tracing::debug!("no handshake: {error}")).ok()
}

fn admit(hub: Arc<Hub>, all: &Peers, stream: TlsStream<TcpStream>) -> Option<Connection> {
    let certificate = Certificate::from_der(stream.get_ref().1.peer_certificates()?.first()?)?;
    let peer = Arc::new(Peer { hub, certificate, cut: CancellationToken::new(), all: all.clone() });
    let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
    all.retain(|peer| peer.strong_count() > 0);
    all.push(Arc::downgrade(&peer));
    Some(Connection { stream, cut: Box::pin(peer.cut.clone().cancelled_owned()), peer })
}

pub struct Connection {
    stream: TlsStream<TcpStream>,
    peer: Arc<Peer>,
    cut: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Connection {
    /// Also has the task woken by a cut.
    fn unless_cut(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut TlsStream<TcpStream>>> {
        if self.peer.cut.is_cancelled() || self.cut.as_mut().poll(cx).is_ready() {
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "revoked"));
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().unless_cut(cx)?.poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().unless_cut(cx)?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().unless_cut(cx)?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().unless_cut(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().unless_cut(cx)?.poll_shutdown(cx)
    }
}
