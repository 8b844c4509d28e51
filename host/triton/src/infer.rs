//! Requests, from their creation to their last response.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use spanloom::{Span, Timestamp};

use crate::api::{
    self, Allocator, ErrorRef, Request, Response, ResponseFn, Server, Trace, UserData,
};
use crate::failure::Failure;
use crate::request::LiveRequest;
use crate::server::{self, Running};
use crate::step::{Caller, Names, OpenStep};
use crate::{Registry, contain, trace};

/// Each request's model, version and response callback, which Triton's API cannot query.
static REQUESTS: Registry<Request, Created> = LazyLock::new(Default::default);
/// Keys for the requests that have no trace, far above the ids that Triton gives.
static NEXT_UNRECORDED_KEY: AtomicU64 = AtomicU64::new(1 << 62);
/// Requests that await their last response, keyed by trace id. The id is the `userp` of [`on_response`]. A
/// pointer would be unsafe, because an ensemble whose branches fail together can send two final responses.
static AWAITED: Registry<u64, Awaited> = LazyLock::new(Default::default);

#[derive(Clone)]
struct Created {
    model: Arc<str>,
    version: i64,
    callback: Option<Callback>,
    /// Whether our callback is installed in place of `callback`. This matters because a program may
    /// resubmit a request.
    is_wrapped: bool,
}

/// Where a request's responses go.
#[derive(Clone, Copy)]
struct Callback {
    allocator: Allocator,
    allocator_data: UserData,
    function: ResponseFn,
    data: UserData,
}

#[derive(Clone)]
struct Awaited {
    /// Absent for a request that is not recorded.
    open: Option<OpenStep>,
    /// Keeps an unrecorded request counted as in flight.
    _unrecorded: Option<Arc<Span>>,
    callback: Callback,
}

/// A request whose responses pass through [`on_response`].
enum Watched {
    Recorded(Submission),
    /// With its key in [`AWAITED`].
    Unrecorded(u64),
}

/// A request that is recorded, on its way into Triton.
struct Submission {
    open: OpenStep,
    created: Created,
    trace: Trace,
    trace_id: u64,
    owns_trace: bool,
}

interpose! {
    fn TRITONSERVER_InferenceRequestNew(
        request: *mut Request, server: Server, model: *const c_char, version: i64,
    ) -> Error {
        let error = api::request_new(request, server, model, version);
        if error.is_null() && server::running().is_some() {
            contain(|| {
                let model = api::text(model).into();
                REQUESTS.insert(*request, Created { model, version, callback: None, is_wrapped: false })
            });
        }
        error
    }

    fn TRITONSERVER_InferenceRequestDelete(request: Request) -> Error {
        contain(|| REQUESTS.remove(&request));
        api::request_delete(request)
    }

    fn TRITONSERVER_InferenceRequestSetResponseCallback(
        request: Request, allocator: Allocator, allocator_data: UserData,
        function: Option<ResponseFn>, data: UserData,
    ) -> Error {
        contain(|| {
            if let Some(mut created) = REQUESTS.get_mut(&request) {
                created.callback = function.map(|function| Callback { allocator, allocator_data, function, data });
                created.is_wrapped = false;
            }
        });
        api::request_set_response_callback(request, allocator, allocator_data, function, data)
    }

    fn TRITONSERVER_ServerInferAsync(server: Server, request: Request, trace: Trace) -> Error {
        let submission = match contain(|| Watched::new(&LiveRequest::new(request), trace)).flatten() {
            Some(Watched::Recorded(submission)) => submission,
            other => {
                let error = api::infer_async(server, request, trace);
                if let Some(Watched::Unrecorded(key)) = other.filter(|_| !error.is_null()) {
                    contain(|| AWAITED.remove(&key));
                }
                return error;
            }
        };
        let error = trace::submitting(submission.trace_id, request, || {
            api::infer_async(server, request, submission.trace)
        });
        contain(|| submission.finish(request, error.as_ref()));
        error
    }
}

impl Watched {
    /// # Safety
    ///
    /// `given` is null or live.
    unsafe fn new(request: &LiveRequest, given: Trace) -> Option<Self> {
        let (created, callback) = {
            let mut entry = REQUESTS.get_mut(&request.handle())?;
            let (created, callback) = (entry.clone(), entry.callback?);
            entry.is_wrapped = false;
            (created, callback)
        };
        if created.is_wrapped {
            callback.set_on(request, callback.function, callback.data);
        }
        let running = server::running();
        // SAFETY: see above.
        let parent_id = (!given.is_null()).then(|| unsafe { trace::ids(given) }.1);
        let open = match parent_id {
            Some(parent @ 1..) => trace::caller(parent)?.child(Caller::Model),
            // Like Triton, we trace a BLS call only as a part of its caller's trace. Sampled on their
            // own, such calls would upset the rate.
            _ if is_in_backend(callback.function) => return None,
            _ => {
                let front_end = sample(running.as_ref()?, request, &created.model);
                if !front_end.is_recording() {
                    return front_end
                        .is_in_flight()
                        .then(|| Self::unrecorded(request, callback, front_end));
                }
                OpenStep::first(front_end)
            }
        };
        let trace = match given.is_null() {
            true => trace::create(open.records_tensors())?,
            false => given,
        };
        // SAFETY: it is the caller's, or new.
        let (trace_id, _) = unsafe { trace::ids(trace) };
        trace::expect(trace_id, open.clone());

        let awaited = Awaited {
            open: Some(open.clone()),
            _unrecorded: None,
            callback,
        };
        awaited.watch(request, trace_id);
        let owns_trace = given.is_null();
        Some(Self::Recorded(Submission {
            open,
            created,
            trace,
            trace_id,
            owns_trace,
        }))
    }

