//! Requests to models that take and give tensors, as Triton and KServe serve them.
//!
//! A request's first span is its front end. Each model that works on it gets a child span, and
//! the steps of an ensemble or a BLS call are children of the calling model's. Activities are
//! events: the built-in `triton` plugin makes Triton's spans and trace file of them. Any other pair
//! of events `X_START` and `X_END` on a model's span is a custom activity, and becomes a span `X`.
//!
//! ```
//! use spanloom::inference::{self, DataType, TensorRole};
//! # let request = spanloom::SpanHandle::default();
//!
//! request.add_event(inference::HTTP_RECV_START);
//! let model = request.child("model").start();
//! model.inference("resnet").version(1).request_id("r-1");
//! model.add_event(inference::REQUEST_START);
//! model.add_tensor(TensorRole::QueueInput, "IN", DataType::Fp32, &[1], &1.5f32.to_le_bytes());
//! model.add_event(inference::REQUEST_END);
//! ```

use bytes::Bytes;

use super::buffer::{MAX_NAME_BYTES, Target};
use super::value::Repr;
use super::{SpanHandle, Timestamp, Value};
use crate::config::Level;
use crate::model::OwnedValue;
pub use crate::model::tensor::{DataType, TensorRole};
use crate::model::tensor::{RunningStats, Stats, Tensor};
use crate::support::budget::Lease;
use crate::support::{credentials, text};

const MAX_DIMENSIONS: usize = 64;
const UNREADABLE: &str = "unreadable";
pub(crate) const STATISTICS_ONLY: &str = "statistics_only";

macro_rules! activities {
    ($($about:literal $name:ident)*) => {$(
        #[doc = $about]
        pub const $name: &str = stringify!($name);
    )*};
}

activities! {
    "A model's request begins." REQUEST_START
    "It enters the model's queue." QUEUE_START
    "It leaves the queue, and its inputs are prepared." COMPUTE_START
    "The model begins to run." COMPUTE_INPUT_END
    "The model has run, and its outputs are prepared." COMPUTE_OUTPUT_START
    "The outputs are ready." COMPUTE_END
    "A model's request ends." REQUEST_END
    "The front end begins to read an HTTP request." HTTP_RECV_START
    "It has read the request." HTTP_RECV_END
    "It begins to send the response." HTTP_SEND_START
    "It has sent the response." HTTP_SEND_END
    "The front end begins to wait for a gRPC request." GRPC_WAITREAD_START
    "It has read the request." GRPC_WAITREAD_END
    "It begins to send a response, of which a stream may have many." GRPC_SEND_START
    "It has sent a response." GRPC_SEND_END
    "The front end has a whole response." INFER_RESPONSE_COMPLETE
}

/// Sets the facts of a model's request. It comes from [`SpanHandle::inference`].
#[derive(Clone, Copy, Debug)]
pub struct Request<'a>(pub(crate) &'a SpanHandle);

/// A tensor, apart from its data.
#[derive(Clone, Copy)]
pub(crate) struct Described<'a> {
    pub(crate) role: TensorRole,
    pub(crate) name: &'a str,
    pub(crate) dtype: DataType,
    pub(crate) shape: &'a [i64],
    pub(crate) time: Timestamp,
}

/// A copy that counts against `record.max_tensor_memory` for as long as anything holds it.
struct Leased(
    Vec<u8>,
    #[expect(dead_code, reason = "it is kept to be dropped")] Lease,
);

impl<'a> Described<'a> {
    pub(crate) fn now(role: TensorRole, name: &'a str, dtype: DataType, shape: &'a [i64]) -> Self {
        Self {
            role,
            name,
            dtype,
            shape,
            time: Timestamp::now(),
        }
    }
}

impl AsRef<[u8]> for Leased {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Request<'_> {
    /// The model's version: the fact `inference.version`.
    pub fn version(self, version: impl Into<Option<i64>>) -> Self {
        if let Some(version) = version.into() {
            self.0.set_fact("inference.version", version);
        }
        self
    }

    /// The id that the client gave, unless it is empty: the fact `inference.request_id`.
    pub fn request_id(self, id: &str) -> Self {
        if !id.is_empty() {
            self.0.set_fact("inference.request_id", id);
        }
        self
    }

    /// One of the request's parameters, such as `sequence_id`: the fact `inference.parameter.NAME`.
    ///
    /// Like a tensor's data it is recorded at level `TENSORS`, and is sensitive. Triton makes
    /// parameters of the headers that it forwards, so credentials and trace context are left out.
    pub fn parameter<'v>(self, name: &str, value: impl Into<Value<'v>>) -> Self {
        if self.0.records_tensors() {
            let (lower, value) = (name.to_ascii_lowercase(), value.into());
            let has_scheme = match &value.0 {
                Repr::Text(text) => credentials::has_scheme(text.as_bytes()),
                Repr::Owned(OwnedValue::Text(text)) => credentials::has_scheme(text.as_bytes()),
                _ => false,
            };
            let is_context = ["traceparent", "tracestate", "baggage"].contains(&&*lower);
            if !has_scheme && !is_context && !credentials::is_credential(&lower) {
                let key = format!("inference.parameter.{name}");
                self.0.set(Target::Fact, &key, value, true);
            }
        }
        self
    }
}

