//! The conversation id and agent id that a client sends in its headers.

use spanloom_plugin::{Batch, Need, TableView, ValueRef, key};

const HEADER: &str = "http.request.header.";
/// The host's keyed hash of the request's credentials.
const CLIENT_ID: &str = ":client-id";
/// The conversation id headers of Claude Code, Codex, OpenCode and gateways, most specific first.
const CONVERSATION: [&str; 7] = [
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "x-session-id",
    "x-litellm-session-id",
    "x-dynamo-session-id",
    "agent-session-id",
];
const AGENT: [&str; 2] = ["x-claude-code-agent-id", "thread-id"];
/// An OpenCode subagent has its own session, and names the parent session in this header.
const PARENT_SESSION: &str = "x-parent-session-id";
pub(crate) const TOOL_DURATIONS: &str = "x-claude-code-prev-tool-durations";
const BAGGAGE: [&str; 2] = ["gen_ai.conversation.id", "session.id"];
const MAX_ID_BYTES: usize = 256;

/// A client's identity. Two turns are joined only if all of these fields are equal.
#[derive(Hash)]
pub(crate) struct Client<'a> {
    pub(crate) credentials: Option<&'a str>,
    pub(crate) conversation: Option<String>,
    agent: Option<&'a str>,
}

pub(crate) fn needs() -> Vec<Need> {
    let headers =
        CONVERSATION
            .into_iter()
            .chain(AGENT)
            .chain([PARENT_SESSION, TOOL_DURATIONS, CLIENT_ID]);
    let baggage = BAGGAGE.map(|key| Need::Baggage(key.into()));
    headers
        .map(|name| Need::RequestHeader(name.into()))
        .chain(baggage)
        .collect()
}

pub(crate) fn header<'a>(facts: TableView<'a>, name: &str) -> Option<&'a str> {
    find(facts.under(HEADER), name)
}

fn find<'a>(
    mut values: impl Iterator<Item = (&'a str, ValueRef<'a>)>,
    name: &str,
) -> Option<&'a str> {
    let (_, value) = values.find(|(own, _)| *own == name)?;
    value.as_text().filter(|text| !text.is_empty())
}

/// The value of the first of `names` that has a usable one.
fn first_id<'a>(values: &[(&'a str, ValueRef<'a>)], names: &[&str]) -> Option<&'a str> {
    let mut ids = names
        .iter()
        .filter_map(|name| find(values.iter().copied(), name));
    ids.find(|id| id.len() <= MAX_ID_BYTES)
}

impl<'a> Client<'a> {
    pub(crate) fn of(facts: TableView<'a>) -> Self {
        let headers = Vec::from_iter(facts.under(HEADER));
        let own = first_id(&headers, &CONVERSATION)
            .or_else(|| facts.text(key!("turn.conversation_id")))
            .or_else(|| first_id(&Vec::from_iter(facts.under("exchange.baggage.")), &BAGGAGE));
        let parent = first_id(&headers, &[PARENT_SESSION]);
        Self {
            credentials: find(headers.iter().copied(), CLIENT_ID),
            conversation: parent.or(own).map(String::from),
            agent: first_id(&headers, &AGENT).or(parent.and(own)),
        }
    }

    pub(crate) fn describe(&self, span: u32, batch: &mut Batch<'_>) {
        if let Some(id) = &self.conversation {
            batch.set_attribute(span, key!("gen_ai.conversation.id"), id);
        }
        if let Some(id) = self.agent {
            batch.set_attribute(span, key!("gen_ai.agent.id"), id);
        }
    }
}
