//! The counters, as callers read them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Pipeline;
use super::counters::CollectCounters;
use crate::record::Direction;

/// What the host has done since it started.
///
/// Every `sampled` trace is in exactly one state: `open`, `queued`, `not_kept`, `discarded`, `dropped`, or
/// else `accepted` or `filtered` by every output. The counters are not read atomically, so they add up
/// exactly only when the host is idle.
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
    /// Traces that a plugin kept from the outputs on purpose, or that `spanloom ext-proc` gave up.
    pub discarded: u64,
    /// Requests, sampled or not, that are missing or may lack usage in the metrics or in an output that
    /// takes all requests. A request counts if it was dropped, a plugin failed on it, or its response could
    /// not be read. Always 0 without metrics or such an output.
    pub unmeasured: u64,
    /// Traces lost before the outputs, by reason: `queue_full`, `too_many_open`, `withheld` by the
    /// failure of a plugin that has `on_error = "drop"`, `unfinished` if none of an SDK's spans had
    /// ended when the trace had to be released, and `panic` for a bug in Spanloom. More reasons may come.
    pub dropped: BTreeMap<&'static str, u64>,
    /// Traces that were exported incomplete.
    pub partial: u64,
    /// Spans that started after their trace had been sealed.
    pub late_spans: u64,
    /// Spans for which a span processor had no room. The rest of their trace is exported.
    pub dropped_spans: u64,
    /// Traces in which an LLM responded and no span has token counts.
    pub llm_without_usage: u64,
    /// Requests whose body gave no facts or only some, by the value of `spanloom.request_body`.
    pub unread_request_bodies: BTreeMap<&'static str, u64>,
    /// The same for responses, by the value of `spanloom.response_body`.
    pub unread_response_bodies: BTreeMap<&'static str, u64>,
    /// Panics before the outputs. Each cost one trace or some of its facts, and no request.
    pub panics: u64,
    /// What the host's OTLP receivers have done, together.
    pub collect: CollectStats,
    /// Streams of `spanloom ext-proc` that it could not follow, by one of [`Self::UNTRACED`].
    pub(crate) untraced_streams: BTreeMap<&'static str, u64>,
    /// Requests that are in flight now, by model.
    pub(crate) in_flight: BTreeMap<String, u64>,
    pub(crate) has_reload_failed: bool,
    /// Unreadable records in the journal and the backlogs.
    pub(crate) damaged_records: u64,
    /// Each plugin, in the order in which they run.
    pub plugins: Vec<PluginStats>,
    /// Each output.
    pub outputs: Vec<OutputStats>,
}

/// What `spanloom collect` has accepted, holds and has refused.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CollectStats {
    /// Spans that senders were told had arrived.
    pub accepted_spans: u64,
    /// Spans with an invalid id, which were left out of requests that were otherwise accepted.
    pub rejected_spans: u64,
    /// Requests, by reason: `full`, which a sender tries again, `too_large`, `malformed`,
    /// `incomplete`, `unauthorized`, `unsupported`, and `other_signal` for metrics and logs.
    pub refused: BTreeMap<&'static str, u64>,
    /// Traces that are being gathered now. They are not `sampled` yet.
    pub gathering_traces: u64,
    /// The spans of those traces.
    pub gathering_spans: u64,
    /// How much of `collect.max_size` is in use.
    pub used_bytes: u64,
    pub(crate) journal_bytes: u64,
    /// Spans that an earlier run had accepted and not delivered.
    pub(crate) replayed_spans: u64,
}

/// What a plugin has done, over all its instances.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PluginStats {
    /// Its name in the settings.
    pub name: String,
    /// The version that it gives.
    pub version: String,
    /// Hook calls. Enriching and naming a trace count as one call.
    pub calls: u64,
    /// Calls that returned an error, trapped or met a limit.
    pub failures: u64,
    /// Traces that came while it was paused after repeated failures.
    pub skipped: u64,
    /// Instances started.
    pub instances: u64,
    /// The time of all its calls.
    pub time: Duration,
    /// Entries evicted from the plugin's store because it was full.
    pub(crate) evicted: u64,
}

/// An output's ledger, in traces: `accepted` = `delivered` + all `dropped` + `pending`, always.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutputStats {
    /// Its name in the settings.
    pub name: String,
    /// Left out by its `only`, or discarded by one of its own plugins. These are not `accepted`.
    pub filtered: u64,
    /// Handed to it, or found in the backlog of an earlier run.
    pub accepted: u64,
    /// Written, or taken by the receiver.
    pub delivered: u64,
    /// Lost, by reason: `queue_full`, `rejected`, `formatter_failed`, `write_failed`, `shutdown`,
    /// `withheld` by the failure of one of its own plugins, and `expired` or `damaged` in its backlog.
    pub dropped: BTreeMap<&'static str, u64>,
    /// In its queue or its backlog, or being delivered.
    pub pending: u64,
    /// The pending traces that are in the backlog in `state.dir`, and so survive a restart.
    pub stored: u64,
    pub(crate) backlog_bytes: u64,
    pub(crate) backlog_age: Duration,
    /// Exports that failed with a retryable error.
    pub retries: u64,
    /// Spans that an OTLP receiver said it rejected from requests that it accepted.
    pub rejected_spans: u64,
    /// Set if the end of the output's document, such as a summary's table, could not be written. Counts the
    /// delivered traces that would have appeared only there.
    pub(crate) lost_with_ending: Option<u64>,
}