    fn unrecorded(request: &LiveRequest, callback: Callback, span: Span) -> Self {
        let key = NEXT_UNRECORDED_KEY.fetch_add(1, Relaxed);
        let awaited = Awaited {
            open: None,
            _unrecorded: Some(span.into()),
            callback,
        };
        awaited.watch(request, key);
        Self::Unrecorded(key)
    }
}

impl Awaited {
    /// Has the request's responses pass through [`on_response`].
    fn watch(self, request: &LiveRequest, key: u64) {
        let callback = self.callback;
        AWAITED.insert(key, self);
        let data = UserData(std::ptr::without_provenance_mut(key as usize));
        callback.set_on(request, on_response, data);
        if let Some(mut entry) = REQUESTS.get_mut(&request.handle()) {
            entry.is_wrapped = true;
        }
    }
}

impl Submission {
    /// # Safety
    ///
    /// `error` is what `TRITONSERVER_ServerInferAsync` has returned. Unless it is null, `request` is
    /// still live.
    unsafe fn finish(self, request: Request, error: ErrorRef) {
        let has_begun = self.open.step.span().is_some();
        // Triton rejects a bad shape before it touches the trace, and then never releases the trace.
        let is_untouched = !has_begun && trace::forget(self.trace_id);
        // SAFETY: see above.
        let Some(failure) = (unsafe { Failure::of(error) }) else {
            return;
        };
        // SAFETY: Triton has refused it, so it is still the caller's.
        let request = unsafe { LiveRequest::new(request) };
        let names = Names {
            model: &self.created.model,
            version: self.created.version,
            request_id: &request.id(),
            number: self.trace_id,
        };
        self.open.begin(Timestamp::now(), &names);
        self.open.step.extend_to_now();
        self.open.step.fail(&failure);
        AWAITED.remove(&self.trace_id);
        if is_untouched && self.owns_trace {
            // SAFETY: Triton has not taken it.
            unsafe { api::trace_delete(self.trace) }.succeeded();
        }
    }
}

fn sample(running: &Running, request: &LiveRequest, model: &str) -> Span {
    let builder = running.tracer.request("request").parent(request.parent());
    builder.model(model).start()
}

impl Callback {
    fn set_on(self, request: &LiveRequest, function: ResponseFn, data: UserData) {
        // SAFETY: the request is live, and has not been submitted.
        unsafe {
            api::request_set_response_callback(
                request.handle(),
                self.allocator,
                self.allocator_data,
                Some(function),
                data,
            )
        }
        .succeeded();
    }
}

unsafe extern "C-unwind" fn on_response(response: Response, flags: u32, data: UserData) {
    let (id, is_last) = (data.0.addr() as u64, flags & api::RESPONSE_FINAL != 0);
    let awaited = contain(|| {
        if is_last {
            AWAITED.remove(&id).map(|(_, awaited)| awaited)
        } else {
            AWAITED.get(&id).map(|awaited| awaited.clone())
        }
    });
    // SAFETY: the response is live and ours, until the program's callback has it.
    unsafe {
        let Some((open, callback)) = awaited.flatten().map(|own| (own.open, own.callback)) else {
            // This is an extra final response. The program has already freed its `userp`, so delete the
            // response here.
            if !response.is_null() {
                api::inference_response_delete(response).succeeded();
            }
            return;
        };
        let Some(open) = open else {
            return (callback.function)(response, flags, callback.data);
        };
        contain(|| match response.is_null() {
            true => _ = open.step.extend_to_now(),
            false => open.respond(Failure::in_response(response)),
        });
        (callback.function)(response, flags, callback.data);
        contain(move || open.abandoned_traces().into_iter().for_each(trace::detach));
    }
}

/// Whether a callback is in a backend's library, which Triton requires to be `libtriton_NAME.so`.
fn is_in_backend(function: ResponseFn) -> bool {
    /// Caches the results, because `dladdr` takes the loader's lock, which is held for a long time while a
    /// model loads.
    static KNOWN: Registry<usize, bool> = LazyLock::new(Default::default);
    let address = function as *const c_void;
    if let Some(known) = KNOWN.get(&address.addr()) {
        return *known;
    }
    // SAFETY: the structure is only pointers, and on success the loader lends a C string.
    let path = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))
    };
    let file = path.and_then(|path| path.to_bytes().rsplit(|&byte| byte == b'/').next());
    let is_in_backend = file.is_some_and(|file| file.starts_with(b"libtriton_"));
    KNOWN.insert(address.addr(), is_in_backend);
    is_in_backend
}
