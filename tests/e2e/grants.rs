//! Headers, baggage and fields are recorded only when granted, and a plugin says which it needs.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::Response;
use http_body::Frame;
use http_body_util::StreamBody;
use serde_json::{Value, json};

use crate::support::process::run;
use crate::support::spans::Span;
use crate::support::{CHAT, PROBE, Rig, answer, builder, events, net, post};

const COPY: &str = "plugins.attributes.config.copy";

/// `padding` makes the request large enough for a worker to read it early.
fn exchange(rig: &Rig, model: &str, streams: bool, padding: usize) -> Span {
    let body = json!({
        "model": model, "user": "u-1", "echo": "of sk-123456", "metadata": {"a/b": [true, 2.5], "note": "Bearer SECRET"},
        "messages": [{"role": "user", "content": "PROMPT"}], "padding": " ".repeat(padding),
    });
    let mut request = post(CHAT, body.to_string());
    let baggage = "other=1, session.id=s%201;property".parse().unwrap();
    request.headers_mut().insert("baggage", baggage);
    request
        .headers_mut()
        .insert("x-api-key", "sk-123456".parse().unwrap());
    let last = json!({"system_fingerprint": "fp", "usage": {"total_tokens": 9}, "choices": [{"finish_reason": "stop"}]});
    let mut response = match streams {
        true => answer(
            200,
            "text/event-stream",
            events(&[json!({"system_fingerprint": "old"}), last]),
        ),
        false => answer(200, "application/json", last.to_string()),
    };
    response
        .headers_mut()
        .insert("x-pod", "p-1".parse().unwrap());
    rig.exchange(request, response)
}

#[test]
fn the_attributes_plugin_copies_each_kind_with_no_grant_in_the_settings() {
    let copy = r#"{ c = { pod = "response-header:X-Pod", session = "baggage:session.id", user = "request:/user",
        flag = "request:/metadata/a~1b/0", number = "request:/metadata/a~1b/1", note = "request:/metadata/note",
        table = "request:/metadata", prompt = "request:/messages/0/content", absent = "baggage:none",
        echo = "request:/echo", build = "response:/system_fingerprint", tokens = "response:/usage/total_tokens" } }"#;
    let rig = Rig::new(&[(COPY, &copy.replace('\n', " "))]);
    let expected = json!({
        "pod": "p-1", "session": "s 1", "user": "u-1", "flag": true, "number": 2.5, "note": "[redacted]",
        "echo": "of [redacted]", "build": "fp", "tokens": 9,
    });
    for (streams, padding) in [(false, 0), (true, 20_000)] {
        assert_eq!(exchange(&rig, "m", streams, padding).under("c."), expected);
    }
}

