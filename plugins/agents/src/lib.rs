//! Traces uninstrumented agents: their conversations, tool calls, MCP requests and prompt cache misses.

mod cache;
mod client;
mod history;
mod mcp;
mod prompt;
mod tools;

use serde::Deserialize;
use spanloom_plugin::{
    Batch, Enrich, Link, Need, Result, Selection, SpanView, StatusCode, TraceId, TraceMut, export,
    key,
};

use crate::client::Client;
use crate::history::{Earlier, Turn};
use crate::prompt::Prompt;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Agents {}

static SELECTION: Selection = Selection::new(
    &[
        "turn.",
        "mcp.",
        "llm.api",
        "llm.request.model",
        "llm.response.id",
        "llm.usage.input_tokens",
        "llm.usage.cache_",
        "usage.cloud",
        "request.is_repeat",
        "request.only_listens",
        "http.request.header.",
        "exchange.baggage.",
    ],
    &["conversation.id", "mcp."],
);

export!(Agents: Enrich; prefixes = ["turn.", "mcp."]);

impl Enrich for Agents {
    fn needs(&self) -> Vec<Need> {
        client::needs()
    }

    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        let mut batch = trace.batch();
        for span in trace.snapshot(&SELECTION).spans() {
            // A span with these attributes was already processed, or comes from another tracer.
            if span.attributes().iter().len() > 0 {
                continue;
            }
            if span.facts().has_prefix("mcp.") {
                mcp::describe(trace, span, &mut batch);
            } else if let Some(prompt) = Prompt::of(span.facts()) {
                follow_turn(trace, span, prompt, &mut batch);
            }
        }
        Ok(())
    }
}

fn follow_turn(trace: TraceMut<'_>, span: SpanView<'_>, prompt: Prompt, batch: &mut Batch<'_>) {
    let (index, facts) = (span.index(), span.facts());
    let client = Client::of(facts);
    let earlier = Earlier::find(&client, facts, &prompt);
    let previous = earlier.as_ref().map(|earlier| &earlier.turn);
    let (trace_id, span_id) = (trace.id(), span.id());
    let conversation = history::own_conversation(&client)
        .or(previous.map(|turn| turn.conversation.clone()))
        .unwrap_or_else(|| format!("{span_id:016x}"));
    let number = previous.map_or(1, |turn| turn.number.saturating_add(1));
    client.describe(index, batch);
    batch.set_attribute(index, key!("conversation.id"), &conversation);
    batch.set_attribute(index, key!("conversation.turn"), number);
    if let Some(&Turn {
        trace_id: [high, low],
        span_id,
        ..
    }) = previous
    {
        trace.edit(span.live()).add_link(Link {
            trace_id: TraceId { high, low },
            span_id,
        });
    }
    // Do not store a failed turn, since the client will send it again.
    if span.status() == StatusCode::Error {
        return;
    }

    let continued = earlier
        .filter(|earlier| earlier.is_continued)
        .map(|earlier| earlier.turn);
    if let Some(previous) = &continued {
        tools::add_spans(trace, span, previous, &conversation);
    }
    cache::explain_miss(span, &prompt, continued.as_ref(), batch);
    let turn = Turn {
        conversation,
        number,
        trace_id: [trace_id.high, trace_id.low],
        span_id,
        end_unix_nanos: trace.unix_nanos(span.end()),
        reusable_tokens: cache::reusable_tokens(facts),
        calls: tools::calls(facts),
        prompt,
        index_keys: Vec::new(),
    };
    history::remember(turn, continued, &client, facts);
}
