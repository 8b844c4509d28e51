//! Replays into the gatherer the spans that earlier runs accepted but did not deliver.

use std::sync::Arc;
use std::time::Duration;

use super::gatherer::{Closed, Gatherer};
use super::journal::{Delivered, Leftover, ReplayPlan, Replayed, StoredRequest};
use crate::codec::otlp::{self, DecodeError, Received};
use crate::pipeline::gather::SPAN_OVERHEAD;
use crate::state::Log;
use crate::support::thread;
use crate::{Error, Host};

/// How often to look for abandoned logs. The process that this one replaces may exit after this one starts.
const ADOPTION_PERIOD: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

struct Replay {
    host: Host,
    gatherer: Arc<Gatherer>,
    log: Log,
}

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
            let leftovers = Leftover::all(&mut self.log);
            if !leftovers.is_empty() {
                let mut spans = 0;
                for plan in self.gatherer.begin_replay(leftovers)? {
                    spans += self.replay(&plan)?;
                }
                self.gatherer.end_replay();
                log::info!(
                    "{spans} spans that an earlier run had accepted are taken up from the journal"
                );
            }
            self.gatherer.note_caught_up();
            self.pause(ADOPTION_PERIOD)?;
        }
    }

    /// Returns how many spans were still to be delivered.
    fn replay(&self, plan: &ReplayPlan) -> Result<usize, Closed> {
        let mut delivered = Delivered::default();
        for mark in &plan.marks {
            self.log.read(mark, |payload| delivered.add(&payload));
        }
        let mut spans = 0;
        for (position, record) in &plan.requests {
            let mut from = Replayed {
                run: plan.run,
                position: *position,
                end: 0,
            };
            let mut received = self.nothing();
            if let Some(request) = self.log.read(record, StoredRequest::new) {
                from.end = request.first_arrival + record.count();
                received = self.decode(&request)?;
                received
                    .spans
                    .retain(|span| !delivered.has(span.id, &request));
            }
            spans += received.spans.len();
            self.gatherer.add_replayed(received, from)?;
        }
        Ok(spans)
    }

    /// Decodes a stored request, and waits for memory if the budget is exhausted.
    fn decode(&self, request: &StoredRequest) -> Result<Received, Closed> {
        loop {
            match otlp::read_protobuf(request.protobuf(), self.nothing()) {
                Ok(received) => return Ok(received),
                Err(DecodeError::Full) => self.gatherer.note_pressure(),
                Err(DecodeError::TooLarge | DecodeError::Malformed(_)) => {
                    self.log
                        .note_damage(1, &"it is malformed, or too large for `collect.max_size`");
                    return Ok(self.nothing());
                }
            }
            self.pause(RETRY_PAUSE)?;
        }
    }

    fn nothing(&self) -> Received {
        Received::new(&self.host.collect_counters().budget, SPAN_OVERHEAD)
    }

    fn pause(&self, time: Duration) -> Result<(), Closed> {
        if self.gatherer.wait_for_close(time) {
            Err(Closed)
        } else {
            Ok(())
        }
    }
}
