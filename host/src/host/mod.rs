//! The host: it puts the pipeline together, and owns its threads.

mod builder;
mod engine_client;
mod forked;
mod live_routes;
mod reload;
pub(crate) mod report;
mod sources;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::Thread;
use std::time::{Duration, Instant};

pub use builder::Builder;
pub(crate) use builder::Configured;
pub(crate) use live_routes::LiveRoutes;

use crate::config::Config;
use crate::model::{Origin, OwnedTable};
use crate::output::{Capacity, MetricsExporter, OutputQueue};
use crate::pipeline::{
    CollectCounters, POLL, Pipeline, RecentTraces, Stats, housekeeper, joiner, prometheus,
};
use crate::record::Tracer;
use crate::support::budget::Budget;
use crate::support::sync::Mutex;
use crate::support::thread;
use crate::{Error, TraceSettings, TraceUpdate};

/// How long dropping the last [`Host`] waits for its outputs.
const DROP_TIMEOUT: Duration = Duration::from_secs(5);

/// A running pipeline: sampling, plugins and outputs.
///
/// It has its own threads, so it needs no async runtime and works inside any. Clones share one
/// pipeline. Dropping the last one is a [`shutdown`](Self::shutdown) with five seconds' time.
///
/// In a forked child, the first use of it or of its [`Tracer`] starts it anew, with the settings from
/// its start and with files of its own. Spans that were open at the fork are the parent's alone.
#[derive(Clone)]
pub struct Host(Arc<Running>);

struct Running {
    config: Config,
    pipeline: Arc<Pipeline>,
    /// For the requests that are traced, and for those that are only measured.
    body_budgets: [Arc<Budget>; 2],
    /// `None` in an engine's process, which has no plugins or settings of its own.
    reloader: Option<reload::Reloader>,
    reporter: report::Reporter,
    metrics_exporter: Option<MetricsExporter>,
    housekeeper: Thread,
    /// Held during a shutdown, and set after one.
    stopped: Mutex<Option<Result<(), Unflushed>>>,
    exporter_names: Vec<String>,
    forked: forked::ForkedHost,
}

/// A flush or a shutdown ran out of time.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{traces} traces had not reached an output in time")]
#[non_exhaustive]
pub struct Unflushed {
    /// How many traces were left: those not yet handed to the outputs, plus the largest count pending in
    /// any one output.
    pub traces: u64,
}

impl Host {
    /// Starts from the defaults and the `OTEL_*` variables.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// What starts traces.
    pub fn tracer(&self) -> Tracer {
        Tracer(self.running().pipeline.recorder.clone())
    }

    /// The counters, now.
    pub fn stats(&self) -> Stats {
        Stats::of(&self.running().pipeline)
    }

    /// The counters, and the metrics that plugins define if they are on, in Prometheus's text format.
    /// The admin routes serve this as `/metrics`. With many series it takes too long for an async task.
    pub fn prometheus_metrics(&self) -> String {
        let mut page = prometheus::text(&self.stats());
        if let Some(metrics) = &self.running().pipeline.metrics {
            metrics.write_prometheus_text(&mut page);
        }
        page
    }

    /// The sampling settings in force for a model, or with `None` the global ones.
    pub fn trace_settings(&self, model: Option<&str>) -> TraceSettings {
        self.running().pipeline.recorder.sampler.settings(model)
    }

    /// Changes the sampling settings of a model, or with `None` the global ones, and returns those
    /// now in force. An update applies whole or not at all, and restarts the rate's phase. A trace
    /// that is open keeps the settings that it began with.
    ///
    /// ```
    /// use spanloom::{Host, Level, TraceUpdate};
    ///
    /// let host = Host::builder().build()?;
    /// let update = TraceUpdate::new().level(Level::TIMESTAMPS | Level::TENSORS).count(10);
    /// assert_eq!(host.update_trace_settings(Some("resnet"), &update)?.count, 10);
    /// # Ok::<(), spanloom::Error>(())
    /// ```
    pub fn update_trace_settings(
        &self,
        model: Option<&str>,
        update: &TraceUpdate,
    ) -> Result<TraceSettings, Error> {
        self.running()
            .pipeline
            .recorder
            .sampler
            .update(model, update)
    }

    /// The detail level now. See [`set_detail`](Self::set_detail).
    pub fn detail(&self) -> u8 {
        self.running().pipeline.recorder.sampler.detail()
    }

    /// Changes `sampling.detail` for the requests that start from now on. Stages and spans of a
    /// higher level are left out, and at 0 nothing is recorded.
    pub fn set_detail(&self, level: u8) {
        self.running().pipeline.recorder.sampler.set_detail(level);
    }

