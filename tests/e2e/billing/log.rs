//! The log has every request, whatever is traced, and says whose it was.

use serde_json::json;
use spanloom::llm::Operation;

use super::{assert_has, lines, parse, rig};
use crate::support::process::Process;
use crate::support::{CHAT, answer, net, post, tenants_chat, traceparent};

const RESPONSE: &str = r#"{"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":3}}"#;

#[test]
fn no_setting_of_tracing_changes_it() {
    for settings in [
        &[("sampling.rate", "100")][..],
        &[("sampling.level", "OFF")],
        &[("sampling.models.m.level", "OFF")],
        &[("sampling.detail", "0")],
        &[
            ("span_limits.attributes", "1"),
            ("span_limits.attribute_length", "0"),
        ],
        &[
            ("record.content", "true"),
            ("record.max_trace_size", "8KiB"),
        ],
    ] {
        let rig = rig(&[settings, &[("metrics.enabled", "true")]].concat());
        tenants_chat(&rig, "a", "m", &"long ".repeat(9000), false);
        let mut unsampled = post(CHAT, r#"{"model":"m"}"#);
        unsampled
            .headers_mut()
            .insert("traceparent", traceparent("00").parse().unwrap());
        rig.pass(unsampled, answer(200, "application/json", RESPONSE));
        for line in lines(&rig, 2) {
            assert_has(
                &line,
                json!({"model": "m", "input_tokens": 7, "output_tokens": 3}),
            );
        }
        let metrics = net::samples(&rig.host.prometheus_metrics());
        let tokens = metrics
            .iter()
            .filter(|(name, _)| name.starts_with("gen_ai_client_token_usage_sum"));
        assert_eq!(tokens.map(|(_, sum)| sum).sum::<u64>(), 20, "{settings:?}");
    }
}

#[test]
fn level_off_exports_no_trace_and_adds_no_context() {
    let rig = rig(&[("sampling.level", "OFF")]);
    let span = rig.host.tracer().request("request").start();
    span.llm_request(Operation::Chat).model("m");
    assert!(span.context().is_none() && span.child("inner").start().context().is_none());
    drop(span);
    lines(&rig, 1);
    assert!(rig.spans().is_empty());
}

#[test]
fn it_is_sampled_only_if_the_settings_say_so() {
    let rig = rig(&[
        ("sampling.rate", "5"),
        ("outputs.usage.requests", "sampled"),
    ]);
    (0..10).for_each(|_| rig.chat("m"));
    lines(&rig, 2);
}

#[test]
fn a_response_that_cannot_be_read_is_counted() {
    let rig = rig(&[]);
    rig.pass(
        post(CHAT, r#"{"model":"m"}"#),
        answer(200, "application/json", &RESPONSE[..40]),
    );
    rig.pass(
        post(CHAT, r#"{"model":"m"}"#),
        answer(503, "text/html", "<html>"),
    );
    lines(&rig, 2);
    assert_eq!(rig.host.stats().unmeasured, 1);
}

#[test]
fn a_team_comes_from_its_key_which_is_written_nowhere() {
    const KEY: &str = "sk-0123456789abcdefghij";
    let rig = rig(&[
        (
            "plugins.attributes.config.copy",
            r#"{ "tenant.id" = "key-hash" }"#,
        ),
        (
            "plugins.attributes.config.map",
            r#"{ "tenant.id" = { "9b21de11b07dc56b" = "support" } }"#,
        ),
        ("outputs.otlp-json.facts", "true"),
    ]);
    let cases = [
        (
            CHAT.into(),
            "authorization",
            format!("bearer {KEY}"),
            json!("support"),
        ),
        (CHAT.into(), "x-api-key", KEY.into(), json!("support")),
        (
            format!("{CHAT}?alt=sse&key={KEY}"),
            "x-other",
            String::new(),
            json!("support"),
        ),
        (
            CHAT.into(),
            "api-key",
            format!("{KEY}k"),
            json!("dcbd45ae523db377"),
        ),
        (
            CHAT.into(),
            "authorization",
            "Bearer too-short-to-hash".into(),
            json!(null),
        ),
    ];
    for (number, (path, name, value, team)) in cases.into_iter().enumerate() {
        let mut request = post(&path, r#"{"model":"m"}"#);
        request.headers_mut().insert(name, value.parse().unwrap());
        rig.pass(request, answer(200, "application/json", RESPONSE));
        assert_eq!(lines(&rig, number + 1)[number]["tenant.id"], team, "{name}");
    }
    assert!(!(rig.file("usage") + &rig.file("spans.jsonl")).contains(KEY));
}

#[tokio::test(flavor = "multi_thread")]
async fn processes_share_one_log_that_outlasts_them_and_a_torn_line() {
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(listener, None, |_| async {
        http::Response::new(http_body_util::Full::<bytes::Bytes>::from(RESPONSE))
    }));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("usage.jsonl");
    std::fs::write(&path, "{\"half\":").unwrap();
    let flag = format!("--output=usage={}", path.display());
    let mut processes = Vec::new();
    for env in [&[][..], &[], &[("OTEL_SDK_DISABLED", "true")]] {
        processes.push(Process::proxy(upstream, &[&flag], env));
        for (_, proxy) in &processes {
            net::send(*proxy, post(CHAT, r#"{"model":"m"}"#)).await;
        }
        let count = [0, 2, 4, 6][processes.len()];
        crate::support::eventually("they are logged", || {
            std::fs::read_to_string(&path).unwrap().lines().count() == count
        });
    }
    processes
        .iter_mut()
        .for_each(|(process, _)| drop(process.stop()));
    let log = std::fs::read_to_string(&path).unwrap();
    assert_eq!(parse(log.strip_prefix("{\"half\":\n").unwrap()).len(), 5);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
