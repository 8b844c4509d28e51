//! A trace serialized for another process. Key numbers are local to a process, so keys are written as text.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize, Serializer};

use crate::model::tensor::{DataType, Stats, Tensor, TensorRole};
use crate::model::{
    Key, LinkRef, Origin, OwnedTable, OwnedValue, Place, Resource, Sample, SamplingDecision,
    SpanId, SpanKind, SpanRef, StatusCode, TableMut, TableRef, Trace, TraceId, Value,
};
use crate::support::sync::Mutex;

/// The most cached origins for one process, and the most interned strings for all processes.
const MAX_SHARED: usize = 256;
const KINDS: [SpanKind; 5] = [
    SpanKind::Internal,
    SpanKind::Server,
    SpanKind::Client,
    SpanKind::Producer,
    SpanKind::Consumer,
];
const ROLES: [TensorRole; 3] = [
    TensorRole::QueueInput,
    TensorRole::BackendInput,
    TensorRole::BackendOutput,
];

#[derive(Deserialize, Serialize)]
pub(crate) struct TraceRecord<'a> {
    id: u128,
    wall_offset: i64,
    level: &'a str,
    tentative: bool,
    measured_only: bool,
    sample: Option<(&'a str, Option<f64>)>,
    /// Whether the trace was charged to `sampling.count`, of which each process has a copy.
    pub(crate) is_of_count: bool,
    /// One resource is enough, since all spans come from one process.
    resource: Vec<EntryRecord<'a>>,
    scopes: Vec<[&'a str; 3]>,
    spans: Vec<SpanRecord<'a>>,
}

#[derive(Deserialize, Serialize)]
struct SpanRecord<'a> {
    id: u64,
    parent_id: u64,
    remote_parent: bool,
    flags: u8,
    trace_state: &'a str,
    name: &'a str,
    kind: usize,
    start: u64,
    end: u64,
    status: StatusCode,
    status_message: &'a str,
    sensitive_status: bool,
    scope: usize,
    attributes: TableRecord<'a>,
    facts: TableRecord<'a>,
    /// Each with its name and time.
    events: Vec<(&'a str, u64, TableRecord<'a>)>,
    links: Vec<LinkRecord<'a>>,
    tensors: Vec<TensorRecord<'a>>,
}

#[derive(Deserialize, Serialize)]
struct LinkRecord<'a> {
    trace_id: u128,
    span_id: u64,
    flags: u8,
    trace_state: &'a str,
    attributes: TableRecord<'a>,
}

#[derive(Deserialize, Serialize)]
struct TensorRecord<'a> {
    name: &'a str,
    role: usize,
    dtype: &'a str,
    shape: Vec<i64>,
    time: u64,
    has_data: bool,
    #[serde(serialize_with = "as_bytes")]
    data: &'a [u8],
    problem: Option<&'a str>,
    stats: Option<Stats>,
}

#[derive(Deserialize, Serialize)]
struct TableRecord<'a> {
    #[serde(borrow)]
    entries: Vec<EntryRecord<'a>>,
    dropped: u32,
}

#[derive(Deserialize, Serialize)]
struct EntryRecord<'a> {
    key: &'a str,
    value: ValueRecord<'a>,
    sensitive: bool,
    foreign: bool,
}

#[derive(Deserialize, Serialize)]
enum ValueRecord<'a> {
    Text(&'a str),
    Other(OwnedValue),
}

/// Caches the origins of one process, so that its spans share them.
#[derive(Default)]
pub(crate) struct Origins {
    resource: Arc<Resource>,
    by_scope: HashMap<[String; 3], Arc<Origin>>,
}

fn as_bytes<S: Serializer>(bytes: &[u8], output: S) -> Result<S::Ok, S::Error> {
    output.serialize_bytes(bytes)
}

