//! A request's credentials, kept only to take them out of an error or a field that repeats them.

use http::request::Parts;

use crate::support::credentials::{self, REDACTED, has_scheme, is_credential};

/// Anything shorter is no secret, and replacing it would garble the message.
const MIN_BYTES: usize = 6;
const MAX_SECRETS: usize = 64;
/// The scanner never truncates text shorter than this.
const MIN_CUT_BYTES: usize = 4096;
/// A body is searched in windows that overlap by the length of the longest secret.
const WINDOW_BYTES: usize = 32 << 10;
const OVERLAP_BYTES: usize = 8 << 10;

#[derive(Clone, Default)]
pub(super) struct Secrets(Vec<String>);

/// Finds the credentials that a request's body names, such as an MCP tool's `authorization`. A prompt
/// can name anything, so they are taken out of content only, and never out of a user's or a team's id.
#[derive(Default)]
pub(super) struct BodySecrets {
    window: Vec<u8>,
    found: Secrets,
}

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
        let mut all = Self::default();
        all.add(Self(secrets));
        all
    }

    /// Adds those that a part of a request's body names.
    fn add_from_body(&mut self, part: &[u8]) {
        let part = String::from_utf8_lossy(part);
        for secret in credentials::find_in(&part)
            .into_iter()
            .map(|range| &part[range])
        {
            // Stop at one past the limit, which is enough for `scrub` to detect the overflow.
            let has_room = self.0.len() <= MAX_SECRETS;
            if has_room && secret.len() >= MIN_BYTES && self.0.iter().all(|own| own != secret) {
                self.0.push(secret.into());
            }
        }
    }

    /// Adds `more`, sorting longest first because one secret may contain another.
    pub(super) fn add(&mut self, more: Self) {
        self.0.extend(more.0);
        self.0.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        self.0.dedup();
    }

    /// Returns `text` with the secrets redacted, or `None` if there are too many secrets to search for.
    pub(super) fn scrub(&self, text: &str) -> Option<String> {
        if self.0.len() > MAX_SECRETS {
            return None;
        }
        let mut text = self.0.iter().fold(text.to_owned(), |text, secret| {
            text.replace(secret, REDACTED)
        });
        // The scanner may have truncated a long text in the middle of a secret, so redact a trailing prefix
        // too.
        let starts = self
            .0
            .iter()
            .flat_map(|secret| (MIN_BYTES..secret.len()).filter_map(|end| secret.get(..end)));
        if let Some(start) = starts
            .filter(|start| text.ends_with(start))
            .map(str::len)
            .max()
            .filter(|_| text.len() >= MIN_CUT_BYTES)
        {
            text.replace_range(text.len() - start.., REDACTED);
        }
        Some(text)
    }
}

impl BodySecrets {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.chunks(WINDOW_BYTES) {
            self.window.extend_from_slice(piece);
            if self.window.len() >= WINDOW_BYTES {
                self.found.add_from_body(&self.window);
                self.window.drain(..self.window.len() - OVERLAP_BYTES);
            }
        }
    }

    pub(super) fn finish(mut self) -> Secrets {
        self.found.add_from_body(&self.window);
        self.found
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
