//! A request's place in a conversation, from what the plugin `agents` has written.

use spanloom_plugin::text::printable;
use spanloom_plugin::{SpanView, StatusCode};

/// A request's details as a turn of a conversation.
#[derive(Clone, Debug)]
pub struct Turn {
    /// The conversation's id.
    pub conversation: String,
    /// The tokens that the prompt cache missed, and what that cost. The cause is among the attributes.
    pub missed: [Option<f64>; 2],
    /// The tools that ran before the request.
    pub tools: Vec<Tool>,
}

/// A tool that a client has run.
#[derive(Clone, Debug)]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// Seconds from the tool's start to the request's start.
    pub lead: f64,
    /// The seconds that it took.
    pub duration: f64,
    /// Whether the tool's result reports a failure.
    pub has_failed: bool,
}

pub(crate) fn is_inferred_tool(span: SpanView<'_>) -> bool {
    span.attributes().get("tool.inferred").is_some()
}

impl Turn {
    /// `all` are the request's spans.
    pub(crate) fn of(all: &[SpanView<'_>]) -> Option<Self> {
        let turn = all
            .iter()
            .find(|span| span.attributes().get("conversation.id").is_some())?;
        let tool = |span: &SpanView<'_>| Tool {
            name: printable(
                span.attributes()
                    .text("gen_ai.tool.name")
                    .unwrap_or_default(),
                120,
            ),
            lead: all[0].start().saturating_sub(span.start()) as f64 / 1e9,
            duration: span.seconds(),
            has_failed: span.status() == StatusCode::Error,
        };
        Some(Self {
            conversation: printable(turn.attributes().text("conversation.id")?, 256),
            missed: ["prompt_cache.missed_tokens", "prompt_cache.missed_cost"]
                .map(|key| turn.attributes().double(key)),
            tools: all
                .iter()
                .filter(|&&span| is_inferred_tool(span))
                .map(tool)
                .collect(),
        })
    }
}
