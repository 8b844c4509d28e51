//! Feeds the gatherer what earlier runs had accepted and not delivered.
//!
//! Each request is written to this run's journal and then marked in the old one, so a kill during a
//! replay loses nothing and repeats at most one request.

use std::sync::Arc;
use std::time::Duration;

use super::gatherer::{Gatherer, NotAccepted};
use super::journal::{Leftover, StoredRequest};
use crate::codec::otlp::{self, DecodeError, Received};
use crate::pipeline::gather::SPAN_OVERHEAD;
use crate::state::{Log, Record};
use crate::support::thread;
use crate::{Error, Host};

/// The process that this one replaces may end after this one has started.
const ADOPTION_PERIOD: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

struct Replay {
    host: Host,
    gatherer: Arc<Gatherer>,
    log: Log,
}

/// The collector is stopping, and the rest is left for the next start.
struct Closed;

pub(super) fn start(host: &Host, gatherer: Arc<Gatherer>, log: Log) -> Result<(), Error> {
    let host = host.clone();
    thread::spawn("replay", move || {
        drop(
            Replay {
                host,
                gatherer,
                log,
            }
            .run(),
        )
    })
    .map(drop)
}

impl Replay {
    fn run(mut self) -> Result<(), Closed> {
        loop {
            while let Some(leftover) = Leftover::adopt(&mut self.log) {
                let mut spans = 0;
                for record in &leftover.requests {
                    spans += self.feed(record, &leftover)?;
                    record.mark_finished();
                }
                self.gatherer.sync_journal();
                leftover.delete(&mut self.log);
                if spans > 0 {
                    log::info!(
                        "{spans} spans that an earlier run had accepted are taken up from the journal"
                    );
                }
            }
            self.pause(ADOPTION_PERIOD)?;
        }
    }

    /// Waits for room, and returns how many spans were still to be delivered.
    fn feed(&self, record: &Record, leftover: &Leftover) -> Result<usize, Closed> {
        let Some(request) = self.log.read(record, StoredRequest::new) else {
            return Ok(0);
        };
        let counters = self.host.collect_counters();
        loop {
            let received = Received::new(&counters.budget, SPAN_OVERHEAD);
            match otlp::read_protobuf(request.protobuf(), received) {
                Ok(mut received) => {
                    received
                        .spans
                        .retain(|span| !leftover.is_delivered(span.id, &request));
                    let spans = received.spans.len();
                    match self.gatherer.add(received, &counters.replayed_spans) {
                        Ok(()) => return Ok(spans),
                        Err(NotAccepted::Closed) => return Err(Closed),
                        Err(NotAccepted::Journal(_)) => {}
                    }
                }
                Err(DecodeError::Full) => self.gatherer.note_pressure(),
                Err(DecodeError::TooLarge | DecodeError::Malformed(_)) => {
                    self.log
                        .note_damage(1, &"it is malformed, or too large for `collect.max_size`");
                    return Ok(0);
                }
            }
            self.pause(RETRY_PAUSE)?;
        }
    }

    fn pause(&self, time: Duration) -> Result<(), Closed> {
        if self.gatherer.wait_for_close(time) {
            Err(Closed)
        } else {
            Ok(())
        }
    }
}
