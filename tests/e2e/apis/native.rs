//! The APIs that engines and clouds have beside OpenAI's chat.

use serde_json::json;

use super::{Exchange, JSON, rig, text};
use crate::support::Rig;

#[test]
fn ollama() {
    let rig = rig();
    let last = json!({
        "model": "m", "response": "be", "done": true, "done_reason": "length", "prompt_eval_count": 5, "eval_count": 2, "prompt_eval_cached_count": 4,
        "load_duration": 250_000_000, "prompt_eval_duration": 500_000_000, "eval_duration": 125_000_000,
    });
    let lines = format!(
        "{}\n{last}\n",
        json!({"model": "m", "response": "El", "done": false})
    );
    let request = json!({"model": "m", "prompt": "A river:", "options": {"num_predict": 2, "temperature": 0.5}});
    let streamed =
        |lines: &str| Exchange::new("/api/generate", &request, "application/x-ndjson", lines);
    streamed(&lines).gives(&rig, "text_completion m", json!({
        "input": [text("A river:")], "output": [text("Elbe")], "request.max_tokens": 2, "request.temperature": 0.5, "request.stream": true,
        "usage.input_tokens": 5, "usage.output_tokens": 2, "usage.cache_read.input_tokens": 4, "response.chunks": 2, "response.finish_reasons": ["length"],
        "latency.time_in_model_load": 0.25, "latency.time_in_model_prefill": 0.5, "latency.time_in_model_decode": 0.125,
    }));
    Exchange::new("/api/generate", &request, JSON, &*lines).gives(
        &rig,
        "text_completion m",
        json!({"output": [text("Elbe")]}),
    );
    let first = lines.split_inclusive('\n').next().unwrap();
    streamed(first).gives(
        &rig,
        "text_completion m",
        json!({"error": "incomplete_response"}),
    );
    streamed(&format!("{first}{}\n", json!({"error": "out of memory"}))).gives(
        &rig,
        "text_completion m",
        json!({"error": "_OTHER"}),
    );

    let embeddings = json!({"model": "m", "embeddings": [[0.5, 0.25, 1]], "prompt_eval_count": 2});
    Exchange::whole("/api/embed", &json!({"model": "m", "input": "a"}), &embeddings)
        .gives(&rig, "embeddings m", json!({"embeddings.dimension.count": 3, "usage.input_tokens": 2, "usage.output_tokens": null}));
}

#[test]
fn sglang() {
    let rig = rig();
    let event = |text, ids: &[u8], tokens, reason: Option<&str>| {
        let reason = reason.map(|kind| json!({"type": kind}));
        let meta = json!({"id": "r", "prompt_tokens": 5, "completion_tokens": tokens, "cached_tokens": 4, "finish_reason": reason});
        json!({"text": text, "output_ids": ids, "meta_info": meta})
    };
    let request = json!({"text": "A river:", "sampling_params": {"max_new_tokens": 2}});
    let expected = json!({
        "provider.name": "sglang", "request.max_tokens": 2, "output": [text("Elbe")], "response.finish_reasons": ["length"],
        "usage.input_tokens": 5, "usage.output_tokens": 2, "usage.cache_read.input_tokens": 4,
    });
    let (first, whole) = (
        event("El", &[1], 1, None),
        event("Elbe", &[1, 2], 2, Some("length")),
    );
    for exchange in [
        Exchange::whole("/generate", &request, &whole),
        Exchange::streamed("/generate", &request, &[first.clone(), whole.clone()]),
        Exchange::streamed(
            "/generate",
            &request,
            &[first, event("be", &[2], 2, Some("length"))],
        ),
    ] {
        exchange.gives(&rig, "text_completion", expected.clone());
    }
    Exchange::whole("/generate", &json!({}), &json!(vec![&whole; 200])).gives(
        &rig,
        "text_completion",
        json!({"usage.input_tokens": 1000, "usage.output_tokens": 400}),
    );
    let two = json!([whole, whole]);
    for (request, input) in [
        (json!({"text": ["a", "b"]}), 10),
        (json!({"text": "a", "sampling_params": {"n": 2}}), 5),
    ] {
        Exchange::whole("/generate", &request, &two).gives(
            &rig,
            "text_completion",
            json!({"usage.input_tokens": input, "usage.output_tokens": 4}),
        );
    }
}

