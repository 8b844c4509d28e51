//! KServe's v2 inference protocol, as Triton speaks it over HTTP and gRPC.
//!
//! Only what a proxy sees is recorded. A model's span runs from the request's last byte to the
//! response's first, or to the last of a stream, and has no queue or compute times.

mod grpc;
mod http;
mod request;
mod response;
mod stream;

use std::borrow::Cow;

use ::http::HeaderMap;
pub(super) use grpc::status_error;
pub(super) use request::RequestCopy;
pub(super) use response::Response;
pub(crate) use stream::Streamed;

use super::failure::{ApiError, Outcome};
use super::{Capture, Limits};
use crate::codec::Unread;
use crate::codec::inflate::Encoding;
use crate::inference::{self as activity, DataType, TensorRole};
use crate::record::Direction;
use crate::record::inference::{Described, Request};
use crate::{SpanHandle, Timestamp, Value};

const GRPC_SERVICE: &str = "/inference.GRPCInferenceService/";
/// Later tensors of a message are not looked at.
const MAX_TENSORS: usize = 1024;
const MAX_PARAMETERS: usize = 256;

#[derive(Clone, PartialEq)]
pub(crate) enum Call {
    Http { model: String, version: String },
    Grpc,
}

/// A request's or a response's body, and what its headers say about reading it.
pub(crate) struct Payload {
    pub(crate) capture: Capture,
    framing: Framing,
}

enum Framing {
    /// The length of the JSON, if binary tensors follow it.
    Http(Option<usize>),
    Grpc(Result<Encoding, Unread>),
}

/// A request or a response, from either protocol.
#[derive(Default)]
struct Message<'a> {
    model: String,
    version: String,
    id: String,
    tensors: Vec<Tensor<'a>>,
    /// Those of a request, if its tensors are wanted.
    parameters: Vec<(String, Value<'static>)>,
    error: Option<String>,
    /// Triton's `triton_final_response`.
    is_final: Option<bool>,
    unread: Option<Unread>,
}

/// The model name, model version and request id from a request's body.
#[derive(Clone, Default)]
pub(in crate::source::wire) struct Names {
    model: String,
    version: String,
    id: String,
}

struct Tensor<'a> {
    name: String,
    dtype: DataType,
    shape: Vec<i64>,
    data: Result<Cow<'a, [u8]>, Unread>,
}

/// When each part of an exchange passed, as far as it got.
pub(super) struct Times {
    pub(super) started: Timestamp,
    pub(super) received: Option<Timestamp>,
    pub(super) responded: Option<Timestamp>,
    pub(super) ended: Option<Timestamp>,
}

impl Call {
    pub(super) fn of_path(path: &str) -> Option<Self> {
        if path.strip_prefix(GRPC_SERVICE) == Some("ModelInfer") {
            return Some(Self::Grpc);
        }
        let (start, verb) = path.rsplit_once('/')?;
        let is_inference = ["infer", "generate", "generate_stream"].contains(&verb);
        let (_, name) = is_inference.then(|| start.rsplit_once("/v2/models/"))??;
        let (model, version) = name.split_once("/versions/").unwrap_or((name, ""));
        let decoded = |text| {
            percent_encoding::percent_decode_str(text)
                .decode_utf8_lossy()
                .into()
        };
        Some(Self::Http {
            model: decoded(model),
            version: decoded(version),
        })
    }

    pub(super) fn is_stream(path: &str) -> bool {
        path.strip_prefix(GRPC_SERVICE) == Some("ModelStreamInfer")
    }

    /// `tensors` says whether their data may be wanted.
    pub(super) fn payload(&self, headers: &HeaderMap, limits: &Limits, tensors: bool) -> Payload {
        match self {
            Self::Http { .. } => http::payload(headers, limits, tensors),
            Self::Grpc => grpc::payload(grpc::encoding(headers), limits, tensors),
        }
    }
}

/// Triton's versions are numbers, and -1 asks for the latest. Other servers have names.
fn record_version(model: &SpanHandle, version: &str) {
    match version.parse::<i64>() {
        Ok(number @ 0..) => model.set_fact("inference.version", number),
        Err(_) if !version.is_empty() => model.set_fact("inference.version_name", version),
        _ => {}
    }
}

/// A fact's integer is signed, so a larger one is kept whole as its digits.
fn unsigned(number: u64) -> Value<'static> {
    i64::try_from(number).map_or_else(|_| number.to_string().into(), Value::from)
}

impl Payload {
    /// For a body that is only bytes.
    pub(super) fn plain(capture: Capture) -> Self {
        Self {
            capture,
            framing: Framing::Http(None),
        }
    }

