//! A trace: building it, editing it and reading it.
//!
//! Spans, events and links are named by their indices. One that does not exist is a bug in the
//! caller, and a panic.

use std::ops::Deref;
use std::sync::Arc;

use smallvec::SmallVec;

use super::context::{SpanId, TraceId};
use super::decision::SamplingDecision;
use super::key::Key;
use super::list::{Pool, offset};
use super::origin::Origin;
use super::span::{Event, Link, Span, StatusCode};
use super::table::{Arena, Table, TableMut, TableRef, Text};
use super::value::OwnedValue;
use super::{OVERHEAD, mark};
use crate::model::tensor::Tensor;
use crate::support::footprint;

/// A trace that has grown past this gives its memory back instead of keeping it for the next.
pub(super) const MAX_REUSED_BYTES: usize = 256 << 10;

/// The spans of one trace, stored in flat lists that can be reused. Text ranges and indices are valid only
/// within the trace that issued them.
#[derive(Clone, Debug)]
pub(crate) struct Trace {
    pub(crate) id: TraceId,
    /// Unix time less monotonic time, in nanoseconds.
    pub(crate) wall_offset: i64,
    pub(crate) partial: Option<&'static str>,
    pub(crate) sampling: SamplingDecision,
    /// What plugins have measured, until it is added to the metrics.
    pub(crate) measurements: Vec<Measurement>,
    /// A plugin has asked that it reach no output.
    pub(crate) discarded: bool,
    /// Once it is built there is at least one, and a parent comes before its children.
    pub(super) spans: Vec<Span>,
    pub(super) origins: SmallVec<[Arc<Origin>; 2]>,
    pub(super) arena: Arena,
    pub(super) events: Pool<Event>,
    pub(super) links: Pool<Link>,
    /// Each span's tensors, as indices of `tensors`.
    pub(super) tensor_indices: Pool<u32>,
    pub(super) tensors: Vec<Tensor>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Measurement {
    /// The index of the span whose attributes supply the labels.
    pub(crate) span: u32,
    /// The instrument's number in the host's metrics.
    pub(crate) instrument: u32,
    pub(crate) value: f64,
}

/// One of the tables that can be edited, by the index of its span and of its event or link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Attributes(u32),
    Facts(u32),
    Event(u32, u32),
    Link(u32, u32),
}

/// A record together with its trace, which has its text and its lists.
pub(crate) struct Ref<'a, T> {
    trace: &'a Trace,
    record: &'a T,
}

pub(crate) type SpanRef<'a> = Ref<'a, Span>;
pub(crate) type EventRef<'a> = Ref<'a, Event>;
pub(crate) type LinkRef<'a> = Ref<'a, Link>;

impl Default for Trace {
    fn default() -> Self {
        Self {
            id: TraceId::nonzero(1),
            wall_offset: 0,
            partial: None,
            sampling: SamplingDecision::default(),
            measurements: Vec::new(),
            discarded: false,
            spans: Vec::new(),
            origins: SmallVec::new(),
            arena: Arena::default(),
            events: Pool::default(),
            links: Pool::default(),
            tensor_indices: Pool::default(),
            tensors: Vec::new(),
        }
    }
}

/// Reading.
impl Trace {
    pub(crate) fn unix_nanos(&self, time: u64) -> u64 {
        time.saturating_add_signed(self.wall_offset)
    }

    #[inline]
    pub(crate) fn span_count(&self) -> u32 {
        self.spans.len() as u32
    }

