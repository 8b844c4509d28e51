//! Exchanges that have started, and wait for the stream that will observe them.
//!
//! An Envoy filter that does not block a request cannot modify it. So two filters are used: the first sends
//! only the request's headers and gets `traceparent` set, and the second observes the whole request.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::Untraced;
use super::messages::Headers;
use crate::source::http::Exchange;
use crate::support::sync::Mutex;

pub(super) const PATIENCE: Duration = Duration::from_secs(5);
const MAX_PARKED: usize = 4096;

/// Exchanges started by the first filter, keyed by method, path, request id and `traceparent`. The
/// observing stream claims its exchange, and unclaimed exchanges are discarded.
#[derive(Default)]
pub(super) struct Parked {
    hasher: RandomState,
    exchanges: Mutex<HashMap<u64, (Instant, Box<Exchange>)>>,
}

impl Parked {
    /// Stores `exchange` until it is claimed. `headers` are the request headers that started it.
    pub(super) fn park(&self, headers: &Headers, exchange: Exchange) -> Result<(), Untraced> {
        let traceparent = exchange.headers().get("traceparent");
        let key = self.key(headers, traceparent.map(|value| value.as_bytes()));
        let mut exchanges = self.exchanges.lock();
        if exchanges.len() >= MAX_PARKED {
            drop(exchanges);
            discard(exchange);
            return Err(Untraced::Full);
        }
        // Only requests that pass their context on unchanged can have the same key.
        let twin = exchanges.insert(key, (Instant::now(), exchange.into()));
        drop(exchanges);
        if let Some((_, twin)) = twin {
            discard(*twin);
        }
        Ok(())
    }

    pub(super) fn claim(&self, headers: &Headers) -> Option<Exchange> {
        let key = self.key(headers, headers.get("traceparent"));
        Some(*self.exchanges.lock().remove(&key)?.1)
    }

    /// Discards the exchanges parked for at least `older_than`, and returns how many were being recorded.
    /// They are not exported, because if our reply was late the observing stream has already made its own
    /// span.
    pub(super) fn discard(&self, older_than: Duration) -> usize {
        let is_old = |_: &u64, (since, _): &mut (Instant, _)| since.elapsed() >= older_than;
        let old: Vec<_> = self.exchanges.lock().extract_if(is_old).collect();
        let were_recorded = old.into_iter().map(|(_, (_, exchange))| discard(*exchange));
        were_recorded.filter(|&was_recorded| was_recorded).count()
    }

    fn key(&self, headers: &Headers, traceparent: Option<&[u8]>) -> u64 {
        let request = [":method", ":path", "x-request-id"].map(|name| headers.get(name));
        self.hasher.hash_one((request, traceparent))
    }
}

/// Discards the exchange's trace. Returns whether it was being recorded.
fn discard(mut exchange: Exchange) -> bool {
    let span = exchange.start();
    span.discard_trace();
    span.is_recording()
}
