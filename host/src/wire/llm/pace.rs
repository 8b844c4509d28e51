//! When the output of a stream came, so that one which froze differs from one which trickled.

use crate::{SpanHandle, Timestamp};

/// The times of a stream's chunks: its events with output, and not only a role, usage or a keep-alive.
pub(super) struct Pace {
    first: Timestamp,
    last: Timestamp,
    chunks: u64,
    /// The two chunks that lie furthest apart.
    longest_gap: (Timestamp, Timestamp),
}

impl Pace {
    /// Notes a chunk that has just come.
    pub(super) fn note(pace: &mut Option<Self>) {
        let now = Timestamp::now();
        let pace = pace.get_or_insert(Self {
            first: now,
            last: now,
            chunks: 0,
            longest_gap: (now, now),
        });
        if now.ticks_since(pace.last) > pace.longest_gap.1.ticks_since(pace.longest_gap.0) {
            pace.longest_gap = (pace.last, now);
        }
        pace.last = now;
        pace.chunks += 1;
    }

    /// `tokens` is the number in each choice, if the stream came to its end and said so.
    pub(super) fn record(
        &self,
        span: &SpanHandle,
        started: Timestamp,
        finished: bool,
        tokens: Option<u64>,
    ) {
        span.llm_timing().first_chunk(self.first.since(started));
        let count = if finished {
            "llm.response.chunks"
        } else {
            "llm.partial.chunks"
        };
        span.set_fact(count, self.chunks as i64);
        if self.chunks > 1 {
            let (from, to) = self.longest_gap;
            span.set_fact("llm.time.longest_gap", to.since(from).as_secs_f64());
            span.set_fact(
                "llm.time.longest_gap_start",
                from.since(started).as_secs_f64(),
            );
            if let Some(tokens @ 2..) = tokens {
                let seconds = self.last.since(self.first).as_secs_f64();
                span.set_fact("llm.time.per_output_token", seconds / (tokens - 1) as f64);
            }
        }
    }
}
