//! Spans made by other tracers: engines, client instrumentation, and other hosts.

use spanloom_plugin::{Batch, Snapshot, SpanKind, SpanView, Trace, key};

use crate::call::{Author, Call, ESTIMATE_PREFIX, Role, USAGE_PREFIX};
use crate::edited::Attributes;
use crate::engines::{self, Outer};
use crate::parts::Part;
use crate::{Options, other_names, provider, sglang};

/// Whether another tracer has described a call or an agent on the span.
pub(crate) fn is_collected(span: SpanView<'_>) -> bool {
    span.attributes().has_prefix("gen_ai.") || span.attributes().has_prefix("openinference.")
}

/// Updates the collected spans to the current conventions, and replaces their entries in `calls`.
///
/// `before` identifies the collected spans, and `now` also has the attributes that this plugin has written.
/// Those attributes are on spans already selected for their facts, so both snapshots have the same spans.
pub(crate) fn update_all<'a>(
    trace: Trace<'_>,
    before: &Snapshot<'_>,
    now: &'a Snapshot<'_>,
    parts: &[Part],
    options: &'a Options,
    calls: &mut [Call<'a>],
    batch: &mut Batch<'_>,
) {
    // The context that each span passes to its descendants.
    let mut handed: Vec<Outer<'a>> = Vec::with_capacity(now.spans().len());
    for ((was, span), call) in before.spans().zip(now.spans()).zip(calls) {
        let outer = span
            .ancestor()
            .map_or(Outer::default(), |above| handed[above.position()]);
        let mut attributes = Attributes::new(span, batch);
        if is_collected(was) && call.role == Role::Other {
            let (engine, part) = (engines::engine(span), parts[span.position()]);
            match engine {
                Some(engine) => engines::update(&mut attributes, engine, part, options, outer),
                None => other_names::translate(&mut attributes),
            }
            if engine == Some("sglang") {
                sglang::mend_first_token(trace, span, &mut attributes);
            }
            tell_the_filters(&mut attributes);
            *call = Call {
                is_part: part != Part::First,
                ..describe(span, &attributes, engine.is_some())
            };
            // These engines have a span for each choice, with only that choice's output tokens.
            call.choices
                .take_if(|_| matches!(engine, Some("vllm" | "sglang")));
        } else if is_collected(was) {
            // The span comes from another host, which exported its facts too.
            call.author = Author::OtherTracer;
            call.amounts = describe(span, &attributes, false).amounts;
        }
        let provider = attributes.text(key!("gen_ai.provider.name"));
        handed.push(Outer {
            model: attributes
                .text(key!("gen_ai.request.model"))
                .or(outer.model),
            operation: attributes
                .text(key!("gen_ai.operation.name"))
                .or(outer.operation),
            server: (provider.filter(|_| span.kind() == SpanKind::Server))
                .map(|provider| (span.index(), provider))
                .or(outer.server),
        });
    }
}

fn describe<'a>(
    span: SpanView<'a>,
    attributes: &Attributes<'a, '_, '_>,
    is_engines: bool,
) -> Call<'a> {
    let is_amount = |key: &str| {
        [USAGE_PREFIX, ESTIMATE_PREFIX, "spanloom.cost."]
            .iter()
            .any(|prefix| key.starts_with(prefix))
    };
    let amounts = Vec::from_iter(
        attributes
            .entries
            .iter()
            .copied()
            .filter(|(key, _)| is_amount(key.as_str())),
    );
    let models = [key!("gen_ai.request.model"), key!("gen_ai.response.model")]
        .map(|key| attributes.text(key));
    let role = match attributes.text(key!("gen_ai.operation.name")) {
        Some(operation) => Role::of_operation(operation),
        None if is_engines => Role::Model(None),
        None if other_names::is_agent(attributes) => Role::Agent,
        None if amounts.is_empty() => Role::Other,
        None if models == [None; 2] => Role::Agent,
        // The older conventions did not name the operation.
        None => Role::Model(None),
    };
    let cloud = other_names::provider(attributes).filter(|_| !is_engines && !amounts.is_empty());
    let number = |key| {
        attributes
            .get(key)?
            .as_double()
            .filter(|&number| number >= 0.0)
    };
    Call {
        span: span.index(),
        role,
        author: if is_engines {
            Author::Engine
        } else {
            Author::OtherTracer
        },
        models,
        cloud: cloud.and_then(|named| {
            provider::cloud_of_client(named, span.live().attributes().text("server.address"))
        }),
        amounts,
        first_token: number(key!("gen_ai.latency.time_to_first_token")),
        choices: number(key!("gen_ai.request.choice.count")).or(number(key!("gen_ai.request.n"))),
        is_part: false,
        counted_before: None,
    }
}

/// Copies the attributes that the host's filters need to facts, since filters know no convention's names.
fn tell_the_filters(attributes: &mut Attributes<'_, '_, '_>) {
    for (fact, first, second) in [
        (
            key!("request.model"),
            key!("gen_ai.request.model"),
            key!("gen_ai.response.model"),
        ),
        (
            key!("request.id"),
            key!("gen_ai.request.id"),
            key!("gen_ai.response.id"),
        ),
        (
            key!("request.time_to_first_token"),
            key!("gen_ai.latency.time_to_first_token"),
            key!("gen_ai.response.time_to_first_chunk"),
        ),
    ] {
        if let Some(value) = attributes.get(first).or_else(|| attributes.get(second)) {
            attributes.batch.set_fact(attributes.span, fact, value);
        }
    }
}
