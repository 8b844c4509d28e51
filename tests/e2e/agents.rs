//! Turns are joined, tools are inferred between them, and a miss of the prompt cache gets its cause.

use serde_json::{Value, json};

use crate::support::spans::Span;
use crate::support::{Rig, answer, builder, events, net, post};

const JSON: &str = "application/json";
const CHAT: &str = "/v1/chat/completions";

type Headers<'a> = &'a [(&'static str, &'a str)];

/// The turn's span, and then those of its tools.
fn turn(
    rig: &Rig,
    path: &str,
    headers: Headers<'_>,
    request: &Value,
    response: &Value,
) -> Vec<Span> {
    let mut request = post(path, request.to_string());
    for (name, value) in headers {
        request.headers_mut().insert(*name, value.parse().unwrap());
    }
    let response = match response.as_array() {
        Some(all) => answer(200, "text/event-stream", events(all)),
        None => answer(200, JSON, response.to_string()),
    };
    rig.pass(request, response);
    rig.spans()
}

/// A request to Anthropic with this many messages, of which the last has the cache's marker.
fn messages(count: usize) -> Value {
    let message = |number: usize| {
        let mut block = json!({"type": "text", "text": format!("message {number}")});
        if number + 1 == count {
            block["cache_control"] = json!({"type": "ephemeral"});
        }
        json!({"role": (["user", "assistant"][number % 2]), "content": [block]})
    };
    json!({
        "model": "claude",
        "tools": [{"name": "Read"}],
        "system": [{"type": "text", "text": "You help."}, {"type": "text", "text": "It is Monday."}],
        "messages": Vec::from_iter((0..count).map(message)),
    })
}

fn anthropic(
    rig: &Rig,
    headers: Headers<'_>,
    request: &Value,
    [read, written]: [u64; 2],
) -> Vec<Span> {
    let usage = json!({"input_tokens": 5, "output_tokens": 9, "cache_read_input_tokens": read, "cache_creation_input_tokens": written});
    let calls = ["Read", "Bash"].map(|name| json!({"type": "tool_use", "id": format!("toolu_0123456789{name}"), "name": name, "input": {}}));
    let response =
        json!({"type": "message", "content": calls, "stop_reason": "tool_use", "usage": usage});
    turn(rig, "/v1/messages", headers, request, &response)
}

#[test]
fn a_miss_has_the_first_part_that_changed() {
    let rig = Rig::new(&[]);
    let cases = [
        ("/model", "model_changed", json!("/model")),
        ("/tools/0/name", "tools_changed", json!("/tools")),
        ("/system/1/text", "system_changed", json!("/system/1")),
        (
            "/messages/1/content/0/text",
            "messages_changed",
            json!("/messages/1"),
        ),
        (
            "/messages/4/content/0/text",
            "expired_or_evicted",
            Value::Null,
        ),
    ];
    for (edited, reason, changed) in cases {
        let session = [("x-claude-code-session-id", reason)];
        assert_eq!(
            anthropic(&rig, &session, &messages(3), [0, 3000])[0].under("prompt_cache."),
            json!({})
        );
        let mut next = messages(5);
        *next.pointer_mut(edited).unwrap() = "other".into();
        let span = &anthropic(&rig, &session, &next, [0, 3100])[0];
        assert_eq!(span["gen_ai.conversation.id"], reason);
        assert_eq!(span["prompt_cache.miss_reason"], reason);
        assert_eq!(span["prompt_cache.changed"], changed);
        assert_eq!(span["prompt_cache.missed_tokens"], 3000);
    }
}

#[test]
fn nothing_is_raised_unless_the_usage_shows_a_miss() {
    let rig = Rig::new(&[]);
    let session = ("x-claude-code-session-id", "one");
    let is_quiet = |spans: Vec<Span>| spans[0].under("prompt_cache.") == json!({});
    assert!(is_quiet(anthropic(
        &rig,
        &[session],
        &messages(1),
        [0, 3000]
    )));
    assert!(
        is_quiet(anthropic(&rig, &[session], &messages(3), [3000, 100])),
        "an appended turn"
    );

    let mut other = messages(3);
    other["system"] = "You search.".into();
    let subagent = [session, ("x-claude-code-agent-id", "a1")];
    let spans = anthropic(&rig, &subagent, &other, [0, 2000]);
    assert_eq!(spans[0]["gen_ai.agent.id"], "a1");
    assert!(is_quiet(spans), "a subagent");

    let mut with_nonce = messages(5);
    with_nonce["system"][0]["text"] = "nonce".into();
    assert!(
        is_quiet(anthropic(&rig, &[session], &with_nonce, [3100, 100])),
        "a nonce that the server strips"
    );

    let response = json!({"choices": [], "usage": {"prompt_tokens": 3000, "completion_tokens": 1}});
    assert!(is_quiet(turn(&rig, CHAT, &[], &messages(3), &response)));
    let spans = turn(&rig, CHAT, &[], &with_nonce, &response);
    assert_eq!(spans[0]["conversation.turn"], 2);
    assert!(is_quiet(spans), "an engine that reports no cache");
}

