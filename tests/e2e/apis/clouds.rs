//! The APIs of Bedrock, Cohere and Google, any other with a `usage`, and the facts that prices need.

use serde_json::{Value, json};

use super::{Exchange, rig, text};
use crate::support::{CHAT, Rig, TRACE_ID, answer, post, traceparent};

fn counts(input: u64, output: impl Into<Value>) -> Value {
    json!({"usage.input_tokens": input, "usage.output_tokens": output.into()})
}

#[test]
fn each_gives_its_tokens() {
    let rig = rig();
    let messages = json!([{"role": "user", "content": "a river"}]);
    for (path, request, response, name, expected) in [
        (
            "/model/llama/invoke",
            json!({"prompt": "a river", "max_gen_len": 9}),
            json!({"generation": "Elbe", "prompt_token_count": 5, "generation_token_count": 2, "stop_reason": "stop"}),
            "text_completion llama",
            json!({"usage.input_tokens": 5, "usage.output_tokens": 2, "output": [text("Elbe")]}),
        ),
        (
            "/model/titan/invoke",
            json!({"inputText": "a river"}),
            json!({"embedding": [0.5, 1, 2], "inputTextTokenCount": 3}),
            "embeddings titan",
            json!({"usage.input_tokens": 3, "embeddings.dimension.count": 3}),
        ),
        (
            "/v2/chat",
            json!({"model": "m", "messages": messages}),
            json!({"id": "1", "finish_reason": "COMPLETE", "message": {"role": "assistant", "content": [{"type": "text", "text": "Elbe"}]},
                   "usage": {"billed_units": {"input_tokens": 5, "output_tokens": 2}, "tokens": {"input_tokens": 5, "output_tokens": 2}}}),
            "chat m",
            json!({"usage.input_tokens": 5, "usage.output_tokens": 2, "output": [text("Elbe")]}),
        ),
        (
            "/v2/embed",
            json!({"model": "m", "texts": ["a river"], "input_type": "search_query"}),
            json!({"id": "1", "embeddings": {"float": [[1, 2]]}, "meta": {"billed_units": {"input_tokens": 3}}}),
            "embeddings m",
            json!({"usage.input_tokens": 3, "embeddings.dimension.count": 2}),
        ),
        (
            "/v1beta/models/m:embedContent",
            json!({"content": {"parts": [{"text": "a river"}]}}),
            json!({"embedding": {"values": [1, 2]}, "usageMetadata": {"promptTokenCount": 3}}),
            "embeddings m",
            json!({"usage.input_tokens": 3, "embeddings.dimension.count": 2}),
        ),
        (
            "/v1/projects/p/locations/l/publishers/google/models/m:predict",
            json!({"instances": [{"content": "a"}, {"content": "b"}]}),
            json!({"predictions": vec![json!({"embeddings": {"values": [1, 2], "statistics": {"token_count": 3}}}); 2]}),
            "embeddings m",
            counts(6, Value::Null),
        ),
        (
            "/v1beta/interactions",
            json!({"model": "m", "input": "a river"}),
            json!({"id": "1", "object": "interaction", "status": "completed", "outputs": [{"type": "text", "text": "Elbe"}],
                   "usage": {"total_input_tokens": 5, "total_output_tokens": 2, "total_thought_tokens": 4, "total_tokens": 11}}),
            "generate_content m",
            counts(5, 6),
        ),
        (
            "/api/embeddings",
            json!({"model": "m", "prompt": "a river"}),
            json!({"embedding": [1, 2, 3]}),
            "embeddings m",
            json!({"embeddings.dimension.count": 3}),
        ),
        (
            "/v1/chat",
            json!({"model": "m", "messages": messages}),
            json!({"id": "1", "choices": [{"index": 0, "finish_reason": "stop", "message": {"content": "Elbe"}}], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}),
            "chat m",
            counts(5, 2),
        ),
        (
            "/anything",
            json!({"model": "m"}),
            json!({"usage": {"input_tokens": 5, "cache_read_input_tokens": 4, "output_tokens": 2}}),
            "text_completion m",
            counts(9, 2),
        ),
        (
            "/quota",
            json!({}),
            json!({"usage": {"disk": 5}}),
            "POST",
            json!({"operation.name": null}),
        ),
    ] {
        Exchange::whole(path, &request, &response).gives(&rig, name, expected);
    }
}

