//! A request and its tokens count once, in every output, whoever else made a span of it.

use std::net::SocketAddr;

use http::Request;
use serde_json::{Value, json};

use super::{assert_has, lines, rig};
use crate::collect::{body, collected, span};
use crate::support::process::Process;
use crate::support::{Rig, eventually_async, files_under, net, spans};

/// The requests, input tokens and output tokens in the spans, the summary, the usage log and the
/// metrics of a collector with four workers that is sent these recordings.
async fn totals(recordings: &str) -> [[u64; 3]; 4] {
    let outputs = [
        "--output=otlp-json=spans",
        "--output=summary=summary",
        "--output=usage=usage",
    ];
    let mut process = Process::start(
        &[
            &[
                "collect",
                "--http=0",
                "--admin=0",
                "--set=collect.wait=2s",
                "--set=queue.workers=4",
            ][..],
            &outputs,
        ]
        .concat(),
        &[],
    );
    let address = process.address_after("over HTTP on http://");
    let admin = process.address_after("admin routes are on http://");
    let files = files_under(&format!("tests/fixtures/{recordings}"));
    let all = Vec::from_iter(files.iter().map(|file| std::fs::read(file).unwrap())).concat();
    let request = Request::post("/v1/traces").header("content-type", "application/x-protobuf");
    assert_eq!(
        net::send(address, request.body(all.into()).unwrap())
            .await
            .status(),
        200
    );
    eventually_async("all traces have been passed on", async || {
        let metrics = scrape(admin).await;
        ["collect_gathering_traces", "traces_queued"]
            .iter()
            .all(|name| sum(&metrics, &format!("spanloom_{name}"), "") == 0)
    })
    .await;
    let metrics = scrape(admin).await;
    process.stop();

    let spans = spans::from_json_lines(&process.file("spans"));
    let in_spans = |key| spans.iter().filter_map(|span| span[key].as_u64()).sum();
    let summary = process.file("summary");
    let rows = summary.lines().skip(3).take_while(|line| !line.is_empty());
    let rows = rows
        .filter(|row| !row.contains("POST"))
        .map(|row| Vec::from_iter(row.split_whitespace().rev()));
    let in_summary = |column: usize| {
        rows.clone()
            .filter_map(|cells| cells[column].parse::<u64>().ok())
            .sum()
    };
    let lines: Vec<Value> = process
        .file("usage")
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    let in_log = |key| lines.iter().filter_map(|line| line[key].as_u64()).sum();
    let logged = lines.iter().filter(|line| line["repeat"].is_null()).count() as u64;
    let tokens = |kind| sum(&metrics, "gen_ai_client_token_usage_sum", kind);
    [
        [
            logged,
            in_spans("gen_ai.usage.input_tokens"),
            in_spans("gen_ai.usage.output_tokens"),
        ],
        [in_summary(7), in_summary(1), in_summary(0)],
        [logged, in_log("input_tokens"), in_log("output_tokens")],
        [
            sum(&metrics, "gen_ai_server_request_duration_seconds_count", ""),
            tokens("\"input\""),
            tokens("\"output\""),
        ],
    ]
}

async fn scrape(admin: SocketAddr) -> String {
    let response = net::send(admin, Request::get("/metrics").body("".into()).unwrap()).await;
    String::from_utf8(response.body().to_vec()).unwrap()
}

