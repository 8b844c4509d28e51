//! In-memory stand-ins for the host's resources. A bad index panics, as it traps in the host.

use std::cell::{Cell, RefCell, RefMut};
use std::sync::{Mutex, PoisonError};

use crate::bindings::spanloom::plugin::declarations::Instrument;
use crate::bindings::spanloom::plugin::types::{
    Entry, Event, Link, Place, SpanInfo, SpanKind, StatusCode, Tensor, TensorStats, TraceId, Value,
};

pub(crate) use super::packed::{declare_key, declare_selection};

/// The name of each instrument, by its id.
static INSTRUMENTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(crate) fn declare_instrument(instrument: &Instrument) -> Option<u32> {
    let mut names = INSTRUMENTS.lock().unwrap_or_else(PoisonError::into_inner);
    names.push(instrument.name.clone());
    Some(names.len() as u32 - 1)
}

#[derive(Default)]
pub(crate) struct Trace {
    spans: RefCell<Vec<Span>>,
    pub(super) partial: RefCell<Option<String>>,
    /// Each recorded value, with its instrument's name.
    pub(super) measurements: RefCell<Vec<(String, f64)>>,
    pub(super) discarded: Cell<bool>,
}

pub(crate) type Edits = Trace;

struct Span {
    info: SpanInfo,
    name: String,
    message: String,
    attributes: Vec<Entry>,
    facts: Vec<Entry>,
    events: Vec<(Event, Vec<Entry>)>,
    links: Vec<Link>,
    tensors: Vec<(Tensor, Vec<u8>)>,
    /// A placeholder for the link, resource and scope tables, which a test trace does not have.
    empty: Vec<Entry>,
}

#[derive(Default)]
pub(crate) struct Output(pub(super) RefCell<Vec<u8>>);

impl Trace {
    pub(super) fn push_span(&self, parent: Option<u32>, name: &str, start: u64, end: u64) -> u32 {
        let index = self.span_count();
        let info = SpanInfo {
            id: u64::from(index) + 1,
            parent_id: parent.map(|parent| self.span(parent).id),
            parent,
            kind: SpanKind::Internal,
            status: StatusCode::Unset,
            start,
            end,
        };
        self.spans.borrow_mut().push(Span {
            info,
            name: name.into(),
            message: String::new(),
            attributes: Vec::new(),
            facts: Vec::new(),
            events: Vec::new(),
            links: Vec::new(),
            tensors: Vec::new(),
            empty: Vec::new(),
        });
        index
    }

    pub(super) fn push_tensor(&self, span: u32, tensor: Tensor, data: &[u8]) {
        self.at(span).tensors.push((tensor, data.into()));
    }

