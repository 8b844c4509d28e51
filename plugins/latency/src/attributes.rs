//! The attributes by which requests can be told apart, such as the tenant or the pod.

use spanloom_plugin::text::printable;
use spanloom_plugin::{SpanView, Value, ValueRef};

const MAX_ATTRIBUTES: usize = 32;
const MAX_CHARS: usize = 120;

/// The prefixes of measurements, outcomes and ids. A slow request has those because it was slow, or
/// shares them with no other.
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

/// A key says whose a request is if it has one of these words, as `tenant.id` and `x_team` do. The best is first.
const OWNERS: [&str; 9] = [
    "tenant", "team", "customer", "org", "project", "app", "user", "enduser", "session",
];

/// Those of `spans` and then of the first one's process, as text. Of two with one key, the first counts.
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

/// The position of the attribute that says whose request it is.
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
        // Any other fraction is a measurement.
        ValueRef::Double(number) => key
            .starts_with("gen_ai.request.")
            .then(|| number.to_string()),
        ValueRef::Compound(Value::Texts(texts)) => Some(printable(&texts.join(", "), MAX_CHARS)),
        ValueRef::Compound(_) => None,
    }
}
