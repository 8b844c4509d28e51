//! A span's time on the device, between two events.

use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::clock::{DeviceClock, EventPair};
use super::driver::{Context, Event, Failure, Stream};
use super::resources::Resources;
use super::shared::{Owner, Shared};
use super::waiter::Work;
use super::why;
use crate::SpanHandle;
use crate::record::device::AwaitedTime;

/// Times the work that is queued on a stream until it is dropped. It comes from
/// [`GpuCapture::time`](super::GpuCapture::time), and keeps its span's trace open.
#[derive(Default)]
#[must_use = "a timer ends when it is dropped"]
pub struct DeviceTimer(Option<Running>);

pub(super) struct TimedStream {
    pub(super) stream: Stream,
    /// The context in which to resolve a default stream. `None` means the current context.
    pub(super) context: Option<Context>,
    pub(super) context_owner: Owner,
    pub(super) _stream_owner: Owner,
}

struct Running {
    shared: Arc<Shared>,
    timed: TimedStream,
    thread: ThreadId,
    timing: Timing,
}

struct Timing {
    /// `None` once the timing has been abandoned.
    awaited: Option<AwaitedTime>,
    resources: Arc<Resources>,
    clock: Arc<DeviceClock>,
    pair: usize,
    has_end: bool,
}

impl DeviceTimer {
    pub(super) fn start(
        shared: &Arc<Shared>,
        span: &SpanHandle,
        stream: impl FnOnce() -> Result<TimedStream, &'static str>,
    ) -> Self {
        let Some(awaited) = span.await_device_time() else {
            return Self(None);
        };
        match stream().and_then(|timed| Ok((Timing::start(shared, &timed)?, timed))) {
            Ok((mut timing, timed)) => {
                timing.awaited = Some(awaited);
                Self(Some(Running {
                    shared: shared.clone(),
                    timed,
                    thread: thread::current().id(),
                    timing,
                }))
            }
            Err(problem) => {
                miss(shared, &awaited, problem);
                Self(None)
            }
        }
    }

    /// Ends it here, as dropping it does.
    pub fn end(self) {}
}

impl Drop for DeviceTimer {
    fn drop(&mut self) {
        let Some(mut running) = self.0.take() else {
            return;
        };
        match running.record_end() {
            Ok(()) => running.timing.has_end = true,
            Err(problem) => running.timing.give_up(&running.shared, problem),
        }
        running
            .shared
            .wait_for(running.timing, running.timed.stream);
    }
}

impl fmt::Debug for DeviceTimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let running = self.0.is_some();
        f.debug_struct("DeviceTimer")
            .field("running", &running)
            .finish()
    }
}

impl Running {
    fn record_end(&self) -> Result<(), &'static str> {
        let resources = &self.timing.resources;
        let stream = self.timed.stream;
        let entered = self.shared.enter(stream, self.timed.context)?;
        let has_moved = stream.is_per_thread() && self.thread != thread::current().id();
        if has_moved || entered.context != resources.context {
            return Err(why::WRONG_STREAM);
        }
        (resources.driver.record(&self.timing.events().end, stream))
            .map_err(|failure| self.shared.note(failure))
    }
}

impl Timing {
    fn start(shared: &Shared, timed: &TimedStream) -> Result<Self, &'static str> {
        let entered = shared.enter(timed.stream, timed.context)?;
        let resources = shared.resources(entered.context, timed.context_owner.clone())?;
        let clock = resources.clock.clone().ok_or(why::DRIVER_ERROR)?;
        let pair = clock.take_pair().ok_or(why::POOL_EXHAUSTED)?;
        if let Err(failure) = resources
            .driver
            .record(&clock.pair(pair).start, timed.stream)
        {
            clock.give_back_pair(pair);
            return Err(shared.note(failure));
        }
        Ok(Self {
            awaited: None,
            resources,
            clock,
            pair,
            has_end: false,
        })
    }

    fn events(&self) -> &EventPair {
        self.clock.pair(self.pair)
    }

    fn measure(&self, awaited: &AwaitedTime) -> Result<(), Failure> {
        let EventPair { start, end } = self.events();
        let seconds = self.resources.driver.seconds_between(start, end)?;
        awaited.fill(seconds, self.clock.time_of(start)?.map(Into::into));
        Ok(())
    }
}

impl Work for Timing {
    fn resources(&self) -> &Resources {
        &self.resources
    }

    fn event(&self) -> &Event {
        match self.has_end {
            true => &self.events().end,
            false => &self.events().start,
        }
    }

    fn give_up(&mut self, shared: &Shared, problem: &'static str) {
        if let Some(awaited) = self.awaited.take() {
            miss(shared, &awaited, problem);
        }
    }

    unsafe fn finish(self: Box<Self>, shared: &Shared) {
        if let Some(awaited) = &self.awaited {
            match self.measure(awaited) {
                Ok(()) => shared.stats.lock().timed += 1,
                Err(failure) => miss(shared, awaited, shared.note(failure)),
            }
        }
        self.clock.give_back_pair(self.pair);
    }
}

fn miss(shared: &Shared, awaited: &AwaitedTime, problem: &'static str) {
    awaited.mark(problem);
    *shared.stats.lock().untimed.entry(problem).or_default() += 1;
}
