//! A client's connection, as the rest of the server sees it: whether it reads, and a way to close it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::CancellationToken;

/// In the extensions of each request.
#[derive(Debug, Default)]
pub struct Peer {
    blocked_since: Mutex<Option<Instant>>,
    /// Cancelling it closes the connection.
    pub closed: CancellationToken,
}

impl Peer {
    /// For how long the socket has taken nothing of what waits for it.
    pub fn stalled_for(&self) -> Duration {
        let since = *self.blocked_since.lock().unwrap_or_else(PoisonError::into_inner);
        since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn note<T>(&self, write: Poll<T>) -> Poll<T> {
        let mut since = self.blocked_since.lock().unwrap_or_else(PoisonError::into_inner);
        *since = write.is_pending().then(|| since.unwrap_or_else(Instant::now));
        write
    }
}

/// A socket that tells its [`Peer`] how the writes fare.
pub struct Observed<S> {
    pub socket: S,
    pub peer: Arc<Peer>,
}

impl<S: AsyncRead + Unpin> AsyncRead for Observed<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Observed<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.socket).poll_write(cx, bytes);
        self.peer.note(write)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.socket).poll_write_vectored(cx, parts);
        self.peer.note(write)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
