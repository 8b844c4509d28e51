//! Exported spans, in a form that is easy to compare.

use serde_json::{Map, Value, json};

#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub(crate) name: String,
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) attributes: Value,
    /// Each with its time and attributes.
    pub(crate) events: Vec<(String, u64, Value)>,
    pub(crate) resource: Value,
    /// The OTLP/JSON itself.
    pub(crate) raw: Value,
}

impl std::ops::Index<&str> for Span {
    type Output = Value;

    fn index(&self, attribute: &str) -> &Value {
        &self.attributes[attribute]
    }
}

impl Span {
    /// The attributes whose key begins with `prefix`, without it.
    pub(crate) fn under(&self, prefix: &str) -> Value {
        let all = self.attributes.as_object().unwrap().iter();
        all.filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value.clone())))
            .collect()
    }

    /// `error.type`, after checking that the status and the one `exception` event agree with it.
    #[track_caller]
    pub(crate) fn error(&self) -> Option<&str> {
        let kind = self["error.type"].as_str();
        let exceptions = self.events.iter().filter(|event| event.0 == "exception");
        let kinds: Vec<_> = exceptions
            .map(|event| event.2["exception.type"].as_str().unwrap())
            .collect();
        assert_eq!(kinds, Vec::from_iter(kind), "{self:#?}");
        assert_eq!(self.raw["status"]["code"] == 2, kind.is_some(), "{self:#?}");
        kind
    }

    /// An attribute that holds JSON.
    pub(crate) fn json(&self, attribute: &str) -> Value {
        serde_json::from_str(self[attribute].as_str().unwrap_or("null")).unwrap()
    }

    pub(crate) fn event_names(&self) -> Vec<&str> {
        self.events.iter().map(|event| &*event.0).collect()
    }

    pub(crate) fn is_child_of(&self, parent: &Self) -> bool {
        self.raw["parentSpanId"] == parent.raw["spanId"]
            && self.raw["traceId"] == parent.raw["traceId"]
    }
}

pub(crate) fn from_json_lines(text: &str) -> Vec<Span> {
    text.lines()
        .flat_map(|line| from_request(&serde_json::from_str(line).unwrap()))
        .collect()
}

pub(crate) fn from_request(request: &Value) -> Vec<Span> {
    let nanos = |value: &Value| value.as_str().unwrap().parse().unwrap();
    let name = |of: &Value| of["name"].as_str().unwrap_or_default().to_owned();
    let mut spans = Vec::new();
    for resource in list(&request["resourceSpans"]) {
        for span in list(&resource["scopeSpans"]).flat_map(|scope| list(&scope["spans"])) {
            spans.push(Span {
                name: name(span),
                start: nanos(&span["startTimeUnixNano"]),
                end: nanos(&span["endTimeUnixNano"]),
                attributes: table(&span["attributes"]),
                events: list(&span["events"])
                    .map(|e| (name(e), nanos(&e["timeUnixNano"]), table(&e["attributes"])))
                    .collect(),
                resource: table(&resource["resource"]["attributes"]),
                raw: span.clone(),
            });
        }
    }
    spans
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn table(pairs: &Value) -> Value {
    let pair = |pair: &Value| {
        (
            pair["key"].as_str().unwrap().to_owned(),
            plain(&pair["value"]),
        )
    };
    list(pairs).map(pair).collect::<Map<_, _>>().into()
}

/// Integers and doubles stay apart, so a comparison checks the type too.
fn plain(any: &Value) -> Value {
    match any.as_object().unwrap().iter().next() {
        Some((kind, text)) if kind == "intValue" => {
            json!(text.as_str().unwrap().parse::<i64>().unwrap())
        }
        Some((kind, array)) if kind == "arrayValue" => list(&array["values"]).map(plain).collect(),
        Some((kind, _)) if kind == "bytesValue" || kind == "kvlistValue" => any.clone(),
        Some((_, value)) => value.clone(),
        None => Value::Null,
    }
}