    /// Reads the plugins' files and their settings again, and changes over to them.
    ///
    /// It blocks while they compile, and traffic continues meanwhile. Each trace is edited by the old
    /// plugins or by the new ones. If anything is wrong, nothing changes. A plugin whose file and
    /// settings are as before keeps its instances. It changes nothing outside `plugins`, and
    /// nothing at all if the outputs' settings, `record.content` or `record.safe_keys` have changed.
    pub fn reload_plugins(&self) -> Result<(), Error> {
        self.reload_with(reload::Reloader::reload_plugins)
    }

    /// What the command does on SIGHUP: [`reload_plugins`](Self::reload_plugins), and more.
    ///
    /// If the settings under `sampling` have changed, they replace those in force, updates included.
    /// An output whose file has been renamed or deleted starts a new one, even if the settings are
    /// wrong. It returns the keys of the changed settings that need a restart.
    pub fn reload(&self) -> Result<Vec<String>, Error> {
        self.reload_with(reload::Reloader::reload)
    }

    fn reload_with<T: Send>(
        &self,
        reload: fn(&reload::Reloader, &Config, &Pipeline) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let running = self.running();
        let result = thread::run("reload", || {
            reload(running.reloader()?, &running.config, &running.pipeline)
        });
        (running.pipeline.has_reload_failed).store(result.is_err(), Relaxed);
        result
    }

    /// The recent traces as one HTML page that needs no network, as the output `report` writes it.
    ///
    /// The host keeps them if `recent.enabled` is set, or if its admin routes serve `/traces`. This
    /// blocks while the page is made, and the first call compiles the plugin.
    pub fn report(&self) -> Result<String, Error> {
        self.recent_report(report::Page::Still)
    }

    pub(crate) fn recent_report(&self, page: report::Page) -> Result<String, Error> {
        let running = self.running();
        thread::run("report", || {
            (running.reporter).write(&running.reloader()?.engine, &running.pipeline, page)
        })
    }

    pub(crate) fn recent_traces(&self) -> &RecentTraces {
        &self.running().pipeline.recent
    }

    /// Blocks until every trace that is complete now has been delivered, dropped or stored in
    /// `state.dir`, and the metrics have been exported if they have a target.
    pub fn flush(&self, timeout: Duration) -> Result<(), Unflushed> {
        self.flush_all(None, timeout)
    }

    /// With a `forced` reason, the ended spans of traces that are being joined are flushed as well.
    pub(crate) fn flush_all(
        &self,
        forced: Option<&'static str>,
        timeout: Duration,
    ) -> Result<(), Unflushed> {
        if self.0.if_started().is_none() {
            return Ok(());
        }
        let (pipeline, deadline) = (&self.running().pipeline, deadline(timeout));
        if pipeline.uplink.is_some() {
            pipeline
                .recorder
                .pools()
                .for_each(|pool| pool.pass_on_ended_spans());
        }
        let before_outputs = joiner::flush(pipeline, forced, deadline) + pipeline.drain(deadline);
        let flushes: Vec<_> = pipeline
            .output_queues()
            .map(|queue| queue.flush())
            .collect();
        let result = unflushed(
            before_outputs,
            flushes.iter().map(|flush| flush.wait(deadline)),
        );
        self.running().flush_metrics(deadline);
        result
    }

    /// Stops recording, exports the traces that are open as partial ones, and closes the outputs.
    /// It blocks for at most `timeout`. A second call only repeats the result.
    pub fn shutdown(&self, timeout: Duration) -> Result<(), Unflushed> {
        (self.0.for_shutdown()).map_or(Ok(()), |running| running.shutdown(timeout))
    }

    /// Makes ready for the spans of an SDK in this process.
    pub(crate) fn start_joining(&self) -> Result<(), Error> {
        joiner::start(&self.running().pipeline, &self.running().config)
    }

    /// Merges an SDK's resource with the host's, so that the spans of both belong to one service. The
    /// host's `resource` settings take precedence, and each side keeps its own `telemetry.sdk.*`.
    pub(crate) fn share_resource(&self, sdk: &mut OwnedTable) {
        let (origin, set) = (
            &self.running().pipeline.recorder.origin,
            &self.running().config.resource,
        );
        let mut ours = Origin::clone(&origin.load());
        let resource = &mut Arc::make_mut(&mut ours.resource).attributes;
        for entry in (resource.read().iter()).filter(|entry| set.contains_key(entry.key().as_str()))
        {
            sdk.edit().copy(entry);
        }
        for entry in (sdk.read().iter()).filter(|entry| !entry.has_prefix("telemetry.sdk.")) {
            resource.edit().copy(entry);
        }
        origin.store(Arc::new(ours));
    }

    /// The capacity for imported traces that every queue has now.
    pub(crate) fn room(&self) -> Capacity {
        self.running().pipeline.room()
    }

    /// Whether a plugin in force keeps content from the outputs. A reload can change that.
    pub(crate) fn guards_content(&self) -> bool {
        self.running().pipeline.plugins.load().guards_content()
    }

    /// The plugins in force.
    pub(crate) fn plugins(&self) -> Arc<crate::plugin::PluginSet> {
        self.running().pipeline.plugins.load_full()
    }

