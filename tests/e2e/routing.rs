//! Each output chooses its traces, its content and its own plugins.

use std::time::Duration;

use serde_json::{Value, json};
use spanloom::llm::Operation;
use spanloom::{Builder, Stats};

use crate::support::process::Process;
use crate::support::spans::{self, Span};
use crate::support::{PROBE, Rig, builder, repository, tenants_chat};

/// A host with further outputs, each written to a file of its name.
fn rig(settings: &[(&str, &str)], outputs: &[(&str, &str)], more: fn(Builder) -> Builder) -> Rig {
    Rig::with(|folder| {
        outputs
            .iter()
            .fold(more(builder(settings)), |builder, (name, kind)| {
                let builder = builder.set(&format!("outputs.{name}.kind"), kind);
                builder.set(
                    &format!("outputs.{name}.target"),
                    folder.join(name).display(),
                )
            })
    })
}

fn spans_in(rig: &Rig, output: &str) -> Vec<Span> {
    spans::from_json_lines(&rig.file(output))
}

fn models(spans: &[Span]) -> Vec<&str> {
    spans
        .iter()
        .map(|span| span["gen_ai.request.model"].as_str().unwrap())
        .collect()
}

/// For outputs that take the sampled requests.
#[track_caller]
fn assert_reconciled(stats: &Stats) {
    let before_outputs = stats.not_kept + stats.discarded + stats.dropped.values().sum::<u64>();
    for output in &stats.outputs {
        assert_eq!(
            stats.sampled,
            before_outputs + output.accepted + output.filtered,
            "{stats:#?}"
        );
        assert_eq!(
            output.accepted,
            output.delivered + output.dropped.values().sum::<u64>()
        );
    }
}

#[test]
fn a_prompt_reaches_only_the_output_that_may_have_content() {
    let settings = [
        ("record.content", "true"),
        ("metrics.enabled", "true"),
        ("metrics.labels", "['prompt', 'gen_ai.input.messages']"),
        (
            "plugins.attributes.config.copy.prompt",
            "request:/messages/0/content",
        ),
        (
            "plugins.attributes.config.copy.echo",
            "response:/error/message",
        ),
        ("plugins.usage.config.attributes", "['prompt', 'echo']"),
        ("plugins.waterfall.config.attributes", "true"),
        ("outputs.vendor.content", "false"),
        ("outputs.vendor.facts", "true"),
        ("outputs.screen.content", "false"),
    ];
    let outputs = [
        ("vendor", "otlp-json"),
        ("screen", "waterfall"),
        ("billing", "usage"),
    ];
    let rig = rig(&settings, &outputs, |builder| builder);
    tenants_chat(&rig, "a", "m", "MARKED", false);
    tenants_chat(&rig, "a", "m", "MARKED", true);
    let private = rig.spans();
    assert_eq!(
        (&private[1]["prompt"], &private[1]["echo"]),
        (&json!("MARKED"), &json!("not MARKED"))
    );
    assert_eq!(private[1].events[0].2["exception.message"], "not MARKED");
    assert_eq!(spans_in(&rig, "vendor")[1].error(), Some("bad"));
    for text in outputs
        .map(|(name, _)| rig.file(name))
        .into_iter()
        .chain([rig.host.prometheus_metrics()])
    {
        assert!(text.contains("bad") && !text.contains("MARKED"), "{text}");
    }
}

#[test]
fn an_output_without_content_gets_no_tensor_data_and_no_status_text_from_elsewhere() {
    let status = json!({"code": 2, "message": "MARKED"});
    let mut span = crate::collect::span(1, 0, "span", json!({"gen_ai.prompt": "MARKED"}));
    span["status"] = status;
    let rig = rig(
        &[
            ("outputs.vendor.content", "false"),
            ("outputs.data.content", "false"),
        ],
        &[
            ("vendor", "otlp-json"),
            ("data", "triton"),
            ("whole", "triton"),
        ],
        |builder| builder,
    );
    let tensors = std::fs::read(repository(
        "tests/fixtures/triton/tensors/ensemble/trace.json",
    ))
    .unwrap();
    for input in [
        crate::collect::body("engine", &[span])
            .to_string()
            .into_bytes(),
        tensors,
    ] {
        let mut converter = spanloom::convert::Converter::new(&rig.host);
        converter.read(&input[..]).unwrap();
        converter.finish().unwrap();
    }
    rig.spans();
    assert!(rig.file("spans.jsonl").contains("MARKED") && !rig.file("vendor").contains("MARKED"));
    let has_data = |name| {
        let records: Vec<Value> = serde_json::from_str(&rig.file(name)).unwrap();
        records.iter().any(|record| {
            record["tensor"]["data"]
                .as_str()
                .is_some_and(|data| !data.is_empty())
        })
    };
    assert_eq!(["whole", "data"].map(has_data), [true, false]);
}

