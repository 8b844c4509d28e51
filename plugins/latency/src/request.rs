//! Finds the requests in a trace. The plugins `genai` and `triton` have decided which spans count.

use std::collections::BTreeMap;

use spanloom_plugin::text::printable;
use spanloom_plugin::{Selection, SpanView, StatusCode, TableView, Trace};

use crate::attributes;
use crate::phases::{self, DECODE, Phase, UNDIVIDED};
use crate::turn::{Turn, is_inferred_tool};

const MAX_NAME_CHARS: usize = 120;
/// The most ancestors, and the most descendants for the same call, that are read for one request.
const MAX_RELATED: usize = 32;
const MAX_STAGES: usize = 12;
/// A trace is shown in addition to its calls if it lasts more than 1.25 times the longest call, plus this.
const MIN_ENCLOSING_SECONDS: f64 = 0.005;

static SELECTION: Selection = Selection::new(
    &[
        "image.request.model",
        "inference.model",
        "inherited.",
        "llm.request.choices",
        "llm.request.model",
        "request.is_repeat",
        "usage.is_repeat",
    ],
    &[""],
)
.every_span();

/// A model call, or a whole trace that has no calls or encloses them. Times are in seconds.
#[derive(Clone, Debug, Default)]
#[allow(
    missing_docs,
    reason = "the names say it, and the others have a comment"
)]
pub struct Request {
    /// Its span's index in the trace.
    pub span: u32,
    pub name: String,
    pub model: Option<String>,
    /// The response id, or else the request id.
    pub id: Option<String>,
    pub start_unix_nanos: u64,
    pub duration: f64,
    pub first_token: Option<f64>,
    pub per_token: Option<f64>,
    pub phases: Vec<Phase>,
    pub stages: Vec<Stage>,
    pub input_tokens: Option<f64>,
    pub cached_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    pub cost: Option<f64>,
    pub estimated_cost: Option<f64>,
    pub currency: Option<String>,
    /// How many other requests to the same model were in flight when this one began.
    pub in_flight: Option<f64>,
    /// Its `error.type`, if it failed.
    pub error: Option<String>,
    /// The request had not ended, or was only a listening stream, so its duration is not a latency.
    pub is_unfinished: bool,
    /// The request is counted in another trace, or another part of this one. Only its tokens and cost count
    /// here.
    pub is_repeat: bool,
    /// This is a whole trace, such as an agent's run, that encloses calls which are requests themselves.
    pub is_enclosing: bool,
    /// The sampling weight: how many requests this one represents. `None` if it was sampled with no known
    /// weight.
    pub weight: Option<f64>,
    /// The attributes that requests can share, such as the tenant.
    pub attributes: Vec<(String, String)>,
    /// The position in `attributes` of the one that identifies the request's owner.
    pub owner: Option<usize>,
    pub turn: Option<Turn>,
}

/// Something that a request spent time on: a phase, or the spans of one name.
#[derive(Clone, Debug)]
pub struct Stage {
    pub(crate) name: String,
    pub(crate) seconds: f64,
    pub(crate) is_before_first_token: bool,
}

/// The spans that belong to one request, starting with the request's own span.
struct Spans<'a> {
    all: Vec<SpanView<'a>>,
    /// False for a Triton request, whose nested models are steps of the same request.
    is_genai: bool,
}

/// Whether a span is a model call. An agent's or a tool's span counts only if it has usage.
pub fn is_genai_call(attributes: TableView<'_>) -> bool {
    const OPERATIONS: [&str; 8] = [
        "chat",
        "realtime_inference",
        "text_completion",
        "embeddings",
        "generate_content",
        "rerank",
        "transcription",
        "speech",
    ];
    (attributes.text("gen_ai.operation.name")).is_some_and(|name| OPERATIONS.contains(&name))
        || attributes.has_prefix("gen_ai.usage.")
}

