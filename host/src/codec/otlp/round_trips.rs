//! Property tests of the writers and the readers, with OpenTelemetry's generated types as the oracle.

use std::sync::Arc;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::span::{Event, Link};
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, Status};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use prost::Message;

use super::{DecodeError, Encoding, Received, import, read_json, read_protobuf, write_json_line};
use crate::model::Trace;
use crate::support::budget::Budget;

/// The lengths cross those at which a length takes one more byte.
fn text() -> impl Strategy<Value = String> {
    let length = prop_oneof![0..4usize, 100..140usize, 16_370..16_390usize];
    ("\\PC{0,3}", length).prop_map(|(head, length)| head + &"x".repeat(length))
}

fn any_value() -> impl Strategy<Value = AnyValue> {
    let wrap = |value| AnyValue { value };
    let array = move |items: Vec<Any>| {
        let values = items.into_iter().map(Some).map(wrap).collect();
        Any::ArrayValue(ArrayValue { values })
    };
    let map = KeyValueList {
        values: vec![pair(("k".into(), wrap(Some(Any::IntValue(1)))))],
    };
    let value = prop_oneof![
        text().prop_map(Any::StringValue),
        any::<bool>().prop_map(Any::BoolValue),
        any::<i64>().prop_map(Any::IntValue),
        any::<f64>().prop_map(Any::DoubleValue),
        any::<Vec<u8>>().prop_map(Any::BytesValue),
        vec(text().prop_map(Any::StringValue), 0..3).prop_map(array),
        vec(any::<bool>().prop_map(Any::BoolValue), 1..3).prop_map(array),
        vec((-1..2i64).prop_map(Any::IntValue), 1..3).prop_map(array),
        vec(any::<f64>().prop_map(Any::DoubleValue), 1..3).prop_map(array),
        Just(Any::KvlistValue(map)),
    ];
    prop::option::weighted(0.95, value).prop_map(wrap)
}

fn pair((key, value): (String, AnyValue)) -> KeyValue {
    let value = Some(value);
    KeyValue {
        key,
        value,
        ..KeyValue::default()
    }
}

/// Attributes, and a count of dropped ones. A long key is not numbered.
fn table() -> impl Strategy<Value = (Vec<KeyValue>, u32)> {
    let pairs = btree_map("[a-c]{0,2}|[a-c]{130}", any_value(), 0..3);
    (
        pairs.prop_map(|pairs| pairs.into_iter().map(pair).collect()),
        0..300u32,
    )
}

prop_compose! {
    fn span()(
        (id, parent, start_time_unix_nano, end_time_unix_nano) in (1..u64::MAX, 0..3u64, any::<u64>(), any::<u64>()),
        (remote, dropped_events_count, dropped_links_count) in any::<(bool, u32, u32)>(),
        (name, (attributes, dropped_attributes_count)) in (text(), table()),
        (kind, code, message) in (1..6, 0..3, text()),
        trace_state in "([a-z]=[a-z])?",
        events in vec((text(), any::<u64>(), table()), 0..3),
        links in vec(table(), 0..2),
    ) -> Span {
        let event = |(name, time_unix_nano, (attributes, dropped_attributes_count))| {
            Event { name, time_unix_nano, attributes, dropped_attributes_count }
        };
        let link = |(attributes, dropped_attributes_count)| Link {
            trace_id: vec![7; 16], span_id: vec![8; 8], trace_state: trace_state.clone(), flags: if remote { 0x301 } else { 0 },
            attributes, dropped_attributes_count,
        };
        Span {
            trace_id: vec![1; 16],
            span_id: id.to_be_bytes().into(),
            parent_span_id: if parent == 0 { Vec::new() } else { parent.to_be_bytes().into() },
            flags: if remote { 0x301 } else { 0x101 },
            events: events.into_iter().map(event).collect(),
            links: links.into_iter().map(link).collect(),
            status: Some(Status { code, message: if code == 2 { message } else { String::new() } }),
            trace_state, name, kind, start_time_unix_nano, end_time_unix_nano, attributes,
            dropped_attributes_count, dropped_events_count, dropped_links_count,
        }
    }
}

