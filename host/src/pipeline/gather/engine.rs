//! Joins the parts that an engine's processes send into one trace for each request.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use indexmap::IndexSet;

use super::parts::Parts;
use super::pending::Pending;
use crate::config;
use crate::model::{INHERITED_FACT, OwnedValue, SPLIT, Trace, TraceId};
use crate::record::HeldSpan;

/// The minimum wait after a trace's latest part: another process may have started a part and not yet
/// reported it.
const QUIET: Duration = Duration::from_millis(400);
/// How long to wait for an open span whose parent has ended. Engines may never end such spans.
const STRAGGLER_WAIT: Duration = Duration::from_secs(2);
/// A process with open traces that is silent for this long is assumed dead. Its socket may never close,
/// because its children can inherit it.
const SILENCE: Duration = Duration::from_secs(5);
const MAX_TRACE_BYTES: usize = 8 << 20;
/// At least this many traces that were released while open are remembered.
const REMEMBERED: usize = 8192;
/// The memory used by one span id in a hash set that may be half empty.
const ID_BYTES: usize = 2 * size_of::<u64>();

/// Collects the parts of each trace from an engine's processes. Processes report the spans that they still
/// hold, and a trace waits for those spans until a time or size limit is reached.
pub(crate) struct EngineGathering {
    settings: config::Collect,
    traces: Pending<TraceId, Gathered>,
    /// Keyed by connection number.
    processes: HashMap<u64, Process>,
    continued: IndexSet<TraceId>,
}

struct Gathered {
    parts: Parts,
    span_ids: HashSet<u64>,
    last_arrival: Instant,
    /// The start time of the earliest part, whose process made the request's sampling decision.
    earliest: u64,
    is_of_count: bool,
}

struct Process {
    open: HashMap<u128, Vec<HeldSpan>>,
    heard: Instant,
    is_gone: bool,
}

/// What a trace is still waiting for. When several apply, the last variant wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Awaits {
    Nothing,
    Straggler,
    /// A span whose process has ended.
    Lost,
    Span,
}

pub(crate) struct Released {
    parts: Parts,
    awaited: Awaits,
    is_continued: bool,
    /// Owner attributes taken from the spans that have not arrived yet.
    owners: Vec<(String, OwnedValue)>,
    pub(crate) is_of_count: bool,
}