impl<'a> TraceRecord<'a> {
    pub(crate) fn of(trace: &'a Trace, is_of_count: bool) -> Self {
        let mut scopes = Vec::new();
        let record = |span: SpanRef<'a>| {
            let origin = span.origin();
            let scope = [
                &*origin.scope_name,
                &origin.scope_version,
                &origin.scope_schema,
            ];
            let known = scopes.iter().position(|known| *known == scope);
            scopes.extend(known.is_none().then_some(scope));
            SpanRecord::of(span, known.unwrap_or(scopes.len() - 1))
        };
        let spans = trace.spans().map(record).collect();
        let sampling = &trace.sampling;
        Self {
            id: trace.id.0.get(),
            wall_offset: trace.wall_offset,
            level: sampling.level.name(),
            tentative: sampling.tentative,
            measured_only: sampling.measured_only,
            sample: sampling.sample.map(|sample| (sample.reason, sample.weight)),
            is_of_count,
            resource: TableRecord::of(trace.span(0).origin().resource.attributes.read()).entries,
            scopes,
            spans,
        }
    }

    /// Builds the trace. The caller must still link its spans. `keep` copies a tensor's data, or returns
    /// `None` if there is no room.
    pub(crate) fn into_trace(
        self,
        origins: &mut Origins,
        keep: impl Fn(&[u8]) -> Option<Bytes>,
    ) -> Option<Trace> {
        let mut trace = Trace::default();
        trace.id = TraceId::new(self.id)?;
        trace.wall_offset = self.wall_offset;
        trace.sampling = SamplingDecision {
            level: self.level.parse().ok()?,
            tentative: self.tentative,
            measured_only: self.measured_only,
            sample: (self.sample).map(|(reason, weight)| Sample {
                reason: interned(reason),
                weight,
            }),
            ..SamplingDecision::default()
        };
        let origins = origins.of(self.resource, &self.scopes);
        for span in self.spans {
            let origin = origins.get(span.scope)?;
            span.add_to(&mut trace, origin, &keep)?;
        }
        (trace.span_count() > 0).then_some(trace)
    }
}

impl<'a> SpanRecord<'a> {
    fn of(span: SpanRef<'a>, scope: usize) -> Self {
        let link = |link: LinkRef<'a>| LinkRecord {
            trace_id: link.trace_id.0.get(),
            span_id: link.span_id.0.get(),
            flags: link.flags,
            trace_state: link.trace_state(),
            attributes: TableRecord::of(link.attributes()),
        };
        let tensor = |tensor: &'a Tensor| TensorRecord {
            name: &tensor.name,
            role: tensor.role as usize,
            dtype: tensor.dtype.name(),
            shape: tensor.shape.clone(),
            time: tensor.time,
            has_data: tensor.data.is_some(),
            data: tensor.bytes(),
            problem: tensor.problem,
            stats: tensor.stats,
        };
        Self {
            id: span.id.0.get(),
            parent_id: span.parent_id.map_or(0, |id| id.0.get()),
            remote_parent: span.remote_parent,
            flags: span.flags,
            trace_state: span.trace_state(),
            name: span.name(),
            kind: span.kind as usize,
            start: span.start,
            end: span.end,
            status: span.status,
            status_message: span.status_message(),
            sensitive_status: span.sensitive_status,
            scope,
            attributes: TableRecord::of(span.attributes()),
            facts: TableRecord::of(span.facts()),
            events: (span.events())
                .map(|event| {
                    (
                        event.name(),
                        event.time,
                        TableRecord::of(event.attributes()),
                    )
                })
                .collect(),
            links: span.links().map(link).collect(),
            tensors: span.tensors().map(tensor).collect(),
        }
    }

    fn add_to(
        self,
        trace: &mut Trace,
        origin: &Arc<Origin>,
        keep: impl Fn(&[u8]) -> Option<Bytes>,
    ) -> Option<()> {
        let (name, trace_state) = (trace.store(self.name), trace.store(self.trace_state));
        let index = trace.add_span(SpanId::new(self.id)?, name, self.start, origin);
        trace.set_status(index, self.status, self.status_message);
        let span = trace.span_mut(index);
        span.parent_id = SpanId::new(self.parent_id);
        span.remote_parent = self.remote_parent;
        span.flags = self.flags;
        span.trace_state = trace_state;
        span.kind = *KINDS.get(self.kind)?;
        span.end = self.end;
        span.sensitive_status = self.sensitive_status;
        self.attributes.fill(trace.attributes_mut(index));
        self.facts.fill(trace.facts_mut(index));
        for (name, time, attributes) in self.events {
            let name = trace.store(name);
            let event = trace.add_event(index, name, time);
            attributes.fill(trace.table_mut(Place::Event(index, event)));
        }
        for link in self.links {
            let to = (TraceId::new(link.trace_id)?, SpanId::new(link.span_id)?);
            let added = trace.add_link(index, to, link.flags, None, link.trace_state);
            link.attributes
                .fill(trace.table_mut(Place::Link(index, added)));
        }
        for tensor in self.tensors {
            let data = tensor.has_data.then(|| keep(tensor.data));
            let is_over_budget = matches!(data, Some(None));
            let made = Tensor {
                name: tensor.name.into(),
                role: *ROLES.get(tensor.role)?,
                dtype: DataType::from_name(tensor.dtype)?,
                shape: tensor.shape,
                time: tensor.time,
                data: data.flatten(),
                problem: (is_over_budget.then_some("over_budget")).or(tensor.problem.map(interned)),
                stats: tensor.stats,
            };
            trace.add_tensor(index, made);
        }
        Some(())
    }
}

