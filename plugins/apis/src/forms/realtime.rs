//! OpenAI's Realtime, which has only a WebSocket. An exchange is one response, and has no request.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::Api;
use crate::fields::Fields;
use crate::message;
use crate::response::{Response, name};

pub(super) static API: Api = Api {
    name: "realtime",
    operation: "realtime_inference",
    routes: &[],
    alternatives: &[],
    declare,
    is_request: |_| false,
    read_request: |_, _| (),
    is_response: |body| body.get("type").string().starts_with("response."),
    read_response,
    non_json: NonJson::Malformed,
};

fn declare(_request: &mut Fields, response: &mut Fields) {
    response
        // A delta may be audio, so none is kept. The last event has the text and the transcript.
        .add(Take::Shape, "/delta")
        .add(
            Take::Scalar,
            "/response/{id,conversation_id,status,output/*/type} \
             /response/status_details/{reason,error/code,error/type}",
        )
        .add(Take::Json, "/response/usage")
        .add(
            Take::Content,
            "/response/output /response/status_details/error",
        )
        .add(Take::Omit, "/response/output/*/content/*/audio");
}

fn read_response(response: &mut Response<'_>, event: Json<'_>) {
    let kind = event.get("type").string();
    let object = event.get("response");
    response.identify(object);
    response.has_output = kind.ends_with(".delta") && event.get("delta").has_text();
    if kind != "response.done" {
        return;
    }
    response.done = true;
    response.count_openai(object);
    let details = object.get("status_details");
    if details.get("error").exists() {
        response.fail(details);
    }
    let output = || object.get("output").objects();
    if response.has_content() {
        let mut messages = Vec::new();
        output().for_each(|item| message::add_item(item, &mut messages));
        messages
            .into_iter()
            .for_each(|message| response.add_message(message));
        response.has_output = false;
    }
    response.end_choice(
        match (&*object.get("status").string(), name(details.get("reason"))) {
            ("completed", _) if output().any(|item| item.is("type", "function_call")) => {
                Some("tool_calls".into())
            }
            ("completed", _) => Some("stop".into()),
            ("failed", _) => Some("error".into()),
            (_, Some(reason)) if reason == "max_output_tokens" => Some("length".into()),
            // Interruptions are normal in speech, so a cancelled response is not a failure.
            (_, reason) => reason.or(Some("interrupted".into())),
        },
    );
}
