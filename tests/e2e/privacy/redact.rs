//! The built-in `redact`, and the guide that uses it.

use http::Request;
use serde_json::json;

use super::other_tracers::{list, pair};
use crate::collect::{body, collected, span, start};
use crate::support::collector::Collector;
use crate::support::{PATIENCE, PROBE, Rig, builder, net, repository, tenants_chat};

const ON: (&str, &str) = ("plugins.redact.enabled", "true");
const EMAIL: &str = "ann@example.com";

#[tokio::test(flavor = "multi_thread")]
async fn the_guides_settings_give_one_teams_redacted_prompts_to_one_back_end() {
    let (ours, vendor) = (Collector::start(&[]).await, Collector::start(&[]).await);
    let guide = std::fs::read_to_string(repository("docs/privacy.md")).unwrap();
    let settings = guide
        .split("```")
        .nth(1)
        .unwrap()
        .strip_prefix("toml")
        .unwrap();
    let settings = settings
        .replace("http://127.0.0.1:4318", &ours.url())
        .replace("https://otlp.example.com", &vendor.url());
    let calls = move || {
        let rig = Rig::with(|folder| {
            std::fs::write(folder.join("s.toml"), settings).unwrap();
            builder(&[]).config_file(folder.join("s.toml"))
        });
        for tenant in ["support", "legal"] {
            tenants_chat(
                &rig,
                tenant,
                "m",
                "Mail ann@example.com about ACCT-12345678",
                false,
            );
        }
        rig.host.flush(PATIENCE).unwrap();
    };
    tokio::task::spawn_blocking(calls).await.unwrap();

    let [span] = &vendor.spans()[..] else {
        panic!("{:?}", vendor.spans())
    };
    assert_eq!(span["tenant.id"], "support");
    let messages = span.json("gen_ai.input.messages");
    assert_eq!(
        messages[0]["parts"][0]["content"],
        "Mail [redacted] about [redacted]"
    );
    assert_eq!(ours.spans().len(), 2);
    assert!(!format!("{:?}", ours.spans()).contains("Mail"));
}

