//! Decides which spans count as requests and whose usage is counted. The usage log, the summary, the cost and
//! the metrics all follow the facts `request.is_repeat` and `usage.is_repeat`, which are set here.
//!
//! Usage belongs to model calls. If several nested spans describe one call, the outermost counts as the
//! request, and the outermost with usage supplies the tokens. An agent's usage counts only if no call beneath
//! it has usage.

use spanloom_plugin::{Batch, Snapshot, SpanView, key};

use crate::call::{Author, Call, CountedBefore, ESTIMATE_PREFIX, Role};

#[derive(Clone, Copy, Default)]
pub(crate) struct Verdict {
    /// The span counts as a request, and no other span counts as the same request.
    pub(crate) is_request: bool,
    /// The span's usage, if any, is counted here and on no other span.
    pub(crate) counts_usage: bool,
    pub(crate) counts_estimate: bool,
    /// The position of the ancestor that has the usage of the same call.
    covered_by: Option<usize>,
}

/// What a span's ancestors and descendants report.
#[derive(Clone, Copy, Default)]
struct Surroundings {
    above: Option<usize>,
    /// The position of the ancestor that describes the same call.
    outer: Option<usize>,
    has_call_beneath: bool,
    has_usage_beneath: bool,
    /// A descendant has usage for the same call.
    is_measured_beneath: bool,
    /// The span's own usage is incomplete, and a descendant has complete usage for the same call.
    is_outdone: bool,
    is_whole_beneath: bool,
}

/// Returns a verdict for each span of `snapshot`. `calls` has one entry for each span too.
pub(crate) fn decide(snapshot: &Snapshot<'_>, calls: &[Call<'_>]) -> Vec<Verdict> {
    let mut verdicts = Vec::<Verdict>::with_capacity(calls.len());
    // For each span: whether it or an ancestor is an agent whose usage counts, and whether it or an outer
    // span of the same call has an estimate.
    let mut in_summed_agent = Vec::<bool>::with_capacity(calls.len());
    let mut is_estimated = Vec::<bool>::with_capacity(calls.len());
    let all = surroundings(snapshot, calls);
    for (call, around) in calls.iter().zip(&all) {
        let covered_by = around.outer.and_then(|outer| {
            let covers = match calls[outer].counted_before {
                Some(counted) => counted == CountedBefore::Whole,
                None => calls[outer].has_usage() && !all[outer].is_outdone,
            };
            verdicts[outer].covered_by.or(covers.then_some(outer))
        });
        let is_agent = call.role == Role::Agent;
        let is_under_summed_agent = around.above.is_some_and(|above| in_summed_agent[above]);
        let is_under_estimate = around.outer.is_some_and(|outer| is_estimated[outer]);
        let counts_usage = covered_by.is_none()
            && call.counted_before.is_none()
            && !around.is_outdone
            && !(is_agent && (around.has_usage_beneath || is_under_summed_agent));
        let is_summing_agent = is_agent && counts_usage && call.has_usage();
        let stands_alone = match call.role {
            Role::Model(_) => around.outer.is_none(),
            Role::Agent | Role::Other => is_summing_agent && !around.has_call_beneath,
        };
        in_summed_agent.push(is_under_summed_agent || is_summing_agent);
        is_estimated.push(is_under_estimate || call.has_estimate());
        verdicts.push(Verdict {
            is_request: stands_alone && !call.is_part,
            counts_usage,
            counts_estimate: counts_usage && !around.is_measured_beneath && !is_under_estimate,
            covered_by,
        });
    }
    verdicts
}