/// The requests in a trace. There is always at least one.
pub fn requests(trace: Trace<'_>) -> Vec<Request> {
    let snapshot = trace.snapshot(&SELECTION);
    let mut found = Vec::<Spans<'_>>::new();
    // For each span, its request's position in `found`.
    let mut owners = Vec::<Option<usize>>::new();
    for span in snapshot.spans() {
        let mut owner = span.ancestor().and_then(|above| owners[above.position()]);
        let is_genai = is_genai_call(span.attributes());
        let begins_request = match owner {
            None => is_genai || span.attributes().get("triton.model_name").is_some(),
            Some(owner) => is_genai && found[owner].is_genai && !is_repeat(span),
        };
        if begins_request {
            owner = Some(found.len());
            found.push(Spans {
                all: Vec::new(),
                is_genai,
            });
        }
        owner.inspect(|&owner| found[owner].all.push(span));
        owners.push(owner);
    }
    let Some(root) = snapshot.spans().next() else {
        return Vec::new();
    };
    let mut requests: Vec<_> = found
        .iter()
        .map(|spans| describe(trace, &spans.all))
        .collect();
    // If the root failed although every call succeeded, report its error on the last call.
    if requests.iter().all(|call| call.error.is_none())
        && let Some(last) = requests.iter_mut().rfind(|call| !call.is_repeat)
    {
        last.error = error(root);
    }
    let in_calls = requests
        .iter()
        .map(|call| call.duration)
        .fold(0.0, f64::max);
    let is_root_worth_showing =
        owners[0].is_none() && root.seconds() > 1.25 * in_calls + MIN_ENCLOSING_SECONDS;
    if requests.is_empty() || is_root_worth_showing {
        let outside_calls = snapshot
            .spans()
            .filter(|span| owners[span.position()].is_none());
        let mut whole = describe(trace, &Vec::from_iter(outside_calls));
        whole.is_enclosing = !requests.is_empty();
        let is_fragment = trace.partial().is_some() && root.parent_id().is_some();
        whole.is_repeat |= is_fragment && !whole.is_enclosing;
        if whole.is_enclosing {
            whole.model = None;
            whole.stages.push(Stage {
                name: "calls of models".into(),
                seconds: requests
                    .iter()
                    .map(|call| call.duration)
                    .sum::<f64>()
                    .min(whole.duration),
                is_before_first_token: false,
            });
        }
        requests.insert(0, whole);
    }
    let is_sampled = root.attributes().get("spanloom.sampling.reason").is_some();
    let weight = (root.attributes().double("spanloom.sampling.weight"))
        .filter(|weight| (1.0..1e12).contains(weight))
        .or((!is_sampled).then_some(1.0));
    requests
        .iter_mut()
        .for_each(|request| request.weight = weight);
    requests
}

/// The first of `all` is the request's own span.
fn describe(trace: Trace<'_>, all: &[SpanView<'_>]) -> Request {
    let span = all[0];
    // The request's span may be a client's, while only the proxy's span beneath it has the tenant and times.
    let same_call = all[1..]
        .iter()
        .copied()
        .filter(|span| is_genai_call(span.attributes()));
    let own: Vec<_> = std::iter::once(span)
        .chain(same_call.take(MAX_RELATED))
        .collect();
    let above = std::iter::successors(span.ancestor(), |span| span.ancestor());
    let related: Vec<_> = own.iter().copied().chain(above.take(MAX_RELATED)).collect();

    let number = |key: &'static str| own.iter().find_map(|span| span.attributes().double(key));
    let text = |keys: &[&str]| {
        let of_key = |&key: &&str| own.iter().find_map(|span| span.attributes().text(key));
        keys.iter().find_map(of_key).map(short)
    };
    let total = |key: &str| {
        let counted = all
            .iter()
            .filter(|span| span.facts().get("usage.is_repeat").is_none());
        let amounts = counted.filter_map(|span| span.attributes().double(key));
        amounts
            .filter(|amount| (0.0..1e18).contains(amount))
            .reduce(|sum, amount| sum + amount)
    };

    let duration = span.seconds();
    let first_token = phases::first_token(duration, number);
    let phases = phases::phases(duration, number);
    let output_tokens = total("gen_ai.usage.output_tokens");
    let derived_per_token = || {
        let choices = own
            .iter()
            .find_map(|span| span.facts().double("llm.request.choices"));
        phases::per_token(duration - first_token?, output_tokens?, choices)
    };
    let attributes = attributes::of(&related);
    Request {
        span: span.index(),
        name: short(span.name()),
        model: text(&[
            "gen_ai.request.model",
            "gen_ai.response.model",
            "triton.model_name",
        ])
        .or_else(|| all.iter().find_map(|&span| model_fact(span))),
        id: text(&[
            "gen_ai.response.id",
            "gen_ai.request.id",
            "triton.request_id",
        ]),
        start_unix_nanos: trace.unix_nanos(span.start()),
        duration,
        first_token,
        per_token: number("gen_ai.latency.time_per_output_token")
            .filter(|seconds| (0.0..=duration).contains(seconds))
            .or_else(derived_per_token),
        stages: stages(all, &phases, first_token),
        phases,
        input_tokens: total("gen_ai.usage.input_tokens"),
        cached_tokens: total("gen_ai.usage.cache_read.input_tokens"),
        output_tokens,
        cost: total("gen_ai.usage.cost"),
        estimated_cost: total("gen_ai.estimated.cost"),
        currency: text(&["spanloom.cost.currency"]),
        in_flight: (related.iter())
            .find_map(|span| span.attributes().int("request.others_in_flight"))
            .map(|count| count as f64),
        error: error(span),
        is_unfinished: ["spanloom.unfinished", "request.only_listens"]
            .iter()
            .any(|&key| span.attributes().get(key).is_some()),
        is_repeat: is_repeat(span),
        is_enclosing: false,
        weight: None,
        turn: Turn::of(all),
        owner: attributes::owner(&attributes),
        attributes,
    }
}