#[test]
fn text_generation_inference() {
    let rig = rig();
    let request = json!({"inputs": "A river:", "parameters": {"max_new_tokens": 2}});
    let details = json!({"finish_reason": "eos_token", "generated_tokens": 2, "input_length": 5});
    let events = [
        json!({"token": {"id": 1, "text": "Elbe", "special": false}}),
        json!({"token": {"id": 2, "text": "</s>", "special": true}, "generated_text": "Elbe", "details": details}),
    ];
    let whole = Exchange::whole("/generate", &request, &json!({"generated_text": "Elbe"}));
    for exchange in [
        whole
            .with_header("x-prompt-tokens", "5")
            .with_header("x-generated-tokens", "2"),
        Exchange::streamed("/generate_stream", &request, &events),
    ] {
        exchange.gives(
            &rig,
            "text_completion",
            json!({"output": [text("Elbe")], "usage.input_tokens": 5, "usage.output_tokens": 2}),
        );
    }
}

#[test]
fn gemini() {
    let rig = rig();
    let request = json!({"contents": [{"parts": [{"text": "A river?"}]}], "generationConfig": {"maxOutputTokens": 9}});
    let usage = json!({"promptTokenCount": 5, "candidatesTokenCount": 2, "thoughtsTokenCount": 30, "cachedContentTokenCount": 4});
    let piece = |text| json!({"candidates": [{"content": {"parts": [{"text": text}]}}]});
    let last = |text| json!({"candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": "STOP"}], "usageMetadata": usage});
    for usage in [
        json!({"promptTokenCount": 5, "candidatesTokenCount": 32, "thoughtsTokenCount": 30, "totalTokenCount": 37}),
        json!({"promptTokenCount": 5, "totalTokenCount": 37}),
    ] {
        Exchange::whole(
            "/models/m:generateContent",
            &request,
            &json!({"usageMetadata": usage}),
        )
        .gives(
            &rig,
            "generate_content m",
            json!({"usage.output_tokens": 32}),
        );
    }
    let pieces = [piece("El"), last("be")];
    for exchange in [
        Exchange::whole("/v1beta/models/m:generateContent", &request, &last("Elbe")),
        Exchange::streamed(
            "/v1beta/models/m:streamGenerateContent?alt=sse",
            &request,
            &pieces,
        ),
        Exchange::new(
            "/v1/projects/p/locations/l/publishers/google/models/m:streamGenerateContent",
            &request,
            JSON,
            format!("{:#}", json!(pieces)),
        ),
    ] {
        exchange.gives(&rig, "generate_content m", json!({
            "input": [text("A river?")], "output": [text("Elbe")], "request.max_tokens": 9, "usage.input_tokens": 5,
            "usage.output_tokens": 32, "usage.reasoning.output_tokens": 30, "usage.cache_read.input_tokens": 4,
        }));
    }
}

#[test]
fn messages_on_bedrock_and_vertex() {
    let rig = rig();
    let request = json!({"anthropic_version": "v", "max_tokens": 9, "messages": []});
    let response = json!({"type": "message", "stop_reason": "end_turn", "usage": {"input_tokens": 5, "output_tokens": 2}});
    for path in [
        "/model/a.m%3A0/invoke",
        "/v1/projects/p/locations/l/publishers/anthropic/models/a.m:0:rawPredict",
    ] {
        Exchange::whole(path, &request, &response).gives(
            &rig,
            "chat a.m:0",
            json!({"usage.input_tokens": 5}),
        );
    }
    Exchange::new(
        "/model/m/invoke-with-response-stream",
        &request,
        "application/vnd.amazon.eventstream",
        [0, 0, 1],
    )
    .gives(
        &rig,
        "chat m",
        json!({"error": "incomplete_response", "usage.input_tokens": null}),
    );
}

