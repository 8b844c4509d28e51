//! The headers, baggage and fields of an exchange that some plugin is granted.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use http::{HeaderMap, request};
use sha2::{Digest, Sha256};

use super::headers;
use super::secrets::Secrets;
use crate::codec::body::Scanned;
use crate::codec::json::view::Json;
use crate::model::{CLIENT_ID, Grant, Grants, KEY_HASH, Part};
use crate::plugin::reader::BodyPlan;
use crate::support::{credentials, text};
use crate::{SpanHandle, Value};

const MAX_TEXT_BYTES: usize = 4096;
/// A shorter key could be guessed from its hash.
const MIN_KEY_BYTES: usize = 20;

/// Each fact's key and value.
pub(super) type Facts = Vec<(String, String)>;

pub(super) fn request_facts(grants: &Grants, head: &request::Parts) -> Facts {
    let headers = &head.headers;
    let of_baggage = |grant: &Grant| Some((grant.fact.clone(), baggage(headers, &grant.name)?));
    let mut facts = header_facts(grants, Part::RequestHeader, headers);
    facts.extend(grants.of(Part::Baggage).filter_map(of_baggage));
    for grant in grants.of(Part::RequestHeader) {
        let value = match &*grant.name {
            KEY_HASH => key_hash(head),
            CLIENT_ID => client_id(head),
            _ => None,
        };
        facts.extend(value.map(|value| (grant.fact.clone(), value)));
    }
    facts
}

pub(super) fn header_facts(grants: &Grants, part: Part, headers: &HeaderMap) -> Facts {
    let fact = |grant: &Grant| {
        Some((
            grant.fact.clone(),
            headers::unless_a_credential(headers, &grant.name)?,
        ))
    };
    grants.of(part).filter_map(fact).collect()
}

/// A keyed hash of every credential that names the client.
fn client_id(head: &request::Parts) -> Option<String> {
    static KEYED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let authorization = (head.headers.get("authorization")).map(|value| {
        // AWS signs each request anew. Before the first slash is the key's id.
        let is_signed = value.as_bytes().starts_with(b"AWS4-");
        value
            .as_bytes()
            .split(move |&byte| is_signed && byte == b'/')
            .next()
    });
    let keys = api_keys(head);
    (authorization.is_some() || keys.iter().any(Option::is_some))
        .then(|| format!("{:016x}", KEYED.hash_one((authorization, keys))))
}

/// The first 16 hex digits of the SHA-256 of the request's bearer token or API key.
fn key_hash(head: &request::Parts) -> Option<String> {
    let mut keys = api_keys(head).into_iter().flatten().map(str::trim);
    let key = keys.find(|key| key.len() >= MIN_KEY_BYTES)?;
    Some(format!("{:.16x}", Sha256::digest(key)))
}

fn api_keys(head: &request::Parts) -> [Option<&str>; 5] {
    let header = |name| head.headers.get(name)?.to_str().ok();
    let bearer = header("authorization").and_then(|value| {
        let (scheme, token) = value.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(token)
    });
    let in_query = head
        .uri
        .query()
        .and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("key=")));
    [
        bearer,
        header("x-api-key"),
        header("api-key"),
        header("x-goog-api-key"),
        in_query,
    ]
}

/// The value of `key` in W3C Baggage. Of several, the last counts.
fn baggage(headers: &HeaderMap, key: &str) -> Option<String> {
    let all = headers::joined(headers, "baggage")?;
    let value = all.rsplit(',').find_map(|member| {
        let (found, value) = member.split(';').next()?.split_once('=')?;
        (found.trim() == key).then_some(value.trim())
    })?;
    Some(unless_a_credential(
        &percent_encoding::percent_decode_str(value).decode_utf8_lossy(),
    ))
}

fn unless_a_credential(value: &str) -> String {
    if credentials::has_scheme(value.as_bytes()) {
        return credentials::REDACTED.into();
    }
    text::head(value, MAX_TEXT_BYTES).into()
}

/// Records the granted fields as facts. Only scalars are captured, since objects and arrays may hold
/// prompts. In a stream, the last event with the field wins. Unless a reader recognized the body
/// (`is_known`), all text is treated as content.
pub(super) fn record_fields(
    plan: &BodyPlan,
    body: &Scanned,
    is_known: bool,
    secrets: &Secrets,
    span: &SpanHandle,
) {
    for field in &plan.granted {
        let json = String::from_utf8_lossy(body.capture(field.capture).unwrap_or_default());
        let json = Json::parse(&json).unwrap_or_default();
        let text = json.text().and_then(|text| secrets.scrub(&text));
        let is_content = field.is_content || (!is_known && (text.is_some() || field.is_element));
        let value = (text.map(|text| Value::from(unless_a_credential(&text))))
            .or_else(|| json.read::<bool>().map(Value::from))
            .or_else(|| json.read::<i64>().map(Value::from))
            .or_else(|| json.read::<f64>().map(Value::from));
        match value {
            Some(value) if is_content => span.set_content_fact(&field.fact, value),
            Some(value) => span.set_fact(&field.fact, value),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_baggage_value_reads_back(value in "\\PC{0,6}", space in " ?", properties in "(;p(=1)?)?") {
            let encoded = utf8_percent_encode(&value, NON_ALPHANUMERIC);
            let mut headers = HeaderMap::new();
            for line in ["key=old,broken".into(), format!("a=key,{space}key{space}={space}{encoded}{properties},keys=no")] {
                headers.append("baggage", line.parse().unwrap());
            }
            prop_assert_eq!(baggage(&headers, "key"), Some(value));
        }
    }
}
