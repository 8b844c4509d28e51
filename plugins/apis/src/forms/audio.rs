//! OpenAI's transcription and speech. No audio is ever kept.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::chat;
use crate::message::Message;
use crate::request::{self, Request};
use crate::response::{self, Response};

pub(super) static TRANSCRIPTION: Api = Api {
    name: "transcription",
    operation: "transcription",
    routes: &[
        Route::exclusive("/openai/deployments/{model}/audio/transcriptions"),
        Route::exclusive("/openai/deployments/{model}/audio/translations"),
        Route::shared("/audio/transcriptions"),
        Route::shared("/audio/translations"),
    ],
    alternatives: &[],
    declare: declare_transcription,
    is_request: |body| body.has_all(&["model", "file"]),
    read_request: read_transcription_request,
    is_response: |body| {
        body.has_all(&["text", "usage"])
            || (chat::CHAT.is_response)(body)
            || body.get("type").string().starts_with("transcript.")
    },
    read_response: read_transcript,
    non_json: NonJson::Text,
};

pub(super) static SPEECH: Api = Api {
    name: "speech",
    operation: "speech",
    routes: &[
        Route::exclusive("/openai/deployments/{model}/audio/speech"),
        Route::shared("/audio/speech"),
    ],
    alternatives: &[],
    declare: |request, response| {
        request::declare_common(request).add(Take::Content, "/input");
        response::declare_openai(response);
    },
    is_request: |body| body.has_all(&["model", "input"]),
    read_request: |request, body| {
        request.set("llm.request.output_type", "speech");
        request.common(body).input(body.get("input"));
    },
    is_response: |body| body.get("type").string().starts_with("speech.audio."),
    read_response: |response, body| {
        response.has_output = body.is("type", "speech.audio.delta");
        response.done |= body.is("type", "speech.audio.done");
        response.count_openai(body);
    },
    non_json: NonJson::Binary,
};

fn declare_transcription(request: &mut Fields, response: &mut Fields) {
    request::declare_openai(request)
        .add(Take::Shape, "/file")
        .add(Take::Text, "/prompt");
    chat::declare_response(response)
        .add(Take::Piece, "/delta")
        .add(Take::Text, "/text")
        .add(Take::Number, "/duration");
}

fn read_transcription_request(request: &mut Request<'_>, body: Json<'_>) {
    request.openai(body).messages(&[Message {
        media: vec!["audio"],
        ..Message::new("user", &body.get("prompt").string())
    }]);
}

fn read_transcript(response: &mut Response<'_>, body: Json<'_>) {
    // vLLM streams a transcript in the chat format.
    if body.get("choices").is_array() {
        return chat::read_response(response, body);
    }
    response.identify_as(Json::default(), body.get("model"));
    match &*body.get("type").string() {
        "transcript.text.delta" => response.add_text(body.get("delta")),
        "" if body.is_text() && response.is_stream() => response.add_text(body),
        // A transcript may be plain text.
        "transcript.text.done" | "" => {
            response.replace_text(body.get("text").or(body));
            response.has_output = false;
            response.end_choice(Some("stop".into()));
        }
        _ => {}
    }
    response.count_openai(body);
    let seconds = body.get("usage").any(&["seconds", "prompt_audio_seconds"]);
    response.audio_seconds = seconds.or(body.get("duration")).double();
}
