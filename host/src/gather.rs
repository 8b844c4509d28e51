//! Holds the spans of each trace until it is complete, so that plugins see them together.
//!
//! Of spans from other processes only the ends are seen, so completeness is a guess: the trace has
//! a top span, and has gone quiet. In this process the starts are counted too, and it is known.

use std::time::Instant;

use indexmap::{IndexMap, IndexSet};

use crate::config;
use crate::model::{Span, SpanKind, Trace, TraceId};
use crate::otlp::import;
use crate::sampling::Ticket;

/// Traces that have gone on are remembered, to know a late span for one. This is how many, and
/// how much of `max_size` it takes to afford one.
const MAX_REMEMBERED: usize = 1 << 17;
const BYTES_PER_REMEMBERED: usize = 1 << 10;
/// What a trace takes besides its spans.
pub(crate) const TRACE_BYTES: usize = size_of::<(usize, usize, TraceId, Open)>();
/// A trace goes on at this weight, complete or not.
const MAX_TRACE_WEIGHT: usize = 8 << 20;

/// The reason for a cut after which the host goes on, so a trace with nothing to give can stay.
pub(crate) const FLUSH: &str = "flush";

pub(crate) struct Gathering {
    settings: config::Collect,
    /// Oldest first.
    open: IndexMap<TraceId, Open>,
    weight: usize,
    gone: IndexSet<TraceId>,
    /// Something was refused, so old traces should make way.
    pressed: bool,
}

struct Open {
    due: Due,
    weight: usize,
    first: Instant,
    last: Instant,
    /// A span that began the request in its process has come. Those end last.
    has_top: bool,
    /// The parts that have started and not ended, where starts are seen.
    running: Option<u32>,
}

/// What has been gathered of a trace.
#[derive(Default)]
pub(crate) struct Due {
    /// With Unix times.
    spans: Vec<Span>,
    /// With monotonic times, and what makes those Unix times.
    recorded: Vec<Span>,
    wall_offset: Option<i64>,
    partial: Option<&'static str>,
    ticket: Option<Ticket>,
}

/// There was no room for some spans.
pub(crate) struct Full;