    /// `max_tensor` is the most bytes of one tensor, if tensors are wanted.
    fn read<T>(
        &self,
        role: TensorRole,
        max_tensor: Option<usize>,
        then: impl FnOnce(Message<'_>) -> T,
    ) -> T {
        let (bytes, incomplete) = self.capture.body_or_head();
        match self.framing {
            Framing::Http(json_length) => then(http::read(
                &bytes,
                incomplete,
                json_length,
                role,
                max_tensor,
            )),
            Framing::Grpc(encoding) => {
                let (bytes, incomplete) =
                    grpc::message_of(&bytes, incomplete, encoding, self.capture.limit());
                then(grpc::read(&bytes, incomplete, role, max_tensor))
            }
        }
    }

    /// Reads a request.
    pub(super) fn names(&self) -> (Names, Option<Unread>) {
        self.read(TensorRole::QueueInput, None, |message| {
            let names = Names {
                model: message.model,
                version: message.version,
                id: message.id,
            };
            (names, message.unread)
        })
    }

    pub(super) fn model(&self) -> String {
        self.read(TensorRole::QueueInput, None, |message| message.model)
    }
}

impl Message<'_> {
    fn add_tensors(&self, span: &SpanHandle, role: TensorRole, time: Timestamp) {
        for (name, value) in &self.parameters {
            Request(span).parameter(name, value.clone());
        }
        for Tensor {
            name,
            dtype,
            shape,
            data,
        } in &self.tensors
        {
            let described = Described {
                role,
                name,
                dtype: *dtype,
                shape,
                time,
            };
            span.add_described(described, data.as_deref().map_err(|&why| why));
        }
    }
}

/// Records one call under its front end's span.
pub(super) fn record(
    span: &SpanHandle,
    call: &Call,
    request: Option<&RequestCopy>,
    response: Option<&Response>,
    times: &Times,
) -> Outcome {
    let (asked, unread) = request.map(RequestCopy::names).unwrap_or_default();
    if let Some(why) = unread {
        span.mark_unread(Direction::Request, why);
    }
    let names = match call {
        Call::Http { .. } => [
            activity::HTTP_RECV_START,
            activity::HTTP_RECV_END,
            activity::HTTP_SEND_START,
            activity::HTTP_SEND_END,
        ],
        Call::Grpc => [
            activity::GRPC_WAITREAD_START,
            activity::GRPC_WAITREAD_END,
            activity::GRPC_SEND_START,
            activity::GRPC_SEND_END,
        ],
    };
    let sent = times.ended.filter(|_| times.responded.is_some());
    for (name, time) in
        names
            .into_iter()
            .zip([Some(times.started), times.received, times.responded, sent])
    {
        if let Some(time) = time {
            span.add_event_at(name, time, []);
        }
    }

    let start = times.received.unwrap_or(times.started);
    let end = match response {
        Some(Response::Streamed(_)) => times.ended,
        _ => times.responded.or(times.ended),
    };
    let model = span.child("model").at(start).start();
    model.add_event_at(activity::REQUEST_START, start, []);
    let mut outcome = Outcome::default();
    // Deferred work does not replace a fact, so the response, which knows the version, goes first.
    if let Some((response, time)) = response.zip(times.responded) {
        let mut record = |message: Message<'_>| {
            record_version(&model, &message.version);
            message.add_tensors(&model, TensorRole::BackendOutput, time);
            outcome.response_unread = message.unread;
            outcome.error = message.error.map(|message| ApiError {
                kind: None,
                message: Some(message),
            });
        };
        match response {
            Response::Whole(payload) => {
                payload.read(TensorRole::BackendOutput, span.tensor_limit(), record)
            }
            Response::Streamed(scan) => record(response::message_of_stream(scan.scanned())),
        }
    }
    let (name, version) = match call {
        Call::Http { model, version } => (model, version),
        Call::Grpc => (&asked.model, &asked.version),
    };
    model.inference(name).request_id(&asked.id);
    record_version(&model, version);
    if let Some(inputs) = request
        .and_then(RequestCopy::payload)
        .filter(|_| span.records_tensors())
    {
        inputs.read(TensorRole::QueueInput, span.tensor_limit(), |message| {
            message.add_tensors(&model, TensorRole::QueueInput, start);
        });
    }
    if let Some(end) = end {
        model.add_event_at(activity::REQUEST_END, end, []);
    }
    outcome.inner = Some(model.handle());
    model.end_at(end.unwrap_or(start));
    outcome
}