#[test]
fn a_providers_own_diagnosis_is_used() {
    let response = json!({"id": "resp_1", "status": "completed", "prompt_cache_diagnostics": {"reason": "input_changed"}});
    let spans = turn(
        &Rig::new(&[]),
        "/v1/responses",
        &[],
        &json!({"model": "gpt", "input": "Hi"}),
        &response,
    );
    assert_eq!(
        spans[0].under("prompt_cache."),
        json!({"miss_reason": "messages_changed"})
    );
}

#[test]
fn clients_with_different_keys_are_never_joined() {
    let rig = Rig::new(&[]);
    let send =
        |key, count| anthropic(&rig, &[("x-api-key", key)], &messages(count), [0, 0]).remove(0);
    let (first, stranger, second) = (send("a", 1), send("b", 3), send("a", 3));
    assert_ne!(stranger["conversation.id"], first["conversation.id"]);
    assert_eq!(second["conversation.id"], first["conversation.id"]);
    assert_eq!(second["gen_ai.conversation.id"], Value::Null);
    for id in ["traceId", "spanId"] {
        assert_eq!(second.raw["links"][0][id], first.raw[id]);
    }
}

#[test]
fn one_session_id_under_two_keys_is_two_conversations() {
    let rig = Rig::new(&[]);
    let send = |key, count| {
        anthropic(
            &rig,
            &[("x-api-key", key), ("session-id", "s")],
            &messages(count),
            [0, 0],
        )
        .remove(0)
    };
    let spans = [send("a", 1), send("b", 1), send("a", 3), send("b", 3)];
    let ids = spans
        .each_ref()
        .map(|span| span["conversation.id"].as_str().unwrap());
    assert!(
        ids[0] == "s" && ids[1].starts_with("s~") && ids[..2] == ids[2..],
        "{ids:?}"
    );
    assert!(
        spans
            .iter()
            .all(|span| span["gen_ai.conversation.id"] == "s")
    );
}

#[test]
fn each_client_names_its_conversation_and_its_agent() {
    let rig = Rig::new(&[]);
    let cases: [(Headers<'_>, _, _); 5] = [
        (
            &[("session-id", "codex"), ("thread-id", "t1")],
            "codex",
            json!("t1"),
        ),
        (&[("x-session-id", "opencode")], "opencode", Value::Null),
        (
            &[
                ("x-session-id", "child"),
                ("x-parent-session-id", "opencode"),
            ],
            "opencode",
            json!("child"),
        ),
        (
            &[("x-litellm-session-id", "gateway")],
            "gateway",
            Value::Null,
        ),
        (
            &[("baggage", "a=1,gen_ai.conversation.id=in%20baggage")],
            "in baggage",
            Value::Null,
        ),
    ];
    for (headers, conversation, agent) in cases {
        let span = &anthropic(&rig, headers, &messages(1), [0, 0])[0];
        assert_eq!(
            (&span["gen_ai.conversation.id"], &span["gen_ai.agent.id"]),
            (&json!(conversation), &agent)
        );
    }
}

#[test]
fn mcp_has_its_metric_and_a_stream_that_only_listens_is_not_in_it() {
    let rig = Rig::new(&[("metrics.enabled", "true")]);
    let call =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "forecast"}});
    turn(
        &rig,
        "/mcp",
        &[],
        &call,
        &json!({"jsonrpc": "2.0", "id": 1, "result": {"isError": true}}),
    );
    let listen = json!({"jsonrpc": "2.0", "id": 2, "method": "subscriptions/listen"});
    let spans = turn(
        &rig,
        "/mcp",
        &[],
        &listen,
        &json!([{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}]),
    );
    assert_eq!(spans[0]["request.only_listens"], true);
    let samples = net::samples(&rig.host.prometheus_metrics());
    let counts = samples
        .iter()
        .filter(|(name, _)| name.starts_with("mcp_server_operation_duration_seconds_count"));
    let [(name, 1)] = Vec::from_iter(counts)[..] else {
        panic!("{samples:#?}");
    };
    assert!(
        ["tools/call", "forecast", "tool_error"]
            .iter()
            .all(|label| name.contains(label)),
        "{name}"
    );
}

