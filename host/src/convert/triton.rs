//! Triton's records, gathered into requests and then into traces.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::ConvertError;
use super::reader::Feed;
use super::tensor_text::Written;
use crate::inference::{GRPC_WAITREAD_START, INFER_RESPONSE_COMPLETE, TensorRole};
use crate::model::{Event, OVERHEAD, Origin, Span, SpanId, SpanKind, Trace, TraceId};
use crate::sampling::Ticket;
use crate::tensor::Tensor;

/// Triton writes a request and its children together, so a window this wide is ample.
const MAX_REQUESTS: usize = 4096;
const MAX_BYTES: usize = 64 << 20;

/// Any of the three shapes of record.
#[derive(Deserialize)]
struct Record {
    id: u64,
    model_name: Option<String>,
    model_version: Option<i64>,
    request_id: Option<String>,
    parent_id: Option<u64>,
    #[serde(default)]
    timestamps: Vec<Stamp>,
    activity: Option<String>,
    tensor: Option<Written>,
}

#[derive(Deserialize)]
struct Stamp {
    name: String,
    ns: u64,
}

/// The records of one id.
#[derive(Default)]
struct Request {
    model: Option<String>,
    version: Option<i64>,
    request_id: Option<String>,
    parent: Option<u64>,
    events: Vec<Event>,
    tensors: Vec<Tensor>,
    bytes: usize,
    /// The input failed just after its last record.
    cut: bool,
}

/// The requests that may have more records to come.
pub(super) struct Window {
    origin: Arc<Origin>,
    pub(super) wall_offset: Option<i64>,
    /// In the order of their first records. Some may have gone with their parents.
    order: VecDeque<u64>,
    requests: HashMap<u64, Request>,
    children: HashMap<u64, Vec<u64>>,
    bytes: usize,
}

impl Window {
    pub(super) fn new(origin: Arc<Origin>) -> Self {
        Self {
            origin,
            wall_offset: None,
            order: VecDeque::new(),
            requests: HashMap::new(),
            children: HashMap::new(),
            bytes: 0,
        }
    }

    /// A request has one header, so a second under the same id begins another request. A file that
    /// was written from several sources can have such ids.
    pub(super) fn free_id_of(
        &mut self,
        record: &Map<String, Value>,
        feed: &mut Feed<'_>,
    ) -> Result<(), ConvertError> {
        let id = record.get("id").and_then(Value::as_u64);
        let Some(id) = id.filter(|_| record.contains_key("model_name")) else {
            return Ok(());
        };
        let has_header = |request: &Request| request.model.is_some();
        if !self.requests.get(&id).is_some_and(has_header) {
            return Ok(());
        }
        while self.requests.contains_key(&id) && !self.order.is_empty() {
            self.pop(feed)?;
        }
        self.order.retain(|id| self.requests.contains_key(id));
        Ok(())
    }

    pub(super) fn add(&mut self, record: Map<String, Value>) -> Result<(), String> {
        let record: Record =
            serde_path_to_error::deserialize(Value::Object(record)).map_err(|error| {
                format!(
                    "this is neither a record of Triton's nor an OTLP request for traces ({error})"
                )
            })?;
        let tensor = record
            .tensor
            .map(|tensor| tensor.read(record.activity.as_deref()))
            .transpose()?;
        let request = self.requests.entry(record.id).or_insert_with(|| {
            self.order.push_back(record.id);
            Request::default()
        });
        if let Some(parent) = record
            .parent_id
            .filter(|&parent| parent != 0 && request.parent.is_none())
        {
            request.parent = Some(parent);
            self.children.entry(parent).or_default().push(record.id);
        }
        let texts = [&record.model_name, &record.request_id]
            .into_iter()
            .flatten()
            .map(String::len);
        let stamps = record
            .timestamps
            .iter()
            .map(|stamp| size_of::<Event>() + stamp.name.len());
        let data = tensor
            .iter()
            .map(|tensor| tensor.weight() + tensor.bytes().len());
        let bytes = OVERHEAD + texts.chain(stamps).chain(data).sum::<usize>();
        request.bytes += bytes;
        self.bytes += bytes;
        request.model = record.model_name.or(request.model.take());
        request.version = record.model_version.or(request.version);
        request.request_id = record.request_id.or(request.request_id.take());
        request.events.extend(
            record
                .timestamps
                .into_iter()
                .map(|stamp| Event::new(stamp.name, stamp.ns)),
        );
        request.tensors.extend(tensor);
        Ok(())
    }

    pub(super) fn mark_last_as_cut(&mut self) {
        if let Some(last) = self.order.back().and_then(|id| self.requests.get_mut(id)) {
            last.cut = true;
        }
    }

    /// The newest request stays whatever its size, unless it alone is beyond all reason.
    pub(super) fn make_room(&mut self, feed: &mut Feed<'_>) -> Result<(), ConvertError> {
        while self.order.len() > MAX_REQUESTS
            || (self.bytes > MAX_BYTES && self.oldest_is_done())
            || self.bytes > 16 * MAX_BYTES
        {
            self.pop(feed)?;
        }
        Ok(())
    }

    /// Whether the records have moved on to a request that is no relation of the oldest.
    fn oldest_is_done(&self) -> bool {
        let (Some(oldest), Some(newest)) = (self.order.front(), self.order.back()) else {
            return false;
        };
        // Until its header has come, the newest may yet turn out to be a relation.
        self.requests
            .get(newest)
            .is_some_and(|newest| newest.model.is_some())
            && self.family(*oldest) != self.family(*newest)
    }