    #[inline]
    pub(crate) fn span(&self, index: u32) -> SpanRef<'_> {
        self.refer(&self.spans[index as usize])
    }

    #[inline]
    pub(crate) fn spans(&self) -> impl ExactSizeIterator<Item = SpanRef<'_>> + Clone {
        self.spans.iter().map(|span| self.refer(span))
    }

    #[inline]
    pub(crate) fn table(&self, place: Place) -> TableRef<'_> {
        match place {
            Place::Attributes(span) => self.span(span).attributes(),
            Place::Facts(span) => self.span(span).facts(),
            Place::Event(span, event) => self.span(span).event(event).attributes(),
            Place::Link(span, link) => self.span(span).link(link).attributes(),
        }
    }

    /// A span's attributes, and those of its events and links.
    pub(crate) fn exported_tables(&self, index: u32) -> impl Iterator<Item = Place> + use<> {
        let span = &self.spans[index as usize];
        let events = (0..span.events.len() as u32).map(move |event| Place::Event(index, event));
        let links = (0..span.links.len() as u32).map(move |link| Place::Link(index, link));
        events.chain(links).chain([Place::Attributes(index)])
    }

    /// The longest start of a stored text that has at most `bytes` bytes.
    pub(crate) fn head(&self, text: Text, bytes: usize) -> Text {
        text.head(&self.arena.text, bytes)
    }

    /// The tensors of all spans.
    pub(crate) fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub(crate) fn tensor_bytes(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.bytes().len()).sum()
    }

    /// A quick estimate of the data's size, excluding tensor data. Replaced and removed values still count.
    pub(crate) fn weight(&self) -> usize {
        // Numbered keys take no room here, and most are shorter than this.
        const KEY_BYTES: usize = 32;
        let records = self.events.len() as usize + self.links.len() as usize;
        self.spans.len() * (size_of::<Span>() + 6 * OVERHEAD)
            + records * OVERHEAD
            + self.arena.entries.len() as usize * (OVERHEAD + KEY_BYTES)
            + self.arena.text.len()
            + self
                .arena
                .owned
                .iter()
                .map(OwnedValue::weight)
                .sum::<usize>()
            + self.tensors.iter().map(tensor_weight).sum::<usize>()
    }

    /// Allocated memory, excluding the origins, which are shared, and tensor data, which has its own
    /// budget.
    pub(crate) fn footprint(&self) -> usize {
        let origins = match self.origins.spilled() {
            true => footprint::block(self.origins.capacity() * size_of::<usize>()),
            false => 0,
        };
        let tensor = |one: &Tensor| footprint::of_string(&one.name) + footprint::of_vec(&one.shape);
        size_of::<Self>()
            + footprint::of_vec(&self.spans)
            + footprint::of_vec(&self.measurements)
            + origins
            + self.arena.footprint()
            + self.events.footprint()
            + self.links.footprint()
            + self.tensor_indices.footprint()
            + footprint::of_vec(&self.tensors)
            + self.tensors.iter().map(tensor).sum::<usize>()
    }

    #[inline]
    fn refer<'a, T>(&'a self, record: &'a T) -> Ref<'a, T> {
        Ref {
            trace: self,
            record,
        }
    }
}

/// Building and editing.
impl Trace {
    /// Copies `text` into the trace. In an empty trace, the ranges of a whole buffer stay valid.
    #[inline]
    pub(crate) fn store(&mut self, text: &str) -> Text {
        Text::push(&mut self.arena.text, text)
    }

    /// Adds a span without a parent in this trace, and returns its index.
    #[inline]
    pub(crate) fn add_span(
        &mut self,
        id: SpanId,
        name: Text,
        start: u64,
        origin: &Arc<Origin>,
    ) -> u32 {
        if !(self.origins.last()).is_some_and(|last| Arc::ptr_eq(last, origin)) {
            self.origins.push(origin.clone());
        }
        let origin = offset(self.origins.len() - 1);
        self.spans.push(Span::new(id, name, start, origin));
        self.span_count() - 1
    }

    #[inline]
    pub(crate) fn add_child(&mut self, parent: u32, id: SpanId, name: Text, start: u64) -> u32 {
        let above = &self.spans[parent as usize];
        let child = Span {
            parent_id: Some(above.id),
            parent: Some(parent),
            flags: above.flags,
            trace_state: above.trace_state,
            ..Span::new(id, name, start, above.origin)
        };
        self.spans.push(child);
        self.span_count() - 1
    }

