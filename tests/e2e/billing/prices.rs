//! Whose price a call gets.

use serde_json::{Value, json};

use super::{assert_has, lines, rig};
use crate::support::{CHAT, Rig, answer, builder, post};

const CATALOGUE: &str = "genai-prices 0.2.1";
const SONNET: &str = "claude-sonnet-4-5-20250929";
const PRICES: &str = "plugins.cost.config.prices";
const ANTHROPIC: (&str, &str) = ("plugins.genai.config.provider", "anthropic");

fn send(rig: &Rig, path: &str, response: &Value, header: Option<&'static str>) {
    let request = json!({"model": response["model"], "messages": [], "max_tokens": 9});
    let mut response = answer(200, "application/json", response.to_string());
    if let Some(name) = header {
        response.headers_mut().insert(name, "1".parse().unwrap());
    }
    rig.pass(post(path, request.to_string()), response);
}

fn message(model: &str, usage: Value) -> Value {
    json!({"type": "message", "role": "assistant", "model": model, "content": [], "usage": usage})
}

fn cache_write(model: &str) -> Value {
    message(
        model,
        json!({"input_tokens": 0, "cache_creation_input_tokens": 100_000, "output_tokens": 0}),
    )
}

fn completion(model: &str) -> Value {
    json!({"model": model, "choices": [], "usage": {"prompt_tokens": 100_000, "completion_tokens": 1000}})
}

fn line_of(settings: &[(&str, &str)], path: &str, response: &Value) -> Value {
    let rig = rig(settings);
    send(&rig, path, response, None);
    lines(&rig, 1).remove(0)
}

#[test]
fn the_catalogue_is_loaded_for_the_first_cloud_call_and_prices_that_one_too() {
    let rig = rig(&[]);
    let is_loaded = || {
        rig.host
            .stats()
            .plugins
            .iter()
            .any(|plugin| ["cost", "list-prices"].contains(&&*plugin.name))
    };
    send(&rig, "/v1/messages", &cache_write(SONNET), None);
    let mut like_groq = completion("llama-3.3-70b-versatile");
    like_groq["x_groq"] = json!({});
    send(&rig, CHAT, &like_groq, None);
    for line in lines(&rig, 2) {
        assert_has(&line, json!({"cost": null, "estimated_cost": null}));
    }
    assert!(!is_loaded());

    for _ in 0..20 {
        send(
            &rig,
            "/v1/messages",
            &cache_write(SONNET),
            Some("anthropic-organization-id"),
        );
    }
    for line in &lines(&rig, 22)[2..] {
        assert_has(
            line,
            json!({"cost": 0.375, "price_source": CATALOGUE, "currency": "USD", "cache_write_tokens": 100_000}),
        );
    }
    assert!(is_loaded());
    rig.host.reload().unwrap();
    assert!(is_loaded());
}

#[test]
fn a_list_price_has_long_prompts_lifetimes_searches_and_tiers() {
    let usage = json!({
        "input_tokens": 1000, "cache_creation_input_tokens": 100_000, "output_tokens": 100,
        "cache_creation": {"ephemeral_1h_input_tokens": 100_000}, "server_tool_use": {"web_search_requests": 2},
    });
    let line = line_of(&[ANTHROPIC], "/v1/messages", &message(SONNET, usage));
    assert_has(
        &line,
        json!({"cost": 0.6245, "cache_write_1h_tokens": 100_000, "web_searches": 2}),
    );
    let long = message(
        SONNET,
        json!({"input_tokens": 300_000, "output_tokens": 1000}),
    );
    assert_has(
        &line_of(&[ANTHROPIC], "/v1/messages", &long),
        json!({"cost": 1.8225}),
    );

    let openai = [("plugins.genai.config.provider", "openai")];
    let mut response = completion("gpt-5");
    for (tier, expected) in [
        ("default", json!({"cost": 0.135})),
        ("flex", json!({"cost": 0.0675, "service_tier": "flex"})),
        ("unheard_of", json!({"cost": null, "estimated_cost": 0.135})),
    ] {
        response["service_tier"] = tier.into();
        assert_has(&line_of(&openai, CHAT, &response), expected);
    }
}

#[test]
fn a_missing_rate_takes_the_catalogues_proportion_or_leaves_an_estimate() {
    let prices =
        r#"{ claude-sonnet-4-5 = { input = 6, output = 30 }, heron = { input = 6, output = 30 } }"#;
    let line = line_of(&[(PRICES, prices)], "/v1/messages", &cache_write(SONNET));
    assert_has(
        &line,
        json!({"cost": 0.75, "price_source": format!("settings, {CATALOGUE}"), "currency": null}),
    );
    let line = line_of(&[(PRICES, prices)], "/v1/messages", &cache_write("heron"));
    assert_has(&line, json!({"cost": null, "estimated_cost": 0.6}));
}

