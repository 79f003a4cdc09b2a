//! A connection that carries nothing once the lease is gone. Every answer and assignment passes
//! through one, so a leader that wakes up deposed says nothing, whichever of its tasks runs first.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

use crate::store::Lease;

pub struct Leased<T> {
    pub connection: T,
    pub lease: Lease,
}

impl<T: Unpin> Leased<T> {
    fn checked(self: Pin<&mut Self>) -> io::Result<Pin<&mut T>> {
        if self.lease.holds() {
            Ok(Pin::new(&mut self.get_mut().connection))
        } else {
            Err(io::Error::other("this coordinator no longer leads"))
        }
    }
}

impl<T: Connected> Connected for Leased<T> {
    type ConnectInfo = T::ConnectInfo;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.connection.connect_info()
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Leased<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.checked()?.poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Leased<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.checked()?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.checked()?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.connection.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.checked()?.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.checked()?.poll_shutdown(context)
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
        let mut leased = Leased { connection, lease: lease.clone() };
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
