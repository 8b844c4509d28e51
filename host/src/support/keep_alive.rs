//! Detects a peer that has disappeared without closing its connection.

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

const TCP_PROBES: u32 = 3;
/// The range of keep-alive times that Linux accepts, in whole seconds.
const TCP_SECONDS: (u64, u64) = (1, 32_767);

#[derive(Clone, Copy)]
pub(crate) struct KeepAlive {
    /// The idle time after which the peer is probed.
    pub(crate) interval: Duration,
    /// How long the peer has to respond.
    pub(crate) timeout: Duration,
}

impl KeepAlive {
    /// Returns `None` if `interval` is zero, which disables keep-alive.
    pub(crate) fn new(interval: Duration, timeout: Duration) -> Option<Self> {
        (!interval.is_zero()).then_some(Self { interval, timeout })
    }

    /// Enables TCP keep-alive probes. `TCP_USER_TIMEOUT` is left unset, because it would also close a
    /// connection whose peer is alive but not reading.
    pub(crate) fn probe(self, stream: &TcpStream) {
        let seconds = |time: Duration| {
            Duration::from_secs(time.as_secs().clamp(TCP_SECONDS.0, TCP_SECONDS.1))
        };
        let probes = TcpKeepalive::new()
            .with_time(seconds(self.interval))
            .with_interval(seconds(self.timeout / TCP_PROBES))
            .with_retries(TCP_PROBES);
        // This fails only if the peer has already disconnected.
        let _ = SockRef::from(stream).set_tcp_keepalive(&probes);
    }
}
