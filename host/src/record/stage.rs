//! Stages: the parts of a pipeline, which may run in several threads and processes.
//!
//! A stage is a span with a module and a level. It is left out if its level is above
//! `sampling.detail`, or its module is not in `sampling.modules`. Each outermost stage links to the
//! one before it. The built-in `diffusion` plugin names and adds up those of the module `diffusion`.
//!
//! ```
//! # let host = spanloom::Host::builder().build()?;
//! # let tracer = host.tracer();
//! let request = tracer.request("generate").start();
//! request.stage("diffusion", "scheduler_dispatch", 1).end();
//! let message = request.handoff().map(|context| context.to_string());
//!
//! // In the next process:
//! spanloom::stage::label_thread("worker", &[("tp", 0)]);
//! let context = message.and_then(|text| text.parse().ok());
//! let work = tracer.request("worker").parent(context).start();
//! work.in_stage("diffusion", "gpu_forward", 2, |_stage| Ok::<_, std::io::Error>(()))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::cell::RefCell;
use std::fmt::Display;

use super::{Span, SpanHandle, Timestamp};
use crate::model::{SpanContext, SpanId};

/// Our member of `tracestate`. Its value is the detail level, and `:` and the last stage's id.
const MEMBER: &str = "spanloom=";

thread_local! {
    /// The attributes of the stages that start on this thread: its label, and its ranks.
    static THREAD: RefCell<Option<(String, Ranks)>> = const { RefCell::new(None) };
}

type Ranks = Vec<(String, u32)>;

/// Labels the stages that start on this thread from now on.
///
/// They get `thread.name` and `process.pid`, and `thread.rank.KIND` for each of `ranks`, such as
/// `("tp", 1)` for tensor parallelism.
pub fn label_thread(label: &str, ranks: &[(&str, u32)]) {
    let ranks = ranks
        .iter()
        .map(|(kind, rank)| (format!("thread.rank.{kind}"), *rank));
    THREAD.set(Some((label.into(), ranks.collect())));
}

impl SpanHandle {
    /// Starts a stage under this span. `level` is from 1, and higher for finer detail.
    pub fn stage(&self, module: &str, name: &str, level: u8) -> Span {
        self.start_stage(module, name, level, None)
    }

    /// Like [`stage`](Self::stage), with an explicit start time.
    pub fn stage_at(
        &self,
        module: &str,
        name: &str,
        level: u8,
        start: impl Into<Timestamp>,
    ) -> Span {
        self.start_stage(module, name, level, Some(start.into()))
    }

    fn start_stage(&self, module: &str, name: &str, level: u8, start: Option<Timestamp>) -> Span {
        let Some(parent) = self.live() else {
            return self.child(name).start();
        };
        let modules = &parent.slot.intake.modules;
        let wanted = modules.is_empty() || modules.iter().any(|wanted| wanted == module);
        let stage = self.child(name).detail(level).only_if(wanted);
        let mut stage = match start {
            Some(start) => stage.at(start).start(),
            None => stage.start(),
        };
        let (Some(live), Some(context)) = (
            stage.0.live.as_mut().filter(|live| !live.skipped),
            &stage.0.context,
        ) else {
            return stage;
        };
        if !std::mem::replace(&mut live.in_stage, true) {
            let mut state = live.slot.state.lock();
            let current = state.generation == live.generation;
            let before = current
                .then(|| state.last_stage.replace(context.span_id))
                .flatten();
            drop(state);
            if let Some(before) = before {
                stage.add_link(&SpanContext::new(context.trace_id, before, true));
            }
        }
        stage.set_fact("stage.module", module);
        stage.set_fact("stage.level", level);
        THREAD.with_borrow(|thread| {
            if let Some((label, ranks)) = thread {
                stage.set_attribute("thread.name", label);
                stage.set_attribute("process.pid", std::process::id());
                ranks
                    .iter()
                    .for_each(|(key, rank)| stage.set_attribute(key, *rank));
            }
        });
        stage
    }

    /// Runs `work` in a stage, which fails if `work` returns an error or panics. The error's text
    /// is content, since it may quote the input.
    pub fn in_stage<T, E: Display>(
        &self,
        module: &str,
        name: &str,
        level: u8,
        work: impl FnOnce(&SpanHandle) -> Result<T, E>,
    ) -> Result<T, E> {
        let stage = self.stage(module, name, level);
        work(&stage).inspect_err(|error| {
            let message = stage.records_content().then(|| error.to_string());
            stage.fail(
                std::any::type_name::<E>(),
                "the stage returned an error",
                message.as_deref(),
                None,
            );
        })
    }

    /// Like [`context`](Self::context), with the trace's detail level and its last stage in
    /// `tracestate`. A request that has this as its parent keeps that level, and its first stage
    /// links to that stage. It survives a process that has tracing off.
    pub fn handoff(&self) -> Option<SpanContext> {
        let mut context = self.context.clone()?;
        if let Some(live) = self.live().filter(|live| !live.measured_only) {
            let state = live.slot.state.lock();
            let last = state
                .last_stage
                .filter(|_| state.generation == live.generation);
            drop(state);
            let ours = format!(
                "{MEMBER}{}:{}",
                live.detail,
                last.map_or(String::new(), |id| id.to_string())
            );
            let theirs = context
                .tracestate()
                .into_iter()
                .flat_map(|state| state.split(','))
                .take(31);
            context.state = Some(
                [&*ours]
                    .into_iter()
                    .chain(theirs)
                    .collect::<Vec<_>>()
                    .join(",")
                    .into(),
            );
        }
        Some(context)
    }
}

/// Takes a handoff's detail level and last stage out of a context.
pub(super) fn take_handoff(context: &mut SpanContext) -> Option<(u8, Option<SpanId>)> {
    let state = context.state.clone()?;
    let ours = state
        .split(',')
        .find_map(|member| member.strip_prefix(MEMBER))?;
    let theirs: Vec<_> = state
        .split(',')
        .filter(|member| !member.starts_with(MEMBER))
        .collect();
    context.state = (!theirs.is_empty()).then(|| theirs.join(",").into());
    let (detail, last) = ours.split_once(':')?;
    Some((
        detail.parse().ok()?,
        u64::from_str_radix(last, 16).ok().and_then(SpanId::new),
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_handoff_is_taken_out_of_any_state(ours in "[0-9]{0,3}:?[0-9a-g]{0,17}", theirs in "[a-z]=[a-z]") {
            let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
            let mut context = SpanContext::parse(parent, Some(&format!("{theirs},{MEMBER}0{ours}"))).unwrap();
            let level = take_handoff(&mut context).map(|(level, _)| level);
            prop_assert_eq!(level, ours.split_once(':').and_then(|(level, _)| format!("0{level}").parse().ok()));
            prop_assert_eq!(context.tracestate(), Some(&*theirs));
        }
    }
}
