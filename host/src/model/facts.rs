//! The facts whose type, sensitivity or meaning the host itself needs. docs/facts.md lists them all.

use Kind::*;

use super::known_keys::matches;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// A model's name.
    Model,
    RequestId,
    /// Seconds to the first token.
    FirstToken,
    /// Any other text that is no content.
    Label,
    Integer,
    Content,
}

/// A name ending in `*` matches by prefix. The first match wins.
const FACTS: &[(&str, Kind)] = &[
    ("llm.request.model", Model),
    ("llm.response.model", Model),
    ("inference.model", Model),
    ("image.request.model", Model),
    ("request.model", Model),
    ("llm.request.id", RequestId),
    ("llm.response.id", RequestId),
    ("inference.request_id", RequestId),
    ("image.response.id", RequestId),
    ("request.id", RequestId),
    ("llm.time.first_token", FirstToken),
    ("llm.time.first_chunk", FirstToken),
    ("request.time_to_first_token", FirstToken),
    ("image.operation", Label),
    ("inference.source", Label),
    ("inference.version_name", Label),
    ("llm.api", Label),
    ("llm.decode_server.address", Label),
    ("llm.operation", Label),
    ("llm.prefill_server.address", Label),
    ("llm.request.encodings", Label),
    ("llm.request.output_type", Label),
    ("llm.response.finish_reasons", Label),
    ("llm.response.server", Label),
    ("llm.response.service_tier", Label),
    ("llm.usage.by_model", Label),
    ("stage.module", Label),
    ("upstream.address", Label),
    ("upstream.host", Label),
    ("usage.cloud", Label),
    ("image.request.count", Integer),
    ("image.request.height", Integer),
    ("image.request.seed", Integer),
    ("image.request.steps", Integer),
    ("image.request.width", Integer),
    ("inference.parent_number", Integer),
    ("inference.version", Integer),
    ("llm.kv_transfer.bytes", Integer),
    ("llm.partial.*", Integer),
    ("llm.request.choices", Integer),
    ("llm.request.max_tokens", Integer),
    ("llm.request.seed", Integer),
    ("llm.request.text_bytes", Integer),
    ("llm.response.chunks", Integer),
    ("llm.response.dimensions", Integer),
    ("llm.response.text_bytes", Integer),
    ("request.number", Integer),
    ("stage.level", Integer),
    ("upstream.port", Integer),
    ("llm.usage.*", Integer),
    ("image.request.prompt", Content),
    ("inference.parameter.*", Content),
    ("llm.request.messages", Content),
    ("llm.request.stop", Content),
    ("llm.request.system", Content),
    ("llm.request.tools", Content),
    ("llm.response.messages", Content),
];

pub(crate) fn kind_of(key: &str) -> Option<Kind> {
    let found = FACTS.iter().find(|(pattern, _)| matches(pattern, key));
    found.map(|&(_, kind)| kind)
}

/// The names of the facts of this kind, in order of preference.
pub(crate) fn names(kind: Kind) -> impl Iterator<Item = &'static str> {
    let own = FACTS.iter().filter(move |(_, own)| *own == kind);
    own.map(|&(name, _)| name)
}