#[test]
fn filters_pick_by_outcome_model_and_id() {
    let settings = [
        ("outputs.errors.only", "{ errors = true }"),
        (
            "outputs.bad.only",
            "{ errors = true, first_token_slower_than = '1s', models = ['slow', 'fast'] }",
        ),
        ("outputs.one.only.request_ids", "['id-fast']"),
    ];
    let outputs = ["errors", "bad", "one"].map(|name| (name, "otlp-json"));
    let rig = rig(&settings, &outputs, |builder| builder);
    for (model, seconds) in [("failed", 0), ("slow", 2), ("fast", 0)] {
        let span = rig.host.tracer().request("request").start();
        span.llm_request(Operation::Chat).model(model);
        span.llm_response().id(&*format!("id-{model}"));
        span.llm_timing().first_chunk(Duration::from_secs(seconds));
        if model == "failed" {
            span.record_error("bad", "it failed");
        }
    }
    assert_eq!(rig.spans().len(), 3);
    for (output, model) in [("errors", "failed"), ("bad", "slow"), ("one", "fast")] {
        assert_eq!(models(&spans_in(&rig, output)), [model]);
    }
    assert_reconciled(&rig.host.stats());
}

#[test]
fn a_keep_rule_keeps_a_slow_first_token_also_of_an_engines_span() {
    let rig = Rig::new(&[
        ("sampling.ratio", "0"),
        ("sampling.keep.first_token_slower_than", "1s"),
    ]);
    let mut converter = spanloom::convert::Converter::new(&rig.host);
    for (model, seconds) in [("slow", 2), ("fast", 0)] {
        let span = rig.host.tracer().request("request").start();
        span.llm_request(Operation::Chat).model(model);
        span.llm_timing().first_chunk(Duration::from_secs(seconds));
        span.end();
        let attributes = json!({"gen_ai.request.model": model, "gen_ai.latency.time_to_first_token": seconds as f64 + 0.5});
        let mut span = crate::collect::span(1, 0, "llm_request", attributes);
        span["traceId"] = format!("{:032x}", seconds + 1).into();
        converter
            .read(
                crate::collect::body("engine", &[span])
                    .to_string()
                    .as_bytes(),
            )
            .unwrap();
    }
    converter.finish().unwrap();
    assert_eq!(models(&rig.spans()), ["slow", "slow"]);
    assert_reconciled(&rig.host.stats());
}

#[test]
fn the_same_filters_pick_from_files() {
    for (file, model) in [
        (
            "tests/fixtures/triton/timestamps/single_http/trace.json",
            "simple",
        ),
        ("tests/fixtures/triton/otlp/single_http.json", "simple"),
        (
            "tests/fixtures/release-aa8b4e4/traces/spans.jsonl",
            "smollm2-135m-instruct",
        ),
    ] {
        let converted = |model: &str| {
            let (file, only) = (
                repository(file),
                format!("--set=outputs.otlp-json.only.models=['{model}']"),
            );
            let mut process = Process::start(
                &[
                    "convert",
                    file.to_str().unwrap(),
                    "--output=otlp-json=out",
                    &only,
                ],
                &[],
            );
            assert_eq!(process.wait().code, Some(0));
            process.file("out")
        };
        let picked = converted(model);
        assert!(
            !picked.is_empty() && picked.lines().all(|line| line.contains(model)),
            "{file}"
        );
        assert_eq!(converted("another"), "");
    }
}