impl<'a> TableRecord<'a> {
    fn of(table: TableRef<'a>) -> Self {
        let entries = table.iter().map(|entry| EntryRecord {
            key: entry.key().as_str(),
            value: match entry.value() {
                Value::Text(text) => ValueRecord::Text(text),
                other => ValueRecord::Other(other.into_owned()),
            },
            sensitive: entry.is_sensitive(),
            foreign: entry.is_foreign(),
        });
        Self {
            entries: entries.collect(),
            dropped: table.dropped,
        }
    }

    fn fill(self, mut table: TableMut<'_>) {
        table.count_dropped(self.dropped);
        for entry in self.entries {
            let key = Key::new(entry.key);
            match entry.value {
                ValueRecord::Text(text) => table.write(None, key, text, entry.sensitive),
                ValueRecord::Other(value) => table.write(None, key, value, entry.sensitive),
            }
            if entry.foreign {
                table.mark_foreign(table.read().len() - 1);
            }
        }
    }
}

impl Origins {
    fn of(&mut self, resource: Vec<EntryRecord<'_>>, scopes: &[[&str; 3]]) -> Vec<Arc<Origin>> {
        let mut attributes = OwnedTable::default();
        TableRecord {
            entries: resource,
            dropped: 0,
        }
        .fill(attributes.edit());
        if attributes != self.resource.attributes || self.by_scope.len() > MAX_SHARED {
            self.resource = Arc::new(Resource {
                attributes,
                ..Resource::default()
            });
            self.by_scope.clear();
        }
        let origin = |scope: &[&str; 3]| {
            let new = || {
                let [scope_name, scope_version, scope_schema] = scope.map(String::from);
                let resource = self.resource.clone();
                Arc::new(Origin {
                    resource,
                    scope_name,
                    scope_version,
                    scope_schema,
                    ..Origin::default()
                })
            };
            self.by_scope
                .entry(scope.map(String::from))
                .or_insert_with(new)
                .clone()
        };
        scopes.iter().map(origin).collect()
    }
}

/// Interns a string that is a constant in the sender. Returns `other` once the table is full.
fn interned(word: &str) -> &'static str {
    static WORDS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut words = WORDS.lock();
    if words.len() < MAX_SHARED && !words.contains(word) {
        words.insert(String::from(word).leak());
    }
    words.get(word).copied().unwrap_or("other")
}
