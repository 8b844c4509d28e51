//! Hands an exchange to its reader, and checks what comes back.

use encoding_rs::UTF_8;

use super::Endpoint;
use crate::codec::body::Scanned;
use crate::codec::{INCOMPLETE, json};
use crate::model::OwnedValue;
use crate::plugin::Runner;
use crate::plugin::bindings::exchanges::{self, Field};
use crate::plugin::bindings::packed::{ListRange, PackedValue, TextRange};
use crate::plugin::bindings::types;
use crate::plugin::call::Call;
use crate::plugin::instance::Failure;
use crate::{SpanHandle, Value};

/// Removes the request's credentials from a text. Returns `None` if the text has none.
type Scrub<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What a reader is given.
pub(crate) struct Exchange<'a> {
    pub(crate) path: &'a str,
    pub(crate) status: Option<u16>,
    pub(crate) has_content: bool,
    pub(crate) request: Message<'a>,
    pub(crate) response: Message<'a>,
    pub(crate) scrub: Scrub<'a>,
}

pub(crate) struct Message<'a> {
    /// Each header's index among the declared headers, and its value.
    pub(crate) headers: &'a [(usize, String)],
    pub(crate) body: &'a Scanned,
}

/// What a reader has made of an exchange. Its ranges have been checked.
pub(crate) struct Reading {
    facts: Vec<exchanges::Fact>,
    text: String,
    pub(crate) failure: Option<exchanges::Failure>,
    pub(crate) finished: Option<bool>,
    /// The positions of the response's events that had output, in order.
    pub(crate) output_events: Vec<usize>,
    pub(crate) tokens_per_choice: Option<u64>,
    pub(crate) is_truncated: bool,
}

/// The reader failed or is paused, which has been logged and counted.
pub(crate) struct ReadFailed;

struct Packer<'a> {
    headers: Vec<exchanges::Header>,
    events: Vec<exchanges::Event>,
    measures: Vec<exchanges::Measure>,
    text: String,
    /// `None` for the built-in reader. It only passes texts through, and any that could echo a request are
    /// scrubbed afterwards.
    scrub: Option<Scrub<'a>>,
}

impl Endpoint {
    /// Calls the reader. Returns `Ok(None)` if the exchange is not of this API. This runs wasm, so call it
    /// only on a worker.
    pub(crate) fn read(&self, exchange: &Exchange<'_>) -> Result<Option<Reading>, ReadFailed> {
        let packed = self.pack(exchange);
        let reader = &self.api.reader;
        let idle = reader.idle.lock().pop();
        let mut runner = idle.unwrap_or_else(|| Runner::new(reader.plugin.clone()));
        let size =
            packed.text.len() + size_of_val(&packed.events[..]) + size_of_val(&packed.measures[..]);
        let mut call = Call::for_reading(&reader.plugin.context, size);
        let outcome = runner.run(&mut call, "the request gets a plain span", |instance| {
            let reading = instance.read(&packed)?;
            reading
                .map(|reading| Reading::new(reading, packed.response.events))
                .transpose()
        });
        reader.idle.lock().push(runner);
        outcome.ok_or(ReadFailed)
    }

    fn pack(&self, exchange: &Exchange<'_>) -> exchanges::Exchange {
        let api = self.api.declaration();
        let mut packer = Packer {
            headers: Vec::new(),
            events: Vec::new(),
            measures: Vec::new(),
            text: String::with_capacity(1024),
            scrub: (!self.api.is_builtin()).then_some(exchange.scrub),
        };
        exchanges::Exchange {
            api: self.api.index as u32,
            route: self.route,
            path: packer.text(exchange.path),
            parameter: packer.text(self.parameter.as_deref().unwrap_or_default()),
            status: exchange.status,
            has_content: exchange.has_content,
            request: packer.message(&exchange.request, &api.request_headers, &api.request),
            response: packer.message(&exchange.response, &api.response_headers, &api.response),
            headers: packer.headers,
            events: packer.events,
            measures: packer.measures,
            text: packer.text,
        }
    }
}

