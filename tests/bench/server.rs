//! The far end, in a process of its own so that its time is nobody's: it replays a real server's
//! responses, and counts the spans that it is sent.

use std::convert::Infallible;
use std::io::Read;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flate2::read::GzDecoder;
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
use tokio::net::TcpStream;

use crate::forms::{FORMS, Form};

pub(crate) const FLAG: &str = "--be-the-server";

pub(crate) static CHAT: LazyLock<Recording> =
    LazyLock::new(|| Recording::read(include_str!("../../host/recordings/llm/chat.json")));
/// Its first chunk is replayed, and the stream then stays open.
pub(crate) static STREAM: LazyLock<Recording> =
    LazyLock::new(|| Recording::read(include_str!("../../host/recordings/llm/chat_stream.json")));
/// A request with this header gets a whole stream, in the form that the header names.
pub(crate) const PACED: &str = "x-paced";
const TOKEN_INTERVAL: Duration = Duration::from_millis(20);
static SPANS: AtomicUsize = AtomicUsize::new(0);
static GZIPPED_BYTES: AtomicUsize = AtomicUsize::new(0);
static IS_FAR: AtomicBool = AtomicBool::new(false);
const FAR: Duration = Duration::from_millis(100);

pub(crate) struct Recording {
    pub(crate) path: String,
    /// Without those that describe the connection or the length.
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: String,
    pub(crate) chunks: Vec<Bytes>,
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
        let chunks = all["response"]["chunks"].as_array().unwrap();
        Self {
            path: text(&all["request"]["path"]),
            headers,
            body: text(&all["request"]["body"]),
            chunks: chunks.iter().map(|one| text(&one["text"]).into()).collect(),
        }
    }

    pub(crate) fn post(&self, to: SocketAddr) -> Request<Full<Bytes>> {
        let request = Request::post(format!("http://{to}{}", self.path));
        (self.headers.iter())
            .fold(request, |request, (name, text)| request.header(name, text))
            .body(self.body.clone().into())
            .unwrap()
    }

    /// The request, as HTTP/1.1 sends it.
    pub(crate) fn request(&self) -> String {
        self.request_with(&self.body)
    }

    pub(crate) fn request_with(&self, body: &str) -> String {
        let line = |(name, value): &(_, _)| format!("{name}: {value}\r\n");
        let headers: String = self.headers.iter().map(line).collect();
        crate::client::post_head(&self.path, &headers, body.len()) + body
    }
}

pub(crate) fn spans_at(server: SocketAddr) -> usize {
    crate::client::get(server, "/spans").parse().unwrap()
}

pub(crate) fn gzipped_bytes_at(server: SocketAddr) -> usize {
    crate::client::get(server, "/gzipped").parse().unwrap()
}

pub(crate) fn wait_for_spans(server: SocketAddr, count: usize) {
    let began = Instant::now();
    while spans_at(server) != count {
        assert!(began.elapsed().as_secs() < 60, "spans were dropped");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// From now on each export takes 100 ms, and counts once it has its response.
pub(crate) fn delay_exports(server: SocketAddr) {
    crate::client::get(server, "/far");
}

pub(crate) fn run() {
    serve(|stream| {
        let service = hyper::service::service_fn(respond);
        tokio::spawn(http1::Builder::new().serve_connection(stream, service));
    });
}

/// Says where it listens, and gives `accept` each connection until the input ends.
pub(crate) fn serve(accept: impl Fn(TokioIo<TcpStream>)) {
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
            accept(TokioIo::new(stream));
        }
    })
}

async fn respond(
    request: Request<Incoming>,
) -> hyper::Result<Response<BoxBody<Bytes, Infallible>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let whole = |bytes: Bytes| BoxBody::new(Full::new(bytes));
    let (content_type, body) = match head.uri.path() {
        "/spans" => ("text/plain", whole(SPANS.load(Relaxed).to_string().into())),
        "/gzipped" => (
            "text/plain",
            whole(GZIPPED_BYTES.load(Relaxed).to_string().into()),
        ),
        "/far" => {
            IS_FAR.store(true, Relaxed);
            ("text/plain", whole(Bytes::new()))
        }
        // Triton sends JSON.
        "/v1/traces" if body.starts_with(b"{") => {
            SPANS.fetch_add(
                str::from_utf8(&body).unwrap().matches("\"spanId\"").count(),
                Relaxed,
            );
            ("application/json", whole("{}".into()))
        }
        "/v1/traces" => {
            let body = match head.headers.contains_key("content-encoding") {
                true => gunzip(&body),
                false => body,
            };
            if IS_FAR.load(Relaxed) {
                tokio::time::sleep(FAR).await;
            }
            let resources = Export::decode(body).unwrap().resources;
            for scope in resources.into_iter().flat_map(|resource| resource.parts) {
                SPANS.fetch_add(Group::decode(scope).unwrap().parts.len(), Relaxed);
            }
            ("application/x-protobuf", whole(Bytes::new()))
        }
        _ if head.headers.contains_key(PACED) => {
            let form = FORMS.iter().find(|form| head.headers[PACED] == form.name);
            ("text/event-stream", paced_stream(form.unwrap()))
        }
        _ if body == STREAM.body => {
            let first = stream::iter([Ok(Frame::data(STREAM.chunks[0].clone()))]);
            let open = StreamBody::new(first.chain(stream::pending()));
            ("text/event-stream", BoxBody::new(open))
        }
        _ => ("application/json", whole(CHAT.chunks[0].clone())),
    };
    let mut response = Response::builder().header("content-type", content_type);
    if content_type == "text/event-stream" {
        // Otherwise nginx holds events back.
        response = response.header("x-accel-buffering", "no");
    }
    Ok(response.body(body).unwrap())
}

fn gunzip(body: &[u8]) -> Bytes {
    GZIPPED_BYTES.fetch_add(body.len(), Relaxed);
    let mut plain = Vec::new();
    GzDecoder::new(body).read_to_end(&mut plain).unwrap();
    plain.into()
}

/// One event in each write.
fn paced_stream(form: &Form) -> BoxBody<Bytes, Infallible> {
    let paced = stream::iter(form.events()).then(async |event| {
        tokio::time::sleep(TOKEN_INTERVAL).await;
        Ok(Frame::data(event))
    });
    BoxBody::new(StreamBody::new(paced))
}
