//! Finds a peer that has gone without closing its connection.

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

const TCP_PROBES: u32 = 3;
/// Linux takes whole seconds, and no more of them than this.
const TCP_SECONDS: (u64, u64) = (1, 32_767);

#[derive(Clone, Copy)]
pub(crate) struct KeepAlive {
    /// The silence after which the peer is probed.
    pub(crate) interval: Duration,
    /// How long it has to respond.
    pub(crate) timeout: Duration,
}

impl KeepAlive {
    /// An interval of zero turns it off.
    pub(crate) fn new(interval: Duration, timeout: Duration) -> Option<Self> {
        (!interval.is_zero()).then_some(Self { interval, timeout })
    }

    /// `TCP_USER_TIMEOUT` is left unset: it also ends a connection whose peer is only not reading.
    pub(crate) fn probe(self, stream: &TcpStream) {
        let seconds = |time: Duration| {
            Duration::from_secs(time.as_secs().clamp(TCP_SECONDS.0, TCP_SECONDS.1))
        };
        let probes = TcpKeepalive::new()
            .with_time(seconds(self.interval))
            .with_interval(seconds(self.timeout / TCP_PROBES))
            .with_retries(TCP_PROBES);
        // It fails only if the peer has gone already.
        let _ = SockRef::from(stream).set_tcp_keepalive(&probes);
    }
}