    pub(crate) fn set_origin(&mut self, span: u32, origin: &Arc<Origin>) {
        let mut recent = self.origins.iter().enumerate().rev().take(8);
        let known = recent.find_map(|(at, own)| Arc::ptr_eq(own, origin).then_some(at));
        let at = known.unwrap_or_else(|| {
            self.origins.push(origin.clone());
            self.origins.len() - 1
        });
        self.spans[span as usize].origin = offset(at);
    }

    #[inline]
    pub(crate) fn span_mut(&mut self, index: u32) -> &mut Span {
        &mut self.spans[index as usize]
    }

    #[inline]
    pub(crate) fn set_name(&mut self, span: u32, name: &str) {
        self.span_mut(span).name = self.store(name);
    }

    /// Only an error has a message.
    pub(crate) fn set_status(&mut self, span: u32, code: StatusCode, message: &str) {
        let message = self.store(if code == StatusCode::Error {
            message
        } else {
            ""
        });
        let span = self.span_mut(span);
        span.status = code;
        span.status_message = message;
    }

    #[inline]
    pub(crate) fn table_mut(&mut self, place: Place) -> TableMut<'_> {
        let spans = &mut self.spans;
        self.arena.table_mut(match place {
            Place::Attributes(span) => &mut spans[span as usize].attributes,
            Place::Facts(span) => &mut spans[span as usize].facts,
            Place::Event(span, event) => {
                let events = self.events.get_mut(&mut spans[span as usize].events);
                &mut events[event as usize].attributes
            }
            Place::Link(span, link) => {
                let links = self.links.get_mut(&mut spans[span as usize].links);
                &mut links[link as usize].attributes
            }
        })
    }

    pub(crate) fn attributes_mut(&mut self, span: u32) -> TableMut<'_> {
        self.table_mut(Place::Attributes(span))
    }

    pub(crate) fn facts_mut(&mut self, span: u32) -> TableMut<'_> {
        self.table_mut(Place::Facts(span))
    }

    /// Returns its index among the span's events.
    #[inline]
    pub(crate) fn add_event(&mut self, span: u32, name: Text, time: u64) -> u32 {
        let (list, attributes) = (&mut self.spans[span as usize].events, Table::default());
        let event = Event {
            name,
            time,
            attributes,
        };
        self.events.push(list, event);
        list.len() as u32 - 1
    }

    pub(crate) fn events_mut(&mut self, span: u32) -> &mut [Event] {
        self.events.get_mut(&mut self.spans[span as usize].events)
    }

    pub(crate) fn remove_event(&mut self, span: u32, event: u32) {
        (self.events).remove(&mut self.spans[span as usize].events, event as usize);
    }

    /// Returns its index among the span's links.
    pub(crate) fn add_link(
        &mut self,
        span: u32,
        to: (TraceId, SpanId),
        flags: u8,
        remote: Option<bool>,
        state: &str,
    ) -> u32 {
        let link = Link {
            trace_id: to.0,
            span_id: to.1,
            flags,
            remote,
            trace_state: self.store(state),
            attributes: Table::default(),
        };
        let list = &mut self.spans[span as usize].links;
        self.links.push(list, link);
        list.len() as u32 - 1
    }

    pub(crate) fn add_tensor(&mut self, span: u32, tensor: Tensor) {
        let list = &mut self.spans[span as usize].tensors;
        self.tensor_indices.push(list, offset(self.tensors.len()));
        self.tensors.push(tensor);
    }

    /// Puts each span's tensors in the order of their times.
    pub(crate) fn sort_tensors(&mut self) {
        for span in &mut self.spans {
            let indices = self.tensor_indices.get_mut(&mut span.tensors);
            indices.sort_by_key(|&index| self.tensors[index as usize].time);
        }
    }

    pub(crate) fn tensors_mut(&mut self) -> &mut [Tensor] {
        &mut self.tensors
    }

    /// Computes the tensors' statistics, and tells plugins which spans have a NaN or an infinity.
    pub(crate) fn examine_tensors(&mut self) {
        self.tensors.iter_mut().for_each(Tensor::examine);
        let is_finite = |tensor: &Tensor| tensor.stats.is_none_or(|stats| stats.all_finite());
        if self.tensors.iter().all(is_finite) {
            return;
        }
        for index in 0..self.span_count() {
            let stats = self.span(index).tensors().filter_map(|tensor| tensor.stats);
            let (nans, infinities) = stats.fold((0, 0), |sums, one| {
                (sums.0 | one.nans, sums.1 | one.infinities)
            });
            for (key, count) in [
                ("tensor.has_nan", nans),
                ("tensor.has_infinity", infinities),
            ] {
                if count > 0 {
                    // These facts are sensitive, like the statistics that they come from.
                    self.facts_mut(index).put(Key::new(key), true, true);
                }
            }
        }
    }

    /// Numbers each model's request, or else the trace, as Triton's trace ids do. Plugins cannot,
    /// since each worker has its own instances.
    pub(crate) fn number_requests(&mut self, mut next: impl FnMut() -> u64) {
        let is_request = |span: SpanRef<'_>| span.facts().has_prefix("inference.");
        let has_requests = self.spans().any(is_request);
        let candidates = if has_requests { self.span_count() } else { 1 };
        for index in 0..candidates {
            let span = self.span(index);
            if (!has_requests || is_request(span)) && span.facts().get("request.number").is_none() {
                self.facts_mut(index).set("request.number", next() as i64);
            }
        }
    }

    pub(crate) fn mark_partial(&mut self, reason: &'static str) {
        self.partial = Some(reason);
        self.attributes_mut(0).set(mark::PARTIAL, reason);
    }

    /// Empties it, and keeps its buffers for the next trace unless they are large.
    pub(crate) fn clear(&mut self) {
        if self.footprint() > MAX_REUSED_BYTES {
            *self = Self::default();
        }
        self.wall_offset = 0;
        self.partial = None;
        self.sampling = SamplingDecision::default();
        self.measurements.clear();
        self.discarded = false;
        self.spans.clear();
        self.origins.clear();
        self.arena.clear();
        self.events.clear();
        self.links.clear();
        self.tensor_indices.clear();
        self.tensors.clear();
    }

    /// Returns a copy without tensor data or budget leases, which can be kept indefinitely, and the copy's
    /// size in memory.
    pub(crate) fn copy_without_leases(&self) -> (Self, usize) {
        let mut copy = self.clone();
        for tensor in &mut copy.tensors {
            tensor.data = None;
        }
        let mut bytes = copy.footprint();
        let is_charged =
            |origin: &Origin| origin.charge.is_held() || origin.resource.charge.is_held();
        for origin in copy.origins.iter_mut().filter(|origin| is_charged(origin)) {
            bytes += origin.footprint() + origin.resource.footprint();
            // Cloning an origin or a resource leaves its budget charge behind.
            Arc::make_mut(&mut Arc::make_mut(origin).resource);
        }
        (copy, bytes)
    }

    /// Moves the contents into a trace without spare capacity, for queueing. `self` is left
    /// [clear](Self::clear).
    pub(crate) fn take(&mut self) -> Self {
        if self.footprint() <= MAX_REUSED_BYTES {
            let copy = self.clone();
            self.clear();
            return copy;
        }
        let mut taken = std::mem::take(self);
        taken.spans.shrink_to_fit();
        taken.arena.shrink_to_fit();
        taken.events.shrink_to_fit();
        taken.links.shrink_to_fit();
        taken
    }
}

