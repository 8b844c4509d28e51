//! The host's counters in Prometheus's text format.

use std::collections::BTreeMap;

use crate::output::loss;
use crate::record::UNREAD_REASONS;
use crate::{CollectStats, OutputStats, PluginStats, Stats};

/// A sample's labels, without their braces, and its value.
type Sample = (String, f64);

pub(super) fn text(stats: &Stats) -> String {
    let one = |value: u64| vec![(String::new(), value as f64)];
    let plugins = |value: fn(&PluginStats) -> f64| -> Vec<Sample> {
        stats
            .plugins
            .iter()
            .map(|plugin| (label("plugin", &plugin.name), value(plugin)))
            .collect()
    };
    let outputs = |value: fn(&OutputStats) -> u64| -> Vec<Sample> {
        stats
            .outputs
            .iter()
            .map(|output| (label("output", &output.name), value(output) as f64))
            .collect()
    };
    let dropped = losses("", &Stats::LOSSES, &stats.dropped);
    let dropped_by_outputs = (stats.outputs.iter()).flat_map(|output| {
        losses(
            &(label("output", &output.name) + ","),
            &loss::ALL,
            &output.dropped,
        )
    });
    let unread = [
        ("request", &stats.unread_request_bodies),
        ("response", &stats.unread_response_bodies),
    ]
    .map(|(body, counts)| losses(&(label("body", body) + ","), &UNREAD_REASONS, counts));
    let collect = &stats.collect;
    let families = [
        (
            "requests_not_sampled_total",
            "Requests that sampling passed over.",
            one(stats.not_sampled),
        ),
        (
            "traces_sampled_total",
            "Requests that were recorded.",
            one(stats.sampled),
        ),
        (
            "traces_open",
            "Traces that have a span open.",
            one(stats.open),
        ),
        (
            "traces_queued",
            "Traces that wait for a worker, or are with one.",
            one(stats.queued),
        ),
        (
            "traces_not_kept_total",
            "Traces that the keep rules did not keep.",
            one(stats.not_kept),
        ),
        (
            "traces_discarded_total",
            "Traces that a plugin kept from the outputs on purpose.",
            one(stats.discarded),
        ),
        (
            "requests_unmeasured_total",
            "Requests that are missing from the metrics of plugins.",
            one(stats.unmeasured),
        ),
        (
            "traces_dropped_total",
            "Traces lost before the outputs.",
            dropped,
        ),
        (
            "traces_partial_total",
            "Traces that were exported incomplete.",
            one(stats.partial),
        ),
        (
            "late_spans_total",
            "Spans that started after their trace was sealed.",
            one(stats.late_spans),
        ),
        (
            "dropped_spans_total",
            "Spans for which a span processor had no room.",
            one(stats.dropped_spans),
        ),
        (
            "llm_without_usage_total",
            "LLM responses without token counts.",
            one(stats.llm_without_usage),
        ),
        (
            "unread_bodies_total",
            "Bodies that passed and gave no facts, or only some.",
            unread.concat(),
        ),
        (
            "panics_total",
            "Bugs that cost a trace or some of its facts.",
            one(stats.panics),
        ),
        (
            "collect_accepted_spans_total",
            "Spans that senders were told had arrived.",
            one(collect.accepted_spans),
        ),
        (
            "collect_rejected_spans_total",
            "Spans with an invalid id in requests that were otherwise accepted.",
            one(collect.rejected_spans),
        ),
        (
            "collect_refused_requests_total",
            "Export requests that were refused.",
            losses("", &CollectStats::REFUSALS, &collect.refused),
        ),
        (
            "collect_gathering_traces",
            "Traces that are being gathered.",
            one(collect.gathering_traces),
        ),
        (
            "collect_gathering_spans",
            "The spans of those traces.",
            one(collect.gathering_spans),
        ),
        (
            "collect_used_bytes",
            "How much of collect.max_size is in use.",
            one(collect.used_bytes),
        ),
        (
            "ext_proc_untraced_total",
            "Streams of a gateway that went on untraced.",
            losses("", &Stats::UNTRACED, &stats.untraced_streams),
        ),
        (
            "plugin_calls_total",
            "Hook calls.",
            plugins(|plugin| plugin.calls as f64),
        ),
        (
            "plugin_failures_total",
            "Hook calls that failed.",
            plugins(|plugin| plugin.failures as f64),
        ),
        (
            "plugin_skipped_total",
            "Traces that came while a plugin was paused.",
            plugins(|plugin| plugin.skipped as f64),
        ),
        (
            "plugin_instances_total",
            "Instances started.",
            plugins(|plugin| plugin.instances as f64),
        ),
        (
            "plugin_seconds_total",
            "Time in hook calls.",
            plugins(|plugin| plugin.time.as_secs_f64()),
        ),
        (
            "output_filtered_total",
            "Traces that an output did not want.",
            outputs(|output| output.filtered),
        ),
        (
            "output_accepted_total",
            "Traces handed to an output.",
            outputs(|output| output.accepted),
        ),
        (
            "output_delivered_total",
            "Traces that it delivered.",
            outputs(|output| output.delivered),
        ),
        (
            "output_dropped_total",
            "Traces that it lost.",
            dropped_by_outputs.collect(),
        ),
        (
            "output_pending",
            "Traces in its queue.",
            outputs(|output| output.pending),
        ),
        (
            "output_retries_total",
            "Exports that failed and were to be tried again.",
            outputs(|output| output.retries),
        ),
        (
            "output_rejected_spans_total",
            "Spans rejected in a partial success.",
            outputs(|output| output.rejected_spans),
        ),
    ];
    let mut text = String::new();
    for (name, help, samples) in families {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        text += &format!("# HELP spanloom_{name} {help}\n# TYPE spanloom_{name} {kind}\n");
        for (labels, value) in samples {
            let labels = if labels.is_empty() {
                labels
            } else {
                format!("{{{labels}}}")
            };
            text += &format!("spanloom_{name}{labels} {value}\n");
        }
    }
    text
}

/// Every reason has a sample from the start, or else `rate` and `increase` would miss its first loss.
fn losses(labels: &str, reasons: &[&str], counts: &BTreeMap<&str, u64>) -> Vec<Sample> {
    let sample = |&reason| {
        (
            format!("{labels}{}", label("reason", reason)),
            counts.get(reason).map_or(0.0, |&count| count as f64),
        )
    };
    reasons.iter().map(sample).collect()
}

fn label(name: &str, value: &str) -> String {
    let value = value
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}
