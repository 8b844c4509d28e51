//! Background work that request threads must not do: synchronizes the clock, ends traces that are too old,
//! and logs losses.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::{POLL, Pipeline};
use crate::support::thread;
use crate::{Error, record};

const PERIOD: Duration = Duration::from_secs(1);
const QUIET_AFTER_REPORT: Duration = Duration::from_secs(10);

pub(crate) fn start(pipeline: Arc<Pipeline>) -> Result<Thread, Error> {
    let period = PERIOD.min(pipeline.recorder.limits.max_trace_age.0.max(POLL));
    let handle = thread::spawn("housekeeper", move || {
        let mut quiet_until = Instant::now();
        while !pipeline.is_stopped() {
            pipeline.recorder.intake.contain(|| {
                record::synchronize();
                pipeline.recorder.expire();
                if Instant::now() >= quiet_until && report(&pipeline) {
                    quiet_until = Instant::now() + QUIET_AFTER_REPORT;
                }
            });
            std::thread::park_timeout(period);
        }
    })?;
    Ok(handle.thread().clone())
}

/// Logs the losses since the last report. Returns whether there were any.
pub(crate) fn report(pipeline: &Pipeline) -> bool {
    let (recorder, reported) = (&pipeline.recorder, &pipeline.reported);
    if recorder.ignored_context.load(Relaxed) && !reported.ignored_context.swap(true, Relaxed) {
        log::warn!(
            "a request brought a `traceparent` while tracing is off; its context is passed on and \
             no trace is recorded (set `sampling.level` to trace it)"
        );
    }
    let counters = &recorder.intake.counters;
    let over_budget = (recorder
        .pools()
        .flat_map(|pool| &pool.intake.counters.unread))
    .filter_map(|body| body.get().remove("over_budget"));
    let losses = [
        (
            counters.queue_full.get(),
            "traces were dropped because the queue was full; raise `queue.workers` or its limits, or sample less",
        ),
        (
            counters.too_many_open.get(),
            "requests were not recorded because too many traces were open; raise `record.max_open_traces`",
        ),
        (
            pipeline.unmeasured(),
            "requests could not be measured, so usage and cost are too low; the counters of dropped traces, unread bodies and plugin failures say why",
        ),
        (
            counters.late_spans.get(),
            "spans were not recorded because their trace had ended; keep a span open until its children start",
        ),
        (
            counters.unfinished.get(),
            "traces were dropped because none of their spans had arrived at the age cap or at shutdown",
        ),
        (
            counters.dropped_spans.get(),
            "spans were dropped before they could be joined; raise `queue.max_traces`, `queue.max_size` or `collect.max_size`, or sample less",
        ),
        (
            over_budget.sum(),
            "bodies passed unread because the copies of others took all the room; raise `http.max_buffered_size`",
        ),
        (
            counters.panics.get(),
            "panics in Spanloom each cost a trace or some of its facts; this is a bug, so please report it",
        ),
    ];
    let mut any = false;
    for ((total, what), reported) in losses.into_iter().zip(&reported.losses) {
        let new = total.saturating_sub(reported.fetch_max(total, Relaxed));
        if new > 0 {
            log::warn!("{new} {what}");
            any = true;
        }
    }
    any
}
