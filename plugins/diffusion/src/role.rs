//! Classifies each span of a trace. A span's role depends on its ancestors, so one top-down pass carries
//! their state.

use spanloom_plugin::{SpanKind, SpanView};

use crate::request::{is_marked, is_sglang_root};

pub(crate) enum Role<'a> {
    Stage {
        /// The request that the stage belongs to, or `None` if that span is missing.
        request: Option<SpanView<'a>>,
        depth: u32,
    },
    Other,
}

/// The state that a span passes down to its children.
#[derive(Clone, Copy, Default)]
struct Ancestry<'a> {
    depth: u32,
    in_sglang: bool,
    in_thread: bool,
    /// The candidates for the request span, in order of preference: the outermost marked span, the outermost
    /// server span, and the outermost span of any kind. An inner process may have seen only its own part.
    requests: [Option<SpanView<'a>>; 3],
}

#[derive(Default)]
pub(crate) struct Roles<'a>(Vec<Ancestry<'a>>);

impl<'a> Roles<'a> {
    /// Returns the span's role. Must be called for every span, in the trace's order.
    pub(crate) fn next(&mut self, span: SpanView<'a>) -> Role<'a> {
        let parent = span
            .parent_index()
            .and_then(|parent| self.0.get(parent as usize));
        let mut ancestry = parent.copied().unwrap_or_default();
        let is_sglang = || {
            let service = span.live().resource().text("service.name");
            ancestry.in_sglang || service.is_some_and(|name| name == "sglang-diffusion")
        };
        let label = span
            .attributes()
            .text("thread_label")
            .filter(|_| is_sglang());
        let is_stage = match span.facts().text("stage.module") {
            Some(module) => module == "diffusion",
            None => {
                let is_slice = ancestry.in_thread && label.is_none();
                is_slice || span.attributes().get("diffusion.stage").is_some()
            }
        };
        ancestry.in_sglang = ancestry.in_sglang || is_sglang_root(span);
        ancestry.in_thread |= label.is_some();
        let role = match label {
            _ if is_stage => Role::Stage {
                request: ancestry.requests.into_iter().flatten().next(),
                depth: ancestry.depth,
            },
            // SGLang's per-thread span is not a request.
            Some(_) => Role::Other,
            None => {
                let [marked, server, any] = &mut ancestry.requests;
                *marked = marked.or_else(|| is_marked(span).then_some(span));
                *server = server.or_else(|| (span.kind() == SpanKind::Server).then_some(span));
                any.get_or_insert(span);
                Role::Other
            }
        };
        ancestry.depth += 1;
        self.0.push(ancestry);
        role
    }
}