#[test]
fn a_plugin_sees_only_what_it_is_granted_itself() {
    let settings = [
        ("record.content", "true"),
        (COPY, "{ a = 'baggage:session.id' }"),
        ("plugins.probe.config.needs", "['x-pod']"),
        (
            "plugins.probe.request_fields",
            "['/user', '/messages/0/content']",
        ),
    ];
    let rig = Rig::with(|_| builder(&settings).plugin(PROBE));
    let span = exchange(&rig, "report", false, 0);
    for key in ["probe.seen", "probe.seen_in_snapshot"] {
        let seen = span[key].as_str().unwrap().replace("Value::", "");
        let granted: Vec<_> = seen
            .lines()
            .filter(|line| line.starts_with("exchange."))
            .collect();
        assert_eq!(granted, [r#"exchange.request_field./user=Text("u-1")"#]);
    }
}

#[test]
fn a_need_that_is_not_granted_is_a_warning_that_names_the_setting() {
    let needs = "--set=plugins.probe.config.needs=['X-Pod']";
    let granted = [
        "--set=plugins.probe.response_headers=['x-pod']",
        "--set=plugins.probe.content=true",
    ];
    for command in [&["demo", "--plugin", PROBE][..], &["plugin", "test", PROBE]] {
        let log = run(&[command, &[needs]].concat(), &[]).stderr;
        for warning in [
            "`x-pod`; add that to `plugins.probe.response_headers`",
            "set `plugins.probe.content = true`",
        ] {
            assert!(log.contains(warning), "{log}");
        }
        assert!(
            !run(&[command, &[needs], &granted].concat(), &[])
                .stderr
                .contains("it needs")
        );
    }
}

#[test]
fn a_bad_source_or_a_credential_is_refused_by_the_settings_name() {
    for (key, value, expected) in [
        (
            COPY,
            "{ a = 'request:user' }",
            "`user` is not a JSON pointer, such as `/user`; correct `plugins.attributes.config`",
        ),
        (COPY, "{ a = 'request:/a~2' }", "is not a JSON pointer"),
        (
            COPY,
            "{ a = { b = 'cookie:x' } }",
            r#"copy."a.b" must be `key-hash`, `header:NAME`"#,
        ),
        (
            COPY,
            "{ a = 'request:/extra/Api_Key' }",
            "holds a credential",
        ),
        (
            COPY,
            "{ a = 'response-header:set-cookie' }",
            "holds a credential",
        ),
        (
            "plugins.genai.baggage",
            "['access_token']",
            "take it out of `plugins.genai.baggage`",
        ),
    ] {
        let error = builder(&[(key, value)]).build().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_froze_shows_its_gap_and_one_that_broke_off_its_running_counts() {
    const FREEZE: Duration = Duration::from_millis(300);
    let token = |count| json!({"choices": [{"delta": {"content": "a"}}], "usage": {"prompt_tokens": 5, "completion_tokens": count}});
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(listener, None, move |request| async move {
        let ends = request.uri().query().is_some();
        let all = (1..=3)
            .map(token)
            .chain(ends.then(|| Value::from("data: [DONE]")));
        let frames = futures_util::stream::iter(all.enumerate()).then(async |(index, event)| {
            tokio::time::sleep(FREEZE * u32::from(index == 2)).await;
            Ok::<_, Infallible>(Frame::data(Bytes::from(events(&[event]))))
        });
        Response::builder()
            .header("content-type", "text/event-stream")
            .body(StreamBody::new(frames))
            .unwrap()
    }));
    let rig = Rig::new(&[]);
    let proxy = rig.proxy(&format!("http://{upstream}")).await;

    net::send(proxy, post(&format!("{CHAT}?ends"), "{}")).await;
    let span = rig.span();
    let seconds = |name: &str| span[&format!("gen_ai.latency.{name}")].as_f64().unwrap();
    assert_eq!(
        (
            &span["gen_ai.response.chunks"],
            span.under("gen_ai.partial.")
        ),
        (&json!(3), json!({}))
    );
    // The gap lies within the stream, and is at least half of the time that its two intervals took.
    let slack = 1e-4;
    assert!(
        seconds("longest_gap") > 0.0
            && seconds("longest_gap") + slack >= seconds("time_per_output_token")
    );
    assert!(seconds("longest_gap_start") + slack >= seconds("time_to_first_token"));
    assert!(seconds("longest_gap_start") + seconds("longest_gap") <= seconds("e2e") + slack);

    net::send(proxy, post(CHAT, "{}")).await;
    let span = rig.span();
    assert_eq!(
        span.under("gen_ai.partial."),
        json!({"chunks": 3, "input_tokens": 5, "output_tokens": 3})
    );
    assert_eq!(
        (span.under("gen_ai.usage."), &span["gen_ai.response.chunks"]),
        (json!({}), &Value::Null)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_longest_gap_is_at_least_the_time_that_the_upstream_was_silent() {
    const SILENCE: Duration = Duration::from_millis(200);
    let (listener, upstream) = net::listener().await;
    let rig = Rig::new(&[]);
    let proxy = rig.proxy(&format!("http://{upstream}")).await;
    let mut client = net::Wire::connect(proxy).await;
    client.post(CHAT, "", "{}").await;
    let mut upstream = net::Wire::accept(&listener).await;
    upstream.read_to("{}").await;
    upstream.write(net::STREAM_HEAD).await;
    let token = events(&[json!({"choices": [{"delta": {"content": "a"}}]})]);
    for index in 0..9 {
        tokio::time::sleep(SILENCE * u32::from(index == 4)).await;
        upstream.chunk(&token).await;
        client.read_to(&format!("{token}\r\n")).await;
    }
    upstream.chunk("data: [DONE]\n\n").await;
    upstream.chunk("").await;
    client.read_to("0\r\n\r\n").await;
    let gap = rig.span()["gen_ai.latency.longest_gap"].as_f64().unwrap();
    assert!(gap >= 0.99 * SILENCE.as_secs_f64(), "{gap}");
}
