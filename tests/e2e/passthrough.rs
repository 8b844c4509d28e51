//! The client gets what it would get without the proxy.

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use serde_json::{Value, json};

use crate::recordings::encode;
use crate::support::net::{self, STREAM_HEAD, Wire};
use crate::support::process::Process;
use crate::support::{CHAT, PARENT_ID, Rig, TRACE_ID, builder, post, spans, traceparent};

/// Answers with the request's body and encoding, and says in headers what it saw.
async fn echo(request: Request<Incoming>) -> Response<Full<Bytes>> {
    let (head, body) = request.into_parts();
    let mut answer = Response::builder()
        .header("x-version", format!("{:?}", head.version))
        .header("x-connection", *head.extensions.get::<u32>().unwrap())
        .header("x-target", head.uri.path_and_query().unwrap().as_str());
    for name in ["content-encoding", "cookie", "traceparent", "tracestate"] {
        answer = head
            .headers
            .get_all(name)
            .iter()
            .fold(answer, |answer, value| answer.header(name, value));
    }
    answer
        .body(Full::new(body.collect().await.unwrap().to_bytes()))
        .unwrap()
}

async fn echo_behind(rig: &Rig) -> std::net::SocketAddr {
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(listener, None, echo));
    rig.proxy(&format!("http://{upstream}")).await
}

