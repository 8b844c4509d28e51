//! Accumulates the state of a response, from either a whole body or a stream's events.

use std::collections::BTreeMap;

use spanloom_plugin::api::{self as sdk, Event, Exchange, Failure, Json, Take};

use crate::api::Api;
use crate::choice::{CallPiece, Choice, MAX_PARTS};
use crate::fields::Fields;
use crate::message::{CallView, Message};
use crate::recognition::{self, Role};
use crate::request::Shape;
use crate::usage::Usage;
use crate::{error, headers};

const MAX_NAME_BYTES: usize = 256;

pub(crate) struct Response<'a> {
    pub(crate) api: &'static Api,
    pub(crate) shape: Shape,
    pub(crate) exchange: &'a Exchange<'a>,
    /// The fact `llm.operation`. Defaults to the API's operation.
    pub(crate) operation: &'static str,

    /// The current event.
    event: Option<&'a Event<'a>>,
    /// The current event's position, if the response is a list of bodies.
    pub(crate) position: u64,
    /// Whether the current event contains output.
    pub(crate) has_output: bool,
    /// The choice that the current event's output is added to.
    selected: u64,
    /// The index of the content block that holds a server-side tool call.
    pub(crate) server_block: Option<u64>,

    /// Whether the stream's last event has arrived.
    pub(crate) done: bool,
    /// Whether the response is the result of a background request or a batch.
    pub(crate) is_job: bool,
    pub(crate) id: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) server: Option<&'static str>,
    pub(crate) service_tier: Option<String>,
    pub(crate) choices: BTreeMap<u64, Choice>,
    pub(crate) dimensions: Option<u64>,
    pub(crate) times: Times,
    pub(crate) failure: Option<Failure>,

    /// The usage of the whole response. If it is empty, `choice_counts` is used instead.
    pub(crate) counts: Usage,
    /// The usage of each choice. Every entry includes that choice's whole prompt.
    choice_counts: BTreeMap<u64, Usage>,
    /// The usage by model, if several models contributed. `None` means the response's own model.
    pub(crate) model_counts: Vec<(Option<String>, Usage)>,
    pub(crate) input_excludes_cache: bool,
    pub(crate) audio_seconds: Option<f64>,
    /// In US dollars.
    pub(crate) reported_cost: Option<f64>,
}

/// The times that the server reported, in seconds.
#[derive(Default)]
pub(crate) struct Times {
    pub(crate) queue: Option<f64>,
    pub(crate) load: Option<f64>,
    pub(crate) first_token: Option<f64>,
    pub(crate) prefill: Option<f64>,
    pub(crate) decode: Option<f64>,
}

/// Declares the fields that [`Response::identify`] and [`Response::count_openai`] read.
pub(crate) fn declare_openai(response: &mut Fields) -> &mut Fields {
    response
        .add_latest(Take::Scalar, "/id /model")
        .add_latest(Take::Json, "/usage")
        .add(Take::Scalar, "/service_tier")
}

/// Declares the fields that [`Response::measure_embedding`] reads.
pub(crate) fn declare_embedding(response: &mut Fields, pointer: &str) {
    response
        .add(Take::Length, pointer)
        .add(Take::Base64Length, pointer);
}

impl<'a> Response<'a> {
    pub(crate) fn new(api: &'static Api, shape: Shape, exchange: &'a Exchange<'a>) -> Self {
        Self {
            api,
            shape,
            exchange,
            operation: api.operation,
            event: None,
            position: 0,
            has_output: false,
            selected: 0,
            server_block: None,
            done: !exchange.response.is_stream(),
            is_job: false,
            id: None,
            model: None,
            server: None,
            service_tier: None,
            choices: BTreeMap::new(),
            dimensions: None,
            times: Times::default(),
            failure: None,
            counts: Usage::default(),
            choice_counts: BTreeMap::new(),
            model_counts: Vec::new(),
            input_excludes_cache: false,
            audio_seconds: None,
            reported_cost: None,
        }
    }

