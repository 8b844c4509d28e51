//! Property tests of the writers and the readers, with OpenTelemetry's own decoder as the oracle.

use std::sync::Arc;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use proptest::collection::vec;
use proptest::prelude::*;
use prost::Message;

use super::{DecodeError, Encoding, Received, import, read_json, read_protobuf, write_json_line};
use crate::model::{
    Entry, Event, Link, Origin, Resource, Span, SpanContext, SpanId, SpanKind, Status, Table,
    Trace, TraceId, Value,
};
use crate::support::budget::Budget;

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
        let [schema, scope_name, scope_version, scope_schema] = texts;
        let resource = Arc::new(Resource { attributes: resource, schema, ..Resource::default() });
        Origin { resource, scope_name, scope_version, scope_schema, scope, ..Origin::default() }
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
            sensitive_status: matches!(status, Status::Error(_)),
            events: events.into_iter().map(event).collect(),
            links: links.into_iter().map(|attributes| Link { context: context.clone(), attributes }).collect(),
            trace_state, kind, end, status, attributes, dropped_events, dropped_links,
            ..Span::new(SpanId::nonzero(id), name, start, Arc::default())
        }
    }
}

prop_compose! {
    /// Up to two resources with up to two scopes each, their spans in the order of a request.
    fn trace()(resources in vec(vec((origin(), vec(span(), 1..3)), 1..3), 1..3)) -> Trace {
        let mut spans = Vec::new();
        for scopes in resources {
            let resource = scopes[0].0.resource.clone();
            for (origin, own) in scopes {
                let origin = Arc::new(Origin { resource: resource.clone(), ..origin });
                spans.extend(own.into_iter().map(|span| Span { origin: origin.clone(), ..span }));
            }
        }
        Trace { spans: spans.clone(), ..import::assemble(TraceId::nonzero(1), spans) }
    }
}

fn body(encoding: Encoding, trace: &Trace) -> Vec<u8> {
    encoding.request(&*encoding.encode(trace))
}

fn read(encoding: Encoding, body: &[u8], budget: &Arc<Budget>) -> Result<Received, DecodeError> {
    match encoding {
        Encoding::Protobuf => read_protobuf(body, Received::new(budget, 0)),
        Encoding::Json => read_json(body, Received::new(budget, 0)),
    }
}

fn shown<'a>(spans: impl Iterator<Item = (TraceId, &'a Span)>) -> String {
    format!("{:?}", Vec::from_iter(spans))
}

fn encodings() -> impl Strategy<Value = Encoding> {
    prop_oneof![Just(Encoding::Protobuf), Just(Encoding::Json)]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..crate::seeded() })]

    #[test]
    fn opentelemetrys_own_decoder_reads_back_every_field(trace in trace()) {
        let request = ExportTraceServiceRequest::decode(&*body(Encoding::Protobuf, &trace))?;
        let mut spans = Vec::new();
        for group in request.resource_spans {
            let resource = Arc::new(import::resource(group.resource.unwrap(), group.schema_url));
            for group in group.scope_spans {
                let origin = import::origin(resource.clone(), group.scope.unwrap(), group.schema_url).into();
                spans.extend(group.spans.into_iter().map(|span| import::span(span, &origin).unwrap()));
            }
        }
        let sent = trace.spans.iter().map(|span| (trace.id, span));
        prop_assert_eq!(shown(spans.iter().map(|(id, span)| (*id, span))), shown(sent));
    }

    #[test]
    fn our_readers_read_back_every_field_and_give_back_every_byte(trace in trace(), encoding in encodings()) {
        let budget = Budget::new(64 << 20);
        let received = read(encoding, &body(encoding, &trace), &budget).unwrap();
        let sent = trace.spans.iter().map(|span| (trace.id, span));
        prop_assert_eq!(shown(received.spans.iter().map(|(id, span)| (*id, span))), shown(sent));
        prop_assert!(budget.used() >= received.spans.iter().map(|(_, span)| span.footprint()).sum());
        drop(received);
        prop_assert_eq!(budget.used(), 0);
    }

    #[test]
    fn a_request_is_too_large_whatever_else_is_held(trace in trace(), encoding in encodings(), max in 0..200_000usize) {
        let (budget, body) = (Budget::new(max), body(encoding, &trace));
        let alone = read(encoding, &body, &budget).err();
        prop_assert!(matches!(alone, None | Some(DecodeError::TooLarge)) && budget.take(max));
        prop_assert_eq!(read(encoding, &body, &budget).err(), alone.or(Some(DecodeError::Full)));
    }

    #[test]
    fn damage_is_an_error_or_other_spans(trace in trace(), encoding in encodings(), damage in vec(any::<(prop::sample::Index, u8)>(), 1..9), end in any::<prop::sample::Index>()) {
        let (budget, mut body) = (Budget::new(64 << 20), body(encoding, &trace));
        let cut_short = read(encoding, &body[..end.index(body.len())], &budget);
        prop_assert!(cut_short.map_or(0, |received| received.spans.len()) < trace.spans.len());
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut body) = *byte);
        let damaged = read(encoding, &body, &budget).err();
        prop_assert!(matches!(damaged, None | Some(DecodeError::Malformed(_))) && budget.used() == 0);
    }

    #[test]
    fn a_request_in_json_is_a_line_of_the_file(mut trace in trace()) {
        let first = trace.spans[0].origin.clone();
        trace.spans.retain(|span| Arc::ptr_eq(&span.origin, &first));
        let line = write_json_line(&trace, false);
        prop_assert_eq!(body(Encoding::Json, &trace), line.trim_ascii_end());
    }
}