#[test]
fn rerank() {
    let rig = rig();
    let request = json!({"model": "m", "query": "river", "documents": ["a", "b"]});
    let scored = |index| json!({"index": index, "score": 0.5, "meta_info": {"prompt_tokens": 3}});
    for (path, response) in [
        (
            "/v2/rerank",
            json!({"results": [{"index": 0, "relevance_score": 1}], "meta": {"tokens": {"input_tokens": 6}}}),
        ),
        ("/v1/rerank", json!([scored(0), scored(1)])),
    ] {
        Exchange::whole(path, &request, &response).gives(
            &rig,
            "rerank m",
            json!({"usage.input_tokens": 6}),
        );
    }
}

#[test]
fn audio_is_read_without_being_held() {
    let rig = Rig::new(&[
        ("record.content", "true"),
        ("http.max_body_size", "8KiB"),
        ("http.max_buffered_size", "256KiB"),
    ]);
    let audio = "RIFF".repeat(100_000);
    let part =
        |head, value| format!("--b\r\nContent-Disposition: form-data; {head}\r\n\r\n{value}\r\n");
    let form = part("name=\"file\"; filename=\"a.wav\"", &*audio)
        + &part("name=\"model\"", "m")
        + "--b--\r\n";
    let (path, none) = ("/v1/audio/transcriptions", json!({}));
    let done = json!({"type": "transcript.text.done", "text": "Elbe", "usage": {"input_tokens": 14, "output_tokens": 2}});
    for (mut exchange, mut expected) in [
        (
            Exchange::whole(
                path,
                &none,
                &json!({"text": "Elbe", "usage": {"type": "duration", "seconds": 3}}),
            ),
            json!({"usage.audio_seconds": 3.0}),
        ),
        (
            Exchange::streamed(
                path,
                &none,
                &[
                    json!({"type": "transcript.text.delta", "delta": "El"}),
                    done,
                ],
            ),
            json!({"usage.input_tokens": 14}),
        ),
        (Exchange::new(path, &none, "text/plain", "Elbe"), json!({})),
    ] {
        *exchange.request.body_mut() = form.clone().into();
        let content_type = "multipart/form-data; boundary=b".parse().unwrap();
        exchange
            .request
            .headers_mut()
            .insert("content-type", content_type);
        expected["output"] = json!([text("Elbe")]);
        expected["input"] = json!([[{"type": "omitted", "modality": "audio"}]]);
        exchange.gives(&rig, "transcription m", expected);
    }
    Exchange::new(
        "/v1/audio/speech",
        &json!({"model": "m", "input": "Elbe"}),
        "audio/wav",
        &audio[..20_000],
    )
    .gives(
        &rig,
        "speech m",
        json!({"input": [text("Elbe")], "output.type": "speech", "spanloom.response_body": null}),
    );
}

#[test]
fn tritons_generate_and_a_version_that_is_a_name() {
    let rig = Rig::new(&[]);
    let (request, event) = (
        json!({"text_input": "a"}),
        json!({"model_version": "3", "text_output": "b"}),
    );
    let path = "/v2/models/m/generate_stream";
    for (exchange, version, name, error) in [
        (
            Exchange::whole("/v2/models/m/generate", &request, &event),
            json!(3),
            None,
            None,
        ),
        (
            Exchange::streamed(path, &request, &[event.clone(), event.clone()]),
            json!(3),
            None,
            None,
        ),
        (
            Exchange::streamed(path, &request, &[event, json!({"error": "no"})]),
            json!(3),
            None,
            Some("_OTHER"),
        ),
        (
            Exchange::whole("/v2/models/m/versions/v1.2/infer", &json!({}), &json!({})),
            json!(null),
            Some("v1.2"),
            None,
        ),
    ] {
        exchange.in_any_form(&rig, |spans| {
            let model = &spans[1];
            assert_eq!(
                (&*spans[0].name, &*model.name, model.error()),
                ("InferRequest", "m", error)
            );
            assert_eq!(
                (
                    &model["triton.model_version"],
                    model["triton.model_version_name"].as_str()
                ),
                (&version, name)
            );
            assert!(spans[0].under("spanloom.").as_object().unwrap().is_empty());
        });
    }
}
