//! Brings the spans that vLLM, TensorRT-LLM and SGLang emit up to date. Each change removes its
//! own cause, so a second run changes nothing.

use spanloom_plugin::{Inherited, Span, SpanMut, TableMut, Value};

use crate::Genai;

const RENAMED: [(&str, &str); 5] = [
    ("gen_ai.usage.prompt_tokens", "gen_ai.usage.input_tokens"),
    (
        "gen_ai.usage.completion_tokens",
        "gen_ai.usage.output_tokens",
    ),
    (
        "gen_ai.usage.cached_tokens",
        "gen_ai.usage.cache_read.input_tokens",
    ),
    ("gen_ai.request.n", "gen_ai.request.choice.count"),
    ("gen_ai.system", "gen_ai.provider.name"),
];
const FINISH_REASONS: &str = "gen_ai.response.finish_reasons";
const KV_TIME: &str = "gen_ai.latency.kv_cache_transfer_time";

/// What an engine's span learns from the spans above it.
pub(crate) struct Outer {
    usage: Inherited<()>,
    model: Inherited<String>,
    operation: Inherited<String>,
}

impl Outer {
    pub(crate) fn new() -> Self {
        Self {
            usage: crate::outer_usage(),
            model: Inherited::new(|span| span.attributes().text("gen_ai.request.model")),
            operation: Inherited::new(|span| span.attributes().text("gen_ai.operation.name")),
        }
    }
}

/// The engine that made a request's span, if one did.
fn engine(span: Span<'_>) -> Option<&'static str> {
    let (attributes, name) = (span.attributes(), span.name());
    match attributes.text("module") {
        Some(module) if module.starts_with("sglang::") => {
            (module != "sglang::diffusion").then_some("sglang")
        }
        _ if name == "disaggregated_request" => Some("tensorrt_llm"),
        _ if name != "llm_request" || span.facts().get("llm.operation").is_some() => None,
        // The two share a name. Only TensorRT-LLM has these attributes.
        _ if [FINISH_REASONS, KV_TIME]
            .iter()
            .any(|key| attributes.get(key).is_some()) =>
        {
            Some("tensorrt_llm")
        }
        _ => Some("vllm"),
    }
}

pub(crate) fn update(span: SpanMut<'_>, options: &Genai, outer: &mut Outer) {
    let Some(engine) = engine(*span) else { return };
    let table = span.attributes();
    for entry in table.entries("gen_ai.") {
        let is_negative = entry.value.as_double().is_some_and(|number| number < 0.0);
        let may_be_negative = ["seed", "penalty"]
            .iter()
            .any(|end| entry.key.ends_with(end));
        if is_negative && !may_be_negative {
            table.remove(&entry.key);
        }
    }
    if table.double(KV_TIME) == Some(0.0) {
        table.remove(KV_TIME);
    }
    for (old, new) in RENAMED {
        let usual = |value: &Value| old == "gen_ai.request.n" && *value == Value::Int(1);
        fill(table, new, table.get(old).filter(|value| !usual(value)));
        if !options.legacy_names {
            table.remove(old);
        }
    }
    if let Some(top_k) = table.int("gen_ai.request.top_k") {
        table.set("gen_ai.request.top_k", top_k as f64);
    }
    if let Some(text) = table.text(FINISH_REASONS) {
        let reasons: Vec<Option<String>> =
            serde_json::from_str(&text).unwrap_or_else(|_| vec![Some(text)]);
        table.set(
            FINISH_REASONS,
            reasons.into_iter().flatten().collect::<Vec<_>>(),
        );
    }
    if outer.usage.above(*span).is_some() {
        table
            .entries("gen_ai.usage.")
            .iter()
            .for_each(|entry| table.remove(&entry.key));
    }

    let model = table
        .text("gen_ai.response.model")
        .or_else(|| outer.model.above(*span));
    fill(
        table,
        "gen_ai.request.model",
        model.or(options.model.clone()),
    );
    let operation = operation_of_id(table)
        .map(String::from)
        .or_else(|| outer.operation.above(*span));
    fill(table, "gen_ai.operation.name", operation);
    fill(
        table,
        "gen_ai.provider.name",
        Some(options.provider.as_deref().unwrap_or(engine)),
    );
    match table.text("gen_ai.operation.name") {
        Some(operation) => span.set_name(&crate::span_name(
            &operation,
            table.text("gen_ai.request.model").as_deref(),
        )),
        // SGLang's name has a part of the request's id in it.
        None if engine == "sglang" => span.set_name("llm_request"),
        None => {}
    }
}

fn fill(table: TableMut<'_>, key: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value.filter(|_| table.get(key).is_none()) {
        table.set(key, value);
    }
}

/// The OpenAI-compatible servers begin an id with what it is for.
fn operation_of_id(table: TableMut<'_>) -> Option<&'static str> {
    let id = table
        .text("gen_ai.request.id")
        .or_else(|| table.text("rid"))?;
    match id.split(['-', '_']).next()? {
        "chatcmpl" | "resp" => Some("chat"),
        "cmpl" => Some("text_completion"),
        "embd" => Some("embeddings"),
        _ => None,
    }
}
