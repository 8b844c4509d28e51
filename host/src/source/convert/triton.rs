//! Triton's records, gathered into requests and then into traces.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::{ConvertError, Feed};
use super::tensor_text::WrittenTensor;
use crate::inference::{GRPC_WAITREAD_START, INFER_RESPONSE_COMPLETE, TensorRole};
use crate::model::tensor::Tensor;
use crate::model::{OVERHEAD, Origin, SpanId, SpanKind, Trace, TraceId, tensor_weight};
use crate::pipeline::gather::Pending;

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
    timestamps: Vec<Timestamp>,
    activity: Option<String>,
    tensor: Option<WrittenTensor>,
}

#[derive(Deserialize)]
struct Timestamp {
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
    timestamps: Vec<Timestamp>,
    tensors: Vec<Tensor>,
    /// One of its records was broken.
    is_incomplete: bool,
}

/// The requests that may have more records to come.
pub(super) struct Window {
    origin: Arc<Origin>,
    pub(super) wall_offset: Option<i64>,
    requests: Pending<u64, Request>,
    children: HashMap<u64, Vec<u64>>,
}

impl Window {
    pub(super) fn new(origin: Arc<Origin>) -> Self {
        Self {
            origin,
            wall_offset: None,
            requests: Pending::default(),
            children: HashMap::new(),
        }
    }

    /// If `record` is a second header for an id, releases the earlier request so that the id can be reused.
    /// A file written from several sources can repeat ids.
    pub(super) fn free_id_of(
        &mut self,
        record: &Map<String, Value>,
        feed: &mut Feed<'_>,
    ) -> Result<(), ConvertError> {
        let id = record.get("id").and_then(Value::as_u64);
        let Some(id) = id.filter(|_| record.contains_key("model_name")) else {
            return Ok(());
        };
        if self
            .request(id)
            .is_some_and(|request| request.model.is_some())
        {
            while self.requests.contains(id) {
                self.release_oldest(feed)?;
            }
        }
        Ok(())
    }

    fn request(&self, id: u64) -> Option<&Request> {
        self.requests.get(id).map(|item| &item.value)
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
        let texts = [&record.model_name, &record.request_id]
            .into_iter()
            .flatten();
        let timestamps = record.timestamps.iter();
        let bytes = OVERHEAD
            + texts.map(String::len).sum::<usize>()
            + timestamps
                .map(|one| OVERHEAD + one.name.len())
                .sum::<usize>()
            + tensor
                .as_ref()
                .map_or(0, |one| tensor_weight(one) + one.bytes().len());
        let request = &mut self.requests.add(record.id, bytes, Request::default).value;
        if let (None, Some(parent @ 1..)) = (request.parent, record.parent_id) {
            request.parent = Some(parent);
            self.children.entry(parent).or_default().push(record.id);
        }
        request.model = record.model_name.or(request.model.take());
        request.version = record.model_version.or(request.version);
        request.request_id = record.request_id.or(request.request_id.take());
        request.timestamps.extend(record.timestamps);
        request.tensors.extend(tensor);
        Ok(())
    }

    /// Adds what could be read of a broken record, and marks its request as incomplete. A record without an
    /// id is attributed to the newest request.
    pub(super) fn add_broken(&mut self, record: Map<String, Value>) {
        let id = record.get("id").and_then(Value::as_u64);
        let request = match id.filter(|_| self.add(record).is_ok()) {
            Some(id) => Some(&mut self.requests.add(id, 0, Request::default).value),
            None => self.requests.newest_mut(),
        };
        if let Some(request) = request {
            request.is_incomplete = true;
        }
    }

    /// Releases the oldest requests until the window is within its limits. A tree that is still being read
    /// may use up to 16 times `MAX_BYTES`.
    pub(super) fn make_room(&mut self, feed: &mut Feed<'_>) -> Result<(), ConvertError> {
        while self.requests.len() > MAX_REQUESTS
            || (self.requests.bytes() > MAX_BYTES && self.oldest_is_done())
            || self.requests.bytes() > 16 * MAX_BYTES
        {
            self.release_oldest(feed)?;
        }
        Ok(())
    }

    /// Whether the newest request belongs to a different tree than the oldest.
    fn oldest_is_done(&self) -> bool {
        let (Some(oldest), Some(newest)) =
            (self.requests.oldest(), self.requests.iter().next_back())
        else {
            return false;
        };
        // Until its header has come, the newest may yet turn out to be of the same tree.
        newest.value.model.is_some() && self.root_id(oldest) != self.root_id(newest.key)
    }

    /// The id at the top of a request's tree, which may not have been read yet.
    fn root_id(&self, id: u64) -> u64 {
        self.path_to_root(id).last().unwrap_or(id)
    }