    /// Reads a body or an event. Returns whether it was a stream event that contained output.
    pub(crate) fn absorb(&mut self, event: &'a Event<'a>) -> bool {
        let body = event.json();
        if body.raw() == Some(r#""[DONE]""#) {
            self.done = true;
            return false;
        }
        let role = recognition::role(self.api, event, self.exchange);
        if role == Role::Error {
            self.fail(body);
            // AWS names an exception in its event's headers.
            let name = Some(event.name()).filter(|&name| event.is_error() && name != "error");
            if let Some(failure) = self.failure.as_mut().filter(|own| own.kind.is_none()) {
                failure.kind = name.map(String::from);
            }
        }
        // A failed response object has an id and usage as well as its error.
        if role == Role::Body || (role == Role::Error && body.is("object", "response")) {
            self.event = Some(event);
            (self.api.read_response)(self, body);
            crate::forms::bedrock::read_invocation_metrics(self, body);
        }
        self.position += u64::from(!self.is_stream());
        std::mem::take(&mut self.has_output) && self.is_stream()
    }

    pub(crate) fn absorb_headers(&mut self, response: &sdk::Message<'_>) {
        self.count_unless_known(headers::usage(response));
        if let Some(failure) = self.failure.as_mut().filter(|own| own.kind.is_none()) {
            failure.kind = headers::error_type(response);
        }
    }

    /// Whether the last event has arrived or every choice has ended. Some servers send no last event, and
    /// some clients do not wait for it.
    pub(crate) fn is_finished(&self) -> bool {
        let all_ended = self
            .choices
            .values()
            .all(|choice| choice.finish_reason.is_some());
        let expected = self.shape.all_choices().min(MAX_PARTS as u64);
        self.done || (all_ended && self.choices.len() as u64 >= expected)
    }

    /// The counts so far. The input includes cached tokens, and the output includes reasoning tokens.
    pub(crate) fn usage(&self) -> Usage {
        let usage = if self.counts == Usage::default() {
            self.usage_of_choices()
        } else {
            self.counts
        };
        match self.operation {
            "embeddings" | "rerank" => usage.all_input(),
            _ => usage.settled(self.input_excludes_cache),
        }
    }

    /// Sums the choices' usage, counting each prompt once. The choices of one prompt have adjacent indices.
    fn usage_of_choices(&self) -> Usage {
        let mut counted_prompt = None;
        let mut all = Usage::default();
        for (index, usage) in &self.choice_counts {
            let usage = usage.settled(false);
            let prompt = Some(index / self.shape.choices);
            if usage.input.or(usage.total).is_some() && prompt != counted_prompt {
                counted_prompt = prompt;
                all = all.plus(usage);
            } else {
                all = all.plus(usage.output_only());
            }
        }
        all
    }

    pub(crate) fn forget_usage(&mut self) {
        self.counts = Usage::default();
        self.choice_counts.clear();
        self.reported_cost = None;
    }
}