impl CollectStats {
    /// The keys that `refused` can have.
    pub(crate) const REFUSALS: [&str; 7] = [
        "full",
        "incomplete",
        "malformed",
        "other_signal",
        "too_large",
        "unauthorized",
        "unsupported",
    ];
}

impl CollectCounters {
    fn read(&self) -> CollectStats {
        let (released_traces, released_spans) =
            (self.released_traces.get(), self.released_spans.get());
        let (accepted_spans, replayed_spans) =
            (self.accepted_spans.get(), self.replayed_spans.get());
        CollectStats {
            accepted_spans,
            rejected_spans: self.rejected_spans.get(),
            refused: self.refused.get(),
            gathering_traces: self.begun_traces.get().saturating_sub(released_traces),
            gathering_spans: (accepted_spans + replayed_spans).saturating_sub(released_spans),
            journal_bytes: self.journal_bytes.load(Relaxed),
            replayed_spans,
            used_bytes: self.budget.used() as u64,
        }
    }
}

impl Stats {
    pub(crate) const UNTRACED: [&str; 6] = [
        "disconnected",
        "full",
        "malformed",
        "out_of_order",
        "too_large",
        "unclaimed",
    ];

    /// The keys that `dropped` can have.
    pub(crate) const LOSSES: [&str; 5] = [
        "panic",
        "queue_full",
        "too_many_open",
        "unfinished",
        "withheld",
    ];

    pub(crate) fn of(pipeline: &Pipeline) -> Self {
        let (intake, later) = (&pipeline.recorder.intake.counters, &pipeline.counters);
        // Later stages are read first, so that a trace on its way is never counted twice.
        let outputs = pipeline.output_queues().map(|queue| {
            let counts = queue.counts();
            OutputStats {
                name: queue.name.clone(),
                filtered: queue.filtered.get(),
                accepted: counts.accepted,
                delivered: counts.delivered,
                dropped: counts.dropped,
                pending: counts.pending,
                stored: counts.stored,
                backlog_bytes: counts.backlog_bytes,
                backlog_age: counts.backlog_age,
                retries: counts.retries,
                rejected_spans: counts.rejected_spans,
                lost_with_ending: counts.lost_with_ending,
            }
        });
        let outputs = outputs.collect();
        let set = pipeline.plugins.load();
        let plugins = set.loaded().map(|plugin| {
            let counters = &plugin.context.counters;
            PluginStats {
                name: plugin.context.name.clone(),
                version: plugin.version.clone(),
                calls: counters.calls.get(),
                failures: counters.failures.get(),
                skipped: counters.skipped.get(),
                instances: counters.instances.get(),
                evicted: plugin.context.store.evicted.get(),
                time: Duration::from_nanos(counters.nanos.get()),
            }
        });
        let (done, queued) = (pipeline.traced.done(), intake.queued.get());
        let (queue_full, too_many_open) = (intake.queue_full.get(), intake.too_many_open.get());
        let unfinished = intake.unfinished.get();
        let panicked = intake.lost_to_panic.get();
        let lost_while_open = panicked + queue_full + too_many_open + unfinished;
        let counts = [
            panicked + pipeline.traced.lost_to_panic.get(),
            queue_full,
            too_many_open,
            unfinished,
            pipeline.traced.withheld.get(),
        ];
        let mut dropped: BTreeMap<_, _> = Self::LOSSES.into_iter().zip(counts).collect();
        dropped.retain(|_, count| *count > 0);
        let pools = || pipeline.recorder.pools().map(|pool| &pool.intake.counters);
        let unread = |body: Direction| {
            let mut sums = BTreeMap::new();
            for (reason, count) in pools().flat_map(|counters| counters.unread[body as usize].get())
            {
                *sums.entry(reason).or_default() += count;
            }
            sums
        };
        let sampled = intake.sampled.get();
        Self {
            not_sampled: intake.not_sampled.get(),
            sampled,
            open: sampled.saturating_sub(queued + lost_while_open),
            queued: queued.saturating_sub(done),
            not_kept: later.not_kept.get(),
            discarded: later.discarded.get(),
            unmeasured: pipeline.unmeasured(),
            dropped,
            partial: later.partial.get(),
            late_spans: intake.late_spans.get(),
            dropped_spans: intake.dropped_spans.get(),
            llm_without_usage: later.without_usage.get(),
            unread_request_bodies: unread(Direction::Request),
            unread_response_bodies: unread(Direction::Response),
            panics: pools().map(|counters| counters.panics.get()).sum(),
            collect: pipeline.collect.read(),
            untraced_streams: pipeline.untraced_streams.get(),
            in_flight: pipeline.recorder.in_flight.by_model(),
            has_reload_failed: pipeline.has_reload_failed.load(Relaxed),
            damaged_records: pipeline.state.damaged_records.get(),
            plugins: plugins.collect(),
            outputs,
        }
    }
}