fn sum(metrics: &str, name: &str, label: &str) -> u64 {
    let series = metrics
        .lines()
        .filter(|line| line.starts_with(name) && line.contains(label));
    series
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn vllms_own_spans_give_the_totals_that_its_clients_got() {
    // 14 chats and 3 completions, of which one chat has two choices. A prompt has 41 tokens or 4.
    assert_eq!(totals("vllm/otlp").await, [[17, 14 * 41 + 3 * 4, 90]; 4]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_proxys_and_vllms_spans_count_as_one() {
    // As above, with 4 failures, and with one span for the completion that has two prompts.
    assert_eq!(
        totals("vllm/otlp-with-proxy").await,
        [[20, 14 * 41 + 3 * 4, 90]; 4]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn two_choices_under_a_span_without_usage_have_one_prompt_and_its_provider() {
    for (given, agreed) in [("self_hosted", "vllm"), ("acme", "acme")] {
        let mut proxy = span(
            1,
            0,
            "chat m",
            json!({"gen_ai.operation.name": "chat", "gen_ai.provider.name": given}),
        );
        proxy["kind"] = 2.into();
        let choices = [2, 3].map(|id| {
            let usage = json!({"gen_ai.request.id": "chatcmpl-1", "gen_ai.usage.prompt_tokens": 41, "gen_ai.usage.completion_tokens": 4});
            let mut choice = span(id, 1, "llm_request", usage);
            choice["startTimeUnixNano"] = "1002".into();
            choice
        });
        let spans = collected(
            &Rig::new(&[]),
            &[body("vllm", &choices), body("proxy", &[proxy])],
        )
        .await;
        let again = Vec::from_iter(spans.iter().rev().map(|span| span.raw.clone()));
        for spans in [
            spans,
            collected(&Rig::new(&[]), &[body("again", &again)]).await,
        ] {
            let total = |key| {
                spans
                    .iter()
                    .filter_map(|span| span[key].as_u64())
                    .sum::<u64>()
            };
            assert_eq!(
                [
                    total("gen_ai.usage.input_tokens"),
                    total("gen_ai.usage.output_tokens")
                ],
                [41, 8]
            );
            assert!(
                spans
                    .iter()
                    .all(|span| span["gen_ai.provider.name"] == agreed),
                "{spans:#?}"
            );
        }
    }
}

const PRICES: (&str, &str) = (
    "plugins.cost.config.prices",
    "{ heron = { input = 10, cached_input = 1, output = 50 }, kite = { input = 1, output = 5 } }",
);

fn usage(operation: &str, model: &str, input: i64, output: i64) -> Value {
    json!({
        "gen_ai.operation.name": operation, "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": input, "gen_ai.usage.output_tokens": output,
    })
}

/// The requests, input tokens and cost in the log. Each list of spans is passed on as a trace of its own.
async fn billed(parts: &[&[Value]]) -> Value {
    let rig = rig(&[PRICES, ("queue.workers", "3")]);
    for spans in parts {
        collected(&rig, &[body("app", spans)]).await;
    }
    let lines = super::parse(&rig.file("usage"));
    let sum = |key| {
        lines
            .iter()
            .filter_map(|line| line[key].as_f64())
            .sum::<f64>()
    };
    let requests = lines.iter().filter(|line| line["repeat"].is_null()).count();
    json!([
        requests,
        sum("input_tokens") as u64,
        (sum("cost") * 1e9).round() / 1e9
    ])
}

#[tokio::test(flavor = "multi_thread")]
async fn sglangs_two_choices_are_one_request_with_one_prompt() {
    let rig = rig(&[("queue.workers", "4"), ("metrics.enabled", "true")]);
    let mut converter = spanloom::convert::Converter::new(&rig.host);
    converter
        .read(
            std::fs::File::open(crate::support::repository("tests/fixtures/sglang/llm.pb"))
                .unwrap(),
        )
        .unwrap();
    converter.finish().unwrap();
    let mut lines = lines(&rig, 20);

    // Each span has the tokens of its own choice, so they are not divided by the number of choices.
    let per_token = |line: &Value| {
        let decoding = line["duration"].as_f64()? - line["time_to_first_token"].as_f64()?;
        let tokens = line["output_tokens"]
            .as_f64()
            .filter(|&tokens| tokens >= 2.0)?;
        (line["repeat"].is_null() && line["error"].is_null()).then(|| decoding / (tokens - 1.0))
    };
    let expected: f64 = lines.iter().filter_map(per_token).sum();
    let page = rig.host.prometheus_metrics();
    let measured: f64 = (page.lines())
        .filter(|line| line.starts_with("gen_ai_server_time_per_output_token_seconds_sum"))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum();
    assert!(
        expected > 0.0 && (measured - expected).abs() < 1e-6,
        "{measured} is not {expected}"
    );

    lines.retain(|line| line["trace_id"] == format!("{:032}", 3));
    let sum = |key| {
        lines
            .iter()
            .filter_map(|line| line[key].as_u64())
            .sum::<u64>()
    };
    let requests = lines.iter().filter(|line| line["repeat"].is_null()).count();
    assert_eq!(
        (requests, sum("input_tokens"), sum("output_tokens")),
        (1, 39, 8)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agents_calls_count_and_its_sum_does_not_in_whatever_parts_they_come() {
    let all = [
        span(1, 0, "agent", usage("invoke_agent", "heron", 51_000, 1100)),
        span(2, 1, "chat", usage("chat", "heron", 1000, 100)),
        span(3, 1, "chat", usage("chat", "kite", 50_000, 1000)),
    ];
    let expected = json!([2, 51_000, 0.07]);
    assert_eq!(billed(&[&all]).await, expected);
    assert_eq!(
        billed(&[&all, &all, &all[1..]]).await,
        expected,
        "exported again"
    );
    assert_eq!(
        billed(&[&all[1..2], &all[2..], &all[..1]]).await,
        expected,
        "in parts"
    );
    assert_eq!(
        billed(&[&all[..1]]).await,
        json!([1, 51_000, 0.565]),
        "alone"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prefill_and_a_decode_server_have_one_prompt() {
    let vllm = |id, max_tokens, output| {
        let attributes = json!({
            "gen_ai.request.id": "chatcmpl-1", "gen_ai.request.model": "kite", "gen_ai.request.max_tokens": max_tokens,
            "gen_ai.usage.prompt_tokens": 4000, "gen_ai.usage.completion_tokens": output,
        });
        span(id, 1, "llm_request", attributes)
    };
    let spans = [
        span(1, 0, "router", json!({})),
        vllm(2, 1, 1),
        vllm(3, 256, 200),
    ];
    assert_eq!(billed(&[&spans]).await, json!([1, 4000, 0.005]));
}

#[tokio::test(flavor = "multi_thread")]
async fn other_tracers_names_give_the_same_line() {
    let whole = json!({"input_tokens": 100_000, "cache_read_tokens": 90_000, "cost": 0.195});
    let chat = |counts: Value| {
        let counts = counts
            .as_object()
            .unwrap()
            .iter()
            .map(|(key, count)| (format!("gen_ai.usage.{key}"), count.clone()));
        let about = [
            ("gen_ai.operation.name", "chat"),
            ("gen_ai.request.model", "heron"),
        ];
        Value::from_iter(counts.chain(about.map(|(key, value)| (key.into(), value.into()))))
    };
    let open_inference = json!({
        "openinference.span.kind": "LLM", "llm.model_name": "heron", "llm.token_count.prompt": 100_000,
        "llm.token_count.prompt_details.cache_read": 90_000, "llm.token_count.completion": 100,
    });
    for (attributes, expected) in [
        (open_inference, whole.clone()),
        (
            chat(
                json!({"prompt_tokens": 100_000, "cache_read_tokens": 90_000, "completion_tokens": 100}),
            ),
            whole.clone(),
        ),
        (
            chat(
                json!({"input_tokens": 10_000, "cache_read_input_tokens": 90_000, "output_tokens": 100}),
            ),
            whole,
        ),
        (
            chat(json!({"input_tokens": 30, "cache_write.input_tokens": 25})),
            json!({"cache_write_tokens": 25}),
        ),
        (
            chat(json!({"input_tokens": 1000, "output_tokens": -9000})),
            json!({"output_tokens": null, "cost": null, "estimated_cost": 0.01}),
        ),
    ] {
        let rig = rig(&[PRICES]);
        collected(&rig, &[body("app", &[span(1, 0, "call", attributes)])]).await;
        assert_has(&lines(&rig, 1)[0], expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn our_span_under_a_clients_own_gives_a_back_end_nothing_to_add() {
    let client = json!({"openinference.span.kind": "LLM", "llm.model_name": "kite", "llm.token_count.prompt": 1000, "llm.token_count.completion": 100});
    let mut proxy = usage("chat", "kite", 1000, 100);
    proxy["tenant.id"] = "search".into();
    let mut ours = body("proxy", &[span(2, 1, "chat kite", proxy)]);
    ours["resourceSpans"][0]["scopeSpans"][0]["scope"]["name"] = "spanloom".into();
    let rig = rig(&[PRICES]);
    let spans = collected(
        &rig,
        &[ours, body("app", &[span(1, 0, "ChatCompletion", client)])],
    )
    .await;
    assert_eq!(spans[1].under("gen_ai.usage."), json!({}));
    assert_has(
        &lines(&rig, 1)[0],
        json!({"tenant.id": "search", "input_tokens": 1000, "cost": 0.0015}),
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clients_zeros_or_half_of_its_counts_give_way_to_the_span_beneath() {
    let mut half = usage("chat", "kite", 1000, 0);
    half.as_object_mut()
        .unwrap()
        .remove("gen_ai.usage.output_tokens");
    for outer in [usage("chat", "kite", 0, 0), half] {
        let spans = [
            span(1, 0, "client", outer),
            span(2, 1, "proxy", usage("chat", "kite", 1000, 100)),
        ];
        assert_eq!(billed(&[&spans]).await, json!([1, 1000, 0.0015]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_attempt_without_a_price_and_a_cost_in_dollars_are_not_passed_off() {
    let rig = rig(&[PRICES]);
    let attempt = |id, model| span(id, 1, "attempt", usage("chat", model, 1000, 100));
    let mut in_dollars = usage("chat", "wren", 1, 1);
    in_dollars["gen_ai.usage.cost"] = 0.5.into();
    let gateway = span(1, 0, "gateway", json!({"gen_ai.operation.name": "chat"}));
    let spans = [
        gateway,
        attempt(2, "kite"),
        attempt(3, "wren"),
        attempt(4, "kite"),
        span(5, 0, "other", in_dollars),
    ];
    collected(&rig, &[body("app", &spans)]).await;
    let lines = lines(&rig, 2);
    assert_has(
        &lines[0],
        json!({"input_tokens": 3000, "cost": null, "estimated_cost": 0.003}),
    );
    assert_has(&lines[1], json!({"input_tokens": 1, "cost": null}));
}
