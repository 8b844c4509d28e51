//! One JSON line for each request to a model: who asked, and what it used.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use billing::Count;
use latency::is_genai_call;
use serde::Deserialize;
use serde_json::{Map, Value as Json};
use spanloom_plugin::{
    Format, Output, Result, Selection, SpanView, StatusCode, TableView, Trace, ValueRef, export,
};

type Line = Map<String, Json>;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Usage {
    /// Attributes to copy to the line under their own keys, from the request's span or an ancestor.
    attributes: Vec<String>,
}

/// Each key of a line, and the attributes that may give its value.
const DESCRIPTION: [(&str, &[&str]); 8] = [
    ("operation", &["gen_ai.operation.name"]),
    ("provider", &["gen_ai.provider.name"]),
    ("model", &["gen_ai.request.model", "triton.model_name"]),
    ("response_model", &["gen_ai.response.model"]),
    (
        "id",
        &[
            "gen_ai.response.id",
            "gen_ai.request.id",
            "triton.request_id",
        ],
    ),
    (
        "time_to_first_token",
        &["gen_ai.latency.time_to_first_token"],
    ),
    ("error", &["error.type"]),
    ("conversation", &["conversation.id"]),
];

/// Keys that say how a cost was calculated. They come from the spans whose usage counts.
const PRICING: [(&str, &[&str]); 3] = [
    ("price_source", &["spanloom.cost.source"]),
    ("currency", &["spanloom.cost.currency"]),
    (
        "service_tier",
        &[
            "openai.response.service_tier",
            "gen_ai.response.service_tier",
        ],
    ),
];

const PARTLY_PRICED: &str = "partly_priced";

/// The amounts that are not in [`Count::ALL`]. Each key is also the suffix of its attribute.
const OTHER_AMOUNTS: [&str; 4] = ["cost", "other_tool_calls", "reported_cost", "total_tokens"];

/// The counts of a stream that did not finish.
const PARTIAL: [(&str, &str); 3] = [
    ("partial_chunks", "gen_ai.partial.chunks"),
    ("partial_input_tokens", "gen_ai.partial.input_tokens"),
    ("partial_output_tokens", "gen_ai.partial.output_tokens"),
];

/// How many spans, going upwards, are searched for each of `attributes`.
const MAX_ANCESTORS: usize = 32;

static ATTRIBUTES: Selection = Selection::new(
    &[
        "request.is_repeat",
        "usage.is_repeat",
        "llm.response.is_job",
    ],
    &[""],
);

export!(Usage: Format);

impl Default for Usage {
    fn default() -> Self {
        let attributes = ["tenant.id", "user.id", "session.id"]
            .map(String::from)
            .into();
        Self { attributes }
    }
}

/// The request that a span is a part of.
#[derive(Clone, Copy)]
struct Owner {
    line: usize,
    /// Whether the plugin `genai` classified the request's span. It does not handle Triton's spans.
    is_genai: bool,
}

impl Format for Usage {
    fn appends(&self) -> bool {
        true
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        // Each line, and whether to write it.
        let mut lines = Vec::<(Line, bool)>::new();
        let mut owners = Vec::<Option<Owner>>::new();
        for span in trace.snapshot(&ATTRIBUTES).spans() {
            let mut owner = span.ancestor().and_then(|above| owners[above.position()]);
            let is_genai = is_genai_call(span.attributes());
            let is_repeat = span.facts().get("request.is_repeat").is_some();
            let begins_line = match owner {
                None => is_genai || span.attributes().get("triton.model_name").is_some(),
                Some(owner) => is_genai && owner.is_genai && !is_repeat,
            };
            if begins_line {
                owner = Some(Owner {
                    line: lines.len(),
                    is_genai,
                });
                lines.push((self.describe(trace, span), !is_repeat));
            }
            if let Some(owner) = owner {
                let (line, is_wanted) = &mut lines[owner.line];
                if is_genai && !begins_line {
                    self.fill_attributes(span, line);
                }
                if span.facts().get("usage.is_repeat").is_none() {
                    *is_wanted |= add_amounts(span, line);
                }
            }
            owners.push(owner);
        }
        for (line, _) in lines.into_iter().filter(|(_, is_wanted)| *is_wanted) {
            out.write_all(format!("{}\n", Json::Object(line)).as_bytes())?;
        }
        Ok(())
    }
}

impl Usage {
    /// Adds the configured attributes that the line lacks. A proxy's span may have the tenant when the
    /// client's span above it does not.
    fn fill_attributes(&self, span: SpanView<'_>, line: &mut Line) {
        for key in &self.attributes {
            let above = std::iter::successors(Some(span), |span| span.ancestor());
            if let Some(value) = above
                .take(MAX_ANCESTORS)
                .find_map(|span| plain(span.attributes(), key))
            {
                line.entry(key).or_insert(value);
            }
        }
    }