#[test]
fn what_a_price_depends_on_is_a_fact() {
    let rig = Rig::new(&[
        ("outputs.otlp-json.facts", "true"),
        ("record.content", "true"),
    ]);
    let request = json!({"model": "m", "messages": []});
    let facts = |facts: Value| -> Value {
        let members = facts.as_object().unwrap().iter();
        members
            .map(|(key, value)| (format!("spanloom.fact.llm.{key}"), value.clone()))
            .collect()
    };
    let usage = json!({
        "input_tokens": 5, "output_tokens": 2, "cache_creation_input_tokens": 30, "service_tier": "priority",
        "cache_creation": {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 20}, "server_tool_use": {"web_search_requests": 1},
    });
    let content = json!([{"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}, {"type": "text", "text": "Elbe"}]);
    let mut expected = facts(
        json!({"usage.cache_write_5m_tokens": 10, "usage.cache_write_1h_tokens": 20, "usage.web_searches": 1, "response.service_tier": "priority"}),
    );
    expected["output"] = json!([text("Elbe")]);
    Exchange::whole(
        "/v1/messages",
        &request,
        &json!({"type": "message", "content": content, "stop_reason": "end_turn", "usage": usage}),
    )
    .gives(&rig, "chat m", expected);

    let usage = json!({"prompt_tokens": 9, "completion_tokens": 8, "cost": 0.25, "prompt_tokens_details": {"audio_tokens": 4}, "completion_tokens_details": {"audio_tokens": 6}});
    let expected = json!({"usage.audio_input_tokens": 4, "usage.audio_output_tokens": 6, "usage.reported_cost": 0.25});
    Exchange::whole(CHAT, &request, &json!({"choices": [], "usage": usage})).gives(
        &rig,
        "chat m",
        facts(expected),
    );

    let image =
        json!({"data": [{"b64_json": "AAAA"}], "usage": {"input_tokens": 9, "output_tokens": 272}});
    let span = rig.exchange(
        post("/v1/images/generations", request.to_string()),
        answer(200, super::JSON, image.to_string()),
    );
    assert_eq!(
        [
            &span["gen_ai.usage.input_tokens"],
            &span["spanloom.fact.llm.usage.image_output_tokens"]
        ],
        [9, 272]
    );
}

#[test]
fn a_streamed_fallback_changes_the_model_and_each_models_usage_is_kept() {
    let rig = Rig::new(&[("outputs.otlp-json.facts", "true")]);
    let iterations = json!([
        {"type": "message", "model": "big", "input_tokens": 5, "output_tokens": 1},
        {"type": "fallback_message", "model": "small", "input_tokens": 6, "output_tokens": 2},
    ]);
    let events = [
        json!({"type": "message_start", "message": {"type": "message", "model": "big", "usage": {"input_tokens": 5}}}),
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "fallback", "from": {"model": "big"}, "to": {"model": "small"}}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"input_tokens": 6, "output_tokens": 2, "iterations": iterations}}),
        json!({"type": "message_stop"}),
    ];
    Exchange::streamed("/v1/messages", &json!({"model": "big"}), &events).in_any_form(&rig, |spans| {
        assert_eq!(spans[0]["gen_ai.response.model"], "small");
        let expected = json!([{"model": "big", "input_tokens": 5, "output_tokens": 1}, {"model": "small", "input_tokens": 6, "output_tokens": 2}]);
        assert_eq!(spans[0].json("spanloom.fact.llm.usage.by_model"), expected);
    });
}

#[test]
fn a_trace_context_that_aws_has_signed_is_not_changed() {
    let rig = rig();
    for (signed, is_kept) in [
        ("host;traceparent;x-amz-date", true),
        ("host;x-amz-date", false),
    ] {
        let authorization =
            format!("AWS4-HMAC-SHA256 Credential=a/b, SignedHeaders={signed}, Signature=0f");
        let request = http::Request::post("/model/m/converse")
            .header("traceparent", traceparent("01"))
            .header("authorization", authorization);
        let exchange = spanloom::http::TraceLayer::new(&rig.host)
            .exchange(request.body(()).unwrap().into_parts().0);
        assert_eq!(
            exchange.headers()["traceparent"] == traceparent("01"),
            is_kept
        );
        drop(exchange);
        assert_eq!(rig.span().raw["traceId"], TRACE_ID);
    }
}
