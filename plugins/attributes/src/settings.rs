//! Parses and validates the settings. Each error names its key.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value as Json};
use spanloom_plugin::{Need, Value};

const VALUES: &str = "text, a number, a boolean or a list of texts";

#[derive(Deserialize)]
#[serde(try_from = "Tables")]
pub(crate) struct Attributes {
    pub(crate) copy: BTreeMap<String, Source>,
    pub(crate) set: BTreeMap<String, Value>,
    /// For each key, from its old values to the new.
    pub(crate) map: BTreeMap<String, BTreeMap<String, Value>>,
    /// From the old key to the new.
    pub(crate) rename: BTreeMap<String, String>,
    /// Keys, and prefixes that end in `*`.
    pub(crate) remove: Vec<String>,
}

pub(crate) struct Source {
    pub(crate) need: Need,
    /// The key of the fact that the host records for `need`.
    pub(crate) fact: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Tables {
    copy: Map<String, Json>,
    set: Map<String, Json>,
    map: Map<String, Json>,
    rename: Map<String, Json>,
    remove: Vec<String>,
}

impl TryFrom<Tables> for Attributes {
    type Error = String;

    fn try_from(tables: Tables) -> Result<Self, String> {
        const SOURCES: &str = "`key-hash`, `header:NAME`, `response-header:NAME`, `baggage:KEY`, `request:/POINTER` or `response:/POINTER`";
        Ok(Self {
            copy: read("copy", tables.copy, SOURCES, |json| source(json.as_str()?))?,
            set: read("set", tables.set, VALUES, value)?,
            map: read_map(tables.map)?,
            rename: read("rename", tables.rename, "the new key", |json| {
                json.as_str().map(Into::into)
            })?,
            remove: tables.remove,
        })
    }
}

/// Parses a table, flattening nested tables to dotted keys, since TOML reads `tenant.id = ...` as nested.
fn read<T>(
    setting: &str,
    table: Map<String, Json>,
    expected: &str,
    parse: impl Fn(Json) -> Option<T>,
) -> Result<BTreeMap<String, T>, String> {
    let (mut pending, mut parsed) = (Vec::from_iter(table), BTreeMap::new());
    while let Some((key, json)) = pending.pop() {
        if let Json::Object(inner) = json {
            pending.extend(
                inner
                    .into_iter()
                    .map(|(rest, json)| (format!("{key}.{rest}"), json)),
            );
        } else {
            let value =
                parse(json).ok_or_else(|| format!("{setting}.{key:?} must be {expected}"))?;
            parsed.insert(key, value);
        }
    }
    Ok(parsed)
}

/// Parses `map`. The innermost keys are the old values, and the enclosing keys form the attribute's key.
fn read_map(
    tables: Map<String, Json>,
) -> Result<BTreeMap<String, BTreeMap<String, Value>>, String> {
    let mut pending = Vec::from_iter(tables);
    let mut parsed = BTreeMap::<_, BTreeMap<_, _>>::new();
    while let Some((key, json)) = pending.pop() {
        let Json::Object(members) = json else {
            return Err(format!(
                "map.{key:?} must be a table from old values to new ones"
            ));
        };
        for (name, json) in members {
            if json.is_object() {
                pending.push((format!("{key}.{name}"), json));
            } else {
                let new =
                    value(json).ok_or_else(|| format!("map.{key:?}.{name:?} must be {VALUES}"))?;
                parsed.entry(key.clone()).or_default().insert(name, new);
            }
        }
    }
    Ok(parsed)
}

fn source(text: &str) -> Option<Source> {
    // The host gives the hash as a pseudo-header.
    let text = if text.trim() == "key-hash" {
        "header::key-hash"
    } else {
        text
    };
    let (kind, name) = text.split_once(':')?;
    let (name, header) = (name.trim(), name.trim().to_ascii_lowercase());
    let (fact, need) = match kind.trim() {
        "header" => (
            format!("http.request.header.{header}"),
            Need::RequestHeader(header),
        ),
        "response-header" => (
            format!("exchange.response_header.{header}"),
            Need::ResponseHeader(header),
        ),
        "baggage" => (
            format!("exchange.baggage.{name}"),
            Need::Baggage(name.into()),
        ),
        "request" => (
            format!("exchange.request_field.{name}"),
            Need::RequestField(name.into()),
        ),
        "response" => (
            format!("exchange.response_field.{name}"),
            Need::ResponseField(name.into()),
        ),
        _ => return None,
    };
    Some(Source { need, fact })
}

fn value(json: Json) -> Option<Value> {
    Some(match json {
        Json::String(text) => Value::Text(text),
        Json::Bool(boolean) => Value::Boolean(boolean),
        Json::Number(number) => number
            .as_i64()
            .map(Value::Int)
            .or(number.as_f64().map(Value::Double))?,
        list => Value::Texts(serde_json::from_value(list).ok()?),
    })
}
