//! The far end, in a process of its own so that its time is nobody's: it replays a real server's
//! answers, and counts the spans that it is sent.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use prost::Message;
use serde_json::Value;

pub(crate) const FLAG: &str = "--be-the-server";

pub(crate) static CHAT: LazyLock<Recording> =
    LazyLock::new(|| Recording::read(include_str!("../../host/recordings/llm/chat.json")));
/// Its first chunk is replayed, and the stream then stays open.
pub(crate) static STREAM: LazyLock<Recording> =
    LazyLock::new(|| Recording::read(include_str!("../../host/recordings/llm/chat_stream.json")));
static SPANS: AtomicUsize = AtomicUsize::new(0);
static IS_FAR: AtomicBool = AtomicBool::new(false);
const FAR: Duration = Duration::from_millis(100);

pub(crate) struct Recording {
    pub(crate) path: String,
    /// Without those that describe the connection or the length.
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: String,
    pub(crate) answer: Bytes,
}

/// An export request has its resources in field 1.
#[derive(Message)]
struct Export {
    #[prost(message, repeated, tag = "1")]
    resources: Vec<Group>,
}

/// A resource has its scopes in field 2, and a scope its spans.
#[derive(Message)]
struct Group {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    parts: Vec<Bytes>,
}

impl Recording {
    fn read(json: &str) -> Self {
        let all: Value = serde_json::from_str(json).unwrap();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let mut headers: Vec<(String, String)> =
            serde_json::from_value(all["request"]["headers"].clone()).unwrap();
        headers.retain(|(name, _)| !["Host", "Connection", "Content-Length"].contains(&&**name));
        Self {
            path: text(&all["request"]["path"]),
            headers,
            body: text(&all["request"]["body"]),
            answer: text(&all["response"]["chunks"][0]["text"]).into(),
        }
    }

    /// The request, as HTTP/1.1 sends it.
    pub(crate) fn request(&self) -> String {
        let line = |(name, value): &(_, _)| format!("{name}: {value}\r\n");
        let headers: String = self.headers.iter().map(line).collect();
        crate::client::post_head(&self.path, &headers, self.body.len()) + &self.body
    }
}

pub(crate) fn spans_at(server: SocketAddr) -> usize {
    crate::client::get(server, "/spans").parse().unwrap()
}

/// From now on each export takes 100 ms, and counts once it is answered.
pub(crate) fn delay_exports(server: SocketAddr) {
    crate::client::get(server, "/far");
}

/// Serves until its input ends.
pub(crate) fn run() {
    std::thread::spawn(|| {
        drop(std::io::read_to_string(std::io::stdin()));
        std::process::exit(0);
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(async {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(4096).unwrap();
        eprintln!("listening on http://{}", listener.local_addr().unwrap());
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            let service = hyper::service::service_fn(answer);
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    })
}

async fn answer(request: Request<Incoming>) -> hyper::Result<Response<BoxBody<Bytes, Infallible>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let whole = |bytes: Bytes| BoxBody::new(Full::new(bytes));
    let (content_type, body) = match head.uri.path() {
        "/spans" => ("text/plain", whole(SPANS.load(Relaxed).to_string().into())),
        "/far" => {
            IS_FAR.store(true, Relaxed);
            ("text/plain", whole(Bytes::new()))
        }
        "/v1/traces" => {
            if IS_FAR.load(Relaxed) {
                tokio::time::sleep(FAR).await;
            }
            let resources = Export::decode(body).unwrap().resources;
            for scope in resources.into_iter().flat_map(|resource| resource.parts) {
                SPANS.fetch_add(Group::decode(scope).unwrap().parts.len(), Relaxed);
            }
            ("application/x-protobuf", whole(Bytes::new()))
        }
        _ if body == STREAM.body => {
            let first = stream::iter([Ok(Frame::data(STREAM.answer.clone()))]);
            let open = StreamBody::new(first.chain(stream::pending()));
            ("text/event-stream", BoxBody::new(open))
        }
        _ => ("application/json", whole(CHAT.answer.clone())),
    };
    let answer = Response::builder().header("content-type", content_type);
    Ok(answer.body(body).unwrap())
}
