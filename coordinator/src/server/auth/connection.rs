//! A connection that carries nothing once its peer is revoked or the leader's lease is gone. Every answer
//! and assignment passes through one, so a deposed leader sends nothing, whichever of its tasks runs first.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tonic::transport::server::Connected;

use crate::store::Lease;

pub struct Connection<S, P> {
    stream: S,
    lease: Lease,
    revoked: CancellationToken,
    on_revoked: Pin<Box<WaitForCancellationFutureOwned>>,
    /// What every request on it carries.
    peer: P,
}

impl<S: Unpin, P: Unpin> Connection<S, P> {
    pub fn new(stream: S, lease: Lease, revoked: CancellationToken, peer: P) -> Self {
        let on_revoked = Box::pin(revoked.clone().cancelled_owned());
        Self { stream, lease, revoked, on_revoked, peer }
    }

    /// Also has the task woken by a revocation.
    fn checked(self: Pin<&mut Self>, cx: &mut Context) -> io::Result<Pin<&mut S>> {
        let this = self.get_mut();
        if !this.lease.holds() {
            Err(io::Error::other("this coordinator no longer leads"))
        } else if this.revoked.is_cancelled() || this.on_revoked.as_mut().poll(cx).is_ready() {
            Err(io::Error::new(io::ErrorKind::ConnectionAborted, "revoked"))
        } else {
            Ok(Pin::new(&mut this.stream))
        }
    }
}

impl<S, P: Clone + Send + Sync + 'static> Connected for Connection<S, P> {
    type ConnectInfo = P;

    fn connect_info(&self) -> P {
        self.peer.clone()
    }
}

impl<S: AsyncRead + Unpin, P: Unpin> AsyncRead for Connection<S, P> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.checked(cx)?.poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin, P: Unpin> AsyncWrite for Connection<S, P> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.checked(cx)?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.checked(cx)?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.checked(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.checked(cx)?.poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn nothing_is_sent_once_the_lease_has_lapsed_though_nobody_has_noticed() {
        let ((connection, mut peer), lease) = (tokio::io::duplex(64), Lease::open());
        let mut leased = Connection::new(connection, lease.clone(), CancellationToken::new(), ());
        lease.renew(Instant::now(), Duration::from_secs(3600));
        leased.write_all(b"fresh").await.unwrap();
        lease.renew(Instant::now(), Duration::ZERO);
        leased.write_all(b"stale").await.unwrap_err();
        drop(leased);
        let mut heard = String::new();
        peer.read_to_string(&mut heard).await.unwrap();
        assert_eq!(heard, "fresh");
    }
}