#[test]
fn an_outputs_own_plugin_changes_that_output_alone() {
    let settings = [
        ("outputs.own.plugins", "['probe']"),
        ("plugins.probe.on_error", "drop"),
    ];
    let rig = rig(&settings, &[("own", "otlp-json")], |builder| {
        builder.plugin(PROBE)
    });
    ["m", "discard", "refuse"]
        .into_iter()
        .for_each(|model| rig.chat(model));
    let (all, own) = (rig.spans(), spans_in(&rig, "own"));
    assert!(all.len() == 3 && all.iter().all(|span| span["probe.calls"].is_null()));
    assert_eq!(
        (models(&own), &own[0]["probe.calls"]),
        (vec!["m"], &json!(1))
    );
    let stats = rig.host.stats();
    let own = stats
        .outputs
        .iter()
        .find(|output| output.name == "own")
        .unwrap();
    assert_eq!((own.filtered, own.dropped["withheld"]), (1, 1));
    assert_reconciled(&stats);
}

#[test]
fn discarding_a_trace_is_no_failure_and_a_call_that_fails_takes_it_back() {
    let rig = Rig::with(|_| builder(&[]).plugin(PROBE));
    ["discard", "m", "discard-and-refuse"]
        .into_iter()
        .for_each(|model| rig.chat(model));
    assert_eq!(models(&rig.spans()), ["m", "discard-and-refuse"]);
    let stats = rig.host.stats();
    assert_eq!(
        (stats.discarded, stats.plugins.last().unwrap().failures),
        (1, 1)
    );
    assert_reconciled(&stats);
}

#[test]
fn a_whole_usage_log_stands_beside_a_sample_of_the_traces() {
    const TENANT: &str = r#"a"},{"é\"#;
    let settings = [
        ("sampling.rate", "100"),
        ("outputs.billing.requests", "all"),
        (
            "plugins.attributes.config.copy.tenant.id",
            "header:x-tenant",
        ),
        (
            "plugins.cost.config.prices",
            r#"{ "m\n" = { input = 1e6, output = 2e6 } }"#,
        ),
    ];
    let rig = rig(&settings, &[("billing", "usage")], |builder| builder);
    (0..200).for_each(|number| tenants_chat(&rig, TENANT, "m\n", "hi", number == 0));
    assert_eq!(rig.spans().len(), 2);
    let mut lines: Vec<Value> = rig
        .file("billing")
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    for line in &mut lines {
        let mut take = |key| line.as_object_mut().unwrap().remove(key).unwrap();
        humantime::parse_rfc3339(take("time").as_str().unwrap()).unwrap();
        assert!(take("duration").is_f64() && take("trace_id").as_str().unwrap().len() == 32);
        let span_id = take("span_id");
        assert_eq!(span_id.as_str().unwrap().len(), 16);
        assert_eq!(take("conversation"), span_id, "each is a first turn");
    }
    let failed = json!({"tenant.id": TENANT, "operation": "chat", "provider": "self_hosted", "model": "m\n", "error": "bad"});
    let used = json!({
        "tenant.id": TENANT, "operation": "chat", "provider": "self_hosted", "model": "m\n", "id": "r-1",
        "input_tokens": 7, "output_tokens": 3, "cost": 13.0, "price_source": "settings",
    });
    let count = |expected: &Value| lines.iter().filter(|&line| line == expected).count();
    assert_eq!(
        (count(&failed), count(&used), lines.len()),
        (1, 199, 200),
        "{}",
        lines[1]
    );
}

#[test]
fn a_wrong_choice_is_refused_by_its_name() {
    for (key, value, expected) in [
        (
            "only.erors",
            "true",
            "the nearest is `outputs.waterfall.only.errors`",
        ),
        (
            "only.slower_than",
            "5",
            "outputs.waterfall.only.slower_than: ",
        ),
        ("requests", "some", "outputs.waterfall.requests: "),
        (
            "plugins",
            "['mine']",
            "`outputs.waterfall.plugins` has `mine`",
        ),
    ] {
        let built = builder(&[(&format!("outputs.waterfall.{key}"), value)])
            .output("waterfall", "-")
            .build();
        let error = built.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