fn surroundings(snapshot: &Snapshot<'_>, calls: &[Call<'_>]) -> Vec<Surroundings> {
    let mut all = Vec::<Surroundings>::with_capacity(calls.len());
    // For each span, the nearest model call at or above it, unless an agent or tool span lies in between.
    let mut nearest_call = Vec::<Option<usize>>::with_capacity(calls.len());
    for (span, call) in snapshot.spans().zip(calls) {
        let above = span.ancestor().map(SpanView::position);
        let call_above = above.and_then(|above| nearest_call[above]);
        nearest_call.push(match call.role {
            Role::Model(_) => Some(span.position()),
            Role::Agent => None,
            Role::Other => call_above,
        });
        all.push(Surroundings {
            above,
            outer: call_above.filter(|&outer| calls[outer].contains(call)),
            ..Surroundings::default()
        });
    }
    for (position, call) in calls.iter().enumerate().rev() {
        let own = all[position];
        let is_call = matches!(call.role, Role::Model(_));
        if let Some(above) = own.above {
            all[above].has_call_beneath |= is_call || own.has_call_beneath;
            all[above].has_usage_beneath |= (is_call && call.has_usage()) || own.has_usage_beneath;
        }
        if let Some(outer) = own.outer {
            all[outer].is_measured_beneath |= call.has_usage() || own.is_measured_beneath;
            if call.has_whole_usage() || own.is_whole_beneath {
                all[outer].is_whole_beneath = true;
                all[outer].is_outdone = calls[outer].has_usage() && !calls[outer].has_whole_usage();
            }
        }
    }
    all
}

/// Sets the `is_repeat` facts, and keeps each call's amounts only on spans that a back end can sum without
/// double counting. Third-party tracers' spans keep their usage.
pub(crate) fn apply(
    snapshot: &Snapshot<'_>,
    calls: &mut [Call<'_>],
    verdicts: &[Verdict],
    writes_usage: bool,
    batch: &mut Batch<'_>,
) {
    let is_ours = |span: SpanView<'_>, call: &Call<'_>| {
        call.author != Author::OtherTracer || span.live().scope().0 == "spanloom"
    };
    for (span, verdict) in snapshot.spans().zip(verdicts) {
        let (outer_calls, [call, ..]) = calls.split_at_mut(span.position()) else {
            continue;
        };
        let index = span.index();
        if call.role != Role::Other
            && !verdict.is_request
            && (call.role != Role::Agent || call.has_usage())
        {
            batch.set_fact(index, key!("request.is_repeat"), true);
        }
        if !verdict.counts_usage && !call.amounts.is_empty() {
            batch.set_fact(index, key!("usage.is_repeat"), true);
        }
        let gives_way = verdict.covered_by.filter(|_| is_ours(span, call));
        for &(key, value) in &call.amounts {
            let is_dropped = gives_way.is_some()
                || (!verdict.counts_usage
                    && call.author == Author::Host
                    && call.role != Role::Agent)
                || (!verdict.counts_estimate && key.as_str().starts_with(ESTIMATE_PREFIX));
            match call.author {
                Author::Host if writes_usage && !is_dropped => {
                    batch.set_attribute(index, key, value)
                }
                Author::Engine | Author::OtherTracer if is_dropped => {
                    batch.remove_attribute(index, key)
                }
                _ => {}
            }
        }
        if let Some(outer) = gives_way {
            inherit(&mut outer_calls[outer], call, writes_usage, batch);
        }
    }
}

/// Copies the provider and any missing amounts from `inner` to `outer`. Unlike the proxy or engine beneath
/// it, a client's tracer does not know who served the call, or every count that affects the price.
fn inherit<'a>(outer: &mut Call<'a>, inner: &Call<'a>, writes_usage: bool, batch: &mut Batch<'_>) {
    if outer.author != Author::OtherTracer {
        return;
    }
    outer.cloud = inner.cloud;
    if writes_usage && (outer.input(), outer.output()) == (inner.input(), inner.output()) {
        for &(key, value) in &inner.amounts {
            if outer.amounts.iter().all(|(own, _)| *own != key) {
                outer.amounts.push((key, value));
                batch.set_attribute(outer.span, key, value);
            }
        }
    }
}