    /// The id at the top of a request's tree, which may not have been read yet.
    fn family(&self, id: u64) -> u64 {
        self.line(id).last().unwrap_or(id)
    }

    /// A request and those above it. The limit ends a cycle.
    fn line(&self, id: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(id), |id| self.requests.get(id)?.parent).take(MAX_REQUESTS)
    }

    pub(super) fn drain(&mut self, feed: &mut Feed<'_>) -> Result<(), ConvertError> {
        while !self.order.is_empty() {
            self.pop(feed)?;
        }
        self.children.clear();
        Ok(())
    }

    /// Hands on the oldest request's whole tree.
    fn pop(&mut self, feed: &mut Feed<'_>) -> Result<(), ConvertError> {
        let Some(oldest) = self.order.pop_front() else {
            return Ok(());
        };
        let top = self
            .line(oldest)
            .take_while(|id| self.requests.contains_key(id))
            .last();
        let (mut tree, mut next) = (Vec::new(), VecDeque::from_iter(top.map(|top| (top, None))));
        while let Some((id, parent)) = next.pop_front() {
            if let Some(request) = self.requests.remove(&id) {
                self.bytes -= request.bytes;
                // Triton writes them in no order, and numbers them as they start.
                let mut children = self.children.remove(&id).unwrap_or_default();
                children.sort_unstable();
                next.extend(children.into_iter().map(|child| (child, Some(tree.len()))));
                tree.push((id, parent, request));
            }
        }
        let Some((top, _, Request { parent, .. })) = tree.first() else {
            return Ok(());
        };
        if let Some(parent) = parent
            && let Some(mut siblings) = self.children.remove(parent)
        {
            siblings.retain(|sibling| sibling != top);
            self.children
                .extend((!siblings.is_empty()).then_some((*parent, siblings)));
        }
        feed(self.trace(tree))
    }

    /// `tree` has each request with its id and the index of its parent, the top one first.
    fn trace(&mut self, tree: Vec<(u64, Option<usize>, Request)>) -> Trace {
        // The wait for a gRPC request begins before there is one.
        let events = tree.iter().flat_map(|(_, _, request)| &request.events);
        let times = events
            .filter(|event| event.name != GRPC_WAITREAD_START)
            .map(|event| event.time);
        let (start, end) = (times.clone().min().unwrap_or(0), times.max().unwrap_or(0));
        let (number, top) = (tree[0].0, &tree[0].2);
        let is_partial = top.parent.is_some() || tree.iter().any(|(_, _, request)| request.cut);

        // Ids count from 1 in every run, so the time and the names tell runs apart.
        let names = [&top.model, &top.request_id]
            .into_iter()
            .flatten()
            .flat_map(|name| name.bytes());
        let seed = SpanId::derived(
            &[number, start]
                .into_iter()
                .chain(names.map(u64::from))
                .collect::<Vec<_>>(),
        )
        .0
        .get();
        let derived = |part: u64, number: u64| SpanId::derived(&[seed, part, number]);
        let front_end = Span::new(derived(0, 0), "request".into(), start, self.origin.clone());
        let mut spans = vec![Span {
            end,
            kind: SpanKind::Server,
            ..front_end
        }];
        for (number, parent, request) in tree {
            let above = parent.map_or(0, |parent| parent + 1);
            let span = spans[above].child(above as u32, derived(1, number), "model".into(), start);
            let (span, outer) = request.fill(span, number, parent.is_none());
            spans[0].events.extend(outer);
            spans.push(span);
        }
        let now = || {
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_nanos() as i64
        };
        let mut trace = Trace {
            id: TraceId::nonzero(
                u128::from(derived(2, 0).0.get()) << 64 | u128::from(derived(2, 1).0.get()),
            ),
            spans,
            wall_offset: *self
                .wall_offset
                .get_or_insert_with(|| now().wrapping_sub(start as i64)),
            partial: None,
            ticket: Ticket::default(),
        };
        if is_partial {
            trace.mark_partial("input");
        }
        trace
    }
}

impl Request {
    /// Returns the model's span, and the events that belong to the front end's.
    fn fill(mut self, mut span: Span, number: u64, is_top: bool) -> (Span, Vec<Event>) {
        let is_outer = |name: &str| {
            name.starts_with("HTTP_")
                || name.starts_with("GRPC_")
                || name == INFER_RESPONSE_COMPLETE
        };
        self.events.sort_by_key(|event| event.time);
        let outer = self
            .events
            .extract_if(.., |event| is_top && is_outer(&event.name))
            .collect();
        span.start = self.events.first().map_or(span.start, |event| event.time);
        span.end = self.events.last().map_or(span.start, |event| event.time);
        for tensor in &mut self.tensors {
            tensor.time = if tensor.role == TensorRole::BackendOutput {
                span.end
            } else {
                span.start
            };
        }
        (span.events, span.tensors) = (self.events, self.tensors);

        let facts = &mut span.facts;
        facts.set("inference.source", "triton_file");
        facts.set("request.number", number as i64);
        self.model
            .into_iter()
            .for_each(|model| facts.set("inference.model", model));
        self.version
            .into_iter()
            .filter(|&version| version >= 0)
            .for_each(|version| facts.set("inference.version", version));
        self.request_id
            .into_iter()
            .for_each(|id| facts.set("inference.request_id", id));
        self.parent
            .into_iter()
            .for_each(|parent| facts.set("inference.parent_number", parent as i64));
        (span, outer)
    }
}
