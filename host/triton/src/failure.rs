//! Triton's errors, and the step errors that an ensemble repeats as its own.

use std::cell::Cell;
use std::ptr::null;

use crate::api::{self, ErrorRef, Response};
use crate::contain;

/// gRPC status names, as the proxy uses them, indexed by `TRITONSERVER_Error_Code`.
const KINDS: [&str; 8] = [
    "UNKNOWN",
    "INTERNAL",
    "NOT_FOUND",
    "INVALID_ARGUMENT",
    "UNAVAILABLE",
    "UNIMPLEMENTED",
    "ALREADY_EXISTS",
    "CANCELLED",
];

#[derive(Clone)]
pub(crate) struct Failure {
    pub(crate) kind: &'static str,
    pub(crate) message: String,
}

/// The failure in a response of some request to this model.
pub(crate) struct Cause {
    pub(crate) model: String,
    pub(crate) failure: Failure,
}

thread_local! {
    static LAST_READ: Cell<Option<Cause>> = const { Cell::new(None) };
}

interpose! {
    /// An ensemble reads a step's error here, just before it fails with the same message. This is the only
    /// place to observe an error that a scheduler raises for a step, such as a queue timeout.
    fn TRITONSERVER_InferenceResponseError(response: Response) -> Error {
        let error = api::response_error(response);
        contain(|| {
            let failure = Failure::of(error.as_ref())?;
            let (mut model, mut version) = (null(), 0);
            api::response_model(response, &mut model, &mut version).succeeded();
            let model = api::text(model).into();
            LAST_READ.try_with(|last| last.set(Some(Cause { model, failure }))).ok()
        });
        error
    }
}

impl Failure {
    /// # Safety
    ///
    /// `error` is null or live. It stays the caller's.
    pub(crate) unsafe fn of(error: ErrorRef) -> Option<Self> {
        // SAFETY: see above.
        (!error.is_null()).then(|| unsafe {
            Self {
                kind: KINDS
                    .get(api::error_code(error) as usize)
                    .unwrap_or(&KINDS[0]),
                message: api::text(api::error_message(error)).into(),
            }
        })
    }

    /// # Safety
    ///
    /// `response` is live.
    pub(crate) unsafe fn in_response(response: Response) -> Option<Self> {
        // SAFETY: see above.
        unsafe {
            let error = api::response_error(response);
            let failure = Self::of(error.as_ref());
            error.succeeded();
            failure
        }
    }

    /// The last error that this thread read, if this failure's message ends with that error's message.
    pub(crate) fn cause(&self) -> Option<Cause> {
        let last = LAST_READ.try_with(Cell::take).ok()??;
        self.message
            .ends_with(&last.failure.message)
            .then_some(last)
    }
}
