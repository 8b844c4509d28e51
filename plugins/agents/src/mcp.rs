//! The conventions' spans and metrics of an MCP server, from the `mcp.*` facts.

use std::time::Duration;

use spanloom_plugin::{Batch, Instrument, SpanView, TraceMut, key, store};

use crate::client::Client;
use crate::tools::BUCKETS;

const SESSION_LIFETIME: Duration = Duration::from_secs(2 * 3600);
const MAX_SESSION_ID_BYTES: usize = 256;

static OPERATION: Instrument = Instrument::histogram("mcp.server.operation.duration", "s", BUCKETS)
    .description("The time from an MCP request or notification to its response.")
    .labels(&[
        "mcp.method.name",
        "mcp.protocol.version",
        "gen_ai.operation.name",
        "gen_ai.tool.name",
        "gen_ai.prompt.name",
        "error.type",
        "rpc.response.status_code",
    ]);
static SESSION: Instrument = Instrument::histogram("mcp.server.session.duration", "s", BUCKETS)
    .description("The time from an MCP session's initialization until its client ended it.")
    .labels(&["mcp.protocol.version"]);

pub(crate) fn describe(trace: TraceMut<'_>, span: SpanView<'_>, batch: &mut Batch<'_>) {
    let (index, facts) = (span.index(), span.facts());
    let method = facts.text(key!("mcp.method"));
    let name_key = match method {
        Some("tools/call") => Some(key!("gen_ai.tool.name")),
        Some("prompts/get") => Some(key!("gen_ai.prompt.name")),
        _ => None,
    };
    for fact in facts.iter() {
        let key = match fact.key.as_str() {
            "mcp.method" => Some(key!("mcp.method.name")),
            "mcp.protocol_version" => Some(key!("mcp.protocol.version")),
            "mcp.session_id" => Some(key!("mcp.session.id")),
            "mcp.uri" => Some(key!("mcp.resource.uri")),
            "mcp.result_type" => Some(key!("mcp.result.type")),
            "mcp.request_id" => Some(key!("jsonrpc.request.id")),
            "mcp.name" => name_key,
            "mcp.arguments" => Some(key!("gen_ai.tool.call.arguments")),
            "mcp.result" => Some(key!("gen_ai.tool.call.result")),
            "request.only_listens" => Some(key!("request.only_listens")),
            _ => None,
        };
        if let Some(key) = key {
            batch.set_attribute_with_sensitivity(index, key, fact.value, fact.sensitive);
        }
    }
    if let Some(code) = facts.int(key!("mcp.error_code")) {
        batch.set_attribute(index, key!("rpc.response.status_code"), &code.to_string());
    }
    if method == Some("tools/call") {
        batch.set_attribute(index, key!("gen_ai.operation.name"), "execute_tool");
    }
    let client = Client::of(facts);
    client.describe(index, batch);
    if let Some(conversation) = &client.conversation {
        batch.set_attribute(index, key!("conversation.id"), conversation);
    }
    if let Some(method) = method {
        let target = name_key.and(facts.text(key!("mcp.name")));
        batch.set_name(
            index,
            &target.map_or(method.into(), |name| format!("{method} {name}")),
        );
        if facts.get(key!("request.only_listens")).is_none() {
            batch.measure(index, &OPERATION, span.seconds());
        }
    }
    time_session(trace, span, batch);
}

fn time_session(trace: TraceMut<'_>, span: SpanView<'_>, batch: &mut Batch<'_>) {
    let facts = span.facts();
    let session = facts.text(key!("mcp.session_id"));
    let Some(session) = session.filter(|id| id.len() <= MAX_SESSION_ID_BYTES && SESSION.is_on())
    else {
        return;
    };
    let key = format!("start of MCP session {session}");
    if facts.text(key!("mcp.method")) == Some("initialize") {
        store::set(
            key,
            trace.unix_nanos(span.start()).to_le_bytes(),
            SESSION_LIFETIME,
        );
    } else if facts.get(key!("mcp.ends_session")).is_some()
        && let Some(start) = store::get(&key).and_then(|bytes| bytes.try_into().ok())
    {
        let nanos = trace
            .unix_nanos(span.end())
            .saturating_sub(u64::from_le_bytes(start));
        batch.measure(span.index(), &SESSION, nanos as f64 / 1e9);
        store::remove(key);
    }
}
