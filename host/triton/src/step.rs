//! The spans of a client's request: one for the front end, and one for each model that works on it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use spanloom::{Span, SpanHandle, Timestamp};

use crate::failure::Failure;
use crate::request::LiveRequest;
use crate::trace::Detached;

/// Owns the spans. They end when Triton has released every trace and sent every last response,
/// since a decoupled model may go on responding after `REQUEST_END`.
pub(crate) struct Tree {
    /// Taken when it ends.
    front_end: Option<Span>,
    steps: Mutex<Vec<(Span, Arc<Step>)>>,
    is_abandoned: AtomicBool,
}

/// One model's handling of a request, which has its own Triton trace id. A `Step` does not keep a span
/// open.
pub(crate) struct Step {
    caller: Caller,
    begun: OnceLock<Begun>,
    /// The latest of its activities and responses, in nanoseconds.
    end: AtomicU64,
    failure: OnceLock<Failure>,
    has_request_end: AtomicBool,
    has_last_response: AtomicBool,
    has_inputs: AtomicBool,
    has_parameters: AtomicBool,
    has_reached_backend: AtomicBool,
    pub(crate) detached: OnceLock<Detached>,
}

pub(crate) enum Caller {
    Client(SpanHandle),
    Ensemble(Arc<Step>),
    /// A model that makes a BLS call, and may recover if that fails.
    Model(Arc<Step>),
}

struct Begun {
    span: SpanHandle,
    model: String,
    number: u64,
}

/// What a step is called.
pub(crate) struct Names<'a> {
    pub(crate) model: &'a str,
    pub(crate) version: i64,
    pub(crate) request_id: &'a str,
    /// Triton's trace id.
    pub(crate) number: u64,
}

/// A step, with a reference that keeps its tree's spans open.
#[derive(Clone)]
pub(crate) struct OpenStep {
    pub(crate) tree: Arc<Tree>,
    pub(crate) step: Arc<Step>,
}

impl OpenStep {
    pub(crate) fn first(front_end: Span) -> Self {
        Self {
            step: Step::new(Caller::Client(front_end.handle())),
            tree: Arc::new(Tree {
                front_end: Some(front_end),
                steps: Mutex::default(),
                is_abandoned: false.into(),
            }),
        }
    }

    pub(crate) fn child(&self, caller: fn(Arc<Step>) -> Caller) -> Self {
        Self {
            tree: self.tree.clone(),
            step: Step::new(caller(self.step.clone())),
        }
    }

    pub(crate) fn records_tensors(&self) -> bool {
        (self.tree.front_end.as_ref()).is_some_and(|span| span.records_tensors())
    }

    /// Starts its span, unless that has been done.
    pub(crate) fn begin(&self, time: Timestamp, names: &Names<'_>) {
        let parent = match &self.step.caller {
            Caller::Client(front_end) => Some(front_end),
            Caller::Ensemble(step) | Caller::Model(step) => step.span(),
        };
        let Some(parent) = parent else { return };
        self.step.begun.get_or_init(|| {
            let span = parent.child("model").at(time).start();
            let version = Some(names.version).filter(|&version| version >= 0);
            span.inference(names.model)
                .version(version)
                .request_id(names.request_id);
            span.set_fact("request.number", names.number);
            let begun = Begun {
                span: span.handle(),
                model: names.model.into(),
                number: names.number,
            };
            // Keep only recorded spans, so that the trace's size limit bounds this list too.
            if span.is_recording() {
                self.tree.steps().push((span, self.step.clone()));
            }
            begun
        });
    }

    /// Notes a response to a request that was submitted through the API.
    pub(crate) fn respond(&self, failure: Option<Failure>) {
        let now = self.step.extend_to_now();
        if let Caller::Client(front_end) = &self.step.caller {
            front_end.add_event_at(spanloom::inference::INFER_RESPONSE_COMPLETE, now, []);
        }
        let Some(failure) = failure else { return };
        if let Some(cause) = failure.cause()
            && let Some(step) = self.tree.only_waiting_step_of(&cause.model)
        {
            step.fail(&cause.failure);
        }
        self.step.fail(&failure);
    }

    /// The ids of finished traces that Triton will never release. That happens when an ensemble fails while
    /// another of its steps is still running.
    pub(crate) fn abandoned_traces(&self) -> Vec<u64> {
        if !self.step.has_failed() {
            return Vec::new();
        }
        let steps = self.tree.steps();
        let steps = steps.iter().map(|(_, step)| &**step);
        let is_left_behind = |step: &Step| {
            step.ensemble().is_some_and(Step::has_failed)
                && !step.has_failed()
                && !step.has_last_response.load(Relaxed)
        };
        if !steps.clone().any(is_left_behind) {
            return Vec::new();
        }
        self.tree.is_abandoned.store(true, SeqCst);
        let failed_ensembles =
            (steps.clone().filter_map(Step::ensemble)).filter(|step| step.has_failed());
        let ended = steps.filter(|step| step.has_request_end.load(SeqCst));
        (failed_ensembles.chain(ended))
            .filter_map(|step| Some(step.begun.get()?.number))
            .collect()
    }
}

