//! Export requests. A trace is encoded once, and requests are put together from those bytes.

use std::sync::Arc;

use bytes::Bytes;

use super::cut::{MAX_SPAN_WEIGHT, cut};
use super::{json_writer, protobuf_writer};
use crate::model::{Origin, Span, Trace};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Encoding {
    Protobuf,
    Json,
}

/// Encoded spans of one trace and one origin, no larger than a request may be.
#[derive(Clone)]
pub(crate) struct Run {
    pub(crate) origin: Arc<Origin>,
    pub(crate) spans: u64,
    pub(crate) bytes: Vec<u8>,
}

/// An `ExportTraceServiceRequest` of one resource, which is encoded already.
#[derive(Clone, prost::Message)]
pub(crate) struct Request {
    #[prost(bytes = "bytes", tag = "1")]
    resource_spans: Bytes,
}

impl Request {
    /// The runs are in protobuf, and of one origin.
    pub(crate) fn new(runs: &[&Run]) -> Self {
        let resource_spans = protobuf_writer::resource_spans(&runs[0].origin, &bytes(runs)).into();
        Self { resource_spans }
    }
}

impl Encoding {
    pub(crate) fn encode(self, trace: &Trace) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::with_capacity(1);
        for span in &trace.spans {
            let same = runs.pop_if(|run| Arc::ptr_eq(&run.origin, &span.origin));
            let mut run = same.unwrap_or_else(|| Run::new(span));
            let before = run.bytes.len();
            self.append(trace, span, &mut run.bytes);
            if run.bytes.len() > MAX_SPAN_WEIGHT && before > 0 {
                let bytes = run.bytes.split_off(before);
                runs.push(std::mem::replace(
                    &mut run,
                    Run {
                        bytes,
                        ..Run::new(span)
                    },
                ));
            }
            run.spans += 1;
            runs.push(run);
        }
        runs
    }

    /// A span that is too large is cut and marked.
    fn append(self, trace: &Trace, span: &Span, out: &mut Vec<u8>) {
        let write = match self {
            Self::Protobuf => protobuf_writer::span,
            Self::Json => json_writer::span_and_comma,
        };
        let (before, mut max_weight) = (out.len(), MAX_SPAN_WEIGHT);
        write(trace, span, out);
        while out.len() - before > MAX_SPAN_WEIGHT {
            out.truncate(before);
            write(trace, &cut(span, max_weight), out);
            // A weight bounds the size in protobuf. JSON's escapes can take six times that.
            max_weight /= 2;
        }
    }

    /// The body of a request over HTTP. The runs are of one origin.
    pub(crate) fn body(self, runs: &[&Run]) -> Vec<u8> {
        match self {
            Self::Protobuf => prost::Message::encode_to_vec(&Request::new(runs)),
            Self::Json => json_writer::request(&runs[0].origin, &bytes(runs)),
        }
    }
}

impl Run {
    fn new(first: &Span) -> Self {
        Self {
            origin: first.origin.clone(),
            spans: 0,
            bytes: Vec::with_capacity(1000),
        }
    }

    /// The memory that it holds.
    pub(crate) fn weight(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity()
    }
}