impl EngineGathering {
    pub(crate) fn new(settings: config::Collect) -> Self {
        Self {
            settings,
            traces: Pending::default(),
            processes: HashMap::new(),
            continued: IndexSet::new(),
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.traces.bytes() > self.settings.max_size.0
    }

    pub(crate) fn add(&mut self, part: Trace, is_of_count: bool, now: Instant) {
        let bytes = part.footprint() + ID_BYTES * part.spans().len();
        let new = || Gathered {
            parts: Parts::default(),
            span_ids: HashSet::new(),
            last_arrival: now,
            earliest: u64::MAX,
            is_of_count: false,
        };
        let trace = &mut self.traces.add(part.id, bytes, new).value;
        trace.last_arrival = now;
        trace.is_of_count |= is_of_count;
        trace
            .span_ids
            .extend(part.spans().map(|span| span.id.0.get()));
        let start = part.spans().map(|span| span.start).min().unwrap_or(0);
        // A root ends last, and may have the same start as its first child.
        if start <= trace.earliest {
            trace.earliest = start;
            trace.parts.sampling = Some(part.sampling.clone());
        }
        trace.parts.push_recorded(part);
    }

    /// Replaces the list of spans that `process` holds and has not sent yet.
    pub(crate) fn note_held(&mut self, process: u64, spans: Vec<HeldSpan>, now: Instant) {
        let mut open = HashMap::<_, Vec<_>>::new();
        for span in spans {
            open.entry(span.trace_id).or_default().push(span);
        }
        self.processes.insert(
            process,
            Process {
                open,
                heard: now,
                is_gone: false,
            },
        );
    }

    pub(crate) fn note_gone(&mut self, process: u64) {
        if let Some(process) = self.processes.get_mut(&process) {
            process.is_gone = true;
        }
    }

    /// Removes and returns the traces that are due. With `is_last`, every trace is due.
    pub(crate) fn take_due(&mut self, is_last: bool, now: Instant) -> Vec<Released> {
        let mut bytes_left = self.traces.bytes();
        let mut due = Vec::new();
        for item in self.traces.iter() {
            let quiet = now.saturating_duration_since(item.value.last_arrival);
            let is_forced = is_last
                || item.bytes > MAX_TRACE_BYTES
                || bytes_left > self.settings.max_size.0 / 4 * 3;
            if quiet < QUIET && !is_forced {
                continue;
            }
            let awaited = self.awaited(item.key, &item.value, now);
            let wait = match awaited {
                Awaits::Nothing | Awaits::Lost => QUIET,
                Awaits::Straggler => STRAGGLER_WAIT,
                Awaits::Span => self.settings.max_wait.0,
            };
            if quiet >= wait || is_forced {
                bytes_left -= item.bytes;
                // The trace is released before it went quiet, so more parts may still arrive.
                let is_early = quiet < QUIET && !is_last;
                due.push((item.key, if is_early { Awaits::Span } else { awaited }));
            }
        }
        (self.processes).retain(|_, process| {
            now.saturating_duration_since(process.heard) < SILENCE + self.settings.max_wait.0
        });
        if self.continued.len() > 2 * REMEMBERED {
            self.continued.drain(..REMEMBERED);
        }
        let release = |(id, awaited)| {
            let Gathered {
                parts, is_of_count, ..
            } = self.traces.remove(id)?;
            let is_continued = match awaited {
                Awaits::Span | Awaits::Straggler => !self.continued.insert(id),
                Awaits::Nothing | Awaits::Lost => self.continued.contains(&id),
            };
            let held = self
                .processes
                .values()
                .filter_map(|process| process.open.get(&id.0.get()));
            let owners = held
                .flatten()
                .flat_map(|span| span.owners.clone())
                .collect();
            Some(Released {
                parts,
                owners,
                awaited,
                is_continued,
                is_of_count,
            })
        };
        due.into_iter().filter_map(release).collect()
    }

    fn awaited(&self, id: TraceId, trace: &Gathered, now: Instant) -> Awaits {
        let of_process = |process: &Process| {
            let open = process.open.get(&id.0.get())?.iter();
            let is_gone = process.is_gone || now.saturating_duration_since(process.heard) > SILENCE;
            let of_span = |span: &HeldSpan| match trace.span_ids.contains(&span.parent_id) {
                _ if trace.span_ids.contains(&span.id) => Awaits::Nothing,
                _ if is_gone => Awaits::Lost,
                true => Awaits::Straggler,
                false => Awaits::Span,
            };
            open.map(of_span).max()
        };
        (self.processes.values().filter_map(of_process).max()).unwrap_or(Awaits::Nothing)
    }
}

impl Released {
    pub(crate) fn into_trace(self) -> Option<Trace> {
        let mut trace = self.parts.into_trace()?;
        if self.awaited == Awaits::Lost {
            trace.mark_partial("shutdown");
        } else if self.awaited == Awaits::Span || self.is_continued {
            trace.partial = trace.partial.or(Some(SPLIT));
        }
        for index in (0..trace.span_count()).filter(|_| self.awaited != Awaits::Nothing) {
            // Iterate in reverse, so that the last value set for a key wins.
            for (key, value) in self.owners.iter().rev() {
                let (span, key) = (trace.span(index), [INHERITED_FACT, key].concat());
                if span.parent.is_none() && span.facts().get(&key).is_none() {
                    trace.facts_mut(index).set(&key, value.as_value());
                }
            }
        }
        Some(trace)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::{SpanId, Text};

    fn part(id: u64, parent_id: u64) -> Trace {
        let mut trace = Trace::default();
        trace.add_span(SpanId::nonzero(id), Text::default(), id, &Arc::default());
        trace.span_mut(0).parent_id = SpanId::new(parent_id);
        trace
    }

    fn open(id: u64, parent_id: u64) -> Vec<HeldSpan> {
        vec![HeldSpan {
            trace_id: 1,
            id,
            parent_id,
            owners: Vec::new(),
        }]
    }

    /// The number of spans in each trace, and why it is partial.
    fn due(gathering: &mut EngineGathering, at: Instant) -> Vec<(u32, Option<&'static str>)> {
        let traces = gathering
            .take_due(false, at)
            .into_iter()
            .filter_map(Released::into_trace);
        traces
            .map(|trace| (trace.span_count(), trace.partial))
            .collect()
    }

    #[test]
    fn a_trace_waits_for_its_root_and_only_briefly_for_a_straggler() {
        let (mut gathering, start) = (
            EngineGathering::new(config::Collect::default()),
            Instant::now(),
        );
        let at = |seconds| start + Duration::from_secs(seconds);
        gathering.add(part(2, 1), false, at(0));
        gathering.note_held(0, open(1, 0), at(60));
        assert_eq!(due(&mut gathering, at(60)), []);
        gathering.add(part(1, 0), false, at(60));
        gathering.note_held(0, Vec::new(), at(60));
        gathering.note_held(1, open(3, 1), at(60));
        assert_eq!(due(&mut gathering, at(61)), []);
        assert_eq!(due(&mut gathering, at(62)), [(2, None)]);
        gathering.add(part(3, 1), false, at(63));
        assert_eq!(due(&mut gathering, at(64)), [(1, Some(SPLIT))]);
    }

    #[test]
    fn the_spans_of_a_process_that_is_gone_or_silent_are_released_as_partial() {
        for is_closed in [true, false] {
            let (mut gathering, start) = (
                EngineGathering::new(config::Collect::default()),
                Instant::now(),
            );
            gathering.add(part(2, 1), false, start);
            gathering.note_held(0, open(1, 0), start);
            if is_closed {
                gathering.note_gone(0);
            }
            let later = start + if is_closed { QUIET } else { SILENCE + QUIET };
            assert_eq!(due(&mut gathering, later), [(1, Some("shutdown"))]);
        }
    }
}
