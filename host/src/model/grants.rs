//! The parts of an HTTP exchange that are recorded only for the plugins that are granted them.

use std::collections::BTreeSet;

use super::table::EntryRef;
use crate::config;
use crate::support::{credentials, text};

const MAX_NAME_BYTES: usize = 256;
/// A pseudo-header of a request, which holds a fingerprint of its API key.
pub(crate) const KEY_HASH: &str = ":key-hash";
/// A pseudo-header that distinguishes clients by their credentials, even short ones. Its value is stable
/// only within this process.
pub(crate) const CLIENT_ID: &str = ":client-id";
/// The prefix of the facts of every `Part` except request headers.
const EXCHANGE: &str = "exchange.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    RequestHeader,
    ResponseHeader,
    Baggage,
    RequestField,
    ResponseField,
}

/// One header, baggage key or field.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Grant {
    pub(crate) part: Part,
    /// A lower-case header name, a baggage key, or a field's JSON pointer.
    pub(crate) name: String,
    /// The key of its fact.
    pub(crate) fact: String,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Grants(BTreeSet<Grant>);

impl Part {
    /// The plugin's setting that grants it.
    pub(crate) fn setting(self) -> &'static str {
        match self {
            Self::RequestHeader => "headers",
            Self::ResponseHeader => "response_headers",
            Self::Baggage => "baggage",
            Self::RequestField => "request_fields",
            Self::ResponseField => "response_fields",
        }
    }

    fn fact_prefix(self) -> &'static str {
        match self {
            Self::RequestHeader => "http.request.header.",
            Self::ResponseHeader => "exchange.response_header.",
            Self::Baggage => "exchange.baggage.",
            Self::RequestField => "exchange.request_field.",
            Self::ResponseField => "exchange.response_field.",
        }
    }
}

impl Grant {
    /// The part and the name of the grant that a fact needs, if it needs one.
    pub(crate) fn of_fact(key: &str) -> Option<(Part, &str)> {
        use Part::*;
        [
            RequestHeader,
            ResponseHeader,
            Baggage,
            RequestField,
            ResponseField,
        ]
        .into_iter()
        .find_map(|part| Some((part, key.strip_prefix(part.fact_prefix())?)))
    }

    pub(crate) fn new(part: Part, name: &str) -> Result<Self, String> {
        let is_token = |name: &str| http::HeaderName::try_from(name).is_ok();
        let lower_case = name.to_ascii_lowercase();
        let (name, problem) = match part {
            Part::RequestHeader | Part::ResponseHeader => (
                &*lower_case,
                (!is_token(name)).then_some("is not a header's name"),
            ),
            Part::Baggage => (name, (!is_token(name)).then_some("is not a baggage key")),
            Part::RequestField | Part::ResponseField => {
                let escapes_are_valid = name
                    .split('~')
                    .skip(1)
                    .all(|rest| rest.starts_with(['0', '1']));
                let is_pointer = name.starts_with('/') && escapes_are_valid;
                (
                    name,
                    (!is_pointer).then_some("is not a JSON pointer, such as `/user`"),
                )
            }
        };
        let problem = problem
            .or((name.len() > MAX_NAME_BYTES).then_some("has more than 256 bytes"))
            .or((lower_case.split('/').any(credentials::is_credential))
                .then_some("holds a credential, and those are never recorded"))
            .filter(|_| part != Part::RequestHeader || ![KEY_HASH, CLIENT_ID].contains(&name));
        match problem {
            Some(problem) => Err(format!("`{}` {problem}", text::printable(name))),
            None => Ok(Self {
                part,
                name: name.into(),
                fact: format!("{}{name}", part.fact_prefix()),
            }),
        }
    }
}

impl Grants {
    /// Those in the settings of the plugin `name`.
    pub(crate) fn of_plugin(name: &str, settings: &config::Plugin) -> Result<Self, String> {
        let mut grants = Self::default();
        for (part, names) in [
            (Part::RequestHeader, &settings.headers),
            (Part::ResponseHeader, &settings.response_headers),
            (Part::Baggage, &settings.baggage),
            (Part::RequestField, &settings.request_fields),
            (Part::ResponseField, &settings.response_fields),
        ] {
            for one in names {
                grants.0.insert(Grant::new(part, one).map_err(|problem| {
                    format!(
                        "{problem}; take it out of `plugins.{name}.{}`",
                        part.setting()
                    )
                })?);
            }
        }
        Ok(grants)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Grant> {
        self.0.iter()
    }

    pub(crate) fn of(&self, part: Part) -> impl Iterator<Item = &Grant> {
        self.iter().filter(move |grant| grant.part == part)
    }

    pub(crate) fn contains(&self, grant: &Grant) -> bool {
        self.0.contains(grant)
    }

    /// Whether an entry needs no grant, or has one here.
    #[inline]
    pub(crate) fn allow(&self, entry: EntryRef<'_>) -> bool {
        let needs_one = entry.has_prefix(Part::RequestHeader.fact_prefix())
            || entry.has_prefix(EXCHANGE) && is_fact_of_a_part(entry);
        !needs_one || self.iter().any(|grant| grant.fact == entry.key().as_str())
    }
}

fn is_fact_of_a_part(entry: EntryRef<'_>) -> bool {
    [
        Part::ResponseHeader,
        Part::Baggage,
        Part::RequestField,
        Part::ResponseField,
    ]
    .iter()
    .any(|part| entry.has_prefix(part.fact_prefix()))
}

impl Extend<Grant> for Grants {
    fn extend<T: IntoIterator<Item = Grant>>(&mut self, grants: T) {
        self.0.extend(grants);
    }
}
