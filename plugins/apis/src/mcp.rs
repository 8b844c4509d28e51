//! The Model Context Protocol over Streamable HTTP, in its revisions of 2025-11-25 and 2026-07-28.

use spanloom_plugin::api::{Api, Claim, Exchange, Failure, Json, Reading, Route, Take};

use crate::fields::Fields;
use crate::turn::identifier;

const SESSION: &str = "mcp-session-id";
const VERSION: &str = "mcp-protocol-version";
const METHODS: [&str; 3] = ["POST", "GET", "DELETE"];
const PATHS: [&str; 2] = ["/mcp", "/mcp/{id}"];
const NOT_ALLOWED: u16 = 405;

pub(crate) fn declaration() -> Api {
    let (mut request, mut response) = (Fields::default(), Fields::default());
    request
        .add(
            Take::Scalar,
            "/{jsonrpc,id,method} /params/{name,uri,protocolVersion,_meta/traceparent}",
        )
        .add(Take::Content, "/params/arguments");
    response
        .add(
            Take::Scalar,
            "/error/code /result/{protocolVersion,resultType}",
        )
        .add(Take::Shape, "/result/isError")
        .add(Take::Text, "/error/message")
        .add(Take::Content, "/result")
        .add(
            Take::Omit,
            "/result/content/*/{data,resource/blob} /result/contents/*/blob",
        );
    let routes = METHODS.into_iter().flat_map(|method| {
        PATHS.map(|path| Route {
            method: method.into(),
            path: path.into(),
            claim: Claim::Exclusive,
            streamed: false,
        })
    });
    Api {
        routes: routes.collect(),
        request: request.0,
        response: response.0,
        request_headers: vec![SESSION.into(), VERSION.into()],
        response_headers: vec![SESSION.into()],
        content_names: vec!["error".into(), "params".into()],
        ..Api::new("mcp")
    }
}

pub(crate) fn read(exchange: &Exchange<'_>) -> Option<Reading> {
    let (request, response) = (&exchange.request, &exchange.response);
    let session = request.header(SESSION).or(response.header(SESSION));
    let mut reading = Reading::new();
    reading.set("mcp.session_id", session);
    reading.set("mcp.protocol_version", request.header(VERSION));
    match exchange
        .route
        .map_or(METHODS[0], |route| METHODS[route / PATHS.len()])
    {
        "POST" => read_call(exchange, &mut reading)?,
        // GET and DELETE are optional for a server, so a 405 is not a failure.
        _ if session.or(request.header(VERSION)).is_none()
            || exchange.status == Some(NOT_ALLOWED) =>
        {
            return None;
        }
        "GET" => listen(&mut reading),
        _ => reading.set("mcp.ends_session", true),
    }
    Some(reading)
}

/// Marks a listening stream. It stays open until the client closes it, so any ending is normal.
fn listen(reading: &mut Reading) {
    reading.set("request.only_listens", true);
    reading.set_finished(true);
}

fn read_call(exchange: &Exchange<'_>, reading: &mut Reading) -> Option<()> {
    let body = exchange.request.json();
    let method = identifier(body.get("method")).filter(|_| body.is("jsonrpc", "2.0"))?;
    let (id, parameters) = (body.get("id"), body.get("params"));
    reading.set("mcp.method", &*method);
    reading.set(
        "mcp.request_id",
        identifier(id).or(id.int().map(|id| id.to_string())),
    );
    reading.set("mcp.name", identifier(parameters.get("name")));
    // Drop the URI's query, which may hold a token.
    let uri = parameters.get("uri").text();
    reading.set(
        "mcp.uri",
        uri.as_deref().and_then(|uri| uri.split(['?', '#']).next()),
    );
    reading.set(
        "request.traceparent",
        parameters.get("_meta").get("traceparent").text(),
    );
    let content = |json: Json<'_>| {
        json.raw()
            .filter(|_| exchange.has_content && method == "tools/call")
            .map(String::from)
    };
    reading.set_content("mcp.arguments", content(parameters.get("arguments")));

    // Notifications and the server's own requests may come before the response.
    let mut events = exchange.response.events().iter().map(|event| event.json());
    let answer = events
        .find(|event| event.any(&["result", "error"]).exists())
        .unwrap_or_default();
    let (result, error) = (answer.get("result"), answer.get("error"));
    reading.set(
        "mcp.protocol_version",
        identifier(result.get("protocolVersion")),
    );
    reading.set("mcp.result_type", identifier(result.get("resultType")));
    reading.set_content("mcp.result", content(result));
    if let Some(code) = error.get("code").int() {
        reading.set("mcp.error_code", code);
        let message = error.get("message").text().filter(|_| exchange.has_content);
        reading.fail(Failure {
            kind: Some(code.to_string()),
            message: message.map(String::from),
        });
    } else if result.get("isError").boolean() == Some(true) {
        reading.fail(Failure {
            kind: Some("tool_error".into()),
            message: None,
        });
    }
    if method == "subscriptions/listen" {
        listen(reading);
    } else if answer.exists() && exchange.response.is_stream() {
        reading.set_finished(true);
    }
    Some(())
}
