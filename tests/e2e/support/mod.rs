//! What the tests share.

pub(crate) mod allocator;
pub(crate) mod collector;
pub(crate) mod net;
pub(crate) mod process;
pub(crate) mod shapes;
pub(crate) mod spans;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};
use spanloom::http::{TraceLayer, TracedBody};
use spanloom::llm::Operation;
use spanloom::proxy::Proxy;
use spanloom::{Builder, Host};
use tower::{Layer, ServiceExt};

use self::spans::Span;

/// Far longer than anything takes. No test passes or fails by being fast.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const PROBE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/probe.wasm");
pub(crate) const CACHE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/cache");
pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
pub(crate) const PARENT_ID: &str = "b7ad6b7169203331";

pub(crate) fn traceparent(flags: &str) -> String {
    format!("00-{TRACE_ID}-{PARENT_ID}-{flags}")
}

pub(crate) fn repository(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "..", path].iter().collect()
}

/// In the order of their names. `path` may be a file itself.
pub(crate) fn files_under(path: &str) -> Vec<PathBuf> {
    let mut pending = vec![repository(path)];
    let mut files = Vec::new();
    while let Some(path) = pending.pop() {
        match path.read_dir() {
            Ok(entries) => pending.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => files.push(path),
        }
    }
    files.sort();
    files
}

pub(crate) fn builder(settings: &[(&str, &str)]) -> Builder {
    let builder = Host::builder().set("cache.dir", CACHE);
    settings
        .iter()
        .fold(builder, |builder, (key, value)| builder.set(key, value))
}

/// A property test that runs the same cases every time.
pub(crate) fn seeded(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The same for a condition that must be awaited.
pub(crate) async fn eventually_async(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// A host that writes OTLP/JSON to a folder of its own.
pub(crate) struct Rig {
    pub(crate) host: Host,
    pub(crate) folder: tempfile::TempDir,
    read: std::cell::Cell<usize>,
}

impl Rig {
    pub(crate) fn new(settings: &[(&str, &str)]) -> Self {
        Self::with(|_| builder(settings))
    }

    pub(crate) fn with(builder: impl FnOnce(&std::path::Path) -> Builder) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let output = folder.path().join("spans.jsonl");
        let host = builder(folder.path())
            .output("otlp-json", output.display())
            .build()
            .unwrap();
        Self {
            host,
            folder,
            read: 0.into(),
        }
    }

    pub(crate) fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    /// The spans since the last call, once no trace is open.
    pub(crate) fn spans(&self) -> Vec<Span> {
        eventually("all spans end", || self.host.stats().open == 0);
        self.host.flush(PATIENCE).unwrap();
        let text = self.file("spans.jsonl");
        spans::from_json_lines(&text[self.read.replace(text.len())..])
    }

    #[track_caller]
    pub(crate) fn span(&self) -> Span {
        let mut spans = self.spans();
        assert_eq!(spans.len(), 1, "{spans:#?}");
        spans.remove(0)
    }

    /// Records a chat request through the API.
    pub(crate) fn chat(&self, model: &str) {
        chat(&self.host, model);
    }

    /// Starts a proxy, which runs until the test's runtime ends.
    pub(crate) async fn proxy(&self, upstream: &str) -> SocketAddr {
        let (listener, address) = net::listener().await;
        let proxy = Proxy::new(&self.host, upstream).unwrap();
        tokio::spawn(proxy.serve(listener, std::future::pending()));
        address
    }

    /// Passes one exchange through the layer, with the answer in exactly these chunks.
    pub(crate) fn pass(&self, request: Request<Full<Bytes>>, answer: Response<Vec<Vec<u8>>>) {
        let sent = answer.body().concat();
        let service = tower::service_fn(move |request: Request<TracedBody<Full<Bytes>>>| {
            let answer = answer.clone();
            async {
                request.into_body().collect().await.unwrap();
                let frame = |chunk: Vec<u8>| Ok::<_, Infallible>(Frame::data(Bytes::from(chunk)));
                let body = |chunks: Vec<_>| {
                    StreamBody::new(futures_util::stream::iter(chunks.into_iter().map(frame)))
                };
                Ok::<_, Infallible>(answer.map(body))
            }
        });
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        runtime.block_on(async {
            let answer = TraceLayer::new(&self.host)
                .layer(service)
                .oneshot(request)
                .await
                .unwrap();
            assert_eq!(answer.into_body().collect().await.unwrap().to_bytes(), sent);
        });
    }

    /// The same, for an exchange that has one span.
    pub(crate) fn exchange(
        &self,
        request: Request<Full<Bytes>>,
        answer: Response<Vec<Vec<u8>>>,
    ) -> Span {
        self.pass(request, answer);
        self.span()
    }
}

pub(crate) fn chat(host: &Host, model: &str) {
    let span = host.tracer().request("request").start();
    span.llm_request(Operation::Chat).model(model);
    span.add_event("first");
}

/// A chat of `model` for `tenant`, with 7 tokens in and 3 out, or else with an error that echoes the prompt.
pub(crate) fn tenants_chat(rig: &Rig, tenant: &str, model: &str, prompt: &str, fails: bool) {
    let body = json!({"model": model, "messages": [{"role": "user", "content": prompt}]});
    let mut request = post(CHAT, body.to_string());
    let tenant = http::HeaderValue::from_bytes(tenant.as_bytes()).unwrap();
    request.headers_mut().insert("x-tenant", tenant);
    let (status, body) = match fails {
        true => (
            400,
            json!({"error": {"type": "bad", "message": format!("not {prompt}")}}),
        ),
        false => (
            200,
            json!({"id": "r-1", "usage": {"prompt_tokens": 7, "completion_tokens": 3}}),
        ),
    };
    rig.pass(
        request,
        answer(status, "application/json", body.to_string()),
    );
}

pub(crate) fn post(path: &str, body: impl Into<Bytes>) -> Request<Full<Bytes>> {
    Request::post(path).body(Full::new(body.into())).unwrap()
}

pub(crate) fn answer(
    status: u16,
    content_type: &str,
    body: impl Into<Vec<u8>>,
) -> Response<Vec<Vec<u8>>> {
    let answer = Response::builder()
        .status(status)
        .header("content-type", content_type);
    answer.body(vec![body.into()]).unwrap()
}

/// A stream of unnamed events. A string stands as it is.
pub(crate) fn events(events: &[Value]) -> String {
    let line = |event: &Value| match event {
        Value::String(raw) => format!("{raw}\n\n"),
        event => format!("data: {event}\n\n"),
    };
    events.iter().map(line).collect()
}