    fn at(&self, span: u32) -> RefMut<'_, Span> {
        RefMut::map(self.spans.borrow_mut(), |spans| &mut spans[span as usize])
    }

    fn table(&self, place: Place) -> RefMut<'_, Vec<Entry>> {
        match place {
            Place::Attributes(span) => RefMut::map(self.at(span), |span| &mut span.attributes),
            Place::Facts(span) => RefMut::map(self.at(span), |span| &mut span.facts),
            Place::Event((span, event)) => {
                RefMut::map(self.at(span), |span| &mut span.events[event as usize].1)
            }
            Place::Link((span, _)) | Place::Resource(span) | Place::Scope(span) => {
                RefMut::map(self.at(span), |span| &mut span.empty)
            }
        }
    }

    pub(crate) fn id(&self) -> TraceId {
        TraceId { high: 0, low: 1 }
    }

    pub(crate) fn partial(&self) -> Option<String> {
        self.partial.borrow().clone()
    }

    pub(crate) fn wall_offset(&self) -> i64 {
        0
    }

    pub(crate) fn span_count(&self) -> u32 {
        self.spans.borrow().len() as u32
    }

    pub(crate) fn spans_with(&self, prefix: &str) -> Vec<u32> {
        let has = |place| !self.entries(place, prefix).is_empty();
        (0..self.span_count())
            .filter(|&span| has(Place::Facts(span)) || has(Place::Attributes(span)))
            .collect()
    }

    pub(crate) fn span(&self, span: u32) -> SpanInfo {
        self.at(span).info
    }

    pub(crate) fn span_name(&self, span: u32) -> String {
        self.at(span).name.clone()
    }

    pub(crate) fn status_message(&self, span: u32) -> String {
        self.at(span).message.clone()
    }

    pub(crate) fn scope(&self, _span: u32) -> (String, String) {
        Default::default()
    }

    pub(crate) fn get(&self, place: Place, key: &str) -> Option<Value> {
        let table = self.table(place);
        Some(table.iter().find(|entry| entry.key == key)?.value.clone())
    }

    pub(crate) fn entries(&self, place: Place, prefix: &str) -> Vec<Entry> {
        let mut entries = self.table(place).clone();
        entries.retain(|entry| entry.key.starts_with(prefix));
        entries
    }

    pub(crate) fn events(&self, span: u32) -> Vec<Event> {
        self.at(span).events.iter().map(|e| e.0.clone()).collect()
    }

    pub(crate) fn links(&self, span: u32) -> Vec<Link> {
        self.at(span).links.clone()
    }

    pub(crate) fn tensors(&self, span: u32) -> Vec<Tensor> {
        self.at(span).tensors.iter().map(|t| t.0.clone()).collect()
    }

    pub(crate) fn tensor_stats(&self, _span: u32, _tensor: u32) -> Option<TensorStats> {
        None
    }

    pub(crate) fn read_tensor(&self, span: u32, tensor: u32, offset: u64, length: u32) -> Vec<u8> {
        self.at(span).tensors[tensor as usize].1[offset as usize..][..length as usize].into()
    }

    pub(crate) fn set(&self, place: Place, entries: &[Entry]) {
        let mut table = self.table(place);
        for new in entries {
            match table.iter_mut().find(|old| old.key == new.key) {
                Some(old) => {
                    old.value = new.value.clone();
                    old.sensitive |= new.sensitive;
                }
                None => table.push(new.clone()),
            }
        }
    }

    pub(crate) fn remove(&self, place: Place, key: &str) {
        self.table(place).retain(|entry| entry.key != key);
    }

    pub(crate) fn set_name(&self, span: u32, name: &str) {
        self.at(span).name = name.into();
    }

    pub(crate) fn set_kind(&self, span: u32, kind: SpanKind) {
        self.at(span).info.kind = kind;
    }

    pub(crate) fn set_status(&self, span: u32, code: StatusCode, message: &str) {
        let mut span = self.at(span);
        span.info.status = code;
        span.message = message.into();
    }

    pub(crate) fn add_event(&self, span: u32, name: &str, time: u64) -> u32 {
        let (events, name) = (&mut self.at(span).events, name.into());
        events.push((Event { name, time }, Vec::new()));
        events.len() as u32 - 1
    }

    pub(crate) fn remove_event(&self, span: u32, event: u32) {
        self.at(span).events.remove(event as usize);
    }

    pub(crate) fn add_link(&self, span: u32, link: Link) -> u32 {
        let links = &mut self.at(span).links;
        links.push(link);
        links.len() as u32 - 1
    }

    pub(crate) fn add_span(&self, parent: u32, name: &str, start: u64, end: u64) -> u32 {
        self.push_span(Some(parent), name, start, end)
    }

    pub(crate) fn measure(&self, _span: u32, instrument: u32, value: f64) {
        let names = INSTRUMENTS.lock().unwrap_or_else(PoisonError::into_inner);
        if value.is_finite() && value >= 0.0 {
            self.measurements
                .borrow_mut()
                .push((names[instrument as usize].clone(), value));
        }
    }

    pub(crate) fn discard_trace(&self) {
        self.discarded.set(true);
    }

    pub(crate) fn drop_tensor_data(&self, span: u32, tensor: u32) {
        let (tensor, data) = &mut self.at(span).tensors[tensor as usize];
        data.clear();
        tensor.size = 0;
        tensor.problem = Some("dropped".into());
    }
}

impl Output {
    pub(crate) fn write(&self, bytes: &[u8]) {
        self.0.borrow_mut().extend_from_slice(bytes);
    }

    pub(crate) fn columns(&self) -> Option<u32> {
        None
    }

    pub(crate) fn color(&self) -> bool {
        false
    }
}
