//! Reads one of Triton's requests.

use std::borrow::Cow;
use std::ptr::null;

use spanloom::{SpanContext, Value, inference};

use crate::api::{self, Request, get};

const SEQUENCE_FLAGS: [(&str, u32); 2] = [("sequence_start", 1), ("sequence_end", 2)];

/// A request that Triton does not free or change while this value exists. It is only passed by reference,
/// so it cannot outlive the call that created it.
pub(crate) struct LiveRequest(Request);

enum Parameter<'a> {
    Text(Cow<'a, str>),
    Other(Value<'static>),
}

impl LiveRequest {
    /// # Safety
    ///
    /// `request` stays live and unchanged for as long as this exists.
    pub(crate) unsafe fn new(request: Request) -> Self {
        Self(request)
    }

    pub(crate) fn handle(&self) -> Request {
        self.0
    }

    pub(crate) fn id(&self) -> Cow<'_, str> {
        // SAFETY: the request is live, and owns the text.
        unsafe { api::text(get(|id| api::request_id(self.0, id)).unwrap_or_default()) }
    }

    /// The parent context, from the headers that Triton forwards as parameters.
    pub(crate) fn parent(&self) -> Option<SpanContext> {
        let header = |wanted: &str| {
            self.parameters().find_map(|parameter| match parameter {
                (name, Parameter::Text(text)) if name.eq_ignore_ascii_case(wanted) => Some(text),
                _ => None,
            })
        };
        SpanContext::parse(&header("traceparent")?, header("tracestate").as_deref())
    }

    /// Records the request's parameters. Triton stores some, such as `priority`, separately, and these are
    /// recorded under their wire names.
    pub(crate) fn record_parameters(&self, to: inference::Request<'_>) {
        for (name, value) in self.parameters() {
            match value {
                Parameter::Text(text) => to.parameter(&name, &*text),
                Parameter::Other(value) => to.parameter(&name, value),
            };
        }
        for (name, read) in [
            (
                "sequence_id",
                api::request_sequence_number as unsafe fn(_, _) -> _,
            ),
            ("priority", api::request_priority),
            ("timeout", api::request_timeout),
        ] {
            // SAFETY: the request is live.
            if let Some(number @ 1..) = get(|number| unsafe { read(self.0, number) }) {
                let signed = i64::try_from(number).map(Value::from);
                to.parameter(name, signed.unwrap_or_else(|_| number.to_string().into()));
            }
        }
        // SAFETY: the request is live, and owns the text.
        let (sequence, flags) = unsafe {
            let name = get(|name| api::request_sequence_name(self.0, name));
            let flags = get(|flags| api::request_flags(self.0, flags));
            (api::text(name.unwrap_or_default()), flags.unwrap_or(0))
        };
        if !sequence.is_empty() {
            to.parameter("sequence_id", &*sequence);
        }
        for (name, flag) in SEQUENCE_FLAGS {
            if flags & flag != 0 {
                to.parameter(name, true);
            }
        }
    }

    fn parameters(&self) -> impl Iterator<Item = (Cow<'_, str>, Parameter<'_>)> {
        // SAFETY: the request is live.
        let count = get(|count| unsafe { api::request_parameter_count(self.0, count) });
        (0..count.unwrap_or(0)).filter_map(|index| {
            let (mut name, mut kind, mut value) = (null(), 0, null());
            // SAFETY: the request owns the name, and a value of the `TRITONSERVER_ParameterType` given.
            unsafe {
                let error = api::request_parameter(self.0, index, &mut name, &mut kind, &mut value);
                let value = match error.succeeded().then_some(kind)? {
                    0 => Parameter::Text(api::text(value.cast())),
                    1 => Parameter::Other(value.cast::<i64>().read().into()),
                    2 => Parameter::Other((value.cast::<u8>().read() != 0).into()),
                    3 => Parameter::Other(value.cast::<f64>().read().into()),
                    _ => return None,
                };
                Some((api::text(name), value))
            }
        })
    }
}
