//! A body of any size gives its usage, in memory that does not grow with it.

use http::{Request, Response};
use spanloom::http::TraceLayer;

use crate::support::allocator::peak_growth;
use crate::support::process::passed_alone;
use crate::support::{CHAT, Rig};

const MEBIBYTE: usize = 1 << 20;

#[test]
fn a_hundred_megabytes_give_their_usage_in_constant_memory() {
    if passed_alone() {
        return;
    }
    let usage = r#""usage":{"prompt_tokens":7}}"#;
    let vector = format!(r#"{{"embedding":"{}"}},"#, "AAAA".repeat(1024));
    let event = format!(
        "data: {{\"choices\":[{{\"index\":0,\"delta\":{{\"content\":\"{}\"}}}}]}}\n\n",
        "a".repeat(4000)
    );
    let rig = Rig::new(&[("record.content", "true")]);
    let layer = TraceLayer::new(&rig.host);
    for (path, start, repeated, end) in [
        (
            "/v1/embeddings",
            r#"{"data":["#,
            vector,
            format!("{{}}],{usage}"),
        ),
        (
            CHAT,
            "",
            event,
            format!("data: {{{usage}\n\ndata: [DONE]\n\n"),
        ),
    ] {
        let growth = peak_growth(|| {
            let mut exchange = layer.exchange(Request::post(path).body(()).unwrap().into_parts().0);
            exchange.request_data(br#"{"model":"m"}"#);
            exchange.request_end();
            exchange.response_head(&mut Response::new(()).into_parts().0);
            exchange.response_data(start.as_bytes());
            (0..100 * MEBIBYTE / repeated.len())
                .for_each(|_| exchange.response_data(repeated.as_bytes()));
            exchange.response_data(end.as_bytes());
            exchange.response_end();
            assert_eq!(rig.span()["gen_ai.usage.input_tokens"], 7, "{path}");
        });
        assert!(growth < 16 * MEBIBYTE, "{path}: {growth}");
    }
}
