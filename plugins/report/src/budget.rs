//! Keeps the file under 30 MB, even though it is append-only.
//!
//! Traces that failed or produced a NaN may use any remaining space. The spans of other traces have their own
//! limits, and must leave a reserve for the rows of 100,000 requests. Spans that do not fit are held in
//! memory, and the most important are written at the end, when the reserve is no longer needed.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use crate::importance::Importance;

const MB: usize = 1_000_000;
const MAX_BYTES: usize = 29_800_000;
const PROMISED_ROWS: usize = 100_000;
/// The first requests are written in full, whatever their importance, while the file is under `EARLY_BYTES`.
const EARLY_ROWS: usize = 500;
const EARLY_BYTES: usize = 9 * MB;
/// The most bytes reserved for one row.
const ROW_BYTES: usize = 210;
/// Past this size only a sample of the rows is written, unless the file has fewer than `PROMISED_ROWS`.
const SAMPLE_FROM_BYTES: usize = 25 * MB;
const SAMPLE_ANYWAY_FROM_BYTES: usize = 28 * MB;
const FIRST_STRIDE: u64 = 16;
/// The sampling stride doubles each time the sampled rows have used this many bytes.
const BYTES_OF_STRIDE: usize = 150_000;
/// The held spans must fit in the output limit of the final call.
const MAX_HELD_BYTES: usize = 6 * MB;
/// The overhead of a spans record, excluding the spans.
const RECORD_BYTES: usize = 20;

pub(crate) struct Budget {
    /// False for the page of recent traces, which the host's ring buffer bounds, so it needs no reserve.
    is_file: bool,
    bytes: usize,
    rows: usize,
    row_bytes: usize,
    /// The bytes of spans written, indexed by their trace's importance.
    span_bytes: [usize; 5],
    /// The bytes of rows written since sampling began, or `None` before that.
    sampled_bytes: Option<usize>,
    random: fastrand::Rng,
    /// Spans waiting to be written, keyed by importance, duration in nanoseconds and trace number.
    held: BTreeMap<(Importance, u64, u64), Box<RawValue>>,
    held_bytes: usize,
}

/// The spans of the trace with this number.
pub(crate) struct Held {
    pub(crate) trace: u64,
    pub(crate) spans: Box<RawValue>,
}

/// A trace's importance, and its duration in seconds.
type Priority = (Importance, f64);

impl Budget {
    pub(crate) fn new(page_bytes: usize, is_file: bool) -> Self {
        Self {
            is_file,
            bytes: page_bytes,
            rows: 0,
            row_bytes: 0,
            span_bytes: [0; 5],
            sampled_bytes: None,
            random: fastrand::Rng::with_seed(0),
            held: BTreeMap::new(),
            held_bytes: 0,
        }
    }

    pub(crate) fn spend(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    pub(crate) fn note_rows(&mut self, rows: usize, bytes: usize) {
        self.rows += rows;
        self.row_bytes += bytes;
        if let Some(sampled) = &mut self.sampled_bytes {
            *sampled += bytes;
        }
    }

    pub(crate) fn has_room_for_findings(&self) -> bool {
        self.bytes < MAX_BYTES - MB / 2
    }

    /// Samples the next trace. Returns how many traces it represents, or `None` to leave it out.
    pub(crate) fn draw_stride(&mut self) -> Option<u64> {
        let limit = if self.rows < PROMISED_ROWS {
            SAMPLE_ANYWAY_FROM_BYTES
        } else {
            SAMPLE_FROM_BYTES
        };
        if self.sampled_bytes.is_none() && self.bytes < limit {
            return Some(1);
        }
        let doublings = *self.sampled_bytes.get_or_insert(0) / BYTES_OF_STRIDE;
        let stride = FIRST_STRIDE << doublings.min(32);
        (self.has_room_for_findings() && self.random.u64(..stride) == 0).then_some(stride)
    }

    /// Whether it is worth encoding a trace's spans, to see if they fit.
    pub(crate) fn may_write_spans(&self, importance: Importance) -> bool {
        self.room_for_spans(importance) > 1000
    }

    pub(crate) fn take_spans(&mut self, importance: Importance, bytes: usize) -> bool {
        let fits = bytes <= self.room_for_spans(importance);
        self.span_bytes[importance as usize] += if fits { bytes } else { 0 };
        fits
    }

    fn room_for_spans(&self, importance: Importance) -> usize {
        if !self.is_file {
            return SAMPLE_FROM_BYTES.saturating_sub(self.bytes);
        }
        let below = |limit: usize| limit.saturating_sub(self.bytes);
        let room = match importance {
            Importance::Nan | Importance::Slowest => below(28 * MB),
            Importance::Failed => below(27 * MB),
            // While latency rises, every request is among the slowest so far.
            Importance::Slow | Importance::Ordinary => {
                let usual_row = self.row_bytes.checked_div(self.rows).unwrap_or(0);
                let reserved = PROMISED_ROWS.saturating_sub(self.rows) * usual_row.min(ROW_BYTES);
                let own = (2 * MB).saturating_sub(self.span_bytes[importance as usize]);
                own.min(below(26 * MB).saturating_sub(reserved))
            }
        };
        // A run with large traces seldom has many of them, so be generous to the first ones.
        room.max(if self.rows < EARLY_ROWS {
            below(EARLY_BYTES)
        } else {
            0
        })
    }

    pub(crate) fn would_hold(&self, priority: Priority) -> bool {
        let least = self.held.keys().next();
        let has_room = self.held_bytes < MAX_HELD_BYTES - MB / 10;
        self.has_room_for_findings()
            && (has_room || least.is_none_or(|&least| least < held_key(priority, 0)))
    }

    pub(crate) fn hold(&mut self, priority: Priority, Held { trace, spans }: Held) {
        self.held_bytes += size(&spans);
        self.held.insert(held_key(priority, trace), spans);
        while self.held_bytes > MAX_HELD_BYTES
            && let Some((_, dropped)) = self.held.pop_first()
        {
            self.held_bytes -= size(&dropped);
        }
    }

    /// The held spans that fit in the remaining space, most important first.
    pub(crate) fn into_held(self) -> impl Iterator<Item = Held> {
        let mut room = MAX_BYTES.saturating_sub(self.bytes);
        self.held
            .into_iter()
            .rev()
            .filter_map(move |((.., trace), spans)| {
                room = room.checked_sub(size(&spans))?;
                Some(Held { trace, spans })
            })
    }
}

fn held_key((importance, seconds): Priority, trace: u64) -> (Importance, u64, u64) {
    (importance, (seconds * 1e9) as u64, trace)
}

fn size(spans: &RawValue) -> usize {
    spans.get().len() + RECORD_BYTES
}