    /// See [`Pipeline::set_extra_room`].
    pub(crate) fn set_extra_room(&self, bytes: Option<usize>) {
        self.running().pipeline.set_extra_room(bytes);
    }

    /// Whether a trace waits for a worker, or is with one.
    pub(crate) fn is_busy(&self) -> bool {
        self.running().pipeline.traced.backlog() > 0
    }

    /// The workers' backlog, plus the largest count pending in any one output.
    pub(crate) fn pending(&self) -> u64 {
        let backlog = self.running().pipeline.traced.backlog();
        let outputs = self.running().pipeline.output_queues();
        backlog + outputs.map(OutputQueue::awaited).max().unwrap_or(0)
    }

    /// One [watermark](OutputQueue::watermark) for each output.
    #[cfg(feature = "collect")]
    pub(crate) fn output_watermarks(&self) -> Vec<u64> {
        self.running()
            .pipeline
            .output_queues()
            .map(OutputQueue::watermark)
            .collect()
    }

    #[cfg(feature = "collect")]
    pub(crate) fn has_passed(&self, watermarks: &[u64]) -> bool {
        let outputs = self.running().pipeline.output_queues();
        outputs
            .zip(watermarks)
            .all(|(queue, &watermark)| queue.has_passed(watermark))
    }

    #[cfg(feature = "collect")]
    pub(crate) fn state(&self) -> &crate::state::StateDir {
        &self.running().pipeline.state
    }

    /// Waits until the workers have finished with what is queued now.
    pub(crate) fn drain(&self, timeout: Duration) {
        self.running().pipeline.traced.drain(deadline(timeout));
    }

    pub(crate) fn count_untraced_stream(&self, reason: &'static str) {
        self.running().pipeline.untraced_streams.increment(reason);
    }

    pub(crate) fn collect_counters(&self) -> &CollectCounters {
        &self.running().pipeline.collect
    }

    /// This process's host. In a forked child that has none, it is the parent's, whose counters no longer
    /// change.
    fn running(&self) -> &Running {
        self.0.here().unwrap_or(&self.0)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    /// For the copies of bodies, over all listeners.
    #[cfg(feature = "http")]
    pub(crate) fn body_budgets(&self) -> [Arc<Budget>; 2] {
        self.running().body_budgets.clone()
    }
}

impl Running {
    fn reloader(&self) -> Result<&reload::Reloader, Error> {
        (self.reloader.as_ref()).ok_or_else(|| {
            Error::config(
                "the settings are those of `spanloom run`; send SIGHUP to its host".into(),
            )
        })
    }

    fn flush_metrics(&self, deadline: Instant) {
        if let Some(exporter) = &self.metrics_exporter {
            exporter.flush(deadline);
        }
    }

    fn shutdown(&self, timeout: Duration) -> Result<(), Unflushed> {
        let mut stopped = self.stopped.lock();
        let shut_down = || {
            let (pipeline, deadline) = (&self.pipeline, deadline(timeout));
            pipeline.recorder.close(|intake| {
                let queue = &intake.queue;
                while queue.room() == 0 && Instant::now() < deadline {
                    queue.wake();
                    std::thread::sleep(POLL);
                }
            });
            // Reserve part of the timeout for the outputs, so that they can always finish their files.
            let early = deadline - timeout.min(DROP_TIMEOUT) / 10;
            let before_outputs =
                joiner::flush(pipeline, Some("shutdown"), early) + pipeline.drain(early);
            pipeline
                .output_queues()
                .for_each(|queue| queue.close(deadline));
            pipeline.stop();
            self.housekeeper.unpark();
            housekeeper::report(pipeline);
            // The outputs are closing meanwhile.
            self.flush_metrics(deadline);
            unflushed(
                before_outputs,
                pipeline.output_queues().map(|queue| queue.join(deadline)),
            )
        };
        stopped.get_or_insert_with(shut_down).clone()
    }
}

fn deadline(timeout: Duration) -> Instant {
    // `Duration::MAX` is a fair way to say "no limit", and would overflow.
    Instant::now() + timeout.min(Duration::from_secs(1 << 30))
}

fn unflushed(before_outputs: u64, in_outputs: impl Iterator<Item = u64>) -> Result<(), Unflushed> {
    match before_outputs + in_outputs.max().unwrap_or(0) {
        0 => Ok(()),
        traces => Err(Unflushed { traces }),
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.pipeline.recorder.process.is_current() {
            // These are the parent's, and dropping them would wait for its threads.
            std::mem::forget((
                self.pipeline.clone(),
                self.reloader.take(),
                std::mem::take(&mut self.reporter),
                self.metrics_exporter.take(),
            ));
        } else if self.stopped.get_mut().is_none()
            && let Err(error) = self.shutdown(DROP_TIMEOUT)
        {
            log::warn!("{error}");
        }
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").finish_non_exhaustive()
    }
}
