//! Writes one line for each span.

use std::io::Write;

use spanloom_plugin::text::{duration, printable};
use spanloom_plugin::{Format, Output, Result, Trace, export};

/// The fields are its settings: `--set plugins.NAME.config.min_seconds=0.5`.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Plugin {
    #[serde(default)]
    min_seconds: f64,
}

impl Format for Plugin {
    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        for span in trace.spans() {
            if span.seconds() >= self.min_seconds {
                // Clients choose some of a span's name, so it is made safe for a terminal.
                let name = printable(&span.name(), 80);
                writeln!(out, "{} {name}", duration(span.seconds()))?;
            }
        }
        Ok(())
    }
}

export!(Plugin: Format);

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::{TestTrace, configure};

    #[test]
    fn short_spans_are_left_out() -> spanloom_plugin::Result {
        let trace = TestTrace::new("chat m");
        trace.root().add_child("quick", 0, 1000);
        let mut plugin: super::Plugin = configure(r#"{"min_seconds":0.5}"#)?;
        assert_eq!(trace.format(&mut plugin)?, "1.00 s chat m\n");
        Ok(())
    }
}
