//! The counters, as callers read them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::worker::Pipeline;

/// What the host has done since it started.
///
/// Every trace that is `sampled` is at last `open`, `queued`, `not_kept`, `dropped`, or accepted
/// by every output. The numbers are read one after another, so they add up exactly when the host
/// is at rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// Requests that sampling passed over.
    pub not_sampled: u64,
    /// Requests that were chosen, or recorded for the keep rules to judge.
    pub sampled: u64,
    /// Traces that have a span open now.
    pub open: u64,
    /// Traces that wait for a worker now, or are with one.
    pub queued: u64,
    /// Traces that the keep rules did not keep.
    pub not_kept: u64,
    /// Traces lost before the outputs, by reason: `queue_full`, `too_many_open`, `withheld` by the
    /// failure of a plugin that has `on_error = "drop"`, and `unfinished` if none of an SDK's spans
    /// had ended when the trace had to go on. More reasons may come.
    pub dropped: BTreeMap<&'static str, u64>,
    /// Traces that went on incomplete.
    pub partial: u64,
    /// Spans that started after their trace had gone on.
    pub late_spans: u64,
    /// Spans for which a span processor had no room. The rest of their trace goes on.
    pub dropped_spans: u64,
    /// Traces in which an LLM answered and no span has token counts.
    pub llm_without_usage: u64,
    /// Each plugin, in the order in which they run.
    pub plugins: Vec<PluginStats>,
    /// Each output.
    pub outputs: Vec<OutputStats>,
}

/// What a plugin has done, over all its instances.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PluginStats {
    /// Its name in the settings.
    pub name: String,
    /// The version that it gives.
    pub version: String,
    /// Hook calls. Enriching and naming a trace are one.
    pub calls: u64,
    /// Calls that returned an error, trapped or met a limit.
    pub failures: u64,
    /// Traces that came while it was paused after repeated failures.
    pub skipped: u64,
    /// Instances started.
    pub instances: u64,
    /// The time of all its calls.
    pub time: Duration,
}

/// An output's ledger, in traces: `accepted` = `delivered` + all `dropped` + `pending`, always.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutputStats {
    /// Its name in the settings.
    pub name: String,
    /// Handed to it.
    pub accepted: u64,
    /// Written, or taken by the receiver.
    pub delivered: u64,
    /// Lost, by reason: `queue_full`, `rejected`, `formatter_failed`, `write_failed`, `shutdown`.
    pub dropped: BTreeMap<&'static str, u64>,
    /// In its queue, or being delivered.
    pub pending: u64,
    /// Exports that failed in a way that another try may mend.
    pub retries: u64,
    /// Spans that an OTLP receiver said it rejected from requests that it accepted.
    pub rejected_spans: u64,
}

impl Stats {
    /// The keys that `dropped` can have.
    pub(crate) const LOSSES: [&str; 4] = ["queue_full", "too_many_open", "unfinished", "withheld"];

    pub(super) fn of(pipeline: &Pipeline) -> Self {
        let (intake, later) = (&pipeline.recorder.intake.counters, &pipeline.counters);
        // Later stages are read first, so that a trace on its way is never counted twice.
        let outputs = pipeline.lanes.iter().map(|lane| {
            let ledger = lane.ledger();
            OutputStats {
                name: lane.name.clone(),
                accepted: ledger.accepted,
                delivered: ledger.delivered,
                dropped: ledger.dropped,
                pending: ledger.pending,
                retries: ledger.retries,
                rejected_spans: ledger.rejected_spans,
            }
        });
        let outputs = outputs.collect();
        let set = pipeline.plugins.load();
        let plugins = set.plugins.iter().map(|plugin| {
            let record = &plugin.profile.record;
            PluginStats {
                name: plugin.profile.name.clone(),
                version: plugin.version.clone(),
                calls: record.calls.get(),
                failures: record.failures.get(),
                skipped: record.skipped.get(),
                instances: record.instances.get(),
                time: Duration::from_nanos(record.nanos.get()),
            }
        });
        let (done, queued) = (pipeline.done(), intake.queued.get());
        let (queue_full, too_many_open) = (intake.queue_full.get(), intake.too_many_open.get());
        let unfinished = intake.unfinished.get();
        let counts = [queue_full, too_many_open, unfinished, later.withheld.get()];
        let mut dropped: BTreeMap<_, _> = Self::LOSSES.into_iter().zip(counts).collect();
        dropped.retain(|_, count| *count > 0);
        let sampled = intake.sampled.get();
        Self {
            not_sampled: intake.not_sampled.get(),
            sampled,
            open: sampled.saturating_sub(queued + queue_full + too_many_open + unfinished),
            queued: queued.saturating_sub(done),
            not_kept: later.not_kept.get(),
            dropped,
            partial: later.partial.get(),
            late_spans: intake.late_spans.get(),
            dropped_spans: intake.dropped_spans.get(),
            llm_without_usage: later.without_usage.get(),
            plugins: plugins.collect(),
            outputs,
        }
    }
}
