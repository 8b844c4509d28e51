//! Updates the spans that vLLM, TensorRT-LLM and SGLang emit to the current conventions. Every change is
//! idempotent, so a second run changes nothing.

use spanloom_plugin::{Key, SpanView, Value, ValueRef, key};

use crate::Options;
use crate::edited::Attributes;
use crate::parts::Part;
use crate::provider::SELF_HOSTED;

/// The context that an engine's span inherits from its ancestors.
#[derive(Clone, Copy, Default)]
pub(crate) struct Outer<'a> {
    pub(crate) model: Option<&'a str>,
    pub(crate) operation: Option<&'a str>,
    /// The index and provider of the nearest server span that has a provider. Client spans are skipped, since
    /// a client knows only whose API it speaks.
    pub(crate) server: Option<(u32, &'a str)>,
}

pub(crate) fn update<'a>(
    attributes: &mut Attributes<'a, '_, '_>,
    engine: &'static str,
    part: Part,
    options: &'a Options,
    outer: Outer<'a>,
) {
    if part != Part::First {
        set_to_zero(
            attributes,
            [
                key!("gen_ai.usage.prompt_tokens"),
                key!("gen_ai.usage.input_tokens"),
            ],
        );
        attributes.remove_where(|key, _| key.as_str().starts_with("gen_ai.usage.cache"));
    }
    if part == Part::Preparation {
        set_to_zero(
            attributes,
            [
                key!("gen_ai.usage.completion_tokens"),
                key!("gen_ai.usage.output_tokens"),
            ],
        );
    }
    clean(attributes, options);
    complete(attributes, engine, options, outer);
}

/// Zeroes the counts rather than removing them, so that the remaining usage can still be priced.
fn set_to_zero(attributes: &mut Attributes<'_, '_, '_>, keys: [Key<'static>; 2]) {
    for key in keys {
        if attributes.get(key).is_some() {
            attributes.set(key, 0);
        }
    }
}

fn finish_reasons() -> Key<'static> {
    key!("gen_ai.response.finish_reasons")
}

fn kv_time() -> Key<'static> {
    key!("gen_ai.latency.kv_cache_transfer_time")
}

/// The engine that emitted this request span, or `None` for any other span.
pub(crate) fn engine(span: SpanView<'_>) -> Option<&'static str> {
    let (attributes, name) = (span.attributes(), span.name());
    match attributes.text(key!("module")) {
        Some(module) if module.starts_with("sglang::") => {
            (module != "sglang::diffusion").then_some("sglang")
        }
        _ if name == "disaggregated_request" => Some("tensorrt_llm"),
        _ if name != "llm_request" || span.facts().get(key!("llm.operation")).is_some() => None,
        // vLLM and TensorRT-LLM use the same span name. Only TensorRT-LLM has these attributes.
        _ if attributes
            .get(finish_reasons())
            .or(attributes.get(kv_time()))
            .is_some() =>
        {
            Some("tensorrt_llm")
        }
        _ => Some("vllm"),
    }
}

/// Fixes the attributes that the engine wrote.
fn clean(attributes: &mut Attributes<'_, '_, '_>, options: &Options) {
    attributes.remove_where(|key, value| {
        let is_negative = value.as_double().is_some_and(|number| number < 0.0);
        let may_be_negative = || {
            ["seed", "penalty"]
                .iter()
                .any(|end| key.as_str().ends_with(end))
        };
        is_negative && key.as_str().starts_with("gen_ai.") && !may_be_negative()
    });
    if attributes.get(kv_time()).and_then(ValueRef::as_double) == Some(0.0) {
        attributes.remove(kv_time());
    }
    let choices = key!("gen_ai.request.n");
    for (old, new) in [
        (
            key!("gen_ai.usage.prompt_tokens"),
            key!("gen_ai.usage.input_tokens"),
        ),
        (
            key!("gen_ai.usage.completion_tokens"),
            key!("gen_ai.usage.output_tokens"),
        ),
        (
            key!("gen_ai.usage.cached_tokens"),
            key!("gen_ai.usage.cache_read.input_tokens"),
        ),
        (choices, key!("gen_ai.request.choice.count")),
        (key!("gen_ai.system"), key!("gen_ai.provider.name")),
    ] {
        let Some(value) = attributes.get(old) else {
            continue;
        };
        let is_usual = old == choices && value == ValueRef::Int(1);
        attributes.fill(new, Some(value).filter(|_| !is_usual));
        if !options.legacy_names {
            attributes.remove(old);
        }
    }
    let (span, top_k) = (attributes.span, key!("gen_ai.request.top_k"));
    if let Some(ValueRef::Int(number)) = attributes.get(top_k) {
        attributes.batch.set_attribute(span, top_k, number as f64);
    }
    if let Some(text) = attributes.text(finish_reasons()) {
        let reasons: Vec<Option<String>> =
            serde_json::from_str(text).unwrap_or_else(|_| vec![Some(text.into())]);
        let reasons = Value::Texts(reasons.into_iter().flatten().collect());
        attributes
            .batch
            .set_attribute(span, finish_reasons(), &reasons);
    }
}

/// Adds what the engine left out, and names the span.
fn complete<'a>(
    attributes: &mut Attributes<'a, '_, '_>,
    engine: &'static str,
    options: &'a Options,
    outer: Outer<'a>,
) {
    let (model_key, operation_key) = (key!("gen_ai.request.model"), key!("gen_ai.operation.name"));
    let model = attributes
        .text(key!("gen_ai.response.model"))
        .or(outer.model);
    attributes.fill(model_key, model.or(options.model.as_deref()));
    attributes.fill(
        operation_key,
        operation_of_id(attributes).or(outer.operation),
    );
    let provider_key = key!("gen_ai.provider.name");
    let named_above = outer
        .server
        .map(|(_, name)| name)
        .filter(|&name| name != SELF_HOSTED);
    let provider = options
        .provider
        .as_deref()
        .or(named_above)
        .unwrap_or(engine);
    attributes.fill(provider_key, Some(provider));
    if let (Some((server, SELF_HOSTED)), Some(own)) = (outer.server, attributes.text(provider_key))
    {
        attributes.batch.set_attribute(server, provider_key, own);
    }
    let name = match attributes.text(operation_key) {
        Some(operation) => crate::span_name(operation, attributes.text(model_key)),
        // SGLang's span name contains part of the request id.
        None if engine == "sglang" => "llm_request".into(),
        None => return,
    };
    attributes.batch.set_name(attributes.span, &name);
}

/// Infers the operation from the request id's prefix, which OpenAI-compatible servers set by endpoint.
fn operation_of_id(attributes: &Attributes<'_, '_, '_>) -> Option<&'static str> {
    let id =
        (attributes.text(key!("gen_ai.request.id"))).or_else(|| attributes.text(key!("rid")))?;
    match id.split(['-', '_']).next()? {
        "chatcmpl" | "resp" => Some("chat"),
        "cmpl" => Some("text_completion"),
        "embd" => Some("embeddings"),
        _ => None,
    }
}
