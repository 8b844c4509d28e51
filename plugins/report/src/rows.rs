//! The summary that the page has for every trace: its id, and a row for each request.

use latency::{Request, Tool, Turn};
use serde_json::{Value as Json, json};
use spanloom_plugin::Trace;

use crate::dictionary::Dictionary;
use crate::importance::has_nan;

const REPEAT: u8 = 1;
const UNFINISHED: u8 = 2;
const NAN: u8 = 4;
const ENCLOSING: u8 = 8;

pub(crate) struct Head {
    /// The Unix time in nanoseconds from which the trace's times count.
    pub(crate) origin: u64,
    /// The origin as an offset from that of the previous trace in the file.
    pub(crate) micros_after_last: i64,
    /// The sampling stride: the file has one such trace in this many.
    pub(crate) stride: u64,
}

pub(crate) fn encode(
    trace: Trace<'_>,
    requests: &[Request],
    head: Head,
    dictionary: &mut Dictionary,
) -> Json {
    let has_nan = has_nan(trace);
    let rows: Json = (requests.iter())
        .map(|request| row(request, head.origin, has_nan, dictionary))
        .collect();
    let weight = requests.first().and_then(|request| request.weight);
    json!([
        trace.id().to_string(),
        head.micros_after_last,
        number(weight),
        head.stride,
        rows
    ])
}

/// Times are in microseconds.
fn row(request: &Request, origin: u64, has_nan: bool, dictionary: &mut Dictionary) -> Json {
    let flags = [
        (request.is_repeat, REPEAT),
        (request.is_unfinished, UNFINISHED),
        (has_nan, NAN),
        (request.is_enclosing, ENCLOSING),
    ];
    let has_cost = request.cost.or(request.estimated_cost).is_some();
    let mut row = vec![
        request.span.into(),
        flags
            .iter()
            .map(|&(is_set, flag)| u8::from(is_set) * flag)
            .sum::<u8>()
            .into(),
        dictionary.text(&request.name),
        dictionary.optional(request.model.as_deref()),
        ((request.start_unix_nanos.wrapping_sub(origin) as i64) / 1000).into(),
        micros(request.duration).into(),
        dictionary.table(&request.attributes),
        request.owner.into(),
        number(request.in_flight),
        dictionary.texts(request.phases.iter().map(|phase| phase.name)),
        request
            .phases
            .iter()
            .map(|phase| micros(phase.seconds))
            .collect(),
        (request.turn.as_ref()).map_or(Json::Null, |turn| encode_turn(turn, dictionary)),
        request.id.as_deref().into(),
        number(request.input_tokens),
        number(request.output_tokens),
        number(request.cached_tokens),
        request.first_token.map(micros).into(),
        request.per_token.map(micros).into(),
        number(request.cost),
        dictionary.optional(request.currency.as_deref().filter(|_| has_cost)),
        dictionary.optional(request.error.as_deref()),
        number(request.estimated_cost),
    ];
    while row.pop_if(|field| field.is_null()).is_some() {}
    row.into()
}

/// Encodes a turn. If it has no tools and no cache miss, this is only the conversation id.
fn encode_turn(turn: &Turn, dictionary: &mut Dictionary) -> Json {
    let conversation = dictionary.text(&turn.conversation);
    if turn.tools.is_empty() && turn.missed == [None; 2] {
        return conversation;
    }
    let tool = |tool: &Tool| {
        json!([
            dictionary.text(&tool.name),
            micros(tool.lead),
            micros(tool.duration),
            tool.has_failed
        ])
    };
    let tools: Json = turn.tools.iter().map(tool).collect();
    json!([
        conversation,
        tools,
        number(turn.missed[0]),
        number(turn.missed[1])
    ])
}

fn micros(seconds: f64) -> u64 {
    (seconds * 1e6).round() as u64
}

/// Writes a whole number as an integer, and rounds any other to 12 decimal places.
fn number(value: Option<f64>) -> Json {
    match value {
        Some(whole) if whole.fract() == 0.0 => (whole as i64).into(),
        other => other.map(|value| (value * 1e12).round() / 1e12).into(),
    }
}
