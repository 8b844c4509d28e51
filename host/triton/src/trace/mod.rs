//! Triton's traces: the callbacks that give each step's times and tensors.
//!
//! A callback finds its step by the trace's id, and never through its `userp`. Triton gives that
//! pointer to every child, and may release a child after all the others.

mod chain;
mod detached;

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::LazyLock;

use spanloom::inference::TensorRole;
use spanloom::{SpanHandle, Timestamp};

pub(crate) use self::detached::Detached;
use crate::api::{self, Trace, UserData, get};
use crate::request::LiveRequest;
use crate::step::{Caller, Names, OpenStep};
use crate::tensor::{self, Buffer, Header};
use crate::{Registry, contain, logger};

// Of `TRITONSERVER_InferenceTraceActivity`.
const REQUEST_START: u32 = 0;
const REQUEST_END: u32 = 6;
const TENSOR_QUEUE_INPUT: u32 = 7;
const TENSOR_BACKEND_INPUT: u32 = 8;
const TENSOR_BACKEND_OUTPUT: u32 = 9;
const CUSTOM_ACTIVITY: u32 = 10;

/// The steps whose traces Triton has not released, by the trace's id.
static STEPS: Registry<u64, OpenStep> = LazyLock::new(Default::default);

thread_local! {
    /// The request that this thread is handing to Triton, and its trace's id.
    static SUBMITTING: Cell<Option<(u64, api::Request)>> = const { Cell::new(None) };
}

/// A trace that reports to us alone.
pub(crate) fn create(with_tensors: bool) -> Option<Trace> {
    let (level, nothing) = (level(with_tensors), UserData(std::ptr::null_mut()));
    // SAFETY: the callbacks are static.
    get(|trace| unsafe {
        api::trace_tensor_new(
            trace,
            level,
            0,
            Some(on_activity),
            Some(on_tensor),
            Some(on_release),
            nothing,
        )
    })
}

fn level(with_tensors: bool) -> u32 {
    api::LEVEL_TIMESTAMPS | if with_tensors { api::LEVEL_TENSORS } else { 0 }
}

/// Its id, and its parent's or 0.
///
/// # Safety
///
/// `trace` is live.
pub(crate) unsafe fn ids(trace: Trace) -> (u64, u64) {
    // SAFETY: see above.
    unsafe {
        let id = get(|id| api::trace_id(trace, id));
        let parent = get(|id| api::trace_parent_id(trace, id));
        (id.unwrap_or(0), parent.unwrap_or(0))
    }
}

pub(crate) fn expect(id: u64, open: OpenStep) {
    STEPS.insert(id, open);
}

pub(crate) fn step(id: u64) -> Option<OpenStep> {
    STEPS.get(&id).map(|open| open.clone())
}

/// The step that makes a BLS call.
pub(crate) fn caller(id: u64) -> Option<OpenStep> {
    step(id).or_else(|| detached::step(id))
}

/// Stops the trace with this id from keeping its tree open.
pub(crate) fn detach(id: u64) {
    if let Some((_, open)) = STEPS.remove(&id) {
        detached::add(id, open);
    }
}

/// Removes the trace's step. Returns whether it was registered.
pub(crate) fn forget(id: u64) -> bool {
    STEPS.remove(&id).is_some()
}

/// Lends `request` to the `REQUEST_START` that `submit` causes on this thread.
///
/// # Safety
///
/// `request` is live until that activity has returned.
pub(crate) unsafe fn submitting<T>(
    id: u64,
    request: api::Request,
    submit: impl FnOnce() -> T,
) -> T {
    SUBMITTING.set(Some((id, request)));
    let result = submit();
    SUBMITTING.set(None);
    result
}

unsafe extern "C-unwind" fn on_activity(trace: Trace, activity: u32, nanos: u64, _: UserData) {
    // SAFETY: Triton lends the trace for this call. An activity's name is static.
    contain(|| unsafe {
        let time = Timestamp::from_monotonic_nanos(nanos);
        let open = match activity {
            REQUEST_START => begin(trace, time)?,
            _ => step(ids(trace).0)?,
        };
        let custom = (activity == CUSTOM_ACTIVITY).then(|| custom_name(trace, nanos));
        let name = custom
            .flatten()
            .map_or_else(|| api::text(api::activity_name(activity)), Into::into);
        open.step.span()?.add_event_at(&name, time, []);
        // A backend chooses the time of its own activities.
        if activity != CUSTOM_ACTIVITY {
            open.step.extend_to(nanos);
        }
        if activity == REQUEST_END {
            open.step.note_request_end();
            if open.tree.is_abandoned() {
                detach(ids(trace).0);
            }
        }
        Some(())
    });
}