    fn describe(&self, trace: Trace<'_>, span: SpanView<'_>) -> Line {
        let start = UNIX_EPOCH + Duration::from_nanos(trace.unix_nanos(span.start()));
        let mut line = Line::new();
        self.fill_attributes(span, &mut line);
        line.insert("span_id".into(), format!("{:016x}", span.id()).into());
        line.insert(
            "time".into(),
            humantime::format_rfc3339_millis(start).to_string().into(),
        );
        line.insert(
            "trace_id".into(),
            format!("{:016x}{:016x}", trace.id().high, trace.id().low).into(),
        );
        if span.attributes().get("spanloom.unfinished").is_none() {
            line.insert("duration".into(), span.seconds().into());
        }
        if span.facts().get("request.is_repeat").is_some() {
            line.insert("repeat".into(), true.into());
        }
        if span.status() == StatusCode::Error {
            line.insert("error".into(), "_OTHER".into());
        }
        let partial = PARTIAL
            .iter()
            .map(|(name, key)| (*name, std::slice::from_ref(key)));
        for (name, keys) in DESCRIPTION.into_iter().chain(partial) {
            if let Some(value) = keys.iter().find_map(|key| plain(span.attributes(), key)) {
                line.insert(name.into(), value);
            }
        }
        line
    }
}

/// Adds the span's amounts to the line. Returns whether it had any.
fn add_amounts(span: SpanView<'_>, line: &mut Line) -> bool {
    let attributes = span.attributes();
    let mut has_any = false;
    let had_any = line.contains_key("input_tokens") || line.contains_key("output_tokens");
    let had_price = line.contains_key("price_source");
    for entry in attributes.iter() {
        let Some(name) = amount_name(entry.key.as_str()) else {
            continue;
        };
        let so_far = line.get(&name).unwrap_or(&Json::Null);
        let sum: Json = match entry.value {
            ValueRef::Int(count) if !so_far.is_f64() => {
                count.saturating_add(so_far.as_i64().unwrap_or(0)).into()
            }
            other => match other.as_double() {
                Some(amount) => (amount + so_far.as_f64().unwrap_or(0.0)).into(),
                None => continue,
            },
        };
        line.insert(name, sum);
        has_any = true;
    }
    if !has_any {
        return false;
    }
    // If only some of a request's attempts have a price, the total becomes an estimate.
    let has_price = attributes.get("spanloom.cost.source").is_some();
    let lacks_a_price = if has_price {
        had_any && !had_price || line.contains_key(PARTLY_PRICED)
    } else {
        had_price
    };
    if lacks_a_price && let Some(cost) = line.remove("cost") {
        let estimate = line
            .get("estimated_cost")
            .and_then(Json::as_f64)
            .unwrap_or(0.0);
        line.insert(
            "estimated_cost".into(),
            (estimate + cost.as_f64().unwrap_or(0.0)).into(),
        );
        line.insert(PARTLY_PRICED.into(), true.into());
    }
    for (name, keys) in PRICING {
        if let Some(value) = keys.iter().find_map(|key| plain(attributes, key)) {
            line.entry(name).or_insert(value);
        }
    }
    let by_model = attributes.text("gen_ai.usage.by_model");
    if let Some(parts) = by_model.and_then(|json| serde_json::from_str(json).ok()) {
        line.insert("by_model".into(), parts);
    }
    if span.facts().get("llm.response.is_job").is_some() {
        line.insert("job".into(), true.into());
    }
    true
}

/// The key on the line for an attribute that is an amount.
fn amount_name(attribute: &str) -> Option<String> {
    let (kind, end) = attribute.strip_prefix("gen_ai.")?.split_once('.')?;
    let start = match kind {
        "usage" => "",
        "estimated" => "estimated_",
        _ => return None,
    };
    let count = Count::ALL
        .iter()
        .find(|(.., own)| *own == end)
        .map(|&(_, name, _)| name);
    let name = count.or(OTHER_AMOUNTS.into_iter().find(|&name| name == end))?;
    Some([start, name].concat())
}

/// The attribute's value, if it is a scalar and not content.
fn plain(attributes: TableView<'_>, key: &str) -> Option<Json> {
    let entry = attributes
        .iter()
        .find(|entry| entry.key.as_str() == key && !entry.sensitive)?;
    Some(match entry.value {
        ValueRef::Text(text) => text.into(),
        ValueRef::Boolean(boolean) => boolean.into(),
        ValueRef::Int(number) => number.into(),
        ValueRef::Double(number) => number.into(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::TestTrace;

    use super::*;

    #[test]
    fn nested_usage_counts_once_and_attempts_side_by_side_add_up() -> Result {
        let trace = TestTrace::new("chat");
        trace.root().set_attribute("gen_ai.operation.name", "chat");
        for tokens in [3, 4] {
            let attempt = trace.root().add_child("attempt", 0, 1);
            attempt.set_attribute("gen_ai.usage.input_tokens", tokens);
            attempt.set_fact("request.is_repeat", true);
            let engine = attempt.add_child("engine", 0, 1);
            engine.set_attribute("gen_ai.usage.input_tokens", tokens);
            engine.set_fact("request.is_repeat", true);
            engine.set_fact("usage.is_repeat", true);
        }
        let line: Json = trace.format(&mut Usage::default())?.parse()?;
        assert_eq!(line["input_tokens"], 7);
        Ok(())
    }
}