#[test]
fn it_runs_last_and_sees_what_only_others_are_granted() {
    for listed in ["[]", "['redact', 'probe']"] {
        let rig = Rig::new(&[
            ON,
            ("record.content", "true"),
            ("outputs.otlp-json.facts", "true"),
            ("outputs.otlp-json.plugins", listed),
            ("plugins.probe.path", PROBE),
            ("plugins.probe.order", "1000"),
            ("plugins.probe.headers", "['x-tenant']"),
            ("plugins.probe.config.label", EMAIL),
        ]);
        tenants_chat(&rig, EMAIL, "m", EMAIL, true);
        let span = rig.span();
        assert!(!span.raw.to_string().contains(EMAIL), "{span:#?}");
        assert_eq!(span["probe.label"], "[redacted]");
        assert_eq!(
            span["spanloom.fact.http.request.header.x-tenant"],
            "[redacted]"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_text_of_a_collected_span_is_masked() {
    let rig = Rig::new(&[("outputs.otlp-json.plugins", "['redact']")]);
    let attributes = json!({
        "http.request.header.from": EMAIL, "count": 4_111_111_111_111_111_i64,
        "texts": list(json!([{"stringValue": "a"}, {"stringValue": EMAIL}])),
        "map": {"kvlistValue": {"values": [pair(EMAIL, EMAIL)]}},
    });
    let mut sent = span(1, 0, EMAIL, attributes);
    let note = json!([pair("note", EMAIL)]);
    sent["status"] = json!({"code": 2, "message": EMAIL});
    sent["events"] =
        json!([{"name": EMAIL, "attributes": note}, {"name": "plain", "attributes": note}]);
    sent["links"] =
        json!([{"traceId": sent["traceId"], "spanId": sent["spanId"], "attributes": note}]);

    let span = collected(&rig, &[body("s", &[sent])]).await.remove(0);

    let exported = span.raw.to_string();
    assert!(!exported.contains(EMAIL), "{exported}");
    assert_eq!(exported.matches("[redacted]").count(), 10, "{exported}");
    assert_eq!(span["count"], 4_111_111_111_111_111_i64);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_largest_trace_fits_the_default_memory_and_takes_no_quadratic_time() {
    const BYTES: usize = 7 << 20;
    // A busy machine must not fail this. Quadratic time would take days.
    let rig = Rig::new(&[
        ("plugins.redact.timeout", "30s"),
        (
            "plugins.redact.config.patterns",
            r"['\b\d{3}-\d{2}-\d{4}\b']",
        ),
    ]);
    let in_json = |text: String| json!([{"role": "user", "content": text}]).to_string();
    let texts = [
        "a@b.co ",
        "a",
        "a@",
        "4111 ",
        "4",
        "+1",
        "eyJ",
        "sk-",
        "-----BEGIN PRIVATE KEY-----",
        "token=",
        "It’s 12-3 o’clock, 请联系. ",
    ];
    let texts = texts.map(|piece| in_json(piece.repeat(BYTES / piece.len()) + " " + EMAIL));
    let many_values = format!("[{}\"{EMAIL}\"]", "1,\"a\",".repeat(BYTES / 9));
    for text in texts.into_iter().chain([many_values]) {
        let start = text[..60].to_owned();
        let sent = span(1, 0, "s", json!({"input.value": text}));
        let span = collected(&rig, &[body("s", &[sent])]).await.remove(0);
        assert_eq!(span["spanloom.failed_plugins"], json!(null), "{start}");
        let masked = span["input.value"].as_str().unwrap();
        assert!(
            masked.ends_with("[redacted]\"}]") || masked.contains("[redacted]\""),
            "{start}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn logs_stop_when_a_reload_turns_it_on() {
    let (listener, next) = net::listener().await;
    let accept = async |_| http::Response::new(http_body_util::Empty::<bytes::Bytes>::new());
    tokio::spawn(net::serve(listener, None, accept));
    let rig = Rig::with(|folder| {
        std::fs::write(folder.join("s.toml"), "").unwrap();
        let builder = builder(&[]).config_file(folder.join("s.toml"));
        builder.output("otlp-http", format!("http://{next}"))
    });
    let (address, _collector, _serving) = start(&rig.host).await;
    let send = async |path| {
        let request = Request::post(path).header("content-type", "application/json");
        net::send(address, request.body("{}".into()).unwrap())
            .await
            .status()
    };
    assert_eq!(send("/v1/logs").await, 200);

    std::fs::write(rig.folder.path().join("s.toml"), "[plugins.redact]").unwrap();
    rig.host.reload().unwrap();
    assert_eq!(
        [send("/v1/logs").await, send("/v1/metrics").await],
        [404, 200]
    );
}

#[test]
fn a_setting_that_would_let_text_pass_is_refused() {
    for (key, value, cause) in [
        (
            "plugins.redact.content",
            "false",
            "cannot mask what it may not see",
        ),
        (
            "plugins.redact.config.patterns",
            "['(?<=a)b']",
            "look-around",
        ),
    ] {
        let error = builder(&[(key, value)]).build().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_output_takes_the_traces_that_have_each_wanted_attribute() {
    let wanted = "{ tenant.id = [7, 'support'], service.name = 'shop' }";
    let rig = Rig::new(&[
        ("resource.service.name", "shop"),
        ("outputs.otlp-json.only.attributes", wanted),
    ]);
    for tenant in [
        7.into(),
        "7".into(),
        "support".into(),
        "legal".into(),
        spanloom::Value::from(true),
    ] {
        let root = rig.host.tracer().request("request").start();
        root.child("call")
            .start()
            .set_attribute("tenant.id", tenant);
    }
    rig.chat("without a tenant");
    assert_eq!(rig.spans().len(), 3 * 2);
}
