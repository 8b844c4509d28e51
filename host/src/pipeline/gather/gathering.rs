//! Decides when a trace whose spans arrive one by one is complete.
//!
//! Other processes send only finished spans, so completeness is a guess: the trace has a top span and has
//! gone quiet. For spans of this process, starts are counted too, so completeness is exact.

use std::time::{Duration, Instant};

use indexmap::IndexSet;

use super::parent::Parents;
use super::parts::Parts;
use super::pending::{Item, Pending};
use crate::config;
use crate::model::{SamplingDecision, SpanId, SpanKind, SpanRef, Trace, TraceId};
use crate::output::Capacity;

/// The ids of released traces are remembered, to recognise late spans. These constants cap their number,
/// and allow one id per this many bytes of `max_size`.
const MAX_REMEMBERED: usize = 1 << 17;
const BYTES_PER_REMEMBERED: usize = 1 << 10;
/// The memory overhead of a trace, excluding its spans.
const TRACE_BYTES: usize = Pending::<TraceId, OpenTrace>::ITEM_BYTES;
/// The most that [`Gathering::add`] counts for a span besides its footprint.
pub(crate) const SPAN_OVERHEAD: usize = TRACE_BYTES;
/// The unused `Vec` capacity charged to each span after a trace's first.
const SPARE_BYTES: usize = size_of::<Trace>() / 2;
const _: () = assert!(SPARE_BYTES <= SPAN_OVERHEAD);
/// A trace is released at this size, complete or not.
const MAX_TRACE_BYTES: usize = 8 << 20;

/// A trace that does not fit in the queues blocks younger traces for this long, so that the queues can
/// drain. Other traffic may keep the queues from ever draining, so after that younger traces may overtake
/// it.
const MAX_HOLD_UP: Duration = Duration::from_secs(5);
const MAX_OVERTAKEN: usize = 16;

/// The reason for a forced release that is not a shutdown. A flush keeps traces that have no finished span.
pub(crate) const FLUSH: &str = "flush";

/// Buffers spans by trace id. A trace is released when it is complete, or as partial when it reaches
/// `collect.max_wait`, grows too large, or must be evicted to free memory.
pub(crate) struct Gathering {
    settings: config::Collect,
    open: Pending<TraceId, OpenTrace>,
    /// Traces that may be due regardless of age. Listing them here avoids scanning all young traces.
    urgent: IndexSet<TraceId>,
    released: IndexSet<TraceId>,
    parents: Parents,
    /// Set when memory is short, so that old traces are evicted.
    under_pressure: bool,
    /// No trace waits longer than `wait`, complete or not.
    is_impatient: bool,
}

struct OpenTrace {
    parts: Parts,
    first_arrival: Instant,
    last_arrival: Instant,
    /// Whether a root, remote-parent or server span has arrived. Such spans end last in their process.
    has_top: bool,
    awaited_parents: Vec<SpanId>,
    /// How many parts have started and not ended. `None` if this trace's starts are not observed.
    running: Option<u32>,
}

/// There was no room for some spans.
pub(crate) struct Full;

