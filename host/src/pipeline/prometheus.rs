//! The host's counters in Prometheus's text format.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use crate::output::loss;
use crate::record::UNREAD_REASONS;
use crate::{CollectStats, OutputStats, PluginStats, Stats};

/// A sample's labels and its value.
type Sample = (Vec<LabelPair>, f64);

pub(crate) fn text(stats: &Stats) -> String {
    let one = |value: u64| vec![(Vec::new(), value as f64)];
    let plugins = |value: fn(&PluginStats) -> f64| -> Vec<Sample> {
        stats
            .plugins
            .iter()
            .map(|plugin| (vec![label("plugin", &plugin.name)], value(plugin)))
            .collect()
    };
    let outputs = |value: fn(&OutputStats) -> u64| -> Vec<Sample> {
        stats
            .outputs
            .iter()
            .map(|output| (vec![label("output", &output.name)], value(output) as f64))
            .collect()
    };
    let dropped = losses(&[], &Stats::LOSSES, &stats.dropped);
    let dropped_by_outputs = (stats.outputs.iter()).flat_map(|output| {
        losses(
            &[label("output", &output.name)],
            &loss::ALL,
            &output.dropped,
        )
    });
    let unread = [
        ("request", &stats.unread_request_bodies),
        ("response", &stats.unread_response_bodies),
    ]
    .map(|(body, counts)| losses(&[label("body", body)], &UNREAD_REASONS, counts));
    let collect = &stats.collect;
    let in_flight = (stats.in_flight.iter())
        .map(|(model, &requests)| (vec![label("model", model)], requests as f64));
    let families = [
        (
            "build_info",
            "Always 1, with the version as a label.",
            vec![(vec![label("version", env!("CARGO_PKG_VERSION"))], 1.0)],
        ),
        (
            "last_reload_successful",
            "0 if the last reload failed, so that the old settings still hold.",
            one((!stats.has_reload_failed).into()),
        ),
        (
            "requests_in_flight",
            "Requests that have begun and not ended, sampled or not.",
            in_flight.collect(),
        ),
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
            losses(&[], &CollectStats::REFUSALS, &collect.refused),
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
            "collect_journal_bytes",
            "The size of this run's journal.",
            one(collect.journal_bytes),
        ),
        (
            "collect_replayed_spans_total",
            "Spans that an earlier run had accepted and not delivered.",
            one(collect.replayed_spans),
        ),
        (
            "state_damaged_records_total",
            "Records of the journal or a backlog that could not be read.",
            one(stats.damaged_records),
        ),
        (
            "ext_proc_untraced_total",
            "Streams of a gateway that went on untraced.",
            losses(&[], &Stats::UNTRACED, &stats.untraced_streams),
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
            "plugin_store_evicted_total",
            "Entries of a plugin's store that were forgotten for want of room.",
            plugins(|plugin| plugin.evicted as f64),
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
            "Traces in its queue or its backlog.",
            outputs(|output| output.pending),
        ),
        (
            "output_backlog_traces",
            "Traces in its backlog on disk.",
            outputs(|output| output.stored),
        ),
        (
            "output_backlog_bytes",
            "The size of its backlog.",
            outputs(|output| output.backlog_bytes),
        ),
        (
            "output_backlog_age_seconds",
            "The age of the oldest file of its backlog.",
            outputs(|output| output.backlog_age.as_secs()),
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
    let families = families
        .into_iter()
        .filter(|(_, _, samples)| !samples.is_empty());
    let families =
        Vec::from_iter(families.map(|(name, help, samples)| family(name, help, samples)));
    TextEncoder::new()
        .encode_to_string(&families)
        .unwrap_or_default()
}

fn family(name: &str, help: &str, samples: Vec<Sample>) -> MetricFamily {
    let is_counter = name.ends_with("_total");
    let metric = |(labels, value)| {
        let mut metric = Metric::default();
        metric.set_label(labels);
        if is_counter {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        metric
    };
    let mut family = MetricFamily::default();
    family.set_name(format!("spanloom_{name}"));
    family.set_help(help.into());
    family.set_field_type(if is_counter {
        MetricType::COUNTER
    } else {
        MetricType::GAUGE
    });
    family.set_metric(samples.into_iter().map(metric).collect());
    family
}

/// Every reason has a sample from the start, or else `rate` and `increase` would miss its first loss.
fn losses(labels: &[LabelPair], reasons: &[&str], counts: &BTreeMap<&str, u64>) -> Vec<Sample> {
    let sample = |&reason| {
        let count = counts.get(reason).copied().unwrap_or(0);
        ([labels, &[label("reason", reason)]].concat(), count as f64)
    };
    reasons.iter().map(sample).collect()
}

fn label(name: &str, value: &str) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(crate::support::text::for_prometheus(value).into());
    pair
}