impl Tree {
    /// Whether Triton will not release this tree's traces, so that `REQUEST_END` may be a step's last
    /// callback.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(SeqCst)
    }

    fn steps(&self) -> MutexGuard<'_, Vec<(Span, Arc<Step>)>> {
        self.steps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The ensemble's step of this model that no backend has seen. `None` if several match, or if a
    /// backend has reported that model's failure itself.
    fn only_waiting_step_of(&self, model: &str) -> Option<Arc<Step>> {
        let steps = self.steps();
        let of_model = steps.iter().map(|(_, step)| step).filter(|step| {
            step.ensemble().is_some() && step.begun.get().is_some_and(|begun| begun.model == model)
        });
        if of_model.clone().any(|step| step.has_failed()) {
            return None;
        }
        let mut found = of_model
            .filter(|step| !step.has_reached_backend() && !step.has_request_end.load(Relaxed));
        found.next().filter(|_| found.next().is_none()).cloned()
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let mut last = None;
        for (span, step) in std::mem::take(&mut *self.steps()) {
            step.fail_if_refused();
            if let end @ 1.. = step.end.load(Relaxed) {
                last = last.max(Some(end));
                span.end_at(Timestamp::from_monotonic_nanos(end));
            }
        }
        if let Some((front_end, last)) = self.front_end.take().zip(last) {
            front_end.end_at(Timestamp::from_monotonic_nanos(last));
        }
    }
}

impl Step {
    fn new(caller: Caller) -> Arc<Self> {
        Arc::new(Self {
            caller,
            begun: OnceLock::new(),
            end: 0.into(),
            failure: OnceLock::new(),
            has_request_end: false.into(),
            has_last_response: false.into(),
            detached: OnceLock::new(),
            has_inputs: false.into(),
            has_parameters: false.into(),
            has_reached_backend: false.into(),
        })
    }

    fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    fn ensemble(&self) -> Option<&Self> {
        match &self.caller {
            Caller::Ensemble(ensemble) => Some(ensemble),
            _ => None,
        }
    }

    /// Its span, once it has begun.
    pub(crate) fn span(&self) -> Option<&SpanHandle> {
        self.begun.get().map(|begun| &begun.span)
    }

    pub(crate) fn span_with_tensors(&self) -> Option<&SpanHandle> {
        self.span().filter(|span| span.records_tensors())
    }

    pub(crate) fn extend_to(&self, nanos: u64) {
        self.end.fetch_max(nanos, Relaxed);
    }

    pub(crate) fn extend_to_now(&self) -> Timestamp {
        let mut now = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: it writes `now`. This is Triton's clock, and needs no system call.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
        let nanos = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
        self.extend_to(nanos);
        Timestamp::from_monotonic_nanos(nanos)
    }

    /// Marks the step as failed. The failure propagates to its ensemble or the client's span, but not to a
    /// BLS caller.
    pub(crate) fn fail(&self, failure: &Failure) {
        if let Some(span) = self.span()
            && self.failure.set(failure.clone()).is_ok()
        {
            span.record_upstream_error(failure.kind, &failure.message);
            match &self.caller {
                Caller::Client(span) => span.record_upstream_error(failure.kind, &failure.message),
                Caller::Ensemble(ensemble) => ensemble.fail(failure),
                Caller::Model(_) => {}
            }
        }
    }

    pub(crate) fn note_last_response(&self) {
        self.has_last_response.store(true, Relaxed);
    }

    pub(crate) fn note_request_end(&self) {
        self.has_request_end.store(true, SeqCst);
    }

    /// Gives the ensemble's error to a step that its scheduler rejected, for example because a queue was
    /// full. Such a step has no response and no `REQUEST_END`.
    fn fail_if_refused(&self) {
        if let Some(ensemble) = self.ensemble()
            && let Some(failure) = ensemble.failure.get()
            && !self.has_request_end.load(Relaxed)
            && !self.has_reached_backend()
        {
            self.fail(failure);
        }
    }

    /// Records the request's parameters, on the first call only.
    pub(crate) fn record_parameters(&self, request: &LiveRequest) {
        if let Some(Begun { span, model, .. }) = self.begun.get()
            && span.records_tensors()
            && !self.has_parameters.swap(true, Relaxed)
        {
            request.record_parameters(span.inference(model));
        }
    }

    /// Marks the inputs as recorded. Returns whether they already were.
    pub(crate) fn note_inputs(&self) -> bool {
        self.has_inputs.swap(true, Relaxed)
    }

    pub(crate) fn reach_backend(&self) {
        self.has_reached_backend.store(true, Relaxed);
    }

    pub(crate) fn has_reached_backend(&self) -> bool {
        self.has_reached_backend.load(Relaxed)
    }
}