#[test]
fn the_store_holds_15000_conversations_of_200_turns_and_then_evicts() {
    let rig = Rig::new(&[("plugins.agents.max_memory", "2MiB")]);
    let evicted = || net::samples(&rig.host.prometheus_metrics())[r#"spanloom_plugin_store_evicted_total{plugin="agents"}"#];
    let request = messages(399).to_string();
    let calls = ["Read", "Bash"].map(
        |name| json!({"type": "tool_use", "id": format!("toolu_0123456789{name}"), "name": name}),
    );
    let response =
        json!({"type": "message", "content": calls, "stop_reason": "tool_use"}).to_string();
    let converse = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let mut request = post("/v1/messages", request.clone());
            request
                .headers_mut()
                .insert("session-id", format!("{number:036}").parse().unwrap());
            rig.pass(request, answer(200, JSON, response.clone()));
        }
        rig.spans();
    };
    // The default is 32 times this size.
    converse(0..15_000 / 32 + 1);
    assert_eq!(evicted(), 0);
    converse(1000..1500);
    assert!(evicted() > 0);
}

#[test]
fn a_tool_fails_by_its_result_and_takes_the_clients_time() {
    let rig = Rig::new(&[]);
    let first = anthropic(&rig, &[], &messages(1), [0, 0]).remove(0);
    let result = |name, is_error| json!({"type": "tool_result", "tool_use_id": format!("toolu_0123456789{name}"), "is_error": is_error, "content": "canary"});
    let mut next = messages(3);
    next["messages"][2]["content"] = json!([result("Read", false), result("Bash", true)]);
    let spans = anthropic(
        &rig,
        &[("x-claude-code-prev-tool-durations", "Read=0.002")],
        &next,
        [0, 0],
    );
    let [second, read, bash] = &spans[..] else {
        panic!("{spans:#?}");
    };
    assert_eq!(
        [&read.name, &bash.name],
        ["execute_tool Read", "execute_tool Bash"]
    );
    assert!(read.is_child_of(second) && bash.is_child_of(second));
    assert_eq!(
        read.under("tool."),
        json!({"inferred": true, "timed_by": "client"})
    );
    assert_eq!(
        (read.end - read.start, &read["error.type"]),
        (2000, &Value::Null)
    );
    assert_eq!((bash.start, bash.end), (first.end, second.start));
    assert_eq!(bash["error.type"], "tool_error");
    assert!(!rig.file("spans.jsonl").contains("canary"));
}

#[test]
fn each_api_gives_its_tools() {
    let user = json!({"role": "user", "content": "Rain?"});
    let call = json!({"index": 0, "id": "call_1", "function": {"name": "forecast"}});
    let item =
        json!({"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "forecast"});
    let asked = json!({"parts": [{"text": "Rain?"}]});
    let cases = [
        (
            CHAT,
            json!({"messages": [user]}),
            json!([{"choices": [{"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}]),
            json!({"messages": [user, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1"}]}),
        ),
        (
            "/v1/responses",
            json!({"input": "Rain?"}),
            json!({"id": "resp_1", "status": "completed", "output": [item]}),
            json!({"previous_response_id": "resp_1", "input": [{"type": "function_call_output", "call_id": "call_1", "output": "Yes"}]}),
        ),
        (
            "/v1beta/models/gemini:generateContent",
            json!({"contents": [asked]}),
            json!({"candidates": [{"content": {"parts": [{"functionCall": {"name": "forecast"}}]}, "finishReason": "STOP"}]}),
            json!({"contents": [asked, {"parts": []}, {"parts": [{"functionResponse": {"name": "forecast", "response": {}}}]}]}),
        ),
        (
            "/model/claude/converse",
            json!({"messages": [user]}),
            json!({"output": {"message": {"content": [{"toolUse": {"toolUseId": "use_1", "name": "forecast"}}]}}, "stopReason": "tool_use"}),
            json!({"messages": [user, {"role": "assistant"}, {"content": [{"toolResult": {"toolUseId": "use_1"}}]}]}),
        ),
    ];
    let rig = Rig::new(&[]);
    for (path, first, response, second) in cases {
        assert_eq!(turn(&rig, path, &[], &first, &response).len(), 1);
        let spans = turn(&rig, path, &[], &second, &response);
        assert_eq!(
            Vec::from_iter(spans[1..].iter().map(|span| &span.name)),
            ["execute_tool forecast"],
            "{path}"
        );
    }
}

#[test]
fn missed_tokens_are_counted_for_requests_that_are_not_sampled() {
    let rig = Rig::with(|_| builder(&[("sampling.ratio", "0"), ("metrics.enabled", "true")]));
    let mut next = messages(3);
    next["system"][1]["text"] = "It is Tuesday.".into();
    for request in [messages(1), next] {
        assert!(anthropic(&rig, &[], &request, [0, 3000]).is_empty());
    }
    let samples = net::samples(&rig.host.prometheus_metrics());
    let missed = samples
        .iter()
        .filter(|(name, _)| name.starts_with("prompt_cache_missed_tokens"));
    let [(name, 3000)] = Vec::from_iter(missed)[..] else {
        panic!("{samples:#?}");
    };
    assert!(name.contains("system_changed"), "{name}");
}