#[test]
fn dollars_join_a_price_list_only_if_that_is_in_dollars() {
    let own = (PRICES, "{ heron = { input = 1, output = 2 } }");
    let mut reported = completion("kite");
    reported["usage"]["cost"] = 0.5.into();
    for (currency, is_priced) in [(None, false), (Some("EUR"), false), (Some("usd"), true)] {
        let mut settings = vec![own, ANTHROPIC, ("metrics.enabled", "true")];
        settings.extend(currency.map(|currency| ("plugins.cost.config.currency", currency)));
        let rig = rig(&settings);
        send(&rig, "/v1/messages", &cache_write(SONNET), None);
        send(&rig, CHAT, &reported, None);
        let costs = Vec::from_iter(lines(&rig, 2).iter().map(|line| line["cost"].as_f64()));
        assert_eq!(
            costs,
            [0.375, 0.5].map(|cost| is_priced.then_some(cost)),
            "{currency:?}"
        );
        let unpriced = rig
            .host
            .prometheus_metrics()
            .matches("gen_ai_usage_unpriced_requests_total{")
            .count();
        assert_eq!(unpriced, if is_priced { 0 } else { 2 });
    }
}

#[test]
fn a_newer_catalogue_is_read_from_its_file_and_again_at_a_reload() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("data.json");
    let write = |input: f64| {
        let model =
            json!({"id": "heron", "match": {"equals": "heron"}, "prices": {"input_mtok": input}});
        let provider =
            json!({"id": "anthropic", "name": "A", "api_pattern": "x", "models": [model]});
        std::fs::write(&file, format!("\u{feff}{}", json!([provider]))).unwrap();
    };
    let setting = ("plugins.list-prices.data_file", file.to_str().unwrap());
    let refusal = || builder(&[setting]).build().unwrap_err().to_string();
    assert!(refusal().contains("correct `plugins.list-prices.data_file`"));
    std::fs::write(&file, "<html>").unwrap();
    assert!(refusal().contains("is not the data of genai-prices"));

    write(2.0);
    let rig = rig(&[ANTHROPIC, setting]);
    send(&rig, CHAT, &completion("heron"), None);
    assert_has(&lines(&rig, 1)[0], json!({"cost": 0.2}));
    write(3.0);
    rig.host.reload().unwrap();
    send(&rig, CHAT, &completion("heron"), None);
    let lines = lines(&rig, 2);
    assert_has(&lines[1], json!({"cost": 0.3}));
    assert_ne!(lines[0]["price_source"], lines[1]["price_source"]);
}

#[test]
fn an_outputs_own_prices_get_the_catalogue_too() {
    let settings = [ANTHROPIC, ("outputs.usage.plugins", "['cost']")];
    assert_has(
        &line_of(&settings, "/v1/messages", &cache_write(SONNET)),
        json!({"cost": 0.375}),
    );
    let refusal = builder(&[("plugins.list-prices.enabled", "false")])
        .build()
        .unwrap_err();
    assert!(
        refusal.to_string().contains("or turn both off"),
        "{refusal}"
    );
}

#[test]
fn a_cost_that_lacks_a_rate_or_a_fee_is_only_an_estimate() {
    let openai = [("plugins.genai.config.provider", "openai")];
    let mut audio = completion("gpt-4o");
    audio["usage"]["prompt_tokens_details"] = json!({"audio_tokens": 900});
    let with_image = json!({
        "object": "response", "model": "gpt-5", "status": "completed", "output": [{"type": "image_generation_call"}],
        "usage": {"input_tokens": 10, "output_tokens": 1},
    });
    let fast = message(
        SONNET,
        json!({"input_tokens": 10, "output_tokens": 1, "service_tier": "standard", "speed": "fast"}),
    );
    for line in [
        line_of(&openai, CHAT, &audio),
        line_of(&openai, CHAT, &completion("gpt-4o-search-preview")),
        line_of(&openai, "/v1/responses", &with_image),
        line_of(&[ANTHROPIC], "/v1/messages", &fast),
    ] {
        assert!(
            line["cost"].is_null() && line["estimated_cost"].is_f64(),
            "{line}"
        );
    }
}

#[test]
fn passes_profiles_and_a_users_own_key_get_their_own_price() {
    let passes = json!([
        {"type": "compaction", "input_tokens": 180_000, "output_tokens": 0},
        {"type": "message", "input_tokens": 60_000, "output_tokens": 0},
    ]);
    let compacted = message(
        SONNET,
        json!({"input_tokens": 60_000, "output_tokens": 0, "iterations": passes}),
    );
    assert_has(
        &line_of(&[ANTHROPIC], "/v1/messages", &compacted),
        json!({"cost": 0.72}),
    );

    let rig = rig(&[("plugins.genai.config.provider", "aws.bedrock")]);
    let response = message(SONNET, json!({"input_tokens": 100_000, "output_tokens": 0}));
    let path = format!("/model/global.anthropic.{SONNET}-v1:0/invoke");
    rig.pass(
        post(&path, r#"{"messages":[]}"#),
        answer(200, "application/json", response.to_string()),
    );
    assert_has(&lines(&rig, 1)[0], json!({"cost": 0.3}));

    let mut own_key = completion("kite");
    own_key["usage"] = json!({"prompt_tokens": 1, "cost": 0.01, "is_byok": true, "cost_details": {"upstream_inference_cost": 0.125}});
    assert_has(
        &line_of(&[], CHAT, &own_key),
        json!({"cost": 0.135, "price_source": "provider"}),
    );
}
