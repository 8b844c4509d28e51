//! The OpenAI and Anthropic APIs, as vLLM, SGLang, TensorRT-LLM and llama.cpp speak them.

mod anthropic;
mod content;
mod openai;
mod pace;
mod request;
mod response_state;
mod responses;
mod stream;

use http::{HeaderMap, StatusCode};
pub(super) use response_state::error_in;
pub(super) use stream::Stream;

use self::response_state::ResponseState;
use super::json::{self, Object};
use super::reading::Reading;
use super::server_timing::ServerTiming;
use super::{Capture, Limits, MALFORMED, Unread};
use crate::llm::Operation;
use crate::{SpanHandle, Timestamp};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Api {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
}

/// Each API, the end of its path, its `llm.api` fact and its operation.
const APIS: [(Api, &str, &str, Operation); 5] = [
    (
        Api::Chat,
        // Azure and Gemini have it under other prefixes. The other paths need their `/v1`, since
        // `/messages` or `/responses` alone could be any application's.
        "/chat/completions",
        "chat_completions",
        Operation::Chat,
    ),
    (
        Api::Completions,
        "/v1/completions",
        "completions",
        Operation::Completion,
    ),
    (
        Api::Embeddings,
        "/v1/embeddings",
        "embeddings",
        Operation::Embeddings,
    ),
    (
        Api::Responses,
        "/v1/responses",
        "responses",
        Operation::Chat,
    ),
    (Api::Messages, "/v1/messages", "messages", Operation::Chat),
];

pub(super) enum ResponseBody {
    Whole(Capture),
    Stream(Box<Stream>),
}

impl Api {
    pub(super) fn of_path(path: &str) -> Option<Self> {
        APIS.iter()
            .find(|row| path.ends_with(row.1))
            .map(|row| row.0)
    }
}

/// Returns how many choices it asks for.
pub(super) fn record_request(
    span: &SpanHandle,
    api: Api,
    request: &Capture,
) -> Result<Option<u64>, Unread> {
    let (_, _, name, operation) = APIS[api as usize];
    let setters = span.llm_request(operation);
    span.set_fact("llm.api", name);
    let body = request.body()?;
    let text = json::text_of(&body);
    let body = Object::parse(&text).ok_or(MALFORMED)?;
    request::record(setters, api, &body, span.records_content());
    Ok(body.get("n").count())
}

pub(super) fn record_response(
    span: &SpanHandle,
    api: Api,
    choices: Option<u64>,
    response: Option<(StatusCode, &ServerTiming, ResponseBody)>,
    started: Timestamp,
    limits: &Limits,
) -> Reading {
    let mut reading = Reading::default();
    let Some((status, timing, body)) = response else {
        return reading;
    };

    let mut pace = None;
    let response = match body {
        ResponseBody::Stream(mut stream) => {
            pace = stream.pace.take();
            Ok(stream.into_state())
        }
        ResponseBody::Whole(capture) => whole(api, status, &capture, span.content_limit(), limits),
    };
    match response {
        Ok((mut response, unread)) => {
            let finished = response.is_finished(choices.unwrap_or(1));
            // The end of a stream may be in the part that was not read.
            reading.finished =
                (response.streamed && (finished || unread.is_none())).then_some(finished);
            reading.response_unread = unread;
            reading.error = response.error.take().or_else(|| response.failed_choice());
            if let Some(pace) = pace {
                let tokens = response.usage().output.filter(|_| finished);
                pace.record(
                    span,
                    started,
                    finished,
                    tokens.map(|all| all / choices.unwrap_or(1).max(1)),
                );
            }
            response.record(span, finished, timing);
        }

        Err(why) => reading.response_unread = Some(why),
    }
    reading
}

fn whole(
    api: Api,
    status: StatusCode,
    capture: &Capture,
    content: Option<usize>,
    limits: &Limits,
) -> Result<(ResponseState, Option<Unread>), Unread> {
    let bytes = capture.body()?;
    let text = json::text_of(&bytes);
    if let Some(body) = Object::parse(&text) {
        let mut response = ResponseState::new(api, false, content);
        response.absorb(&body, status.is_client_error() || status.is_server_error());
        return Ok((response, None));
    }
    if !["data:", "event:", ":"]
        .iter()
        .any(|start| text.trim_start().starts_with(start))
    {
        return Err(MALFORMED);
    }
    // A stream under another content type or an error status.
    let mut stream = Stream::new(api, &HeaderMap::new(), limits, content);
    stream.push(&bytes);
    stream.finish();
    Ok(stream.into_state())
}
