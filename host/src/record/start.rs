//! Starting spans.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::buffer::{Op, Packed};
use super::random::random;
use super::slot::{Header, State};
use super::span::Recording;
use super::{Recorder, Span, SpanHandle, Timestamp};
use crate::model::{IN_FLIGHT, SamplingDecision, SpanContext, SpanId, SpanKind, TraceId};
use crate::sampling::{SamplingResult, Threshold};

/// Starts traces. It comes from [`Host::tracer`](crate::Host::tracer), and cloning it is cheap.
#[derive(Clone)]
pub struct Tracer(pub(crate) Arc<Recorder>);

/// The first span of a request, before it starts.
#[derive(Debug)]
#[must_use = "nothing is recorded until `start`"]
pub struct RequestBuilder<'a> {
    tracer: &'a Tracer,
    name: &'a str,
    kind: SpanKind,
    start: Option<Timestamp>,
    parent: Option<SpanContext>,
    model: Option<&'a str>,
}

/// A child span, before it starts.
#[derive(Debug)]
#[must_use = "nothing is recorded until `start`"]
pub struct SpanBuilder<'a> {
    parent: &'a SpanHandle,
    name: &'a str,
    kind: SpanKind,
    start: Option<Timestamp>,
    detail: u8,
    wanted: bool,
}

impl Tracer {
    /// Prepares the first span of a request, of kind [`SpanKind::Server`].
    #[inline]
    pub fn request<'a>(&'a self, name: &'a str) -> RequestBuilder<'a> {
        RequestBuilder {
            tracer: self,
            name,
            kind: SpanKind::Server,
            start: None,
            parent: None,
            model: None,
        }
    }

    /// Whether some model has sampling settings of its own.
    ///
    /// If so, and the model's name is in the request's body, note the time, read the name, and
    /// then start the request with [`RequestBuilder::model`] and [`RequestBuilder::at`].
    pub fn needs_model(&self) -> bool {
        self.0.sampler.needs_model()
    }
}

impl<'a> RequestBuilder<'a> {
    /// The context that the request brought, if it brought one.
    #[inline]
    pub fn parent(mut self, parent: impl Into<Option<SpanContext>>) -> Self {
        self.parent = parent.into();
        self
    }

    /// The model whose sampling settings apply, and for which the request counts as in flight until
    /// its span ends. This does not record the name.
    #[inline]
    pub fn model(mut self, model: impl Into<Option<&'a str>>) -> Self {
        self.model = model.into();
        self
    }

    /// Sets the span's kind. The default is [`SpanKind::Server`].
    #[inline]
    pub fn kind(mut self, kind: SpanKind) -> Self {
        self.kind = kind;
        self
    }

    /// Sets the start time. The default is now.
    #[inline]
    pub fn at(mut self, start: impl Into<Timestamp>) -> Self {
        self.start = Some(start.into());
        self
    }

    /// Decides whether the request is recorded, and starts its span.
    #[inline]
    pub fn start(self) -> Span {
        let recorder = &*self.tracer.0;
        if !recorder.process.is_current() {
            return self.start_after_fork();
        }
        let model = self.model;
        let mut span = self.start_uncounted();
        // While the level is OFF, no request reads the count.
        if let Some(model) = model.filter(|_| span.may_be_counted())
            && let Some(guard) = recorder.in_flight.enter(model)
        {
            guard.note_served();
            span.set_attribute(IN_FLIGHT, guard.others);
            span.1 = Some(guard);
        }
        span
    }

