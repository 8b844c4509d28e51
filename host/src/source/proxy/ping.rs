//! Uses PING frames to detect a dead HTTP/2 peer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use h2::{Ping, PingPong};
use tokio::time::{Instant, sleep_until, timeout};

use super::BoxError;
use crate::support::keep_alive::KeepAlive;
use crate::support::sync::Mutex;

/// A gRPC server closes the connection, with all its streams, if pings arrive less than five minutes apart
/// while it is sending nothing. The first ping after it has sent something is always allowed.
const GRPC_INTERVAL: Duration = Duration::from_secs(310);

pub(super) struct Liveness {
    /// When the upstream last sent headers or data.
    heard: Mutex<Instant>,
    carries_grpc: AtomicBool,
    is_dead: AtomicBool,
}

impl Liveness {
    pub(super) fn new() -> Self {
        Self {
            heard: Mutex::new(Instant::now()),
            carries_grpc: AtomicBool::new(false),
            is_dead: AtomicBool::new(false),
        }
    }

    pub(super) fn heard(&self) {
        *self.heard.lock() = Instant::now();
    }

    pub(super) fn ping_sparingly(&self) {
        self.carries_grpc.store(true, Relaxed);
    }

    /// Returns when a ping times out. Never returns if keep-alive is off.
    pub(super) async fn until_dead(&self, pings: Option<(PingPong, KeepAlive)>) {
        if let Some((mut pings, keep_alive)) = pings {
            let mut pinged = None;
            loop {
                let (due, now) = (self.next_ping(pinged, keep_alive.interval), Instant::now());
                if due > now {
                    // Wake at least once per interval: data from a gRPC server can bring the next ping
                    // forward.
                    sleep_until(due.min(now + keep_alive.interval)).await;
                    continue;
                }
                match timeout(keep_alive.timeout, pings.ping(Ping::opaque())).await {
                    Ok(Ok(_)) => pinged = Some(Instant::now()),
                    // The connection is ending by itself.
                    Ok(Err(_)) => break,
                    Err(_) => return self.is_dead.store(true, Relaxed),
                }
            }
        }
        std::future::pending().await
    }

    fn next_ping(&self, pinged: Option<Instant>, interval: Duration) -> Instant {
        let heard = *self.heard.lock();
        match pinged.filter(|&pinged| pinged > heard) {
            Some(pinged) if self.carries_grpc.load(Relaxed) => pinged + interval.max(GRPC_INTERVAL),
            Some(pinged) => pinged + interval,
            None => heard + interval,
        }
    }

    /// Replaces `error` with the real cause if a ping timed out. We drop the connection then, and its streams
    /// see only a broken pipe.
    pub(super) fn explain(&self, error: h2::Error) -> BoxError {
        match self.is_dead.load(Relaxed) {
            true => "it did not respond to a keep-alive ping".into(),
            false => error.into(),
        }
    }
}