impl Gathering {
    pub(crate) fn new(settings: config::Collect) -> Self {
        Self {
            settings,
            open: Pending::default(),
            urgent: IndexSet::new(),
            released: IndexSet::new(),
            parents: Parents::default(),
            under_pressure: false,
            is_impatient: false,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(crate) fn is_under_pressure(&self) -> bool {
        self.under_pressure
    }

    #[cfg(feature = "collect")]
    pub(crate) fn set_impatient(&mut self, is_impatient: bool) {
        self.is_impatient = is_impatient;
    }

    fn max_wait(&self) -> Duration {
        let config::Collect { wait, max_wait, .. } = self.settings;
        if self.is_impatient {
            wait.0.min(max_wait.0)
        } else {
            max_wait.0
        }
    }

    pub(crate) fn holds(&self, id: TraceId) -> bool {
        self.open.contains(id)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.open.bytes()
    }

    pub(crate) fn len(&self) -> usize {
        self.open.len()
    }

    /// The range of arrival numbers that may still be held. Earlier spans have all been released, and later
    /// numbers are not assigned yet.
    #[cfg(feature = "collect")]
    pub(crate) fn arrivals(&self) -> std::ops::Range<u64> {
        self.open.arrivals()
    }

    /// Records that spans were refused for lack of memory, so that old traces are evicted.
    pub(crate) fn note_pressure(&mut self) {
        self.under_pressure = true;
    }

    /// Adds spans from other processes, each wrapped in its own `Trace`. The caller must have reserved
    /// memory for each span's footprint plus [`SPAN_OVERHEAD`].
    pub(crate) fn add(&mut self, spans: Vec<Trace>) {
        let now = Instant::now();
        let is_top = |span: SpanRef<'_>| {
            span.parent_id.is_none() || span.remote_parent || span.kind == SpanKind::Server
        };
        for span in spans {
            let overhead = if self.holds(span.id) {
                SPARE_BYTES
            } else {
                TRACE_BYTES
            };
            let bytes = span.footprint() + overhead;
            let item = self.open.add(span.id, bytes, || OpenTrace::new(now));
            if item.bytes > MAX_TRACE_BYTES {
                self.urgent.insert(span.id);
            }
            let trace = &mut item.value;
            trace.last_arrival = now;
            for span in span.spans() {
                trace.has_top |= is_top(span);
                (self.parents).note(span, &trace.parts, &mut trace.awaited_parents);
            }
            trace.parts.push_imported(span);
        }
    }

    /// A part of the trace has started. The trace waits for its [`end`](Self::end).
    pub(crate) fn start(&mut self, id: TraceId) {
        let bytes = if self.holds(id) { 0 } else { TRACE_BYTES };
        // If there is no room, the start is not tracked and the part is treated as late when it ends.
        if self.check_room(bytes).is_ok() {
            let item = self.open.add(id, bytes, || OpenTrace::new(Instant::now()));
            *item.value.running.get_or_insert(0) += 1;
        }
    }

    /// Records the end of a part. `part` is `None` if it was lost. `recorded` means that it was recorded by
    /// this host and has monotonic times.
    pub(crate) fn end(
        &mut self,
        id: TraceId,
        part: Option<Trace>,
        sampling: SamplingDecision,
        recorded: bool,
    ) -> Result<(), Full> {
        let is_late = !self.holds(id);
        let bytes = part
            .as_ref()
            .map_or(0, |part| part.footprint() + SPARE_BYTES);
        let room = self.check_room(bytes);
        let part = part.filter(|_| room.is_ok());
        if is_late && part.is_none() {
            return room;
        }
        let bytes = if part.is_some() { bytes } else { 0 };
        let item = self.open.add(id, bytes, || OpenTrace::new(Instant::now()));
        let running = item.value.running.unwrap_or(0).saturating_sub(1);
        item.value.running = Some(running);
        if running == 0 || item.bytes > MAX_TRACE_BYTES {
            self.urgent.insert(id);
        }
        let parts = &mut item.value.parts;
        parts.partial = parts.partial.or(is_late.then_some("late"));
        match part {
            Some(part) if recorded => parts.push_recorded(part),
            Some(part) => parts.push_imported(part),
            None => parts.partial = Some("size"),
        }
        parts.sampling = Some(match parts.sampling.take() {
            Some(earlier) => earlier.merge(sampling),
            None => sampling,
        });
        room
    }

    fn check_room(&mut self, bytes: usize) -> Result<(), Full> {
        let max = self.settings.max_size.0;
        if self.bytes() + bytes > max {
            // Do not evict traces for a part that could never fit.
            self.under_pressure |= bytes <= max;
            return Err(Full);
        }
        Ok(())
    }

    /// Removes the due traces that fit in `room`, and returns them with their sizes and whether all due
    /// traces fitted. With a `forced` reason, every trace is due. `max_bytes` is the gathering's memory
    /// limit.
    pub(crate) fn take_due(
        &mut self,
        max_bytes: usize,
        forced: Option<&'static str>,
        mut room: Capacity,
    ) -> (Vec<(Parts, usize)>, bool) {
        let now = Instant::now();
        let mut bytes_left = self.bytes();
        let stays = self.under_pressure && (bytes_left > max_bytes / 2 || self.len() == 1);
        self.under_pressure = stays || bytes_left > max_bytes / 4 * 3;

        let least_age = self.settings.wait.0.min(self.settings.max_wait.0);
        let takes_any_age = forced.is_some() || self.under_pressure;
        let is_old = |item: &&Item<_, OpenTrace>| {
            takes_any_age || now - item.value.first_arrival >= least_age
        };
        let old = self.open.iter().take_while(is_old);
        let urgent = self.urgent.iter().filter_map(|&id| self.open.get(id));
        let mut due = Vec::new();
        let mut refused = 0;
        for item in old.chain(urgent.filter(|item| !is_old(item))) {
            let must_make_way =
                self.under_pressure && (bytes_left > max_bytes / 2 || due.is_empty());
            let Some(partial) = self.due(item, forced, must_make_way, now) else {
                continue;
            };
            if !room.admit(item.bytes) {
                refused += 1;
                let waited = (now - item.value.last_arrival).saturating_sub(self.settings.wait.0);
                if waited < MAX_HOLD_UP || refused > MAX_OVERTAKEN {
                    break;
                }
                continue;
            }
            bytes_left -= item.bytes;
            due.push((item.key, partial, item.bytes));
        }

        let is_all = refused == 0;
        let release = |(id, partial, bytes)| Some((self.release(id, partial)?, bytes));
        let released = due.into_iter().filter_map(release).collect();
        self.urgent.retain(|&id| !is_all && self.open.contains(id));
        self.forget_old();
        (released, is_all)
    }

    /// Returns `None` to keep the trace, `Some(None)` to release it as complete, and `Some(Some(reason))`
    /// to release it as partial.
    fn due(
        &self,
        item: &Item<TraceId, OpenTrace>,
        forced: Option<&'static str>,
        must_make_way: bool,
        now: Instant,
    ) -> Option<Option<&'static str>> {
        let trace = &item.value;
        let is_quiet = forced.is_some() || now - trace.last_arrival >= self.settings.wait.0;
        // Evicting a trace that has no finished part would free almost no memory.
        let makes_way = must_make_way && !trace.parts.is_empty();
        let patience = (self.parents.patience(self.settings.wait.0, now)).min(self.max_wait());
        let awaits_parent = !trace.awaited_parents.is_empty()
            && now - trace.first_arrival < patience
            && forced.is_none()
            && !makes_way;
        let seems_complete = trace.has_top && is_quiet && !awaits_parent;
        if (trace.running).map_or(seems_complete, |running| running == 0) {
            Some(None)
        } else if forced.is_some() {
            (forced != Some(FLUSH) || !trace.parts.is_empty()).then_some(forced)
        } else if now - trace.first_arrival >= self.max_wait() {
            Some(Some("age"))
        } else {
            (item.bytes > MAX_TRACE_BYTES || makes_way).then_some(Some("size"))
        }
    }

