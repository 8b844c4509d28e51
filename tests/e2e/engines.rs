//! The ways in which vLLM, SGLang and TensorRT-LLM differ on the wire. These bodies are written
//! from the engines' source, not recorded.

use serde_json::{Value, json};

use crate::support::spans::Span;
use crate::support::{CHAT, Rig, answer, events, post};

fn stream(rig: &Rig, path: &str, request: Value, stream: &[Value]) -> Span {
    // One byte at a time, which also splits characters.
    let mut answer = answer(200, "text/event-stream; charset=utf-8", "");
    *answer.body_mut() = events(stream).bytes().map(|byte| vec![byte]).collect();
    rig.exchange(post(path, request.to_string()), answer)
}

fn whole(rig: &Rig, path: &str, request: Value, body: Value) -> Span {
    rig.exchange(
        post(path, request.to_string()),
        answer(200, "application/json", body.to_string()),
    )
}

fn delta(index: u8, delta: Value, finish_reason: Value) -> Value {
    json!({"id": "c", "choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]})
}

#[test]
fn every_request_setting_is_read_under_any_prefix() {
    let request = json!({
        "model": "m", "max_completion_tokens": 9, "temperature": 1, "top_p": 0.5, "top_k": 40,
        "frequency_penalty": -0.5, "presence_penalty": 0.25, "seed": -7, "n": 2, "stream": false,
        "stop": "END", "response_format": {"type": "json_schema"}, "request_id": "r",
    });
    let rig = Rig::new(&[
        ("record.content", "true"),
        ("plugins.genai.config.provider", "vllm"),
    ]);
    let span = whole(&rig, "/team/a/v1/chat/completions/?v=1", request, json!({}));
    let expected = json!({
        "model": "m", "max_tokens": 9, "temperature": 1.0, "top_p": 0.5, "top_k": 40.0, "seed": -7,
        "frequency_penalty": -0.5, "presence_penalty": 0.25, "choice.count": 2, "id": "r",
        "stop_sequences": ["END"],
    });
    assert_eq!(span.under("gen_ai.request."), expected);
    assert_eq!(
        (&span["gen_ai.output.type"], &span["gen_ai.provider.name"]),
        (&json!("json"), &json!("vllm"))
    );

    let odd = json!({"model": "m", "n": 1, "top_k": -1, "max_tokens": -1, "temperature": "hot", "seed": null});
    assert_eq!(
        whole(&rig, CHAT, odd, json!({})).under("gen_ai.request."),
        json!({"model": "m"})
    );
}

#[test]
fn running_usage_is_not_summed_and_noise_is_not_read() {
    let usage = |output| json!({"prompt_tokens": 5, "completion_tokens": output});
    let with_usage =
        |text, output| json!({"choices": [{"delta": {"content": text}}], "usage": usage(output)});
    let span = stream(
        &Rig::new(&[("record.content", "true")]),
        CHAT,
        json!({}),
        &[
            json!(": keep-alive"),
            json!({"choices": []}),
            with_usage("通", 1),
            json!("event: progress\ndata: {\"usage\":{\"prompt_tokens\":999}}"),
            with_usage("义 🙂", 4),
            delta(0, json!({}), json!("repetition")),
            json!({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 6, "reasoning_tokens": 2}}),
            json!("data: [DONE]"),
            json!(": bye"),
            json!("event: billing\ndata: 3 cents"),
        ],
    );
    assert_eq!(
        span.under("gen_ai.usage."),
        json!({"input_tokens": 5, "output_tokens": 6, "reasoning.output_tokens": 2})
    );
    assert_eq!(
        span.json("gen_ai.output.messages")[0]["parts"][0]["content"],
        "通义 🙂"
    );
    assert_eq!((span.error(), span.under("spanloom.")), (None, json!({})));
}

#[test]
fn only_output_is_a_first_chunk_and_events_are_not_tokens() {
    let rig = Rig::new(&[]);
    let run = |last: Value| {
        let role = delta(0, json!({"role": "assistant", "content": ""}), Value::Null);
        stream(
            &rig,
            CHAT,
            json!({}),
            &[
                json!(": ping"),
                role,
                json!({"choices": [], "usage": null}),
                delta(0, last, json!("stop")),
            ],
        )
    };
    assert_eq!(
        run(json!({}))["gen_ai.response.time_to_first_chunk"],
        Value::Null
    );
    for output in [
        json!({"content": "a"}),
        json!({"reasoning": "a"}),
        json!({"reasoning_content": "a"}),
        json!({"tool_calls": [{"function": {"name": "f"}}]}),
    ] {
        let span = run(output);
        assert!(
            span["gen_ai.response.time_to_first_chunk"].is_f64(),
            "{span:#?}"
        );
        assert_eq!(
            (span.error(), span.under("gen_ai.usage.")),
            (None, json!({}))
        );
    }
    assert_eq!(rig.host.stats().llm_without_usage, 5);
}

#[test]
fn finish_reasons_are_in_choice_order_and_an_engine_that_gave_up_failed() {
    let rig = Rig::new(&[]);
    let ends = |index, reason| delta(index, json!({}), json!(reason));
    let span = stream(
        &rig,
        CHAT,
        json!({"n": 2}),
        &[ends(0, "not_finished"), ends(1, "length"), ends(0, "stop")],
    );
    assert_eq!(
        (&span["gen_ai.response.finish_reasons"], span.error()),
        (&json!(["stop", "length"]), None)
    );
    assert_eq!(
        stream(&rig, CHAT, json!({"n": 2}), &[ends(0, "stop")]).error(),
        Some("incomplete_response")
    );
    for reason in [
        "abort",
        "error",
        "server_interrupted",
        "timeout",
        "cancelled",
    ] {
        let span = stream(
            &rig,
            CHAT,
            json!({}),
            &[ends(0, reason), json!("data: [DONE]")],
        );
        assert_eq!(
            (&span["gen_ai.response.finish_reasons"], span.error()),
            (&json!([reason]), Some(reason))
        );
    }
}

#[test]
fn the_engines_own_timings_become_latencies() {
    let rig = Rig::new(&[]);
    let latencies = |span: Span| {
        let mut latencies = span.under("gen_ai.latency.");
        assert!(latencies.as_object_mut().unwrap().remove("e2e").is_some());
        latencies
    };
    // These times are longer than the exchange took, so nothing is left for the wait.
    let metrics =
        json!({"queue_time_ms": 250, "time_to_first_token_ms": 500, "generation_time_ms": null});
    assert_eq!(
        latencies(whole(&rig, CHAT, json!({}), json!({"metrics": metrics}))),
        json!({"time_in_queue": 0.25, "time_to_first_token": 0.75, "time_in_model_prefill": 0.5, "time_in_wait": 0.0})
    );
    let mut timed = answer(200, "application/json", "{}");
    let header = "server_queue;dur=-1, server_ttft;dur=125, server_kv_transfer;dur=62.5";
    timed
        .headers_mut()
        .insert("server-timing", header.parse().unwrap());
    assert_eq!(
        latencies(rig.exchange(post(CHAT, "{}"), timed)),
        json!({"time_to_first_token": 0.125, "kv_cache_transfer_time": 0.0625})
    );
}

#[test]
fn errors_are_found_in_every_shape() {
    let rig = Rig::new(&[("record.content", "true")]);
    let check = |span: Span, kind| {
        assert_eq!(span.error(), Some(kind));
        assert_eq!(span.events[0].2["exception.message"], "why", "{kind}");
    };
    for (body, kind) in [
        (
            json!({"error": {"message": "why", "type": "t", "code": "context_length_exceeded"}}),
            "context_length_exceeded",
        ),
        (
            json!({"object": "error", "message": "why", "type": "BadRequestError", "code": 400}),
            "BadRequestError",
        ),
        (
            json!({"type": "error", "error": {"type": "overloaded_error", "message": "why"}}),
            "overloaded_error",
        ),
        (
            json!({"error": {"message": "why", "type": "has spaces, so it may be content", "code": 503}}),
            "503",
        ),
        (json!({"error": "why"}), "_OTHER"),
    ] {
        check(whole(&rig, CHAT, json!({}), body.clone()), kind);
        check(
            stream(&rig, CHAT, json!({}), &[body, json!("data: [DONE]")]),
            kind,
        );
    }
    check(
        rig.exchange(
            post(CHAT, "{}"),
            answer(422, "application/json", r#"{"detail":"why"}"#),
        ),
        "422",
    );
    let failed = json!({"type": "response.failed", "response": {"status": "failed", "error": {"code": "server_error", "message": "why"}}});
    check(
        stream(&rig, "/v1/responses", json!({}), &[failed]),
        "server_error",
    );
    check(
        stream(
            &rig,
            "/v1/messages",
            json!({}),
            &[json!("event: error\ndata: why")],
        ),
        "_OTHER",
    );
}

#[test]
fn a_conversation_with_tools_reads_the_same_in_every_api() {
    let rig = Rig::new(&[("record.content", "true")]);
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"a\":1}"}});
    let block = json!({"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}});
    let item =
        json!({"type": "function_call", "call_id": "1", "name": "f", "arguments": "{\"a\":1}"});
    let look = |text, image| json!({"role": "user", "content": [{"type": text, "text": "look"}, {"type": image, "data": "PIXELS"}]});
    let chat = json!({"tools": [{"name": "f"}], "messages": [
        look("text", "image_url"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]});
    let messages = json!({"tools": [{"name": "f"}], "system": [{"type": "text", "text": "be brief"}], "messages": [
        look("text", "image"), {"role": "assistant", "content": [block]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]},
    ]});
    let responses = json!({"tools": [{"name": "f"}], "instructions": "be brief", "input": [
        look("input_text", "input_image"), item, {"type": "function_call_output", "call_id": "1", "output": "2"},
    ]});
    let piece = |function| {
        delta(
            0,
            json!({"tool_calls": [{"index": 0, "id": "1", "function": function}]}),
            Value::Null,
        )
    };
    let block_delta =
        |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let response = json!({"status": "completed", "output": [{"type": "reasoning", "content": [{"text": "hm"}]}, item]});
    let spans = [
        whole(
            &rig,
            CHAT,
            chat.clone(),
            json!({"choices": [{"finish_reason": "tool_calls", "message": {"reasoning": "hm", "tool_calls": [call]}}]}),
        ),
        stream(
            &rig,
            CHAT,
            chat,
            &[
                delta(0, json!({"reasoning_content": "hm"}), Value::Null),
                piece(json!({"name": "f", "arguments": "{\"a\""})),
                piece(json!({"arguments": ":1}"})),
                delta(0, json!({}), json!("tool_calls")),
            ],
        ),
        whole(
            &rig,
            "/v1/messages",
            messages.clone(),
            json!({"stop_reason": "tool_use", "content": [{"type": "thinking", "thinking": "hm"}, block]}),
        ),
        stream(
            &rig,
            "/v1/messages",
            messages,
            &[
                block_delta(0, json!({"thinking": "hm"})),
                json!({"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "id": "1", "name": "f", "input": {}}}),
                block_delta(1, json!({"partial_json": "{\"a\":1}"})),
                json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}}),
            ],
        ),
        whole(&rig, "/v1/responses", responses.clone(), response.clone()),
        stream(
            &rig,
            "/v1/responses",
            responses,
            &[
                json!({"type": "response.reasoning_text.delta", "delta": "hm"}),
                json!({"type": "response.completed", "response": response}),
            ],
        ),
    ];

    let call = json!({"type": "tool_call", "id": "1", "name": "f", "arguments": {"a": 1}});
    let input = json!([
        {"role": "user", "parts": [{"type": "text", "content": "look"}, {"type": "omitted", "modality": "image"}]},
        {"role": "assistant", "parts": [call]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "1", "response": "2"}]},
    ]);
    let output = json!([{"role": "assistant", "parts": [{"type": "reasoning", "content": "hm"}, call], "finish_reason": "tool_call"}]);
    for (number, span) in spans.iter().enumerate() {
        assert_eq!(span.json("gen_ai.input.messages"), input, "{number}");
        assert_eq!(span.json("gen_ai.output.messages"), output, "{number}");
        assert_eq!(
            span.json("gen_ai.tool.definitions"),
            json!([{"type": "function", "name": "f"}]),
            "{number}"
        );
        let system = if number < 2 {
            Value::Null
        } else {
            json!([{"type": "text", "content": "be brief"}])
        };
        assert_eq!(
            (span.json("gen_ai.system_instructions"), span.error()),
            (system, None),
            "{number}"
        );
    }
}

