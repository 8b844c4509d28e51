//! An export request in JSON. Only one resource, scope or span at a time becomes a tree.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::received::{DecodeError, Received, Result};
use super::{import, json_reader, json_text};
use crate::model::Trace;

/// Estimated memory for a value parsed as a JSON tree and then as a generated type. An object also needs a
/// B-tree node.
const VALUE_BYTES: usize = 128;
const OBJECT_BYTES: usize = 1024;
const BYTES_PER_BYTE: usize = 3;

#[derive(Deserialize)]
#[serde(expecting = "an object with `resourceSpans`")]
struct Request<'a> {
    #[serde(
        borrow,
        rename = "resourceSpans",
        alias = "resource_spans",
        alias = "batches"
    )]
    resource_spans: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `scopeSpans`")]
struct ResourceSpans<'a> {
    #[serde(borrow)]
    resource: Option<&'a RawValue>,
    #[serde(borrow, rename = "scopeSpans", alias = "scope_spans")]
    scope_spans: Option<&'a RawValue>,
    /// Some exporters give both.
    #[serde(
        borrow,
        rename = "instrumentationLibrarySpans",
        alias = "instrumentation_library_spans"
    )]
    older_spans: Option<&'a RawValue>,
    #[serde(rename = "schemaUrl", alias = "schema_url")]
    schema_url: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `spans`")]
struct ScopeSpans<'a> {
    #[serde(borrow)]
    scope: Option<&'a RawValue>,
    #[serde(
        borrow,
        rename = "instrumentationLibrary",
        alias = "instrumentation_library"
    )]
    older_scope: Option<&'a RawValue>,
    #[serde(borrow)]
    spans: Option<&'a RawValue>,
    #[serde(rename = "schemaUrl", alias = "schema_url")]
    schema_url: Option<String>,
}

pub(crate) fn read_json(request: &[u8], mut into: Received) -> Result<Received> {
    let text = &*json_text::mend(request);
    // Check the nesting depth first, because raw values bypass serde_json's limit.
    parse::<TreeSize>(text)?;
    let mut scratch = Trace::default();
    let groups = parse::<Request<'_>>(text)?.resource_spans;
    each(groups, |group| {
        let group: ResourceSpans<'_> = parse(group.get())?;
        let resource = part(group.resource, json_reader::resource, &mut into)??;
        let resource = import::resource(resource, group.schema_url.unwrap_or_default());
        let resource = into.resource(resource)?;
        let scope_spans = group.scope_spans.filter(|list| list.get() != "[]");
        each(scope_spans.or(group.older_spans), |group| {
            let group: ScopeSpans<'_> = parse(group.get())?;
            let scope = part(
                group.scope.or(group.older_scope),
                json_reader::scope,
                &mut into,
            )??;
            let schema = group.schema_url.unwrap_or_default();
            let origin = into.origin(import::origin(resource.clone(), scope, schema))?;
            each(group.spans, |span| {
                let span = part(Some(span), json_reader::span, &mut into)?;
                into.span(span.and_then(|span| import::span(span, &origin, &mut scratch)))
            })
        })
    })?;
    let received = into.finish()?;
    // Unknown members are allowed, but reject a request that has only unknown members.
    let has = |marks: &[&str]| marks.iter().any(|mark| text.contains(mark));
    if received.spans.is_empty() && has(&["\"spanId\"", "\"span_id\""]) {
        return Err(String::from(
            "its spans are not under `resourceSpans`, `scopeSpans` and `spans`",
        )
        .into());
    }
    if groups.is_none() && has(&[":"]) && !has(&["\"resourceSpans\""]) {
        return Err(String::from("it has no `resourceSpans`").into());
    }
    Ok(received)
}

fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| error.to_string().into())
}

/// Charges the budget for a resource, scope or span, and parses it. The outer error fails the request, and
/// the inner error concerns only this part.
fn part<T: Default>(
    json: Option<&RawValue>,
    read: fn(&Json) -> std::result::Result<T, String>,
    into: &mut Received,
) -> Result<std::result::Result<T, String>> {
    let Some(text) = json.map(RawValue::get) else {
        return Ok(Ok(T::default()));
    };
    into.charge(parse::<TreeSize>(text)?.0 + BYTES_PER_BYTE * text.len())?;
    Ok(read(&parse(text)?))
}

/// Calls `take` with each element of an array, and keeps no list of them.
fn each<'a>(
    array: Option<&'a RawValue>,
    take: impl FnMut(&'a RawValue) -> Result<()>,
) -> Result<()> {
    struct Elements<F>(F);

    impl<'a, F: FnMut(&'a RawValue) -> Result<()>> Visitor<'a> for Elements<F> {
        type Value = Option<DecodeError>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an array")
        }

        fn visit_seq<A: SeqAccess<'a>>(
            mut self,
            mut elements: A,
        ) -> std::result::Result<Self::Value, A::Error> {
            while let Some(element) = elements.next_element()? {
                if let Err(error) = (self.0)(element) {
                    while elements.next_element::<IgnoredAny>()?.is_some() {}
                    return Ok(Some(error));
                }
            }
            Ok(None)
        }
    }

    let Some(array) = array else { return Ok(()) };
    let failure = array.deserialize_seq(Elements(take));
    failure
        .map_err(|error| error.to_string())?
        .map_or(Ok(()), Err)
}

/// The bytes that a value would take as a tree, apart from its texts.
struct TreeSize(usize);

impl<'de> Deserialize<'de> for TreeSize {
    fn deserialize<D: Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
        input.deserialize_any(Self(VALUE_BYTES))
    }
}

macro_rules! leaves {
    ($($visit:ident($($type:ty)?))*) => {$(
        fn $visit<E: de::Error>(self $(, _: $type)?) -> std::result::Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for TreeSize {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    leaves!(visit_unit() visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> std::result::Result<Self, A::Error> {
        while let Some(Self(bytes)) = items.next_element()? {
            self.0 += bytes;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(
        mut self,
        mut members: A,
    ) -> std::result::Result<Self, A::Error> {
        while let Some((IgnoredAny, Self(bytes))) = members.next_entry()? {
            self.0 += bytes;
        }
        Ok(Self(self.0 + OBJECT_BYTES))
    }
}
