//! A forgiving view of JSON. Servers disagree on types, so a field of the wrong type is only an
//! absent field. Each level is parsed when it is asked for, and depth costs no stack.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::support::nesting::Nesting;

/// Later members and elements are not looked at, which bounds the memory of a view.
const MAX_MEMBERS: usize = 256;
const MAX_ELEMENTS: usize = 16_384;

/// Any value. The default is `null`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Json<'a>(Option<&'a RawValue>);

/// An object's members. The default has none.
#[derive(Default)]
pub(crate) struct Object<'a>(Vec<(Text<'a>, &'a RawValue)>);

#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct Elements<'a>(Vec<Json<'a>>);

/// Text for [`Object::parse`]: without a byte-order mark, with what is not UTF-8 replaced, and with
/// quotes around the bare `NaN` and `Infinity` that Python and Triton write.
pub(crate) fn text_of(bytes: &[u8]) -> Cow<'_, str> {
    let text = encoding_rs::UTF_8.decode_with_bom_removal(bytes).0;
    match text.contains("NaN") || text.contains("Infinity") {
        true => quote_non_finite(&text).into(),
        false => text,
    }
}

fn quote_non_finite(mut text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut nesting = Nesting::default();
    while let Some(c) = text.chars().next() {
        let word = ["NaN", "-NaN", "Infinity", "-Infinity"]
            .into_iter()
            .find(|word| !nesting.in_string && text.starts_with(word));
        match word {
            Some(word) => out.extend(["\"", word, "\""]),
            None => out.push(c),
        }
        // Quotes and backslashes are ASCII, so a character's first byte is enough.
        nesting.pass(text.as_bytes()[0]);
        text = &text[word.map_or(c.len_utf8(), str::len)..];
    }
    out
}

impl<'a> Object<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    /// The member with this name. If it is duplicated, the last one wins, as it does in the servers.
    pub(crate) fn get(&self, name: &str) -> Json<'a> {
        let member = self.0.iter().rfind(|(key, _)| key.0 == name);
        Json(
            member
                .map(|&(_, value)| value)
                .filter(|value| value.get() != "null"),
        )
    }
}

impl<'a> Json<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok().map(Self)
    }

    pub(crate) fn raw(self) -> Option<&'a str> {
        self.0.map(RawValue::get)
    }

    pub(crate) fn exists(self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn read<T: Deserialize<'a>>(self) -> Option<T> {
        serde_json::from_str(self.raw()?).ok()
    }

    pub(crate) fn text(self) -> Option<Cow<'a, str>> {
        self.raw().filter(|raw| raw.starts_with('"'))?;
        self.read().map(|text: Text<'a>| text.0)
    }

    /// The string's text, or an empty string for any other value.
    pub(crate) fn string(self) -> Cow<'a, str> {
        self.text().unwrap_or_default()
    }

    /// A whole number that is not negative. Servers write -1 for one that they do not know.
    pub(crate) fn count(self) -> Option<u64> {
        let whole = |number: &f64| *number >= 0.0 && number.fract() == 0.0;
        self.read()
            .or_else(|| self.read().filter(whole).map(|number: f64| number as u64))
    }

    pub(crate) fn is_object(self) -> bool {
        self.raw().is_some_and(|raw| raw.starts_with('{'))
    }

    pub(crate) fn object(self) -> Object<'a> {
        self.is_object()
            .then(|| self.read())
            .flatten()
            .unwrap_or_default()
    }

    /// An array's elements. Anything else is taken as an array of one.
    pub(crate) fn elements(self) -> Vec<Self> {
        match self.raw() {
            None => Vec::new(),
            Some(raw) if raw.starts_with('[') => {
                self.read().map_or(Vec::new(), |all: Elements<'a>| all.0)
            }
            Some(_) => vec![self],
        }
    }

    pub(crate) fn objects(self) -> impl Iterator<Item = Object<'a>> {
        self.elements()
            .into_iter()
            .filter(|json| json.is_object())
            .map(Json::object)
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self(Vec::with_capacity(8)))
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(member) = members.next_entry()? {
            if self.0.len() < MAX_MEMBERS {
                self.0.push(member);
            }
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Elements<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Elements<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<Self, A::Error> {
        while let Some(element) = elements.next_element()? {
            self.0.push(Json(element));
            if self.0.len() == MAX_ELEMENTS {
                while elements.next_element::<IgnoredAny>()?.is_some() {}
                break;
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::support::testing::json;

    fn rebuilt(json: Json<'_>) -> serde_json::Value {
        let object = json.object();
        match json.raw().and_then(|raw| raw.bytes().next()) {
            Some(b'{') => (object.0.iter())
                .map(|(key, _)| (&*key.0, rebuilt(object.get(&key.0))))
                .collect(),
            Some(b'[') => json.elements().into_iter().map(rebuilt).collect(),
            Some(b'"') => json.string().into(),
            _ => json.read().unwrap_or_default(),
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_view_agrees_with_serde_json(value in json()) {
            let bytes = format!("\u{feff}{{\"a\":NaN,\"b\":{value:#},\"c\":-Infinity}}");
            let text = text_of(bytes.as_bytes());
            let object = Object::parse(&text).unwrap();
            prop_assert!(object.get("a").string() == "NaN" && object.get("c").string() == "-Infinity");
            prop_assert_eq!(rebuilt(object.get("b")), value);
        }
    }
}
