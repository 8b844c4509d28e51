//! Lets another tracer, such as Triton's own, share a trace with us.
//!
//! A trace has one set of callbacks and one `userp`. The other tracer keeps its `userp`, and each of its
//! callback sets is wrapped in functions that call it first and then call us. So the other tracer works
//! unchanged, whatever happens to our state.

use std::ffi::c_char;
use std::sync::OnceLock;

use crate::api::{self, ActivityFn, ReleaseFn, TensorFn, Trace, UserData};
use crate::{contain, server};

/// The deprecated `TRITONSERVER_TRACE_LEVEL_MIN` and `_MAX`, which both mean timestamps.
const OLDER_LEVELS: u32 = 1 | 2;

static TRACERS: [OnceLock<Callbacks>; CHAINED.len()] = [const { OnceLock::new() }; _];

/// One wrapper for each distinct set of callbacks. Triton's tracer needs three, one for each of its levels.
const CHAINED: [(ActivityFn, TensorFn, ReleaseFn); 6] = [
    chained::<0>(),
    chained::<1>(),
    chained::<2>(),
    chained::<3>(),
    chained::<4>(),
    chained::<5>(),
];

/// Another tracer's callbacks. A callback that its level does not enable is `None`.
#[derive(Clone, Copy)]
struct Callbacks {
    activity: Option<ActivityFn>,
    tensor: Option<TensorFn>,
    release: ReleaseFn,
}

interpose! {
    fn TRITONSERVER_InferenceTraceNew(
        trace: *mut Trace, level: u32, parent: u64,
        activity: Option<ActivityFn>, release: Option<ReleaseFn>, data: UserData,
    ) -> Error {
        match contain(|| share(level, activity, None, release)).flatten() {
            Some((level, ours)) => api::trace_tensor_new(trace, level, parent, Some(ours.0), Some(ours.1), Some(ours.2), data),
            None => api::trace_new(trace, level, parent, activity, release, data),
        }
    }

    fn TRITONSERVER_InferenceTraceTensorNew(
        trace: *mut Trace, level: u32, parent: u64,
        activity: Option<ActivityFn>, tensor: Option<TensorFn>, release: Option<ReleaseFn>, data: UserData,
    ) -> Error {
        match contain(|| share(level, activity, tensor, release)).flatten() {
            Some((level, ours)) => api::trace_tensor_new(trace, level, parent, Some(ours.0), Some(ours.1), Some(ours.2), data),
            None => api::trace_tensor_new(trace, level, parent, activity, tensor, release, data),
        }
    }
}

/// The level and the callbacks that serve both tracers.
fn share(
    level: u32,
    activity: Option<ActivityFn>,
    tensor: Option<TensorFn>,
    release: Option<ReleaseFn>,
) -> Option<(u32, (ActivityFn, TensorFn, ReleaseFn))> {
    let theirs = Callbacks {
        activity: activity.filter(|_| level & (api::LEVEL_TIMESTAMPS | OLDER_LEVELS) != 0),
        tensor: tensor.filter(|_| level & api::LEVEL_TENSORS != 0),
        release: release?,
    };
    let we_may_want_tensors = server::running().as_ref()?.may_record_tensors();
    let is_theirs =
        |slot: &OnceLock<Callbacks>| slot.get_or_init(|| theirs).addresses() == theirs.addresses();
    let index = TRACERS.iter().position(is_theirs)?;
    Some((
        super::level(we_may_want_tensors || theirs.tensor.is_some()),
        CHAINED[index],
    ))
}

impl Callbacks {
    fn addresses(self) -> [usize; 3] {
        [
            self.activity.map_or(0, |function| function as usize),
            self.tensor.map_or(0, |function| function as usize),
            self.release as usize,
        ]
    }
}

const fn chained<const TRACER: usize>() -> (ActivityFn, TensorFn, ReleaseFn) {
    (
        on_activity::<TRACER>,
        on_tensor::<TRACER>,
        on_release::<TRACER>,
    )
}

unsafe extern "C-unwind" fn on_activity<const TRACER: usize>(
    trace: Trace,
    activity: u32,
    nanos: u64,
    data: UserData,
) {
    let theirs = TRACERS[TRACER].get().and_then(|theirs| theirs.activity);
    for callback in theirs.into_iter().chain([super::on_activity as ActivityFn]) {
        // SAFETY: each gets what Triton would have given it.
        unsafe { callback(trace, activity, nanos, data) };
    }
}

unsafe extern "C-unwind" fn on_tensor<const TRACER: usize>(
    trace: Trace,
    activity: u32,
    name: *const c_char,
    dtype: u32,
    base: *const u8,
    bytes: usize,
    shape: *const i64,
    dimensions: u64,
    memory: u32,
    device: i64,
    data: UserData,
) {
    let theirs = TRACERS[TRACER].get().and_then(|theirs| theirs.tensor);
    for callback in theirs.into_iter().chain([super::on_tensor as TensorFn]) {
        // SAFETY: each gets what Triton would have given it.
        unsafe {
            callback(
                trace, activity, name, dtype, base, bytes, shape, dimensions, memory, device, data,
            )
        };
    }
}

unsafe extern "C-unwind" fn on_release<const TRACER: usize>(trace: Trace, data: UserData) {
    // SAFETY: the trace is live until its maker has it back.
    unsafe {
        contain(|| super::detach(super::ids(trace).0));
        if let Some(theirs) = TRACERS[TRACER].get() {
            (theirs.release)(trace, data);
        }
    }
}
