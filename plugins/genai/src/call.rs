//! A span's description of a model call, in the same form for every tracer.

use spanloom_plugin::{Key, SpanView, ValueRef, key};

use crate::attributes;

pub(crate) const USAGE_PREFIX: &str = "gen_ai.usage.";
pub(crate) const ESTIMATE_PREFIX: &str = "gen_ai.estimated.";
/// The generation operations. Any operation in neither this list nor the next is an agent's or a tool's.
const GENERATION: [&str; 4] = [
    "chat",
    "text_completion",
    "generate_content",
    "realtime_inference",
];
const OTHER_OPERATIONS: [&str; 4] = ["embeddings", "rerank", "transcription", "speech"];

/// What one span reports about a model call. Every span in the snapshot has one, even if it is not a call.
#[derive(Default)]
pub(crate) struct Call<'a> {
    /// The span's index in the trace.
    pub(crate) span: u32,
    pub(crate) role: Role<'a>,
    pub(crate) author: Author,
    /// The request model and the response model.
    pub(crate) models: [Option<&'a str>; 2],
    /// The usage, estimate and cost attributes. On the host's own spans they have not been written yet.
    pub(crate) amounts: Vec<(Key<'a>, ValueRef<'a>)>,
    /// The provider that bills the call, if it is known to be a cloud provider.
    pub(crate) cloud: Option<&'a str>,
    pub(crate) first_token: Option<f64>,
    pub(crate) choices: Option<f64>,
    /// The span is an additional part of a request: another choice, a prefill, or a poll of a job.
    pub(crate) is_part: bool,
    pub(crate) counted_before: Option<CountedBefore>,
}

/// Where a call's usage was already counted, in an earlier trace or an earlier part of this trace.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CountedBefore {
    /// On this span or an ancestor, which covered all descendants.
    Whole,
    /// On a descendant. The other descendants still count.
    Beneath,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role<'a> {
    #[default]
    Other,
    /// An agent's, a chain's or a tool's span. Its usage sums the calls beneath it.
    Agent,
    /// A model call, with its operation if known. Gateways translate between the generation operations, so
    /// all of those are `chat` here.
    Model(Option<&'a str>),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Author {
    /// The span is described by this host's facts.
    #[default]
    Host,
    Engine,
    OtherTracer,
}

impl<'a> Role<'a> {
    pub(crate) fn of_operation(operation: &'a str) -> Self {
        if GENERATION.contains(&operation) {
            Self::Model(Some(GENERATION[0]))
        } else if OTHER_OPERATIONS.contains(&operation) {
            Self::Model(Some(operation))
        } else {
            Self::Agent
        }
    }
}

impl<'a> Call<'a> {
    pub(crate) fn of_facts(span: SpanView<'a>, cloud: Option<&'a str>, legacy_names: bool) -> Self {
        let facts = span.facts();
        let amounts = attributes::amounts(facts, legacy_names);
        let is_image = facts.get(key!("image.operation")).is_some();
        let role = match attributes::operation(span) {
            Some(operation) => Role::of_operation(operation),
            None if is_image => Role::Model(Some("image")),
            None if !amounts.is_empty() => Role::Model(None),
            None => Role::Other,
        };
        Self {
            span: span.index(),
            role,
            author: Author::Host,
            models: [key!("llm.request.model"), key!("llm.response.model")]
                .map(|key| facts.text(key)),
            amounts,
            cloud,
            first_token: (facts.double(key!("llm.time.first_token")))
                .or_else(|| facts.double(key!("llm.time.first_chunk"))),
            choices: facts.double(key!("llm.request.choices")),
            is_part: facts.get(key!("request.is_repeat")).is_some(),
            counted_before: None,
        }
    }

    pub(crate) fn amount(&self, key: Key<'_>) -> Option<f64> {
        let (_, value) = self.amounts.iter().find(|(own, _)| *own == key)?;
        value.as_double()
    }

    pub(crate) fn input(&self) -> Option<f64> {
        self.amount(key!("gen_ai.usage.input_tokens"))
    }

    pub(crate) fn output(&self) -> Option<f64> {
        self.amount(key!("gen_ai.usage.output_tokens"))
    }

    /// Whether the call has usage other than a total. A total alone says less than the counts on child spans.
    pub(crate) fn has_usage(&self) -> bool {
        let is_count = |key: Key<'_>| {
            key.as_str().starts_with(USAGE_PREFIX) && key != key!("gen_ai.usage.total_tokens")
        };
        self.amounts.iter().any(|&(key, _)| is_count(key))
    }

    /// Whether the usage is complete. A client's tracer may write zeros for a stream that it could not read,
    /// or know only the input.
    pub(crate) fn has_whole_usage(&self) -> bool {
        let needs_output = self.role == Role::Model(Some(GENERATION[0]));
        self.input().is_some_and(|tokens| tokens > 0.0)
            && (self.output().is_some() || !needs_output)
    }

    pub(crate) fn has_estimate(&self) -> bool {
        self.amounts
            .iter()
            .any(|(key, _)| key.as_str().starts_with(ESTIMATE_PREFIX))
    }

    /// Whether `inner`, from a descendant span, describes the same call.
    pub(crate) fn contains(&self, inner: &Self) -> bool {
        let (Role::Model(outer_operation), Role::Model(inner_operation)) = (self.role, inner.role)
        else {
            return false;
        };
        let names_models = |call: &Self| call.models != [None; 2];
        // A gateway may call a second model, such as a guard. On an engine's span, a different model name may
        // be only an alias.
        let is_other_model = inner.author != Author::Engine
            && names_models(self)
            && names_models(inner)
            && !inner
                .models
                .iter()
                .any(|model| model.is_some() && self.models.contains(model))
            && self
                .input()
                .zip(inner.input())
                .is_some_and(|(outer, inner)| outer > 0.0 && outer != inner);
        outer_operation
            .zip(inner_operation)
            .is_none_or(|(outer, inner)| outer == inner)
            && !is_other_model
    }
}