fn bytes<'a>(runs: &[&'a Run]) -> Vec<&'a [u8]> {
    runs.iter().map(|run| &*run.bytes).collect()
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use prost::Message;

    use super::*;
    use crate::model::{
        Entry, Event, Link, SpanContext, SpanId, SpanKind, Status, Table, TraceId, Value,
    };
    use crate::otlp::{import, json_reader, write_json_line};

    /// The lengths cross those at which a length takes one more byte.
    fn text() -> impl Strategy<Value = String> {
        let length = prop_oneof![0..4usize, 100..140usize, 16_370..16_390usize];
        ("\\PC{0,3}", length).prop_map(|(head, length)| head + &"x".repeat(length))
    }

    fn table() -> impl Strategy<Value = Table> {
        let map = r#"{"kvlistValue":{"values":[{"key":"k","value":{"intValue":"1"}}]}}"#;
        let value = prop_oneof![
            text().prop_map(Value::Text),
            any::<bool>().prop_map(Value::Bool),
            any::<i64>().prop_map(Value::Int),
            any::<f64>().prop_map(Value::Double),
            any::<Vec<u8>>().prop_map(Value::Bytes),
            vec(text(), 0..3).prop_map(Value::Texts),
            vec(any::<bool>(), 1..3).prop_map(Value::Bools),
            vec(-1..2i64, 1..3).prop_map(Value::Ints),
            vec(any::<f64>(), 1..3).prop_map(Value::Doubles),
            prop_oneof![Just(map), Just("{}")].prop_map(|json| Value::Other(json.into())),
        ];
        (vec(("[a-c]{0,2}", value), 0..3), 0..300u32).prop_map(|(pairs, dropped)| {
            let mut table = Table {
                dropped,
                ..Table::default()
            };
            for (key, value) in pairs {
                table.put(Entry::new(key, value, false));
            }
            table
        })
    }

    prop_compose! {
        fn origin()(resource in table(), scope in table(), texts in any::<[String; 4]>()) -> Origin {
            let [resource_schema, scope_name, scope_version, scope_schema] = texts;
            Origin { resource, resource_schema, scope_name, scope_version, scope_schema, scope }
        }
    }

    prop_compose! {
        fn span()(
            (id, parent, start, end) in any::<(u64, u64, u64, u64)>(),
            (remote, dropped_events, dropped_links) in any::<(bool, u32, u32)>(),
            (name, attributes) in (text(), table()),
            kind in prop::sample::select(vec![SpanKind::Internal, SpanKind::Server, SpanKind::Client, SpanKind::Producer, SpanKind::Consumer]),
            status in prop_oneof![Just(Status::Unset), Just(Status::Ok), text().prop_map(Status::Error)],
            state in prop::option::of("[a-z]=[a-z]"),
            events in vec((text(), any::<u64>(), table()), 0..3),
            links in vec(table(), 0..2),
        ) -> Span {
            let trace_state = state.map(Arc::from);
            let context = SpanContext { state: trace_state.clone(), ..SpanContext::new(TraceId::nonzero(7), SpanId::nonzero(end), remote) };
            let event = |(name, time, attributes): (String, _, _)| Event { attributes, ..Event::new(name, time) };
            Span {
                parent_id: SpanId::new(parent % 3),
                remote_parent: remote,
                events: events.into_iter().map(event).collect(),
                links: links.into_iter().map(|attributes| Link { context: context.clone(), attributes }).collect(),
                trace_state, kind, end, status, attributes, dropped_events, dropped_links,
                ..Span::new(SpanId::nonzero(id), name, start, Arc::default())
            }
        }
    }

    fn trace(mut spans: Vec<Span>, origin: Origin) -> Trace {
        let origin = Arc::new(origin);
        spans
            .iter_mut()
            .for_each(|span| span.origin = origin.clone());
        Trace {
            spans: spans.clone(),
            ..import::assemble(TraceId::nonzero(1), spans)
        }
    }

    fn body(encoding: Encoding, trace: &Trace) -> Vec<u8> {
        encoding.body(&encoding.encode(trace).iter().collect::<Vec<_>>())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn opentelemetrys_own_decoder_reads_back_every_field(spans in vec(span(), 1..3), origin in origin()) {
            let trace = trace(spans, origin);
            let request = ExportTraceServiceRequest::decode(&*body(Encoding::Protobuf, &trace))?;
            let (ids, spans): (Vec<_>, Vec<_>) = import::request(request).unwrap().into_iter().unzip();
            prop_assert!(ids.iter().all(|&id| id == trace.id));
            prop_assert_eq!(format!("{spans:?}"), format!("{:?}", trace.spans));
        }

        #[test]
        fn the_json_reader_reads_back_every_field(spans in vec(span(), 1..3), origin in origin()) {
            let trace = trace(spans, origin);
            let request = json_reader::request(&serde_json::from_slice(&body(Encoding::Json, &trace))?).unwrap();
            let (_, spans): (Vec<_>, Vec<_>) = import::request(request).unwrap().into_iter().unzip();
            prop_assert_eq!(format!("{spans:?}"), format!("{:?}", trace.spans));
        }

        #[test]
        fn a_request_in_json_is_a_line_of_the_file(spans in vec(span(), 1..3), origin in origin()) {
            let trace = trace(spans, origin);
            let line = write_json_line(&trace, false);
            prop_assert_eq!(body(Encoding::Json, &trace), line.trim_ascii_end());
        }
    }
}
