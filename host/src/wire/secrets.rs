//! A request's credentials, kept only to take them out of an error or a field that repeats them.

use http::request::Parts;

use crate::support::credentials::{REDACTED, has_scheme, is_credential};

/// Anything shorter is no secret, and replacing it would garble the message.
const MIN_BYTES: usize = 6;
const MAX_SECRETS: usize = 64;

pub(super) struct Secrets(Vec<String>);

impl Secrets {
    pub(super) fn of(request: &Parts) -> Self {
        let headers = request
            .headers
            .iter()
            .filter(|(name, value)| is_credential(name.as_str()) || has_scheme(value.as_bytes()));
        let headers = headers.filter_map(|(_, value)| value.to_str().ok());
        let mut secrets = Vec::new();
        for item in headers
            .flat_map(|value| value.split([';', ',', ' ']))
            .chain(query(request))
        {
            // `name=value`, or a token that may end in base64's padding.
            let value = item
                .split_once('=')
                .map_or("", |(_, value)| value)
                .trim_matches('"');
            let decoded = percent_encoding::percent_decode_str(value).decode_utf8_lossy();
            let forms = [item, value, &decoded].into_iter();
            secrets.extend(
                forms
                    .filter(|form| form.len() >= MIN_BYTES)
                    .map(String::from),
            );
        }
        secrets.retain(|secret| !secret.eq_ignore_ascii_case("bearer"));
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        secrets.dedup();
        Self(secrets)
    }

    /// Nothing, if there are too many secrets to look for.
    pub(super) fn scrub(&self, text: &str) -> Option<String> {
        let scrub = |text: String, secret: &String| text.replace(secret, REDACTED);
        (self.0.len() <= MAX_SECRETS).then(|| self.0.iter().fold(text.into(), scrub))
    }
}

fn query(request: &Parts) -> impl Iterator<Item = &str> {
    request.uri.query().unwrap_or_default().split('&')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_credential_is_scrubbed_wherever_the_request_had_it(
            secret in "[A-Z0-9+/_.-]{6,20}={0,2}",
            place in 0..7,
            around in "[a-z :]{0,9}",
        ) {
            let encoded = percent_encoding::utf8_percent_encode(&secret, percent_encoding::NON_ALPHANUMERIC);
            let request = http::Request::builder();
            let request = match place {
                0 => request.header("authorization", format!("Bearer {secret}")),
                1 => request.header("x-api-key", &secret),
                2 => request.header("cookie", format!("a=1; b=\"{secret}\";c=2")),
                3 => request.header("cookie", format!("a={secret}")),
                4 => request.header("x-upstream", format!("basic {secret}")),
                5 => request.header("sec-websocket-protocol", format!("{secret}, chat")),
                _ => request.uri(format!("/?a=1&key={encoded}&b")),
            };
            let secrets = Secrets::of(&request.body(()).unwrap().into_parts().0);
            let scrubbed = secrets.scrub(&format!("{around}{secret}{around}"));
            prop_assert_eq!(scrubbed, Some(format!("{around}[redacted]{around}")));
        }
    }
}
