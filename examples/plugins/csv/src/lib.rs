//! A small formatter to copy. It writes one line of CSV for each span: `--output spans-csv=spans.csv`.

use std::io::Write;

use serde::Deserialize;
use spanloom_plugin::{Format, Framing, Output, Result, StatusCode, Trace, export};

#[derive(Deserialize)]
struct SpansCsv;

export!(SpansCsv: Format);

impl Format for SpansCsv {
    fn framing(&self) -> Framing {
        Framing::new("trace_id,span,seconds,failed\n", "", "")
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        for span in trace.spans() {
            let (name, seconds) = (cell(&span.name()), span.seconds());
            let failed = span.status() == StatusCode::Error;
            writeln!(out, "{},{name},{seconds},{failed}", trace.id())?;
        }
        Ok(())
    }
}

/// Clients choose a model's name, and a spreadsheet would run one that looks like a formula.
fn cell(text: &str) -> String {
    let is_formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']);
    let guard = if is_formula { "'" } else { "" };
    format!("\"{guard}{}\"", text.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::TestTrace;

    use super::*;

    #[test]
    fn a_name_stays_text() -> Result {
        let document = TestTrace::new("=1,\"2\"").format(&mut SpansCsv)?;
        assert!(
            document.ends_with("01,\"'=1,\"\"2\"\"\",1,false\n"),
            "{document}"
        );
        Ok(())
    }
}