/// The request's longest stages, up to `MAX_STAGES`.
fn stages(all: &[SpanView<'_>], phases: &[Phase], first_token: Option<f64>) -> Vec<Stage> {
    let span = all[0];
    // For each name, the total seconds, and whether all of that time came before the first token.
    let mut by_name = BTreeMap::<&str, (f64, bool)>::new();
    for entry in span.attributes().iter() {
        if let Some(name) = entry.key.as_str().strip_prefix("diffusion.stage_time.") {
            by_name.insert(name, (entry.value.as_double().unwrap_or(0.0), false));
        }
    }
    if by_name.is_empty() {
        let mut in_children = BTreeMap::<u32, f64>::new();
        for (child, parent) in all
            .iter()
            .filter_map(|child| Some((child, child.parent_index()?)))
        {
            *in_children.entry(parent).or_default() += child.seconds();
        }
        for inner in all[1..]
            .iter()
            .filter(|&&inner| !is_genai_call(inner.attributes()) && !is_inferred_tool(inner))
        {
            let own_time = inner.seconds() - in_children.get(&inner.index()).unwrap_or(&0.0);
            let end = inner.end().saturating_sub(span.start()) as f64 / 1e9;
            let (seconds, is_early) = by_name.entry(inner.name()).or_insert((0.0, true));
            *seconds += own_time.max(0.0);
            *is_early &= first_token.is_some_and(|first_token| end <= first_token);
        }
    }
    for phase in phases.iter().filter(|phase| phase.name != UNDIVIDED) {
        by_name.insert(phase.name, (phase.seconds, phase.name != DECODE));
    }
    let mut stages = Vec::from_iter(by_name);
    stages.retain(|(_, (seconds, _))| seconds.is_finite());
    stages.sort_by(|(_, (a, _)), (_, (b, _))| b.total_cmp(a));
    let stage = |(name, (seconds, is_before_first_token))| Stage {
        name: short(name),
        seconds,
        is_before_first_token,
    };
    stages.into_iter().take(MAX_STAGES).map(stage).collect()
}

fn is_repeat(span: SpanView<'_>) -> bool {
    span.facts().get("request.is_repeat").is_some()
}

fn error(span: SpanView<'_>) -> Option<String> {
    (span.status() == StatusCode::Error)
        .then(|| short(span.attributes().text("error.type").unwrap_or("error")))
}

fn model_fact(span: SpanView<'_>) -> Option<String> {
    let keys = [
        "llm.request.model",
        "inference.model",
        "image.request.model",
    ];
    keys.into_iter()
        .find_map(|key| span.facts().text(key))
        .map(short)
}

fn short(text: &str) -> String {
    printable(text, MAX_NAME_CHARS)
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::TestTrace;

    use super::*;

    #[test]
    fn the_time_per_token_is_that_of_one_choice() {
        let trace = TestTrace::new("chat m");
        trace.root().set_fact("llm.request.choices", 2);
        trace.root().set_attribute("gen_ai.usage.output_tokens", 10);
        trace
            .root()
            .set_attribute("gen_ai.latency.time_to_first_token", 0.5);
        assert_eq!(requests(*trace.trace())[0].per_token, Some(0.125));
    }

    #[test]
    fn an_agents_run_keeps_its_time_and_its_failure_beside_its_calls() {
        let trace = TestTrace::new("agent");
        trace.root().set_status(StatusCode::Error, "");
        trace
            .root()
            .set_attribute("vllm.instrumenting_module_name", "engine");
        trace.root().set_attribute("user_agent.original", "curl");
        trace.root().set_attribute("x_team", "search");
        for start in [0, 1000] {
            let call = trace.root().add_child("chat m", start, start + 1000);
            call.set_attribute("gen_ai.usage.input_tokens", 7);
        }
        let found = requests(*trace.trace());
        let shown = found.iter().map(|one| {
            (
                &*one.name,
                one.is_enclosing,
                one.error.is_some(),
                one.input_tokens,
            )
        });
        assert_eq!(
            Vec::from_iter(shown),
            [
                ("agent", true, true, None),
                ("chat m", false, false, Some(7.0)),
                ("chat m", false, true, Some(7.0))
            ]
        );
        assert_eq!(found[0].duration, 1.0);
        assert_eq!(found[1].attributes[found[1].owner.unwrap()].1, "search");
    }
}