/// At least the size of the event that stands for a tensor in OTLP, with its eleven attributes.
pub(crate) fn tensor_weight(tensor: &Tensor) -> usize {
    tensor.name.len() + 24 * tensor.shape.len() + 11 * (OVERHEAD + 32)
}

impl<T> Clone for Ref<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ref<'_, T> {}

impl<T> Deref for Ref<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.record
    }
}

impl<'a, T> Ref<'a, T> {
    pub(crate) fn trace(self) -> &'a Trace {
        self.trace
    }

    #[inline]
    fn text(self, text: Text) -> &'a str {
        text.of(&self.trace.arena.text)
    }
}

impl<'a> SpanRef<'a> {
    #[inline]
    pub(crate) fn name(self) -> &'a str {
        self.text(self.name)
    }

    /// Empty if it has none.
    #[inline]
    pub(crate) fn trace_state(self) -> &'a str {
        self.text(self.trace_state)
    }

    #[inline]
    pub(crate) fn status_message(self) -> &'a str {
        self.text(self.status_message)
    }

    #[inline]
    pub(crate) fn origin(self) -> &'a Arc<Origin> {
        &self.trace.origins[self.origin as usize]
    }

    #[inline]
    pub(crate) fn attributes(self) -> TableRef<'a> {
        self.trace.arena.table(self.attributes)
    }

    #[inline]
    pub(crate) fn facts(self) -> TableRef<'a> {
        self.trace.arena.table(self.facts)
    }

    #[inline]
    pub(crate) fn events(self) -> impl ExactSizeIterator<Item = EventRef<'a>> {
        let events = self.trace.events.get(self.events);
        events.iter().map(move |event| self.trace.refer(event))
    }

    pub(crate) fn event(self, index: u32) -> EventRef<'a> {
        (self.trace).refer(&self.trace.events.get(self.events)[index as usize])
    }

    #[inline]
    pub(crate) fn links(self) -> impl ExactSizeIterator<Item = LinkRef<'a>> {
        let links = self.trace.links.get(self.links);
        links.iter().map(move |link| self.trace.refer(link))
    }

    pub(crate) fn link(self, index: u32) -> LinkRef<'a> {
        (self.trace).refer(&self.trace.links.get(self.links)[index as usize])
    }

    #[inline]
    pub(crate) fn tensors(self) -> impl ExactSizeIterator<Item = &'a Tensor> {
        let indices = self.trace.tensor_indices.get(self.tensors);
        (indices.iter()).map(move |&index| &self.trace.tensors[index as usize])
    }

    pub(crate) fn tensor(self, index: u32) -> &'a Tensor {
        &self.trace.tensors[self.trace.tensor_indices.get(self.tensors)[index as usize] as usize]
    }

    /// An upper bound on the span's exported size.
    pub(crate) fn exported_weight(self) -> usize {
        let events = self
            .events()
            .map(|event| event.name().len() + event.attributes().weight());
        let links = self
            .links()
            .map(|link| link.trace_state().len() + link.attributes().weight());
        let parts = events.chain(links).chain(self.tensors().map(tensor_weight));
        let texts = self.name().len() + self.status_message().len() + self.trace_state().len();
        2 * OVERHEAD
            + texts
            + self.attributes().weight()
            + parts.map(|weight| weight + OVERHEAD).sum::<usize>()
    }
}

impl<'a> EventRef<'a> {
    #[inline]
    pub(crate) fn name(self) -> &'a str {
        self.text(self.name)
    }

    #[inline]
    pub(crate) fn attributes(self) -> TableRef<'a> {
        self.trace.arena.table(self.attributes)
    }
}

impl<'a> LinkRef<'a> {
    /// Empty if it has none.
    pub(crate) fn trace_state(self) -> &'a str {
        self.text(self.trace_state)
    }

    pub(crate) fn attributes(self) -> TableRef<'a> {
        self.trace.arena.table(self.attributes)
    }
}
