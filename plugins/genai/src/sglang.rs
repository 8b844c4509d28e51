//! Corrects SGLang's time to first token. SGLang times the first output that reaches its front end, and for a
//! non-streaming request that is the whole answer or a long piece of it.

use spanloom_plugin::{Key, SpanView, Trace, key};

use crate::edited::Attributes;

/// Limits the search for a request's prefill span, which is among the first spans after the request's.
const MAX_SPANS_SEARCHED: usize = 2048;
/// An output that arrives this fraction of the time per token after the prefill is not the first token.
const LATE: f64 = 0.9;

/// Takes the time to first token from the prefill span. If there is no such span, removes a time that is
/// known to be wrong.
pub(crate) fn mend_first_token(
    trace: Trace<'_>,
    span: SpanView<'_>,
    attributes: &mut Attributes<'_, '_, '_>,
) {
    let first_token = key!("gen_ai.latency.time_to_first_token");
    let prefill = key!("gen_ai.latency.time_in_model_prefill");
    let decode = key!("gen_ai.latency.time_in_model_decode");
    let number =
        |attributes: &Attributes<'_, '_, '_>, key: Key<'_>| attributes.get(key)?.as_double();
    let tokens =
        number(attributes, key!("gen_ai.usage.output_tokens")).filter(|&tokens| tokens >= 2.0);
    let Some((reported, tokens)) = number(attributes, first_token).zip(tokens) else {
        return;
    };
    let Some(real) = prefill_end(trace, span) else {
        if number(attributes, decode) == Some(0.0) {
            attributes.remove_where(|key, _| [first_token, prefill, decode].contains(&key));
        }
        return;
    };
    let (excess, per_token) = (reported - real, (span.seconds() - real) / (tokens - 1.0));
    if excess > LATE * per_token {
        attributes.set(first_token, real);
        for (key, change) in [(prefill, -excess), (decode, excess)] {
            if let Some(seconds) = number(attributes, key) {
                attributes.set(key, (seconds + change).max(0.0));
            }
        }
    }
}

/// When the request's prefill ended, in seconds from the request's start.
fn prefill_end(trace: Trace<'_>, request: SpanView<'_>) -> Option<f64> {
    let later = trace.spans().skip(request.index() as usize + 1);
    let prefill = later.take(MAX_SPANS_SEARCHED).find(|span| {
        span.name() == "prefill_forward"
            && span
                .ancestors()
                .any(|above| above.index() == request.index())
    })?;
    Some(prefill.end().checked_sub(request.start())? as f64 / 1e9)
}
