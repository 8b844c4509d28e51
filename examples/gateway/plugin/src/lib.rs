//! Describes the gateway's attempts, and adds up on the request what its retries cost.
//! `spanloom plugin build` makes the `attempts.wasm` that is beside the gateway.

use serde::Deserialize;
use spanloom_plugin::{Enrich, Name, Result, Span, TraceMut, export};

#[derive(Deserialize)]
struct Attempts;

export!(Attempts: Enrich, Name; prefixes = ["gateway."]);

impl Enrich for Attempts {
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        for attempt in trace.spans_with("gateway.replica") {
            let (Some(number), Some(request)) =
                (attempt.facts().int("gateway.attempt"), attempt.parent())
            else {
                continue;
            };
            let request = trace.edit(request);
            request.set_attribute("gateway.attempts", number + 1);
            if number > 0 {
                attempt.set_attribute("http.request.resend_count", number);
                let lost = attempt.start().saturating_sub(request.start());
                request.set_attribute("gateway.time_lost", lost as f64 / 1e9);
            }
        }
        Ok(())
    }
}

impl Name for Attempts {
    fn name(&mut self, span: Span<'_>) -> Option<String> {
        Some(format!("POST {}", span.facts().text("gateway.replica")?))
    }
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::TestTrace;

    use super::*;

    #[test]
    fn the_time_lost_is_that_before_the_last_attempt() -> Result {
        let trace = TestTrace::new("chat m");
        for (number, millis) in [(0, 0), (1, 100), (2, 250)] {
            let start = trace.root().start() + millis * 1_000_000;
            let attempt = trace.root().add_child("attempt", start, start);
            attempt.set_fact("gateway.attempt", number);
            attempt.set_fact("gateway.replica", "a:1");
        }
        trace.enrich(&mut Attempts)?;
        let request = trace.root().attributes();
        assert_eq!(request.int("gateway.attempts"), Some(3));
        assert_eq!(request.double("gateway.time_lost"), Some(0.25));
        Ok(())
    }
}