    /// A request and those above it. The limit ends a cycle.
    fn path_to_root(&self, id: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(id), |&id| self.request(id)?.parent).take(MAX_REQUESTS)
    }

    pub(super) fn drain(&mut self, feed: &mut Feed<'_>) -> Result<(), ConvertError> {
        while !self.requests.is_empty() {
            self.release_oldest(feed)?;
        }
        self.children.clear();
        Ok(())
    }

    /// Releases the oldest request's whole tree.
    fn release_oldest(&mut self, feed: &mut Feed<'_>) -> Result<(), ConvertError> {
        let Some(oldest) = self.requests.oldest() else {
            return Ok(());
        };
        let path = self.path_to_root(oldest);
        let top = path.take_while(|&id| self.requests.contains(id)).last();
        let mut tree = Vec::new();
        let mut next = VecDeque::from_iter(top.map(|top| (top, None)));
        while let Some((id, parent)) = next.pop_front() {
            if let Some(request) = self.requests.remove(id) {
                // Triton writes children in any order, but assigns their ids in start order.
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
        // Skip a request that has nothing but the id of a broken record.
        if let [(_, _, only)] = &tree[..]
            && only.is_incomplete
            && only.model.is_none()
            && only.timestamps.is_empty()
        {
            return Ok(());
        }
        feed(self.trace(tree))
    }

    /// `tree` has each request with its id and the index of its parent, the top one first.
    fn trace(&mut self, tree: Vec<(u64, Option<usize>, Request)>) -> Trace {
        // The wait for a gRPC request begins before there is one.
        let events = tree.iter().flat_map(|(_, _, request)| &request.timestamps);
        let times = events
            .filter(|event| event.name != GRPC_WAITREAD_START)
            .map(|event| event.ns);
        let (start, end) = (times.clone().min().unwrap_or(0), times.max().unwrap_or(0));
        let (number, top) = (tree[0].0, &tree[0].2);
        let is_partial =
            top.parent.is_some() || tree.iter().any(|(_, _, request)| request.is_incomplete);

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
        let mut trace = Trace::default();
        let name = trace.store("request");
        trace.add_span(derived(0, 0), name, start, &self.origin);
        trace.span_mut(0).end = end;
        trace.span_mut(0).kind = SpanKind::Server;
        let name = trace.store("model");
        for (number, parent, request) in tree {
            let above = parent.map_or(0, |parent| parent as u32 + 1);
            let span = trace.add_child(above, derived(1, number), name, start);
            request.fill(&mut trace, span, number);
        }
        let now = || {
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_nanos() as i64
        };
        let (high, low) = (derived(2, 0).0.get(), derived(2, 1).0.get());
        trace.id = TraceId::nonzero(u128::from(high) << 64 | u128::from(low));
        trace.wall_offset = *self
            .wall_offset
            .get_or_insert_with(|| now().wrapping_sub(start as i64));
        if is_partial {
            trace.mark_partial("input");
        }
        trace
    }
}

impl Request {
    /// Fills the model's span. The top request also gives the front end's span its events.
    fn fill(mut self, trace: &mut Trace, index: u32, number: u64) {
        let is_top = trace.span(index).parent == Some(0);
        let is_front_ends = |name: &str| {
            name.starts_with("HTTP_")
                || name.starts_with("GRPC_")
                || name == INFER_RESPONSE_COMPLETE
        };
        self.timestamps.sort_by_key(|timestamp| timestamp.ns);
        for Timestamp { name, ns } in self.timestamps {
            let owner = if is_top && is_front_ends(&name) {
                0
            } else {
                index
            };
            let name = trace.store(&name);
            trace.add_event(owner, name, ns);
        }
        let times = || trace.span(index).events().map(|event| event.time);
        let start = times().next().unwrap_or(trace.span(index).start);
        let end = times().last().unwrap_or(start);
        trace.span_mut(index).start = start;
        trace.span_mut(index).end = end;
        for mut tensor in self.tensors {
            tensor.time = if tensor.role == TensorRole::BackendOutput {
                end
            } else {
                start
            };
            trace.add_tensor(index, tensor);
        }

        let mut facts = trace.facts_mut(index);
        facts.set("inference.source", "triton_file");
        facts.set("request.number", number as i64);
        if let Some(model) = &self.model {
            facts.set("inference.model", &**model);
        }
        if let Some(version @ 0..) = self.version {
            facts.set("inference.version", version);
        }
        if let Some(id) = &self.request_id {
            facts.set("inference.request_id", &**id);
        }
        if let Some(parent) = self.parent {
            facts.set("inference.parent_number", parent as i64);
        }
    }
}
