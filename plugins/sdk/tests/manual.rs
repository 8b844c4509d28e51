//! The Rust of docs/plugins.md. It is compiled, and never run.

#![allow(dead_code, reason = "see above")]

use spanloom_plugin::*;

#[derive(serde::Deserialize)]
struct Long;

#[rustfmt::skip]
mod snapshots {
    use super::*;

    static USAGE: Selection = Selection::new(&["llm.usage."], &[]);

    impl Enrich for Long {
        fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
            let mut batch = trace.batch();
            for span in trace.snapshot(&USAGE).spans() {
                if let Some(tokens) = span.facts().int(key!("llm.usage.input_tokens")) {
                    batch.set_attribute(span.index(), key!("prompt.long"), tokens > 8000);
                }
            }
            Ok(())
        }
    }
}

#[rustfmt::skip]
fn metrics(span: SpanMut<'_>) {
    static DOCUMENTS: Instrument = Instrument::histogram("rerank.documents", "{document}", &[1.0, 10.0, 100.0])
        .labels(&["gen_ai.request.model"]);

    span.measure(&DOCUMENTS, 12.0);
}