    /// For a source that counts its requests in flight itself, since it may learn their model later.
    #[inline]
    pub(crate) fn start_uncounted(self) -> Span {
        let recorder = &*self.tracer.0;
        if !recorder.process.is_current() {
            return self.model(None).start_after_fork();
        }
        let (span_id, parent) = (SpanId::nonzero(random()), self.parent);
        let trace_id = parent.as_ref().map_or_else(
            || TraceId::nonzero(u128::from(random()) << 64 | u128::from(random())),
            |parent| parent.trace_id,
        );
        let or_new = |parent: Option<SpanContext>| {
            parent.unwrap_or_else(|| SpanContext {
                flags: SpanContext::RANDOM * u8::from(recorder.limits.random_flag),
                ..SpanContext::new(trace_id, span_id, false)
            })
        };
        let not_sampled = &recorder.intake.counters.not_sampled;
        if recorder.closed.load(Relaxed) {
            not_sampled.increment();
            return not_recorded(Some(or_new(parent)));
        }
        let result = recorder
            .sampler
            .decide(trace_id, parent.as_ref(), self.model);
        // While the level is OFF, a request gets no context that it did not bring.
        let is_off = matches!(result, SamplingResult::Off { .. });
        let passed_on = |parent| if is_off { parent } else { Some(or_new(parent)) };
        let (pool, sampling, detail, threshold) = match result {
            SamplingResult::Record {
                sampling,
                detail,
                threshold,
            } => (&recorder.traced, sampling, detail, threshold),
            SamplingResult::NotSampled { detail } | SamplingResult::Off { detail } => {
                not_sampled.increment();
                if is_off && parent.is_some() && !recorder.ignored_context.load(Relaxed) {
                    recorder.ignored_context.store(true, Relaxed);
                }
                let Some(pool) = recorder
                    .measured
                    .as_ref()
                    .filter(|_| !is_off || recorder.measures_while_off)
                else {
                    return not_recorded(passed_on(parent));
                };
                (
                    pool,
                    SamplingDecision::measured_only(),
                    detail,
                    Threshold::Unknown,
                )
            }
        };
        let Some(slot) = pool.acquire() else {
            return not_recorded(passed_on(parent));
        };

        let joins = pool.intake.announce(trace_id);
        if !joins {
            pool.intake.counters.sampled.increment();
        }
        let unchanged = sampling.measured_only.then(|| passed_on(parent.clone()));
        let parent_id = parent.as_ref().map(|parent| parent.span_id);
        let remote_parent = parent.as_ref().is_some_and(|parent| parent.remote);
        let mut context = or_new(parent);
        let (detail, last_stage) =
            super::stage::take_handoff(&mut context).unwrap_or((detail, None));
        threshold.write(&mut context);
        (context.span_id, context.remote) = (span_id, false);
        context.flags = context.flags & !SpanContext::SAMPLED | u8::from(!sampling.tentative);
        let opened = Timestamp::now();
        let mut live = Recording::new(slot, 0, span_id, &sampling, detail, recorder);
        let mut state = live.slot.state.lock();
        state.buffer.prefetch_room();
        live.generation = state.generation;
        state.header = Some(Header {
            context: context.clone(),
            parent_id,
            remote_parent,
            joins,
            sampling,
            opened,
            is_discarded: false,
            sealed_early: None,
        });
        state.open = 1;
        state.last_stage = last_stage;
        push_start(
            &mut state,
            0,
            span_id,
            self.name,
            self.kind,
            self.start.unwrap_or(opened),
        );
        drop(state);
        Span(
            SpanHandle {
                context: unchanged.unwrap_or(Some(context)),
                live: Some(live),
            },
            None,
        )
    }

    #[cold]
    fn start_after_fork(self) -> Span {
        match self
            .tracer
            .0
            .forked
            .get()
            .and_then(|find| find())
            .map(Tracer)
        {
            Some(tracer) => RequestBuilder {
                tracer: &tracer,
                ..self
            }
            .start(),
            None => not_recorded(self.parent),
        }
    }
}

impl SpanHandle {
    /// False if the level is OFF, unless the request is measured or brought a context.
    pub(crate) fn may_be_counted(&self) -> bool {
        self.context.is_some() || self.live.is_some()
    }