/// # Safety
///
/// `trace` is live.
unsafe fn begin(trace: Trace, time: Timestamp) -> Option<OpenStep> {
    // SAFETY: see above. The trace owns its texts.
    unsafe {
        let (id, parent) = ids(trace);
        // A trace that was not submitted through the API belongs to a step of an ensemble.
        let open = step(id).or_else(|| {
            let open = step(parent)?.child(Caller::Ensemble);
            expect(id, open.clone());
            Some(open)
        })?;
        let names = Names {
            model: &api::text(get(|model| api::trace_model(trace, model))?),
            version: get(|version| api::trace_version(trace, version))?,
            request_id: &api::text(get(|id| api::trace_request_id(trace, id))?),
            number: id,
        };
        open.begin(time, &names);
        if let Some((_, request)) = SUBMITTING.take().filter(|submitted| submitted.0 == id) {
            open.step.record_parameters(&LiveRequest::new(request));
        }
        set_context(trace, open.step.span()?);
        Some(open)
    }
}

/// Sets the context that a model reads with `request.trace().get_context()`, unless Triton's own tracer has
/// set it.
///
/// # Safety
///
/// `trace` is live.
unsafe fn set_context(trace: Trace, span: &SpanHandle) {
    // SAFETY: see above.
    let is_unset = unsafe { context(trace) }.is_empty();
    if let Some(context) = span.context().filter(|_| is_unset) {
        let mut json = serde_json::json!({ "traceparent": context.traceparent() });
        if let Some(state) = context.tracestate() {
            json["tracestate"] = state.into();
        }
        // SAFETY: see above. Triton copies the text.
        unsafe { api::trace_set_context(trace, logger::c_string(&json.to_string()).as_ptr()) }
            .succeeded();
    }
}

/// Triton puts a custom activity's name in the trace's context, under its time.
///
/// # Safety
///
/// `trace` is live.
unsafe fn custom_name(trace: Trace, nanos: u64) -> Option<String> {
    // SAFETY: see above.
    let context: serde_json::Value = serde_json::from_str(&unsafe { context(trace) }).ok()?;
    Some(context.get(nanos.to_string())?.as_str()?.into())
}

/// # Safety
///
/// `trace` is live, and its context is not set while the text is used.
unsafe fn context<'a>(trace: Trace) -> std::borrow::Cow<'a, str> {
    // SAFETY: see above.
    unsafe { api::text(get(|text| api::trace_context(trace, text)).unwrap_or_default()) }
}

unsafe extern "C-unwind" fn on_tensor(
    trace: Trace,
    activity: u32,
    name: *const c_char,
    dtype: u32,
    data: *const u8,
    bytes: usize,
    shape: *const i64,
    dimensions: u64,
    memory: u32,
    device: i64,
    _: UserData,
) {
    // SAFETY: Triton lends all of these for this call.
    contain(|| unsafe {
        let step = step(ids(trace).0)?.step;
        let role = match activity {
            TENSOR_QUEUE_INPUT => TensorRole::QueueInput,
            TENSOR_BACKEND_INPUT => TensorRole::BackendInput,
            // A backend's outputs are recorded as it sends them.
            TENSOR_BACKEND_OUTPUT if !step.has_reached_backend() => TensorRole::BackendOutput,
            _ => return None,
        };
        if role != TensorRole::BackendOutput {
            step.note_inputs();
        }
        let header = Header {
            name,
            dtype,
            shape,
            dimensions,
        };
        let buffer = Buffer {
            data,
            bytes,
            memory,
            device,
        };
        tensor::record(step.span_with_tensors()?, role, &header, &[buffer]);
        Some(())
    });
}

unsafe extern "C-unwind" fn on_release(trace: Trace, _: UserData) {
    // SAFETY: Triton gives the trace back for good.
    contain(|| unsafe {
        let (id, _) = ids(trace);
        detach(id);
        detached::delete_with_its_step(id, trace);
    });
}
