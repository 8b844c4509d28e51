//! The APIs that also run over a WebSocket, and how their messages are grouped into responses.

use spanloom_plugin::api::{Socket, Take};

use crate::fields::Fields;

pub(crate) fn declare(api: &str, request: &mut Fields, response: &mut Fields) -> Option<Socket> {
    let list = |names: &str| Vec::from_iter(names.split_ascii_whitespace().map(String::from));
    let socket = match api {
        "responses" => Socket {
            paths: list("/responses"),
            kind: "/type".into(),
            keys: list("/stream_id"),
            model: None,
            requests: list("response.create"),
            starts: list("response.created"),
            ends: list("response.completed response.incomplete response.failed response.done"),
            refusals: list("error"),
            cues: Vec::new(),
        },
        // The server starts most responses without a request, and its `error` events belong to no response.
        "realtime" => Socket {
            paths: list("/realtime"),
            kind: "/type".into(),
            keys: list("/response_id /response/id"),
            model: Some("/session/model".into()),
            requests: Vec::new(),
            starts: list("response.created"),
            ends: list("response.done"),
            refusals: Vec::new(),
            cues: list("input_audio_buffer.speech_stopped response.create"),
        },
        _ => return None,
    };
    for pointer in socket
        .keys
        .iter()
        .chain([&socket.kind])
        .chain(&socket.model)
    {
        request.add(Take::Scalar, pointer);
        response.add(Take::Scalar, pointer);
    }
    Some(socket)
}