impl Packer<'_> {
    fn text(&mut self, text: &str) -> TextRange {
        let start = self.text.len() as u32;
        self.text.push_str(text);
        let end = self.text.len() as u32;
        TextRange { start, end }
    }

    fn bytes(&mut self, bytes: &[u8]) -> TextRange {
        self.text(&UTF_8.decode_without_bom_handling(bytes).0)
    }

    fn message(
        &mut self,
        message: &Message<'_>,
        names: &[String],
        fields: &[Field],
    ) -> exchanges::Message {
        let first_header = self.headers.len();
        for (position, value) in message.headers {
            let scrubbed = self.scrub.and_then(|scrub| scrub(value));
            let header = exchanges::Header {
                name: self.text(&names[*position]),
                value: self.text(scrubbed.as_ref().unwrap_or(value)),
            };
            self.headers.push(header);
        }
        let body = message.body;
        let first_event = self.events.len();
        for event in &body.events {
            let first_measure = self.measures.len();
            for measure in &event.outline.measures {
                let pointer = self.text(&fields[measure.field as usize].pointer);
                let value = measure.value;
                self.measures.push(exchanges::Measure { pointer, value });
            }
            let scrubbed = self
                .scrub
                .map(|scrub| json::text::replace_all(&event.outline.json, scrub));
            let event = exchanges::Event {
                name: self.bytes(&event.name),
                outline: self.bytes(scrubbed.as_ref().unwrap_or(&event.outline.json)),
                is_error: event.is_error,
                count: event.count,
                measures: range(first_measure, &self.measures),
            };
            self.events.push(event);
        }
        let broke_off = body.is_stream && !body.is_complete;
        exchanges::Message {
            headers: range(first_header, &self.headers),
            events: range(first_event, &self.events),
            is_stream: body.is_stream,
            problem: self.text(
                body.unread
                    .or(broke_off.then_some(INCOMPLETE))
                    .unwrap_or_default(),
            ),
        }
    }
}

/// From `start` to the end of `list`.
fn range<T>(start: usize, list: &[T]) -> ListRange {
    ListRange {
        start: start as u32,
        end: list.len() as u32,
    }
}

fn text_at(text: &str, range: TextRange) -> Option<&str> {
    text.get(range.start as usize..range.end as usize)
}

impl Reading {
    fn new(reading: exchanges::Reading, response_events: ListRange) -> Result<Self, Failure> {
        let is_text = |range| text_at(&reading.text, range).is_some();
        let is_sound = |fact: &exchanges::Fact| match fact.value {
            PackedValue::Text(range) => is_text(fact.key) && is_text(range),
            PackedValue::Unpacked(types::Value::Other(_)) => false,
            _ => is_text(fact.key),
        };
        if !reading.facts.iter().all(is_sound) {
            return Err(Failure::Refused(
                "a fact of its has a nested value, or a range that is not in its text".into(),
            ));
        }
        let ListRange { start, end } = response_events;
        let outputs = &reading.output_events;
        if !outputs.is_sorted()
            || !outputs
                .iter()
                .all(|position| (start..end).contains(position))
        {
            return Err(Failure::Refused(
                "its output events are not the response's, or not in order".into(),
            ));
        }
        let mut output_events =
            Vec::from_iter(outputs.iter().map(|position| (position - start) as usize));
        output_events.dedup();
        Ok(Self {
            facts: reading.facts,
            text: reading.text,
            failure: reading.failure,
            finished: reading.finished,
            output_events,
            tokens_per_choice: reading.tokens_per_choice,
            is_truncated: reading.is_truncated,
        })
    }

    /// The keys of the reading's facts.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.facts
            .iter()
            .filter_map(|fact| text_at(&self.text, fact.key))
    }

    pub(crate) fn record_facts(&mut self, span: &SpanHandle) {
        let text = |range| text_at(&self.text, range).unwrap_or_default();
        for fact in self.facts.drain(..) {
            let key = text(fact.key);
            let value: Value<'_> = match fact.value {
                PackedValue::Text(range) if fact.sensitive => {
                    span.set_content_text(key, text(range));
                    continue;
                }
                PackedValue::Text(range) => text(range).into(),
                PackedValue::Boolean(boolean) => boolean.into(),
                PackedValue::Int(number) => number.into(),
                PackedValue::Double(number) => number.into(),
                PackedValue::Unpacked(value) => Value::from_owned(OwnedValue::from(value)),
            };
            if fact.sensitive {
                span.set_content_fact(key, value);
            } else {
                span.set_fact(key, value);
            }
        }
    }
}