#[tokio::test(flavor = "multi_thread")]
async fn headers_and_each_chunk_pass_as_they_arrive() {
    let (rig, (listener, address)) = (Rig::new(&[]), net::listener().await);
    let mut client = Wire::connect(rig.proxy(&format!("http://{address}")).await).await;
    let headers = format!(
        "X-Mine: 1\r\nConnection: X-Hop\r\nX-Hop: 1\r\nTraceParent: {}\r\nTraceState: a=1\r\ntracestate: b=2\r\n",
        traceparent("01")
    );
    client
        .post("/v1/chat/completions?a=%2F", &headers, r#"{"model":"m"}"#)
        .await;

    let mut upstream = Wire::accept(&listener).await;
    let asked = upstream.read_to(r#"{"model":"m"}"#).await;
    let own = "Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nX-Empty: \r\nKeep-Alive: timeout=5\r\n\r\n";
    upstream
        .write(
            &STREAM_HEAD
                .replace("200 OK", "200 Fine")
                .replace("\r\n\r\n", &format!("\r\n{own}")),
        )
        .await;
    let head = client.read_to("\r\n\r\n").await;
    let mut lines: Vec<_> = head.lines().map(str::trim_end).collect();
    lines.sort_unstable();
    let expected = [
        "",
        "Content-Type: text/event-stream",
        "HTTP/1.1 200 Fine",
        "Set-Cookie: a=1",
        "Set-Cookie: b=2",
        "Transfer-Encoding: chunked",
        "X-Empty:",
    ];
    assert_eq!(lines, expected);
    // The upstream sends nothing more until the client has the last piece, whole event or not.
    for piece in [
        "data: {\"choices\":[{\"delta\":{\"con",
        "tent\":\"a\"}}]}\n\n",
        "data: [DONE]\n\n",
    ] {
        upstream.chunk(piece).await;
        assert_eq!(
            client.read_to(&format!("{piece}\r\n")).await,
            format!("{:X}\r\n{piece}\r\n", piece.len())
        );
    }
    upstream.chunk("").await;
    assert_eq!(client.read_to("\r\n\r\n").await, "0\r\n\r\n");

    let span = rig.span();
    let id = span.raw["spanId"].as_str().unwrap();
    assert_eq!(
        (&span.raw["traceId"], &span.raw["parentSpanId"]),
        (&json!(TRACE_ID), &json!(PARENT_ID))
    );
    assert_eq!(
        (&span.raw["traceState"], &span["server.port"]),
        (&json!("a=1,b=2"), &json!(address.port()))
    );
    let mut lines: Vec<_> = asked.lines().collect();
    lines.sort_unstable();
    let (host, parent) = (
        format!("Host: {address}"),
        format!("TraceParent: 00-{TRACE_ID}-{id}-01"),
    );
    let target = "POST /v1/chat/completions?a=%2F HTTP/1.1";
    assert_eq!(
        lines,
        [
            "",
            "Content-Length: 13",
            &host,
            target,
            &parent,
            "TraceState: a=1,b=2",
            "X-Mine: 1",
            r#"{"model":"m"}"#
        ]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_body_that_cannot_be_read_passes_untouched_and_the_span_says_why() {
    let rig = Rig::new(&[
        ("http.max_body_size", "1MiB"),
        ("http.max_buffered_size", "700KiB"),
    ]);
    let proxy = echo_behind(&rig).await;
    let padded = |bytes| format!(r#"{{"model":"m","pad":"{}"}}"#, "x".repeat(bytes)).into_bytes();
    // Each member of a name that is declared stays in the outline.
    let declared =
        |bytes: usize| format!(r#"{{{}"a":0}}"#, r#""model":"m","#.repeat(bytes / 12)).into_bytes();
    let deep = format!(
        r#"{{"model":"m","a":{}{}}}"#,
        "[".repeat(100_000),
        "]".repeat(100_000)
    );
    for ((body, encoding), why) in [
        (encode(&padded(10), 0), None),
        (encode(&padded(10), 1), None),
        ((deep.into(), "identity"), None),
        (
            (
                b"\xef\xbb\xbf{\"model\":\"m\",\"a\":\"\xff\\ud800\"}".into(),
                "identity",
            ),
            None,
        ),
        ((b"{\"model\":\xff".into(), "identity"), Some("malformed")),
        ((padded(10), "gzip"), Some("malformed")),
        (encode(&padded(10), 3), None),
        (encode(&padded(10), 4), None),
        ((padded(10), "compress"), Some("unknown_encoding")),
        ((padded(2 << 20), "identity"), None),
        (encode(&padded(2 << 20), 0), None),
        (encode(&padded(2 << 20), 3), Some("too_large")),
        (encode(&padded(2 << 20), 4), Some("too_large")),
        ((declared(800 << 10), "identity"), Some("over_budget")),
    ] {
        let mut request = post(CHAT, body.clone());
        request
            .headers_mut()
            .insert("content-encoding", encoding.parse().unwrap());
        let answer = net::send(proxy, request).await;
        assert!(
            answer.body() == &body && answer.headers()["content-encoding"] == encoding,
            "{why:?}"
        );

        let span = rig.span();
        let said = [
            &span["spanloom.request_body"],
            &span["spanloom.response_body"],
        ];
        assert_eq!((said.map(Value::as_str), span.error()), ([why; 2], None));
        assert_eq!(span.name, if why.is_none() { "chat m" } else { "chat" });
    }
    let counts = [
        ("malformed", 2),
        ("over_budget", 1),
        ("too_large", 2),
        ("unknown_encoding", 1),
    ];
    let stats = rig.host.stats();
    assert_eq!(stats.unread_request_bodies, counts.into());
    assert_eq!(stats.unread_response_bodies, counts.into());
}

#[tokio::test(flavor = "multi_thread")]
async fn both_http_versions_reach_both_kinds_of_upstream_over_pooled_connections() {
    let folder = tempfile::tempdir().unwrap();
    for (scheme, alpn, always_http2, expected) in [
        ("http", "", "false", "HTTP/1.1"),
        ("http", "", "true", "HTTP/2.0"),
        ("https", "http/1.1", "false", "HTTP/1.1"),
        ("https", "h2", "false", "HTTP/2.0"),
    ] {
        let ((tls, ca), (listener, upstream)) =
            (net::tls(folder.path(), &[alpn]), net::listener().await);
        tokio::spawn(net::serve(
            listener,
            Some(tls).filter(|_| scheme == "https"),
            echo,
        ));
        let settings = [
            ("proxy.upstream_http2", always_http2),
            ("proxy.idle_timeout", "1m"),
        ];
        let rig = Rig::with(|_| builder(&settings).set("proxy.ca_file", ca.display()));
        let proxy = rig.proxy(&format!("{scheme}://{upstream}/base/v1")).await;
        let mut connections = std::collections::BTreeSet::new();
        for (version, name) in [(Version::HTTP_11, "1.1"), (Version::HTTP_2, "2")].repeat(4) {
            let mut request = post(CHAT, r#"{"model":"m"}"#);
            *request.version_mut() = version;
            request
                .headers_mut()
                .append("cookie", "a=1".parse().unwrap());
            request
                .headers_mut()
                .append("cookie", "b=2".parse().unwrap());
            let answer = net::send(proxy, request).await;
            let seen = ["x-version", "x-target", "cookie"].map(|name| &answer.headers()[name]);
            assert_eq!(seen, [expected, "/base/v1/chat/completions", "a=1; b=2"]);
            connections.insert(answer.headers()["x-connection"].clone());
            let span = rig.span();
            assert_eq!(
                (&*span.name, span.error(), &span["network.protocol.version"]),
                ("chat m", None, &json!(name))
            );
        }
        assert!(connections.len() <= 2, "{connections:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn trailers_pass() {
    let (rig, (listener, upstream)) = (Rig::new(&[]), net::listener().await);
    tokio::spawn(net::serve(
        listener,
        None,
        async |request: Request<Incoming>| {
            let trailers =
                HeaderMap::from_iter([("x-te".parse().unwrap(), request.headers()["te"].clone())]);
            Response::new(Full::<Bytes>::from("body").with_trailers(async { Some(Ok(trailers)) }))
        },
    ));
    let request = Request::post("/a.B/C")
        .version(Version::HTTP_2)
        .header("te", "trailers");
    let request = request
        .header("content-type", "application/grpc")
        .body(Full::default())
        .unwrap();
    let answer = net::send(rig.proxy(&format!("http://{upstream}")).await, request).await;
    assert_eq!(
        answer.extensions().get::<HeaderMap>().unwrap()["x-te"],
        "trailers"
    );
    assert_eq!(rig.span().error(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_body_of_unknown_length_passes_with_any_method() {
    let rig = Rig::new(&[]);
    let mut client = Wire::connect(echo_behind(&rig).await).await;
    for method in ["GET", "POST", "DELETE", "OPTIONS"] {
        client
            .write(&format!(
                "{method} / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n"
            ))
            .await;
        client.chunk("query").await;
        client.chunk("").await;
        assert!(
            client
                .read_to("\r\n\r\n")
                .await
                .contains("content-length: 5"),
            "{method}"
        );
        assert_eq!(client.read_to("query").await, "query");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_websocket_is_tunnelled_and_outlasts_a_signal() {
    let (listener, address) = net::listener().await;
    let (mut process, proxy) = Process::proxy(address, &["--output=otlp-json=spans"], &[]);
    let mut client = Wire::connect(proxy).await;
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    client
        .write(&format!(
            "GET /v1/realtime HTTP/1.1\r\nHost: h\r\n{upgrade}"
        ))
        .await;
    let mut upstream = Wire::accept(&listener).await;
    assert!(
        upstream
            .read_to("\r\n\r\n")
            .await
            .contains("Upgrade: websocket")
    );
    upstream
        .write(&format!(
            "HTTP/1.1 101 Switching Protocols\r\n{upgrade}hello"
        ))
        .await;
    assert!(client.read_to("hello").await.starts_with("HTTP/1.1 101"));
    process.signal(rustix::process::Signal::TERM);
    process.wait_for_log("stopping");
    for _ in 0..50 {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        client.write("there").await;
        assert_eq!(upstream.read_to("there").await, "there");
    }
    drop((client, upstream));
    let log = process.wait().stderr;
    let [span] = spans::from_json_lines(&process.file("spans"))
        .try_into()
        .unwrap();
    assert!(span.error().is_none() && !log.contains("cut\n"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_is_not_recorded_passes_its_context_on() {
    for (setting, path, flags) in [
        (("sampling.level", "off"), CHAT, "01"),
        (("sampling.level", "timestamps"), CHAT, "00"),
        (("sampling.level", "timestamps"), "/health", "01"),
        (
            ("sampling.level", "timestamps"),
            "/llama/v2/health/ready/",
            "01",
        ),
        (("http.other_routes", "false"), "/v1/models", "01"),
    ] {
        let rig = Rig::new(&[setting]);
        let request = Request::post(path)
            .header("traceparent", traceparent(flags))
            .header("tracestate", "a=1");
        let answer = net::send(echo_behind(&rig).await, request.body("{}".into()).unwrap()).await;
        assert_eq!(
            [
                &answer.headers()["traceparent"],
                &answer.headers()["tracestate"]
            ],
            [&traceparent(flags), "a=1"]
        );
        assert!(rig.spans().is_empty(), "{path}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_malformed_context_starts_a_new_trace() {
    let rig = Rig::new(&[]);
    let request = Request::get("/v1/models")
        .header("traceparent", "00-zz")
        .header("tracestate", "a=1");
    let answer = net::send(
        echo_behind(&rig).await,
        request.body(Full::default()).unwrap(),
    )
    .await;
    let span = rig.span().raw;
    let expected = format!(
        "00-{}-{}-01",
        span["traceId"].as_str().unwrap(),
        span["spanId"].as_str().unwrap()
    );
    assert_eq!(
        (
            &answer.headers()["traceparent"],
            answer.headers().get("tracestate")
        ),
        (&expected.parse().unwrap(), None)
    );
    assert_eq!(
        (&span["name"], &span["parentSpanId"]),
        (&json!("GET"), &Value::Null)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn reading_ahead_for_the_model_changes_no_byte() {
    let rig = Rig::new(&[
        ("sampling.level", "off"),
        ("sampling.models.a.level", "timestamps"),
        ("http.max_body_size", "1MiB"),
    ]);
    let proxy = echo_behind(&rig).await;
    for (model, padding, traced) in [
        ("a", 0, 1),
        ("a", 500_000, 1),
        ("b", 500_000, 0),
        ("a", 2 << 20, 0),
    ] {
        let body = format!(r#"{{"pad":"{}","model":"{model}"}}"#, "x".repeat(padding));
        assert!(net::send(proxy, post(CHAT, body.clone())).await.body() == &body);
        let names: Vec<_> = rig.spans().into_iter().map(|span| span.name).collect();
        assert_eq!(names, ["chat a"].repeat(traced));
    }
}