impl SpanHandle {
    /// Marks this span as one model's handling of a request: the fact `inference.model`.
    pub fn inference(&self, model: &str) -> Request<'_> {
        self.set_fact("inference.model", text::head(model, MAX_NAME_BYTES));
        Request(self)
    }

    /// Whether this span is recorded, and tensors with it (level `TENSORS`).
    pub fn records_tensors(&self) -> bool {
        self.recording()
            .is_some_and(|live| live.level.contains(Level::TENSORS))
    }

    /// Copies a tensor from host memory, at level `TENSORS`. `data` is row-major.
    ///
    /// Everything else is done off this thread. A tensor over `record.max_tensor_size`, or that
    /// does not fit in `record.max_tensor_memory`, is read once here, for its statistics, and keeps
    /// no data. One whose data disagrees with its shape is marked.
    pub fn add_tensor(
        &self,
        role: TensorRole,
        name: &str,
        dtype: DataType,
        shape: &[i64],
        data: &[u8],
    ) {
        if self.records_tensors() {
            self.add_described(Described::now(role, name, dtype, shape), Ok(data));
        }
    }

    /// Like [`add_tensor`](Self::add_tensor), for data that has to be gathered or converted first.
    ///
    /// `read` gives its `bytes` to the function that it is called with, in order and in pieces of
    /// any size. If it returns false, the tensor has the problem `unreadable`.
    pub fn add_tensor_in_pieces(
        &self,
        role: TensorRole,
        name: &str,
        dtype: DataType,
        shape: &[i64],
        bytes: usize,
        read: impl FnOnce(&mut dyn FnMut(&[u8])) -> bool,
    ) {
        if self.records_tensors() {
            self.add_pieces(Described::now(role, name, dtype, shape), bytes, read);
        }
    }

    fn add_pieces(
        &self,
        tensor: Described<'_>,
        bytes: usize,
        read: impl FnOnce(&mut dyn FnMut(&[u8])) -> bool,
    ) {
        let (data, stats) = match self.lease_tensor(bytes) {
            Ok(lease) => {
                let mut data = Vec::with_capacity(bytes);
                let is_read =
                    read(&mut |piece| data.extend_from_slice(piece)) && data.len() <= bytes;
                let data = is_read.then(|| Bytes::from_owner(Leased(data, lease)));
                (data.ok_or(UNREADABLE), None)
            }
            Err(problem) => match RunningStats::new(tensor.dtype) {
                None => (Err(problem), None),
                Some(mut stats) => {
                    if read(&mut |piece| stats.add(piece)) {
                        (Err(problem), Some(stats.finish()))
                    } else {
                        (Err(UNREADABLE), None)
                    }
                }
            },
        };
        self.push_tensor(tensor, data, stats);
    }

    /// Whether the data of a tensor of this size may be kept. If not, at most statistics are computed, so
    /// the order of its elements does not matter.
    pub fn copies_tensor_of(&self, bytes: usize) -> bool {
        (self.recording())
            .is_some_and(|live| !live.statistics_only && bytes <= live.slot.intake.max_tensor)
    }

    /// Returns a handle to this span that records tensors' statistics without their data. It does so at
    /// every level, unless the request is only measured.
    pub fn statistics_only(&self) -> Self {
        let mut handle = self.clone();
        if let Some(live) = handle.live.as_mut().filter(|live| !live.measured_only) {
            live.level = live.level | Level::TENSORS;
            live.statistics_only = true;
        }
        handle
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn is_statistics_only(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.statistics_only)
    }

    /// The most bytes of one tensor, if tensors are recorded.
    pub(crate) fn tensor_limit(&self) -> Option<usize> {
        Some(
            self.recording()
                .filter(|_| self.records_tensors())?
                .slot
                .intake
                .max_tensor,
        )
    }

    /// `data` is the bytes, or why there are none.
    pub(crate) fn add_described(&self, tensor: Described<'_>, data: Result<&[u8], &'static str>) {
        match data {
            _ if !self.records_tensors() => {}
            Ok(data) => self.add_pieces(tensor, data.len(), |take| {
                take(data);
                true
            }),
            Err(problem) => drop(self.push_tensor(tensor, Err(problem), None)),
        }
    }

    /// Reserves memory for a copy of a tensor, or returns the reason why it cannot be copied.
    pub(super) fn lease_tensor(&self, bytes: usize) -> Result<Lease, &'static str> {
        let live = self.recording().ok_or("dropped")?;
        let intake = &live.slot.intake;
        let mut lease = intake.tensor_budget.lease();
        if live.statistics_only {
            Err(STATISTICS_ONLY)
        } else if bytes > intake.max_tensor {
            Err("too_large")
        } else if lease.grow(bytes) {
            Ok(lease)
        } else {
            Err("over_budget")
        }
    }

    /// Adds the tensor to the buffer, and returns its number there.
    pub(super) fn push_tensor(
        &self,
        tensor: Described<'_>,
        data: Result<Bytes, &'static str>,
        stats: Option<Stats>,
    ) -> Option<u32> {
        let made = Tensor {
            name: text::head(tensor.name, MAX_NAME_BYTES).into(),
            role: tensor.role,
            dtype: tensor.dtype,
            shape: tensor.shape.iter().take(MAX_DIMENSIONS).copied().collect(),
            time: 0,
            problem: data.as_ref().err().copied(),
            data: data.ok(),
            stats,
        };
        self.write(|buffer, span| buffer.tensor(span, made, tensor.time))?
    }
}

pub(crate) fn leased_copy(data: &[u8], lease: Lease) -> Bytes {
    Bytes::from_owner(Leased(data.into(), lease))
}