impl Gathering {
    pub(crate) fn new(settings: config::Collect) -> Self {
        Self {
            settings,
            open: IndexMap::new(),
            weight: 0,
            gone: IndexSet::new(),
            pressed: false,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(crate) fn is_pressed(&self) -> bool {
        self.pressed
    }

    pub(crate) fn holds(&self, id: TraceId) -> bool {
        self.open.contains_key(&id)
    }

    pub(crate) fn weight(&self) -> usize {
        self.weight
    }

    pub(crate) fn len(&self) -> usize {
        self.open.len()
    }

    /// Something was refused for lack of room.
    pub(crate) fn press(&mut self) {
        self.pressed = true;
    }

    /// Takes spans from other processes, for which the caller has found room: their footprints,
    /// and [`TRACE_BYTES`] for each.
    pub(crate) fn add(&mut self, spans: Vec<(TraceId, Span)>) {
        let now = Instant::now();
        for (id, span) in spans {
            let open = self.open.entry(id).or_insert_with(|| Open::new(now));
            let mut weight = span.footprint();
            if open.due.spans.is_empty() {
                // Most traces have one span here, and a `Vec` would begin with room for four.
                open.due.spans.reserve_exact(1);
                weight += TRACE_BYTES;
            }
            self.weight += weight;
            open.weight += weight;
            open.last = now;
            open.has_top |=
                span.parent_id.is_none() || span.remote_parent || span.kind == SpanKind::Server;
            open.due.spans.push(span);
        }
    }

    /// A part of the trace has started. The trace waits for its [`end`](Self::end).
    pub(crate) fn start(&mut self, id: TraceId) {
        let weight = if self.holds(id) { 0 } else { size_of::<Open>() };
        // Without room, the part comes as a late one.
        if self.reserve(weight).is_ok() {
            let open = (self.open.entry(id)).or_insert_with(|| Open::new(Instant::now()));
            open.weight += weight;
            *open.running.get_or_insert(0) += 1;
        }
    }

    /// A part has ended, with these spans, or with none if they were lost. Its `ticket` is tentative
    /// if it was not chosen, and it has a `wall_offset` if its times are monotonic.
    pub(crate) fn end(
        &mut self,
        id: TraceId,
        spans: Vec<Span>,
        ticket: Ticket,
        wall_offset: Option<i64>,
    ) -> Result<(), Full> {
        let (late, weight) = (!self.holds(id), spans.iter().map(Span::weight).sum());
        let reserved = self.reserve(weight);
        let lost = reserved.is_err() || spans.is_empty();
        if late && lost {
            return reserved;
        }
        let open = (self.open.entry(id)).or_insert_with(|| Open::new(Instant::now()));
        open.running = Some(open.running.unwrap_or(0).saturating_sub(1));
        let due = &mut open.due;
        if lost {
            due.partial = Some("size");
        } else {
            open.weight += weight;
            due.partial = due.partial.or(late.then_some("late"));
            due.wall_offset = wall_offset.or(due.wall_offset);
            match wall_offset {
                Some(_) => due.recorded.extend(spans),
                None => due.spans.extend(spans),
            }
        }
        due.ticket = Some(match due.ticket.take() {
            Some(earlier) => earlier.merge(ticket),
            None => ticket,
        });
        reserved
    }

    fn reserve(&mut self, weight: usize) -> Result<(), Full> {
        let max = self.settings.max_size.0;
        if self.weight + weight > max {
            // Nothing makes way for what could never fit.
            self.pressed |= weight <= max;
            return Err(Full);
        }
        self.weight += weight;
        Ok(())
    }

    /// Takes the traces that should go on, as far as `admit`, which is given each one's weight,
    /// allows. With a reason to `cut`, that is all of them. `max` is the weight that there is room
    /// for here.
    pub(crate) fn take_due(
        &mut self,
        max: usize,
        cut: Option<&'static str>,
        mut admit: impl FnMut(usize) -> bool,
    ) -> Vec<(TraceId, Due)> {
        let (settings, now, mut due) = (&self.settings, Instant::now(), Vec::new());
        self.pressed = (self.pressed && (self.weight > max / 2 || self.open.len() == 1))
            || self.weight > max / 4 * 3;
        self.open.retain(|&id, trace| {
            let complete = match trace.running {
                Some(running) => running == 0,
                None => trace.has_top && (cut.is_some() || now - trace.last >= settings.wait.0),
            };
            // An open stream that has given nothing yet would free next to nothing.
            let crowded =
                self.pressed && !trace.due.is_empty() && (self.weight > max / 2 || due.is_empty());
            let partial = match () {
                () if complete => None,
                () if cut == Some(FLUSH) && trace.due.is_empty() => return true,
                () if cut.is_some() => cut,
                () if now - trace.first >= settings.max_wait.0 => Some("age"),
                () if trace.weight > MAX_TRACE_WEIGHT || crowded => Some("size"),
                () => return true,
            };
            if !admit(trace.weight) {
                return true;
            }
            self.weight -= trace.weight;
            let late = trace.running.is_none() && !self.gone.insert(id);
            let mut taken = std::mem::take(&mut trace.due);
            taken.partial = late.then_some("late").or(taken.partial).or(partial);
            due.push((id, taken));
            false
        });
        let remembered = MAX_REMEMBERED.min(settings.max_size.0 / BYTES_PER_REMEMBERED + 1024);
        if self.gone.len() > 2 * remembered {
            self.gone.drain(..self.gone.len() - remembered);
        }
        due
    }
}

impl Open {
    fn new(now: Instant) -> Self {
        Self {
            due: Due::default(),
            weight: 0,
            first: now,
            last: now,
            has_top: false,
            running: None,
        }
    }
}

impl Due {
    pub(crate) fn span_count(&self) -> usize {
        self.spans.len() + self.recorded.len()
    }

    fn is_empty(&self) -> bool {
        self.span_count() == 0
    }

    /// There is none if no span of it had ended.
    pub(crate) fn into_trace(mut self, id: TraceId) -> Option<Trace> {
        if self.is_empty() {
            return None;
        }
        // The spans of a trace share one clock, and Triton's format keeps the monotonic one.
        let wall_offset = self.wall_offset.unwrap_or(0);
        for span in &mut self.spans {
            let events = span.events.iter_mut().map(|event| &mut event.time);
            for time in events.chain([&mut span.start, &mut span.end]) {
                *time = time.saturating_sub_signed(wall_offset);
            }
        }
        self.spans.append(&mut self.recorded);
        let trace = import::assemble(id, self.spans);
        Some(Trace {
            partial: trace.partial.or(self.partial),
            ticket: self.ticket.unwrap_or(trace.ticket),
            wall_offset,
            ..trace
        })
    }
}