    fn release(&mut self, id: TraceId, partial: Option<&'static str>) -> Option<Parts> {
        let OpenTrace {
            mut parts,
            running,
            awaited_parents,
            ..
        } = self.open.remove(id)?;
        if !awaited_parents.is_empty() {
            self.parents.note_miss();
        }
        let is_late = running.is_none() && !self.released.insert(id);
        parts.partial = is_late.then_some("late").or(parts.partial).or(partial);
        Some(parts)
    }

    fn forget_old(&mut self) {
        let remembered = MAX_REMEMBERED.min(self.settings.max_size.0 / BYTES_PER_REMEMBERED + 1024);
        if self.released.len() > 2 * remembered {
            self.released.drain(..self.released.len() - remembered);
        }
    }
}

impl OpenTrace {
    fn new(now: Instant) -> Self {
        Self {
            parts: Parts::default(),
            first_arrival: now,
            last_arrival: now,
            has_top: false,
            awaited_parents: Vec::new(),
            running: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::config::Time;

    #[test]
    fn a_span_with_usage_waits_for_its_parent_while_parents_come() {
        let mut gathering = Gathering::new(config::Collect::default());
        let span = |trace_id, id, parent: Option<u64>| {
            let mut trace = Trace::default();
            trace.add_span(SpanId::nonzero(id), Default::default(), 0, &Arc::default());
            trace.id = TraceId::nonzero(trace_id);
            trace.span_mut(0).kind = SpanKind::Server;
            trace.span_mut(0).parent_id = parent.map(SpanId::nonzero);
            trace.attributes_mut(0).set("gen_ai.usage.input_tokens", 4);
            trace
        };
        let mut is_released = |span: Trace, seconds| {
            let id = span.id;
            gathering.add(vec![span]);
            let trace = &mut gathering.open.add(id, 0, || unreachable!()).value;
            trace.first_arrival = Instant::now() - Duration::from_secs(seconds);
            trace.last_arrival = trace.first_arrival;
            let (due, _) = gathering.take_due(usize::MAX, None, Capacity::UNLIMITED);
            assert!(due.iter().all(|(parts, _)| parts.partial.is_none()));
            !gathering.holds(id)
        };
        assert!(!is_released(span(1, 2, Some(1)), 20));
        assert!(!is_released(span(1, 4, Some(3)), 20));
        assert!(!is_released(span(1, 1, None), 20));
        assert!(is_released(span(1, 3, None), 20));
        assert!((2..34).all(|id| is_released(span(id, 2, Some(1)), 112)));
        assert!(is_released(span(34, 2, Some(1)), 20));
        assert!(!is_released(span(35, 2, Some(1)), 0));
        assert!(is_released(span(35, 1, None), 20));
        assert!(!is_released(span(36, 2, Some(1)), 20));
    }

    #[test]
    fn a_trace_that_never_finds_room_holds_back_the_others_only_for_a_while() {
        let wait = Time(Duration::ZERO);
        let mut gathering = Gathering::new(config::Collect {
            wait,
            ..Default::default()
        });
        for (id, bytes) in [(1, 100_000), (2, 1)] {
            let mut trace = Trace::default();
            let name = trace.store(&"n".repeat(bytes));
            trace.add_span(SpanId::nonzero(1), name, 0, &Arc::default());
            trace.id = TraceId::nonzero(id);
            gathering.add(vec![trace]);
        }
        let room = Capacity {
            bytes: 10_000,
            is_idle: false,
            ..Capacity::UNLIMITED
        };
        let mut released_after = |waited: Duration| {
            let large = gathering
                .open
                .add(TraceId::nonzero(1), 0, || unreachable!());
            large.value.last_arrival = Instant::now() - waited;
            let (due, is_all) = gathering.take_due(usize::MAX, None, room);
            (due.len(), is_all)
        };
        assert_eq!(released_after(Duration::ZERO), (0, false));
        assert_eq!(released_after(MAX_HOLD_UP), (1, false));
        assert!(gathering.holds(TraceId::nonzero(1)));
    }
}
