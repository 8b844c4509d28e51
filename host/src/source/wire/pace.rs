//! The timing of a stream's output, which distinguishes a stall from a steadily slow stream.

use crate::codec::body::Event;
use crate::{SpanHandle, Timestamp};

/// The times of a stream's chunks: its events with output, and not only a role, usage or a keep-alive.
pub(super) struct Pace {
    first: Timestamp,
    last: Timestamp,
    chunks: u64,
    /// The times of the two consecutive chunks with the longest gap between them.
    longest_gap: (Timestamp, Timestamp),
}

impl Pace {
    /// Computes the pace of `chunks`, which must be in order. `None` if there are no chunks.
    pub(super) fn of<'a>(mut chunks: impl Iterator<Item = &'a Event>) -> Option<Self> {
        let Event { times, count, .. } = chunks.next()?;
        let mut pace = Self {
            first: times.first,
            last: times.last,
            chunks: (*count).into(),
            longest_gap: times.longest_gap,
        };
        let length = |&(from, to): &(Timestamp, Timestamp)| to.ticks_since(from);
        for Event { times, count, .. } in chunks {
            // With several choices, the previous run of events may end after this one starts.
            let overlaps = pace.last.ticks_since(times.first) > 0;
            let before = (
                if overlaps { times.previous } else { pace.last },
                times.first,
            );
            for gap in [before, times.longest_gap] {
                pace.longest_gap = std::cmp::max_by_key(gap, pace.longest_gap, length);
            }
            if times.last.ticks_since(pace.last) > 0 {
                pace.last = times.last;
            }
            pace.chunks += u64::from(*count);
        }
        Some(pace)
    }

    /// `tokens` is the number in each choice, if the stream came to its end and said so.
    pub(super) fn record(
        &self,
        span: &SpanHandle,
        started: Timestamp,
        is_finished: bool,
        tokens: Option<u64>,
    ) {
        span.llm_timing().first_chunk(self.first.since(started));
        let key = if is_finished {
            "llm.response.chunks"
        } else {
            "llm.partial.chunks"
        };
        span.set_fact(key, self.chunks);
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
