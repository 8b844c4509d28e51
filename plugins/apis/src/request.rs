//! Reads a request body into facts. The APIs share most of their field names.

use spanloom_plugin::Value;
use spanloom_plugin::api::{FactValue, Json, Reading, Take};

use crate::fields::Fields;
use crate::message::{self, Message};

const SAMPLING_NUMBERS: &str =
    "{temperature,top_p,top_k,frequency_penalty,presence_penalty,seed,n}";

/// The request parameters that are needed to interpret the response.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// The number of choices for each prompt.
    pub(crate) choices: u64,
    pub(crate) prompts: u64,
    /// The size of each dimension of an embedding.
    pub(crate) bits_per_dimension: u64,
}

pub(crate) struct Request<'a> {
    reading: &'a mut Reading,
    pub(crate) has_content: bool,
    pub(crate) shape: Shape,
}

impl Shape {
    pub(crate) fn all_choices(self) -> u64 {
        self.choices.saturating_mul(self.prompts).max(1)
    }
}

/// Declares the fields that [`Request::common`] reads.
pub(crate) fn declare_common(request: &mut Fields) -> &mut Fields {
    request
        .add(Take::Scalar, "/model /request_id /rid")
        .add(Take::Shape, "/stream")
        .add(Take::Content, "/system /instructions /tools /functions")
}

/// Declares a conversation at `pointer`, in OpenAI's, Anthropic's or Bedrock's format, and omits its media.
pub(crate) fn declare_messages<'a>(request: &'a mut Fields, pointer: &str) -> &'a mut Fields {
    let blocks = "{/*/content/*,/*/content/*/content/*,/*/output/*}";
    let media = "{image_url,video_url,audio_url,input_audio,file,file_data,source,image,audio,video,document}";
    request.add(Take::Content, pointer).add(
        Take::Omit,
        &format!("{pointer}{blocks}/{media} {pointer}/*/images/*"),
    )
}

/// Declares the fields that [`Request::sampling`] reads, in the object at `parent`.
pub(crate) fn declare_sampling<'a>(request: &'a mut Fields, parent: &str) -> &'a mut Fields {
    request
        .add(Take::Number, &format!("{parent}/{SAMPLING_NUMBERS}"))
        .add(Take::Content, &format!("{parent}/{{stop,stop_sequences}}"))
}

/// Declares the fields that [`Request::openai`] reads.
pub(crate) fn declare_openai(request: &mut Fields) -> &mut Fields {
    declare_sampling(declare_common(request), "")
        .add(
            Take::Number,
            "/{max_completion_tokens,max_output_tokens,max_tokens}",
        )
        .add(
            Take::Scalar,
            "/encoding_format{,/*} /{response_format,output_format}/type",
        )
        .add(Take::Scalar, "/{text,output_config}/format/type")
}

impl<'a> Request<'a> {
    pub(crate) fn new(reading: &'a mut Reading, has_content: bool) -> Self {
        let shape = Shape {
            choices: 1,
            prompts: 1,
            bits_per_dimension: 32,
        };
        Self {
            reading,
            has_content,
            shape,
        }
    }

    pub(crate) fn set(&mut self, key: &str, value: impl FactValue) -> &mut Self {
        self.reading.set(key, value);
        self
    }

    /// Reads everything except the input, from a body with top-level sampling parameters.
    pub(crate) fn openai(&mut self, body: Json<'_>) -> &mut Self {
        self.max_tokens(body.any(&["max_completion_tokens", "max_output_tokens", "max_tokens"]))
            .set("llm.request.output_type", output_type(body))
            .set("llm.request.encodings", texts(body.get("encoding_format")))
            .common(body)
            .sampling(body)
    }

    /// Reads the fields that are at the top level in every API that has them.
    pub(crate) fn common(&mut self, body: Json<'_>) -> &mut Self {
        self.set("llm.request.model", body.get("model").text())
            .set("llm.request.id", body.any(&["request_id", "rid"]).text())
            .set("llm.request.stream", body.get("stream").boolean());
        if self.has_content {
            self.system(&Message::of_blocks("", body.any(&["system", "instructions"])).text);
            self.tools(body.any(&["tools", "functions"]));
        }
        self
    }

    pub(crate) fn sampling(&mut self, parameters: Json<'_>) -> &mut Self {
        let number = |name| parameters.get(name).double();
        self.set("llm.request.temperature", number("temperature"))
            .set("llm.request.top_p", number("top_p"))
            // -1 disables top-k sampling.
            .set("llm.request.top_k", number("top_k").filter(|&k| k >= 0.0))
            .set("llm.request.frequency_penalty", number("frequency_penalty"))
            .set("llm.request.presence_penalty", number("presence_penalty"))
            .set("llm.request.seed", parameters.get("seed").int())
            .choices(parameters.get("n"))
            .stop(parameters.any(&["stop", "stop_sequences"]))
    }

    pub(crate) fn max_tokens(&mut self, count: Json<'_>) -> &mut Self {
        self.set("llm.request.max_tokens", count.count())
    }

    pub(crate) fn choices(&mut self, count: Json<'_>) -> &mut Self {
        self.shape.choices = count.count().unwrap_or(self.shape.choices).max(1);
        self.set("llm.request.choices", count.count())
    }

    pub(crate) fn stop(&mut self, sequences: Json<'_>) -> &mut Self {
        self.reading
            .set_content("llm.request.stop", texts(sequences));
        self
    }

    pub(crate) fn tools(&mut self, definitions: Json<'_>) {
        let json = definitions.raw().filter(|_| self.has_content);
        self.reading.set_content("llm.request.tools", json);
    }

    pub(crate) fn system(&mut self, instructions: &str) {
        if !instructions.is_empty() {
            self.reading.set_content("llm.request.system", instructions);
        }
    }

    /// Reads one prompt, or a list of prompts that each get their own choices.
    pub(crate) fn prompts(&mut self, prompts: Json<'_>) {
        // A list that contains a number is the token ids of a single prompt.
        if !prompts.elements().any(Json::is_number) {
            self.shape.prompts = prompts.elements().count().max(1) as u64;
        }
        self.input(prompts);
    }

    /// Reads a string, or a list of strings or messages.
    pub(crate) fn input(&mut self, input: Json<'_>) {
        self.items(&mut input.elements());
    }

    pub(crate) fn items(&mut self, items: &mut dyn Iterator<Item = Json<'_>>) {
        if !self.has_content {
            return;
        }
        let mut messages = Vec::new();
        for item in items {
            match item.text() {
                Some(text) => messages.push(Message::new("user", &text)),
                // This skips token ids, which have no text to record.
                None => message::add_item(item, &mut messages),
            }
        }
        self.messages(&messages);
    }

    pub(crate) fn messages(&mut self, messages: &[Message]) {
        if self.has_content && !messages.is_empty() {
            let json = serde_json::to_string(messages).ok();
            self.reading.set_content("llm.request.messages", json);
        }
    }
}

fn texts(json: Json<'_>) -> Option<Value> {
    let texts = Vec::from_iter(json.elements().filter_map(Json::text).map(String::from));
    (!texts.is_empty()).then_some(Value::Texts(texts))
}

fn output_type(body: Json<'_>) -> Option<&'static str> {
    let format = (body.any(&["response_format", "output_format"]))
        .or(body.any(&["text", "output_config"]).get("format"));
    match &*format.get("type").text()? {
        "text" => Some("text"),
        "json_object" | "json_schema" => Some("json"),
        _ => None,
    }
}
