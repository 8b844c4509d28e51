//! Shutdown: closes the outputs, and logs what was lost.

use std::time::Duration;

use crate::output::loss;
use crate::{Host, OutputStats, Stats};

/// Together with the proxy's drain, this fits in Kubernetes' default grace period of 30 seconds.
pub(super) const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// What became of the traces that the host accepted.
#[derive(PartialEq)]
pub(super) enum Delivery {
    Whole,
    /// Every trace was delivered, but some lack a plugin's edits.
    WithoutEdits,
    Lossy,
}

pub(super) fn finish(host: &Host, timeout: Duration) -> Delivery {
    let unflushed = host.shutdown(timeout).err();
    let stats = host.stats();
    let (losses, failures) = (losses(&stats), plugin_failures(&stats));
    if let Some(unflushed) = &unflushed {
        log::warn!("{unflushed}");
    }
    for line in failures.iter().chain(&losses) {
        log::warn!("{line}");
    }
    for OutputStats { name, stored, .. } in stats.outputs.iter().filter(|output| output.stored > 0)
    {
        log::warn!("output {name} has {stored} traces in its backlog, which the next start sends");
    }
    if unflushed.is_some() || !losses.is_empty() {
        Delivery::Lossy
    } else if !failures.is_empty() {
        Delivery::WithoutEdits
    } else {
        Delivery::Whole
    }
}

fn plugin_failures(stats: &Stats) -> Vec<String> {
    let lines = stats.plugins.iter().filter_map(|plugin| {
        let (name, missed) = (&plugin.name, plugin.failures + plugin.skipped);
        (missed > 0).then(|| format!("plugin {name} failed on or skipped {missed} traces"))
    });
    lines.collect()
}

/// What is still in memory counts as dropped, since the process is about to end.
fn losses(stats: &Stats) -> Vec<String> {
    let queued = (stats.queued > 0).then_some((&loss::SHUTDOWN, &stats.queued));
    (stats.dropped.iter().chain(queued))
        .map(|(reason, count)| format!("{count} traces were dropped before the outputs ({reason})"))
        .chain(stats.outputs.iter().flat_map(output_losses))
        .collect()
}

fn output_losses(output: &OutputStats) -> Vec<String> {
    let OutputStats {
        name,
        accepted,
        rejected_spans,
        ..
    } = output;
    let mut dropped = output.dropped.clone();
    if output.pending > output.stored {
        *dropped.entry(loss::SHUTDOWN).or_default() += output.pending - output.stored;
    }
    let mut lines = Vec::new();
    for (reason, count) in dropped {
        lines.push(format!(
            "output {name} dropped {count} of {accepted} traces ({reason})"
        ));
    }
    if *rejected_spans > 0 {
        lines.push(format!(
            "the receiver of output {name} rejected {rejected_spans} spans"
        ));
    }
    match output.lost_with_ending {
        None => {}
        Some(0) => lines.push(format!("output {name} lost its ending")),
        Some(traces) => lines.push(format!(
            "output {name} lost its ending, and with it {traces} traces"
        )),
    }
    lines
}
