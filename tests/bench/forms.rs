//! Streams in the forms of four servers, and a long prompt. Their tokens vary, as real ones do.

use bytes::Bytes;
use serde_json::json;

/// Of one stream, with those that begin and end it.
pub(crate) const EVENTS: usize = 100;
const TOKENS: [&str; 7] = [" the", " river", ",", "\\n", " Elbe", " flows", " north"];
const PROMPT_BYTES: usize = 200_000;
const PROMPT_MESSAGES: usize = 50;

pub(crate) struct Form {
    pub(crate) name: &'static str,
    pub(crate) path: &'static str,
    /// `TOKEN` and `NUMBER` stand for what changes from one event to the next.
    token: &'static str,
    start: &'static [&'static str],
    end: &'static [&'static str],
}

pub(crate) const FORMS: [Form; 4] = [
    Form {
        name: "openai",
        path: "/v1/chat/completions",
        token: r#"data: {"id":"chatcmpl-C9xKq2mVbT7hLw4ZpRn8YdUe3FsAo","object":"chat.completion.chunk","created":1798500000,"model":"gpt-4.1-mini-2025-04-14","service_tier":"default","system_fingerprint":"fp_4c2851f862","choices":[{"index":0,"delta":{"content":"TOKEN"},"logprobs":null,"finish_reason":null}],"usage":null,"obfuscation":"kNUMBER"}"#,
        start: &[],
        end: &[
            r#"data: {"id":"chatcmpl-C9xKq2mVbT7hLw4ZpRn8YdUe3FsAo","choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#,
            "data: [DONE]",
        ],
    },
    Form {
        name: "vllm",
        path: "/v1/chat/completions",
        token: r#"data: {"id":"chatcmpl-8d1f0c6b2a7e4f39","object":"chat.completion.chunk","created":1798500000,"model":"smollm2","choices":[{"index":0,"delta":{"content":"TOKEN"},"logprobs":null,"finish_reason":null,"token_ids":null}],"usage":{"prompt_tokens":41,"total_tokens":10NUMBER,"completion_tokens":NUMBER}}"#,
        start: &[],
        end: &[
            r#"data: {"id":"chatcmpl-8d1f0c6b2a7e4f39","choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#,
            "data: [DONE]",
        ],
    },
    Form {
        name: "anthropic",
        path: "/v1/messages",
        token: "event: content_block_delta\ndata: {\"type\":\"content_block_delta\",\"index\":0,\"delta\":{\"type\":\"text_delta\",\"text\":\"TOKEN\"}}",
        start: &[
            "event: message_start\ndata: {\"type\":\"message_start\",\"message\":{\"id\":\"msg_1\",\"type\":\"message\",\"model\":\"m\",\"content\":[],\"usage\":{\"input_tokens\":41,\"output_tokens\":1}}}",
        ],
        end: &[
            "event: message_delta\ndata: {\"type\":\"message_delta\",\"delta\":{\"stop_reason\":\"end_turn\"},\"usage\":{\"output_tokens\":97}}",
            "event: message_stop\ndata: {\"type\":\"message_stop\"}",
        ],
    },
    Form {
        name: "llama_cpp",
        path: "/v1/chat/completions",
        token: r#"data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":"TOKEN"}}],"created":1798500000,"id":"chatcmpl-Zr4Tq8LmWb2XkNv7HcYd5PsJf9GuAe1o","model":"smollm2","system_fingerprint":"b9222-9a532ae4b","object":"chat.completion.chunk"}"#,
        start: &[],
        end: &[
            r#"data: {"choices":[{"finish_reason":"stop","index":0,"delta":{}}],"timings":{"prompt_n":41,"predicted_n":98}}"#,
            "data: [DONE]",
        ],
    },
];

impl Form {
    pub(crate) fn events(&self) -> Vec<Bytes> {
        let tokens = (1..=EVENTS - self.start.len() - self.end.len()).map(|number| {
            (self.token.replace("TOKEN", TOKENS[number % TOKENS.len()]))
                .replace("NUMBER", &number.to_string())
        });
        let fixed = |events: &'static [&str]| events.iter().map(|&event| event.to_owned());
        let all = fixed(self.start).chain(tokens).chain(fixed(self.end));
        all.map(|event| (event + "\n\n").into()).collect()
    }
}

/// A chat request of 200 KB in 50 messages of code, which has an escape every 6 to 10 bytes.
pub(crate) fn long_prompt() -> String {
    let line = "if (x) {\n\tsay(\"NaN or\");\n\treturn -1;\n} else {\n";
    let repeats = PROMPT_BYTES / PROMPT_MESSAGES / (json!(line).to_string().len() - 2);
    let message = json!({"role": "user", "content": line.repeat(repeats)});
    json!({"model": "smollm2", "messages": vec![message; PROMPT_MESSAGES], "max_tokens": 40})
        .to_string()
}