prop_compose! {
    fn scope_spans()(
        [name, version, schema_url] in any::<[String; 3]>(), (attributes, dropped_attributes_count) in table(), spans in vec(span(), 1..3),
    ) -> ScopeSpans {
        let scope = Some(InstrumentationScope { name, version, attributes, dropped_attributes_count });
        ScopeSpans { scope, spans, schema_url }
    }
}

prop_compose! {
    fn resource_spans()(
        schema_url in any::<String>(), (attributes, dropped_attributes_count) in table(), scope_spans in vec(scope_spans(), 1..3),
    ) -> ResourceSpans {
        let resource = Some(Resource { attributes, dropped_attributes_count, ..Resource::default() });
        ResourceSpans { resource, scope_spans, schema_url }
    }
}

fn request() -> impl Strategy<Value = ExportTraceServiceRequest> {
    vec(resource_spans(), 1..3)
        .prop_map(|resource_spans| ExportTraceServiceRequest { resource_spans })
}

/// The spans stay in their order.
fn merged(spans: Vec<Trace>) -> Trace {
    let append = |mut all: Trace, one| {
        all.append(one);
        all
    };
    spans.into_iter().reduce(append).unwrap()
}

fn imported(request: ExportTraceServiceRequest) -> Trace {
    let (mut spans, scratch) = (Vec::new(), &mut Trace::default());
    for group in request.resource_spans {
        let resource = Arc::new(import::resource(group.resource.unwrap(), group.schema_url));
        for group in group.scope_spans {
            let origin =
                import::origin(resource.clone(), group.scope.unwrap(), group.schema_url).into();
            spans.extend(
                group
                    .spans
                    .into_iter()
                    .map(|span| import::span(span, &origin, scratch).unwrap()),
            );
        }
    }
    merged(spans)
}

fn trace() -> impl Strategy<Value = Trace> {
    request().prop_map(imported)
}

fn body(encoding: Encoding, trace: &Trace) -> Vec<u8> {
    let spans = encoding.encode(trace, &mut Vec::new());
    encoding
        .request(&spans)
        .parts()
        .flatten()
        .copied()
        .collect()
}

fn read(encoding: Encoding, body: &[u8], budget: &Arc<Budget>) -> Result<Received, DecodeError> {
    match encoding {
        Encoding::Protobuf => read_protobuf(body, Received::new(budget, 0)),
        Encoding::Json => read_json(body, Received::new(budget, 0)),
    }
}

fn encodings() -> impl Strategy<Value = Encoding> {
    prop_oneof![Just(Encoding::Protobuf), Just(Encoding::Json)]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..crate::seeded() })]

    #[test]
    fn opentelemetrys_own_decoder_reads_back_every_field(request in request()) {
        let body = body(Encoding::Protobuf, &imported(request.clone()));
        prop_assert_eq!(ExportTraceServiceRequest::decode(&*body)?, request);
    }

    #[test]
    fn our_readers_read_every_field_and_give_back_every_byte(request in request(), encoding in encodings()) {
        let budget = Budget::new(64 << 20);
        let sent = match encoding {
            Encoding::Protobuf => request.encode_to_vec(),
            Encoding::Json => body(encoding, &imported(request.clone())),
        };
        let Received { spans, lease, .. } = read(encoding, &sent, &budget).unwrap();
        prop_assert!(budget.used() >= spans.iter().map(Trace::footprint).sum());
        let again = body(Encoding::Protobuf, &merged(spans));
        prop_assert_eq!(ExportTraceServiceRequest::decode(&*again)?, request);
        drop(lease);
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
        prop_assert!(cut_short.map_or(0, |received| received.spans.len()) < trace.spans().len());
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut body) = *byte);
        let damaged = read(encoding, &body, &budget).err();
        prop_assert!(matches!(damaged, None | Some(DecodeError::Malformed(_))) && budget.used() == 0);
    }

    #[test]
    fn a_request_in_json_is_a_line_of_the_file(mut request in request()) {
        request.resource_spans.iter_mut().for_each(|group| group.scope_spans.truncate(1));
        let (trace, mut line) = (imported(request), Vec::new());
        write_json_line(&trace, false, &mut line);
        prop_assert_eq!(body(Encoding::Json, &trace), line.trim_ascii_end());
    }
}
