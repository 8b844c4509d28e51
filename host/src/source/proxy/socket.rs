//! A TCP connection that can prove, once it is closed, which bytes the upstream never got.
//!
//! A FIN acknowledges everything that its sender had received. So if the upstream closed a pooled
//! connection while a request was on its way, none of that request is acknowledged. A reset proves
//! nothing, since a server can also send one after it has read a request.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::SetOnce;

/// How long to wait for a failed connection's socket to be dropped. That happens promptly, but on another
/// task.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Socket {
    stream: TcpStream,
    traffic: Arc<Traffic>,
    /// The kernel reports a reset once, and afterwards behaves as it does after a FIN.
    was_reset: bool,
    /// A write failed with `EPIPE`. Unless a reset came first, that means the upstream sent a FIN.
    was_closed: bool,
}

#[derive(Default)]
pub(super) struct Traffic {
    written: AtomicU64,
    /// Set when the socket closes: how many bytes the upstream had received, or `None` unless it closed with
    /// a FIN.
    received: SetOnce<Option<u64>>,
}

impl Traffic {
    /// The number of bytes written so far. Any later request starts at or after this offset.
    pub(super) fn position(&self) -> u64 {
        self.written.load(Relaxed)
    }

    /// Whether the upstream closed the connection before it got anything after `position`.
    pub(super) async fn closed_before(&self, position: u64) -> bool {
        let received = tokio::time::timeout(CLOSE_TIMEOUT, self.received.wait()).await;
        matches!(received, Ok(&Some(received)) if received <= position)
    }
}

impl Socket {
    pub(super) fn new(stream: TcpStream) -> (Self, Arc<Traffic>) {
        let traffic = Arc::<Traffic>::default();
        let socket = Self {
            stream,
            traffic: traffic.clone(),
            was_reset: false,
            was_closed: false,
        };
        (socket, traffic)
    }

    fn noting<T>(&mut self, polled: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        match &polled {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.was_closed = true
            }
            Poll::Ready(Err(_)) => self.was_reset = true,
            _ => {}
        }
        polled
    }

    fn counting(&mut self, polled: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if let Poll::Ready(Ok(bytes)) = polled {
            self.traffic.written.fetch_add(bytes as u64, Relaxed);
        }
        self.noting(polled)
    }

    fn received_before_fin(&self) -> Option<u64> {
        let is_at_end = || {
            let peeked = SockRef::from(&self.stream).peek(&mut [MaybeUninit::uninit()]);
            matches!(peeked, Ok(0))
        };
        if self.was_reset || !(self.was_closed || is_at_end()) {
            return None;
        }
        (self.traffic.position()).checked_sub(unacknowledged(&self.stream)?)
    }

    fn conclude(&self) {
        if !self.traffic.received.initialized() {
            let _ = self.traffic.received.set(self.received_before_fin());
        }
    }
}

#[allow(unsafe_code, reason = "no safe wrapper has this request")]
fn unacknowledged(stream: &TcpStream) -> Option<u64> {
    use std::os::fd::AsRawFd;

    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open, and on a TCP socket this request writes one `int`.
    let result = unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    u64::try_from(bytes).ok().filter(|_| result == 0)
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.conclude();
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let polled = Pin::new(&mut self.stream).poll_read(cx, into);
        self.noting(polled)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.counting(polled)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.stream).poll_write_vectored(cx, pieces);
        self.counting(polled)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // Measure first, because our own FIN would count as an unacknowledged byte.
        self.conclude();
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// Returns `closed_before` for an upstream that closes, with a FIN or a reset, before or after reading a
    /// request.
    async fn is_proved_unreceived(reads: bool, resets: bool) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let ours = TcpStream::connect(listener.local_addr().unwrap());
        let (mut socket, traffic) = Socket::new(ours.await.unwrap());
        let mut upstream = Some(listener.accept().await.unwrap().0);
        socket.write_all(b"first").await.unwrap();
        let own = upstream.as_mut().unwrap();
        own.read_exact(&mut [0; 5]).await.unwrap();
        SockRef::from(&*own)
            .set_linger(resets.then_some(Duration::ZERO))
            .unwrap();

        let position = traffic.position();
        upstream.take_if(|_| !reads);
        drop(socket.write_all(b"again").await);
        if let Some(mut upstream) = upstream {
            upstream.read_exact(&mut [0; 5]).await.unwrap();
        }
        drop(socket.read_u8().await);
        drop(socket);
        traffic.closed_before(position).await
    }

    #[tokio::test]
    async fn only_a_fin_that_acknowledges_none_of_a_request_is_proof() {
        assert!(is_proved_unreceived(false, false).await);
        for (reads, resets) in [(true, false), (true, true), (false, true)] {
            assert!(!is_proved_unreceived(reads, resets).await);
        }
    }
}
