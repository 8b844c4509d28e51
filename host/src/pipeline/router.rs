//! Routes each trace to the outputs whose filters accept it, applying each output's plugins and content
//! setting.

use smallvec::SmallVec;

use super::{Output, Pipeline};
use super::{sample_marks, span_limits};
use crate::model::Trace;
use crate::output::{FanOut, OutputQueue};
use crate::plugin::Chain;

/// Each worker has one, since plugin instances are not shared between threads.
pub(super) struct Router<'a> {
    pipeline: &'a Pipeline,
    /// Each output, with the plugins that run for it alone.
    routes: Vec<(&'a Output, Chain)>,
    fan_out: FanOut,
}

impl<'a> Router<'a> {
    pub(super) fn new(pipeline: &'a Pipeline) -> Self {
        let route = |output: &'a Output| {
            let names = output.settings.plugins.clone();
            (
                output,
                Chain::new(pipeline.plugins.load_full(), Some(names)),
            )
        };
        Self {
            pipeline,
            routes: pipeline.outputs.iter().map(route).collect(),
            fan_out: FanOut::default(),
        }
    }

    /// Whether some output takes the requests that are not sampled.
    pub(super) fn takes_all(&self) -> bool {
        (self.routes.iter()).any(|(output, _)| output.takes_all_requests)
    }

    /// Sends `trace` to the outputs, and may leave it empty. `is_marked` means that this host added the
    /// `spanloom.sampling.*` attributes.
    pub(super) fn send(&mut self, trace: &mut Trace, is_sampled: bool, is_marked: bool) {
        let mut sharing = SmallVec::<[&OutputQueue; 4]>::new();
        let limits = self.pipeline.span_limits.as_ref();
        let mut deliver = |trace: &mut Trace, queues: &[&OutputQueue], limits| {
            if let Some(limits) = limits {
                span_limits::apply(limits, trace);
            }
            self.fan_out.send(trace, queues);
        };
        for (output, plugins) in &mut self.routes {
            let Output {
                queue, settings, ..
            } = output;
            if !is_sampled && !output.takes_all_requests {
                continue;
            }
            if !settings.only.admits(trace) {
                queue.filtered.increment();
                continue;
            }
            let removes_marks = is_marked && output.takes_all_requests;
            let skips_limits = limits.is_some() && output.is_usage_log;
            if settings.content && settings.plugins.is_empty() && !removes_marks && !skips_limits {
                sharing.push(queue);
                continue;
            }
            let mut copy = trace.clone();
            if removes_marks {
                sample_marks::remove(&mut copy);
            }
            plugins.follow(&self.pipeline.plugins.load());
            if plugins
                .run(&mut copy, &self.pipeline.content_filter)
                .is_err()
            {
                queue.count_withheld();
            } else if copy.discarded {
                queue.filtered.increment();
            } else {
                if !settings.content {
                    self.pipeline.content_filter.apply(&mut copy);
                }
                deliver(&mut copy, &[queue], limits.filter(|_| !skips_limits));
            }
        }
        if !sharing.is_empty() {
            deliver(trace, &sharing, limits);
        }
    }
}