/// The methods that the modules in `forms` call.
impl Response<'_> {
    pub(crate) fn is_stream(&self) -> bool {
        self.exchange.response.is_stream()
    }

    pub(crate) fn has_content(&self) -> bool {
        self.exchange.has_content
    }

    pub(crate) fn fail(&mut self, body: Json<'_>) {
        let failure = error::failure_in(body, self.has_content());
        self.failure.get_or_insert(failure);
    }

    pub(crate) fn identify(&mut self, body: Json<'_>) {
        self.identify_as(body.get("id"), body.get("model"));
    }

    pub(crate) fn identify_as(&mut self, id: Json<'_>, model: Json<'_>) {
        for (known, json) in [(&mut self.id, id), (&mut self.model, model)] {
            if known.is_none() {
                *known = name(json);
            }
        }
    }

    pub(crate) fn set_service_tier(&mut self, tier: Json<'_>) {
        self.service_tier = name(tier).or(self.service_tier.take());
    }

    /// Reads the `usage` of a body in OpenAI's format, and its service tier and reported cost.
    pub(crate) fn count_openai(&mut self, body: Json<'_>) {
        let usage = body.get("usage");
        self.set_service_tier(body.get("service_tier"));
        if usage.is_object() {
            self.counts.update(Usage::openai(usage));
            // The cost fields of OpenRouter, Perplexity and xAI.
            let cost = usage.get("cost");
            let ticks = usage.get("cost_in_usd_ticks").double();
            self.reported_cost = (cost.get("total_cost").or(cost).double())
                .or(ticks.map(|ticks| ticks / 1e10))
                .or(self.reported_cost);
            // With the user's own key, OpenRouter's figure is only its fee.
            if usage.get("is_byok").boolean() == Some(true) {
                let upstream = usage
                    .get("cost_details")
                    .get("upstream_inference_cost")
                    .double();
                self.reported_cost =
                    upstream.map(|upstream| upstream + cost.double().unwrap_or(0.0));
            }
        }
    }

    /// Fills in missing counts from a secondary source, such as headers. The API's own counts take
    /// precedence.
    pub(crate) fn count_unless_known(&mut self, usage: Usage) {
        if usage != Usage::default() {
            let known = std::mem::replace(&mut self.counts, usage);
            self.counts.update(known);
        }
    }

    pub(crate) fn count_for_choice(&mut self, usage: Usage) {
        if usage != Usage::default() {
            self.choice_counts
                .entry(self.selected)
                .or_default()
                .update(usage);
        }
    }

    pub(crate) fn count_for_model(&mut self, model: Json<'_>, usage: Usage) {
        self.model_counts.push((name(model), usage));
    }

    pub(crate) fn select(&mut self, choice: u64) {
        self.selected = choice;
    }

    /// Records that the selected choice exists, and its finish reason if it has ended.
    pub(crate) fn end_choice(&mut self, finish_reason: Option<String>) {
        if let Some(choice) = self.choice() {
            choice.finish_reason = finish_reason.or(choice.finish_reason.take());
        }
    }

    pub(crate) fn add_text(&mut self, piece: Json<'_>) {
        if let Some(choice) = self.output(piece.has_text()) {
            choice.text += &piece.string();
        }
    }

    /// Replaces the choice's text, for servers that send all the text so far in each event.
    pub(crate) fn replace_text(&mut self, text: Json<'_>) {
        if let Some(choice) = self.output(text.has_text())
            && let Some(text) = text.text()
        {
            choice.text = text.into();
        }
    }

    pub(crate) fn add_reasoning(&mut self, piece: Json<'_>) {
        if let Some(choice) = self.output(piece.has_text()) {
            choice.reasoning += &piece.string();
        }
    }

    /// Adds a piece of a tool call. `begins` is true if the piece is known to start a new call.
    pub(crate) fn add_call(&mut self, piece: CallView<'_>, begins: bool) {
        if let Some(choice) = self.output(piece.is_output()) {
            choice.add_call(&CallPiece {
                index: piece.index,
                begins,
                call: piece.to_owned(),
            });
        }
    }

    /// Adds a whole message. Messages are content, so the outline has them only if content is recorded.
    pub(crate) fn add_message(&mut self, message: Message) {
        let Some(choice) = self.output(!message.is_empty()) else {
            return;
        };
        choice.reasoning += &message.reasoning;
        choice.text += &message.text;
        for call in message.tool_calls {
            choice.add_call(&CallPiece {
                index: None,
                begins: true,
                call,
            });
        }
    }

    /// The length of the list at a pointer of the current event.
    pub(crate) fn length(&self, pointer: &str) -> Option<u64> {
        self.event?.measures(pointer).next()
    }

    /// Records the dimensions of an embedding, which is either a list or base64.
    pub(crate) fn measure_embedding(&mut self, embedding: Json<'_>, pointer: &str) {
        let bits = self.shape.bits_per_dimension;
        let dimensions = self.length(pointer).map(|length| match bits {
            _ if embedding.is_text() => length * 8 / bits,
            // Each number of a binary embedding holds eight dimensions.
            1 => length * 8,
            _ => length,
        });
        self.dimensions = dimensions.or(self.dimensions);
    }

    /// Records whether there was output. If so, and if content is recorded, returns the choice to add it to.
    fn output(&mut self, is_output: bool) -> Option<&mut Choice> {
        self.has_output |= is_output;
        (is_output && self.has_content()).then(|| self.choice())?
    }

    fn choice(&mut self) -> Option<&mut Choice> {
        let has_room = self.choices.len() < MAX_PARTS || self.choices.contains_key(&self.selected);
        has_room.then(|| self.choices.entry(self.selected).or_default())
    }
}

/// A non-empty string, truncated to `MAX_NAME_BYTES`.
pub(crate) fn name(json: Json<'_>) -> Option<String> {
    let text = json.text().filter(|text| !text.is_empty())?;
    Some(text[..text.floor_char_boundary(MAX_NAME_BYTES)].into())
}
