//! The attributes that distinguish groups of requests, such as the tenant or the pod.

use spanloom_plugin::text::printable;
use spanloom_plugin::{SpanView, Value, ValueRef};

const MAX_ATTRIBUTES: usize = 32;
const MAX_CHARS: usize = 120;

/// Key prefixes of measurements, outcomes and ids. These cannot explain slowness: they either result from it
/// or are unique to one request.
const NOT_TRAITS: [&str; 30] = [
    "conversation.",
    "diffusion.first_nan.",
    "diffusion.request",
    "diffusion.steps.slowest",
    "envoy.request_id",
    "error.",
    "gen_ai.conversation.id",
    "gen_ai.estimated.",
    "gen_ai.latency.",
    "gen_ai.partial.",
    "gen_ai.request.id",
    "gen_ai.request.model",
    "gen_ai.request.seed",
    "gen_ai.response.chunks",
    "gen_ai.response.finish_reasons",
    "gen_ai.response.id",
    "gen_ai.usage.",
    "jsonrpc.",
    "llm.token_count.",
    "mcp.session.id",
    "prompt_cache.missed_",
    "request.others_in_flight",
    "spanloom.",
    "telemetry.",
    "tensor.",
    "triton.first_non_finite.",
    "triton.model_name",
    "triton.request_id",
    "triton.trace_id",
    "triton.trace_parent_id",
];

/// A key identifies a request's owner if it contains one of these words, as `tenant.id` and `x_team` do.
/// Earlier words take precedence.
const OWNERS: [&str; 9] = [
    "tenant", "team", "customer", "org", "project", "app", "user", "enduser", "session",
];

/// The attributes of `spans`, and then of the first span's resource, as text. If a key repeats, the first
/// value wins.
pub(crate) fn of(spans: &[SpanView<'_>]) -> Vec<(String, String)> {
    let mut found = Vec::<(String, String)>::new();
    let mut add = |key: &str, value: ValueRef<'_>, is_sensitive: bool| {
        if !is_sensitive
            && found.len() < MAX_ATTRIBUTES
            && is_trait(key)
            && found.iter().all(|(known, _)| known != key)
            && let Some(text) = as_text(key, value)
        {
            found.push((printable(key, MAX_CHARS), text));
        }
    };
    for span in spans {
        for entry in span.attributes().iter() {
            add(entry.key.as_str(), entry.value, entry.sensitive);
        }
        for fact in span.facts().iter() {
            if let Some(key) = fact.key.as_str().strip_prefix("inherited.") {
                add(key, fact.value, fact.sensitive);
            }
        }
    }
    for entry in spans
        .iter()
        .take(1)
        .flat_map(|span| span.live().resource().entries(""))
    {
        add(&entry.key, (&entry.value).into(), entry.sensitive);
    }
    found
}

/// The position of the attribute that identifies the request's owner.
pub(crate) fn owner(attributes: &[(String, String)]) -> Option<usize> {
    let rank = |key: &str| {
        let words = key
            .split(['.', '_', '-'])
            .filter(|_| !key.contains("agent"));
        words
            .filter_map(|word| OWNERS.iter().position(|owner| *owner == word))
            .min()
    };
    let ranked = attributes
        .iter()
        .enumerate()
        .filter_map(|(position, (key, _))| Some((rank(key)?, position)));
    ranked.min().map(|(_, position)| position)
}

fn is_trait(key: &str) -> bool {
    key == "diffusion.requested_steps" || !NOT_TRAITS.iter().any(|prefix| key.starts_with(prefix))
}

fn as_text(key: &str, value: ValueRef<'_>) -> Option<String> {
    match value {
        ValueRef::Text(text) => Some(printable(text, MAX_CHARS)),
        ValueRef::Boolean(boolean) => Some(boolean.to_string()),
        ValueRef::Int(number) => Some(number.to_string()),
        // A double is a measurement unless it is a request parameter.
        ValueRef::Double(number) => key
            .starts_with("gen_ai.request.")
            .then(|| number.to_string()),
        ValueRef::Compound(Value::Texts(texts)) => Some(printable(&texts.join(", "), MAX_CHARS)),
        ValueRef::Compound(_) => None,
    }
}