    /// Prepares a span under this one, of kind [`SpanKind::Internal`].
    #[inline]
    pub fn child<'a>(&'a self, name: &'a str) -> SpanBuilder<'a> {
        SpanBuilder {
            parent: self,
            name,
            kind: SpanKind::Internal,
            start: None,
            detail: 0,
            wanted: true,
        }
    }
}

impl SpanBuilder<'_> {
    /// Sets the span's kind. The default is [`SpanKind::Internal`].
    #[inline]
    pub fn kind(mut self, kind: SpanKind) -> Self {
        self.kind = kind;
        self
    }

    /// Sets the start time. The default is now.
    #[inline]
    pub fn at(mut self, start: impl Into<Timestamp>) -> Self {
        self.start = Some(start.into());
        self
    }

    /// How fine a detail the span is, from 1. A span above `sampling.detail` is left out, and its
    /// children hang under the nearest span that is recorded.
    #[inline]
    pub fn detail(mut self, level: u8) -> Self {
        self.detail = level;
        self
    }

    pub(super) fn only_if(self, wanted: bool) -> Self {
        Self { wanted, ..self }
    }

    /// Starts the span.
    #[inline]
    pub fn start(self) -> Span {
        match self.parent.live() {
            Some(parent) => self.record(parent),
            None => not_recorded(self.parent.context.clone()),
        }
    }

    #[inline]
    fn record(self, parent: &Recording) -> Span {
        let context = self.parent.context.as_ref();
        let Some(started) = self.push(parent) else {
            return not_recorded(context.cloned());
        };
        Span(
            SpanHandle {
                context: context.map(|context| SpanContext {
                    span_id: (started.filter(|_| !parent.measured_only))
                        .map_or(context.span_id, |(_, id)| id),
                    ..context.clone()
                }),
                live: Some(Recording {
                    index: started.map_or(parent.index, |(index, _)| index),
                    id: started.map_or(parent.id, |(_, id)| id),
                    skipped: started.is_none(),
                    ..parent.clone()
                }),
            },
            None,
        )
    }

    /// Adds the span to the buffer and returns its index and id. Returns `None` if the trace is sealed, and
    /// `Some(None)` if the span is skipped.
    fn push(&self, parent: &Recording) -> Option<Option<(u32, SpanId)>> {
        let mut state = parent.slot.state.lock();
        if state.generation != parent.generation {
            parent.slot.intake.counters.late_spans.increment();
            return None;
        }
        // A span that is left out still holds the trace open, for the sake of its children.
        state.open += 1;
        let wanted = self.wanted && self.detail <= parent.detail && state.buffer.has_room_to_grow();
        Some(wanted.then(|| {
            let (id, start) = (
                SpanId::nonzero(random()),
                self.start.unwrap_or_else(Timestamp::now),
            );
            if state.buffer.is_split {
                let index = state.spans;
                state.buffer.push(index, Op::Place(Packed(Some(parent.id))));
            }
            (
                push_start(&mut state, parent.index, id, self.name, self.kind, start),
                id,
            )
        }))
    }
}

#[inline]
fn not_recorded(context: Option<SpanContext>) -> Span {
    Span(SpanHandle::passing(context), None)
}

/// Returns the new span's index.
#[inline]
fn push_start(
    state: &mut State,
    parent: u32,
    id: SpanId,
    name: &str,
    kind: SpanKind,
    time: Timestamp,
) -> u32 {
    let index = state.spans;
    state.spans += 1;
    let (id, time) = (Packed(id), Packed(time));
    state.buffer.push(parent, Op::Start { id, kind, time });
    // A name that is too long does not mark the span as truncated.
    let name = crate::support::text::head(name, super::buffer::MAX_NAME_BYTES);
    let name = state.buffer.name(index, name);
    state.buffer.push(index, Op::Name(name));
    index
}

impl fmt::Debug for Tracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracer").finish_non_exhaustive()
    }
}
