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

/// This many of the traces that have gone on are remembered, to know a late span for one.
const REMEMBERED: usize = 1 << 17;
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

pub(crate) enum Refusal {
    Full,
    /// It would not fit even if nothing else were here.
    TooLarge,
}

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

    /// Takes all of the spans or none.
    pub(crate) fn add(&mut self, spans: Vec<(TraceId, Span)>) -> Result<(), Refusal> {
        self.reserve(spans.iter().map(|(_, span)| span.weight()).sum())?;
        let now = Instant::now();
        for (id, span) in spans {
            let open = self.open.entry(id).or_insert_with(|| Open::new(now));
            open.weight += span.weight();
            open.last = now;
            open.has_top |=
                span.parent_id.is_none() || span.remote_parent || span.kind == SpanKind::Server;
            open.due.spans.push(span);
        }
        Ok(())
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
    ) -> Result<(), Refusal> {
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

    fn reserve(&mut self, weight: usize) -> Result<(), Refusal> {
        let max = self.settings.max_size.0;
        if weight > max {
            return Err(Refusal::TooLarge);
        }
        if self.weight + weight > max {
            self.pressed = true;
            return Err(Refusal::Full);
        }
        self.weight += weight;
        Ok(())
    }

    /// Takes the traces that should go on, as far as `admit`, which is given each one's weight,
    /// allows. With a reason to `cut`, that is all of them.
    pub(crate) fn take_due(
        &mut self,
        cut: Option<&'static str>,
        mut admit: impl FnMut(usize) -> bool,
    ) -> Vec<(TraceId, Due)> {
        let (settings, now, mut due) = (&self.settings, Instant::now(), Vec::new());
        let max = settings.max_size.0;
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
        if self.gone.len() > 2 * REMEMBERED {
            self.gone.drain(..REMEMBERED);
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
    fn is_empty(&self) -> bool {
        self.spans.is_empty() && self.recorded.is_empty()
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
