//! Tensors and timings that a GPU delivers asynchronously.

use super::buffer::{Op, Packed};
use super::inference::{Described, leased_copy};
use super::{Span, SpanHandle, Timestamp};
use crate::model::mark;
use crate::model::tensor::Stats;
use crate::support::budget::Lease;

/// A tensor whose data is still to come.
pub(crate) struct AwaitedTensor {
    hold: Hold,
    number: u32,
}

/// A span whose device time is still to come.
pub(crate) struct AwaitedTime(Hold);

/// Keeps a span in its buffer, and the trace open, until the `Hold` is dropped.
struct Hold {
    span: SpanHandle,
    _holds_trace_open: Span,
}

impl SpanHandle {
    /// Adds a tensor whose data comes later, and has `problem` until then.
    pub(crate) fn await_tensor(
        &self,
        tensor: Described<'_>,
        problem: &'static str,
    ) -> Option<AwaitedTensor> {
        let number = self.push_tensor(tensor, Err(problem), None)?;
        let hold = self.hold();
        Some(AwaitedTensor { hold, number })
    }

    /// Holds the span until its device time arrives. `None` if the request is only measured or its trace is
    /// closed.
    pub(crate) fn await_device_time(&self) -> Option<AwaitedTime> {
        (!self.is_measured_only() && self.is_open()).then(|| AwaitedTime(self.hold()))
    }

    fn hold(&self) -> Hold {
        self.write(|buffer, span| buffer.awaiting.push(span));
        Hold {
            span: self.clone(),
            _holds_trace_open: self.child("").only_if(false).start(),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.span.write(|buffer, span| {
            if let Some(at) = buffer.awaiting.iter().position(|&held| held == span) {
                buffer.awaiting.swap_remove(at);
            }
        });
    }
}

impl AwaitedTensor {
    pub(crate) fn is_statistics_only(&self) -> bool {
        self.hold.span.is_statistics_only()
    }

    pub(crate) fn lease(&self, bytes: usize) -> Result<Lease, &'static str> {
        self.hold.span.lease_tensor(bytes)
    }

    pub(crate) fn fill(&self, data: Result<(&[u8], Lease), &'static str>, stats: Option<Stats>) {
        let data = data.map(|(data, lease)| leased_copy(data, lease));
        self.hold.span.write(|buffer, _| {
            if let Ok(at) =
                (buffer.tensors).binary_search_by_key(&self.number, |&(number, _)| number)
            {
                let (_, tensor) = &mut buffer.tensors[at];
                tensor.problem = data.as_ref().err().copied();
                tensor.data = data.ok();
                tensor.stats = stats;
            }
        });
    }
}

impl AwaitedTime {
    pub(crate) fn fill(&self, seconds: f64, start: Option<Timestamp>) {
        self.0.span.set_attribute(mark::DEVICE_TIME, seconds);
        self.0.span.write(|buffer, span| {
            if let Some(start) = start.filter(|_| buffer.has_room(0)) {
                buffer.push(span, Op::DeviceStart(Packed(start)));
            }
        });
    }

    pub(crate) fn mark(&self, problem: &'static str) {
        self.0.span.set_attribute(mark::DEVICE_PROBLEM, problem);
    }
}