#[test]
fn long_messages_are_cut_and_stay_json() {
    let rig = Rig::new(&[
        ("record.content", "true"),
        ("record.max_value_size", "2000"),
    ]);
    let message = json!({"role": "user", "content": "\"é".repeat(5000)});
    for count in [1, 300] {
        let span = whole(
            &rig,
            CHAT,
            json!({"messages": vec![&message; count]}),
            json!({"choices": [{"message": message}]}),
        );
        for key in ["gen_ai.input.messages", "gen_ai.output.messages"] {
            assert!(
                span.json(key)[0]["parts"][0]["content"]
                    .as_str()
                    .unwrap()
                    .starts_with("\"é\"é")
            );
            assert!(span[key].as_str().unwrap().len() < 2500);
        }
        assert_eq!(span["spanloom.truncated"], true);
    }
}

#[test]
fn sglangs_first_token_is_the_end_of_its_prefill_and_no_name_has_a_process() {
    let rig = Rig::new(&[]);
    let recording = std::fs::File::open(crate::support::repository("tests/fixtures/sglang/llm.pb"));
    let mut converter = spanloom::convert::Converter::new(&rig.host);
    converter.read(recording.unwrap()).unwrap();
    converter.finish().unwrap();
    let spans = rig.spans();
    assert!(spans.iter().all(|span| !span.name.contains(['(', '['])));
    let times = |trace: u32| {
        let root = spans
            .iter()
            .find(|span| span.raw["traceId"] == format!("{trace:032}"));
        [
            "time_to_first_token",
            "time_in_model_prefill",
            "time_in_model_decode",
        ]
        .map(|key| {
            (root.unwrap()[&format!("gen_ai.latency.{key}")]
                .as_f64()
                .unwrap()
                * 10.0)
                .round()
                / 10.0
        })
    };
    // It reported 5.5 s for the first, which was not streamed.
    assert_eq!((times(1), times(2)), ([2.5, 2.5, 3.0], [0.9, 0.9, 2.0]));
}
