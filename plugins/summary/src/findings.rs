//! What each model's slow requests have in common, as text.

use std::io::Write;

use latency::Analysis;
use spanloom_plugin::{Output, Result};

pub(crate) fn write(analysis: &Analysis, out: &mut Output<'_>) -> Result {
    for (number, explanation) in analysis.explain_all().enumerate() {
        if number == 0 {
            writeln!(out, "\nwhy were requests slow?")?;
        }
        if explanation.groups.is_empty() {
            writeln!(out, "{}: {}", explanation.model, explanation.otherwise)?;
        }
        for group in &explanation.groups {
            writeln!(out, "{}: {}", explanation.model, group.text)?;
            for cause in &group.causes {
                writeln!(out, "    {}", cause.text)?;
            }
        }
    }
    if let Some(sentence) = analysis.left_out() {
        writeln!(out, "{sentence}")?;
    }
    Ok(())
}
