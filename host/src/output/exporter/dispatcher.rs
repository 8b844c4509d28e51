//! An exporter's thread. It keeps several requests in flight, and one while the receiver fails.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::request::{self, Request};
use super::retry::{Health, Next, Try};
use super::verdict::{Failure, Verdict};
use super::window::Window;
use super::{Attempt, Transport};
use crate::config;
use crate::output::lane::Urgency;
use crate::output::parcel::Form;
use crate::output::{Lane, Sink, loss};

pub(super) struct Exporter<T> {
    transport: T,
    /// Where the spans go, for messages.
    destination: String,
    timeout: Duration,
    max_in_flight: usize,
}

/// A request's id, and the verdict on its try.
type Answer = (u64, Verdict);

/// The way back for the verdict on one try. Dropping it without one means that the try panicked.
pub(super) struct Reply {
    request: u64,
    verdict: Option<Verdict>,
    verdicts: Sender<Answer>,
    lane: Arc<Lane>,
}

struct Dispatcher<'a, T: Transport> {
    exporter: Exporter<T>,
    lane: &'a Arc<Lane>,
    health: Health,
    window: Window,
    waiting: VecDeque<Request<T::Spans>>,
    in_flight: HashMap<u64, (Request<T::Spans>, Try)>,
    /// While the receiver fails, new batches and waiting requests take turns, so that the next
    /// try is not always of the request that it will never take.
    new_batches_turn: bool,
    /// It holds at most one for each try in flight.
    verdicts: (Sender<Answer>, Receiver<Answer>),
}

impl<T: Transport> Exporter<T> {
    pub(super) fn sink(
        transport: T,
        destination: String,
        settings: &config::Output,
    ) -> Box<dyn Sink> {
        Box::new(Self {
            transport,
            destination,
            timeout: settings.timeout.0,
            max_in_flight: settings.max_in_flight,
        })
    }
}

impl<T: Transport> Sink for Exporter<T> {
    fn form(&self) -> Form {
        self.transport.form()
    }

    fn run(self: Box<Self>, lane: &Arc<Lane>) {
        let mut dispatcher = Dispatcher {
            window: Window::new(self.max_in_flight, self.timeout),
            exporter: *self,
            lane,
            health: Health::default(),
            waiting: VecDeque::new(),
            in_flight: HashMap::new(),
            new_batches_turn: false,
            verdicts: crossbeam_channel::unbounded(),
        };
        let close_by = dispatcher.run();
        let unanswered = dispatcher
            .in_flight
            .into_values()
            .map(|(request, _)| request);
        for request in unanswered.chain(dispatcher.waiting) {
            request.settle(Err(loss::SHUTDOWN), lane);
        }
        lane.abandon();
        if let Err(cause) = dispatcher
            .exporter
            .transport
            .close(close_by - Instant::now())
        {
            lane.warn(format_args!("its exporter did not shut down: {cause}"));
        }
    }
}

impl<T: Transport> Dispatcher<'_, T> {
    /// Returns shutdown's deadline, once nothing more can be delivered before it.
    fn run(&mut self) -> Instant {
        loop {
            while let Ok((id, verdict)) = self.verdicts.1.try_recv() {
                if let Some((request, attempt)) = self.in_flight.remove(&id) {
                    self.conclude(request, attempt, verdict);
                }
            }
            let (urgency, now) = (self.lane.urgency(), Instant::now());
            let pause = (self.health.paused_until(urgency.hurried)).filter(|&until| until > now);
            if let Some(close_by) = urgency.close_by {
                let is_done = urgency.is_empty && self.waiting.is_empty();
                let can_send = !is_done && pause.is_none_or(|until| until < close_by);
                if now >= close_by || (self.in_flight.is_empty() && !can_send) {
                    return close_by;
                }
            }

            let max_in_flight = match self.health.is_failing() {
                true => 1,
                false => self.window.size(),
            };
            let or_close = |time: Option<Instant>| time.into_iter().chain(urgency.close_by).min();
            if pause.is_some() || self.in_flight.len() >= max_in_flight {
                self.lane.wait(false, or_close(pause));
            } else if let Some(request) = self.next(&urgency, now) {
                self.send(request, &urgency, now);
            } else {
                let due = |request: &Request<_>| self.health.due(&request.history, urgency.hurried);
                let first_due = self.waiting.iter().filter_map(due).min();
                self.lane.wait(true, or_close(first_due));
            }
        }
    }

    fn next(&mut self, urgency: &Urgency, now: Instant) -> Option<Request<T::Spans>> {
        let is_due =
            |request: &Request<_>| self.health.due(&request.history, urgency.hurried) <= Some(now);
        let due = self.waiting.iter().position(is_due);
        let new_batches_turn = self.health.is_failing() && self.new_batches_turn;
        self.new_batches_turn = true;
        while (due.is_none() || new_batches_turn)
            && let Some(batch) = self.lane.take()
        {
            let mut requests =
                request::pack(batch, &self.exporter.transport, self.lane).into_iter();
            if let Some(first) = requests.next() {
                self.waiting.extend(requests);
                self.new_batches_turn = false;
                return Some(first);
            }
        }
        self.waiting.remove(due?)
    }

    fn send(&mut self, request: Request<T::Spans>, urgency: &Urgency, now: Instant) {
        let (id, timeout) = (request.history.id(), self.exporter.timeout);
        let attempt = Attempt {
            timeout: urgency.close_by.map_or(timeout, |by| timeout.min(by - now)),
            isolated: request.history.is_suspect(),
            reply: Reply {
                request: id,
                verdict: None,
                verdicts: self.verdicts.0.clone(),
                lane: self.lane.clone(),
            },
        };
        // The exporter may be the embedder's own. The reply tells of a panic.
        let send = || self.exporter.transport.send(request.spans(), attempt);
        drop(catch_unwind(AssertUnwindSafe(send)));
        let attempt = self.health.begin(&request.history, now);
        self.in_flight.insert(id, (request, attempt));
    }

    fn conclude(&mut self, mut request: Request<T::Spans>, attempt: Try, verdict: Verdict) {
        let (lane, now, count) = (self.lane, Instant::now(), request.span_count());
        let (destination, can_split) = (&self.exporter.destination, request.can_split());
        match verdict {
            Verdict::Failed(Failure::TimedOut, _) => self.window.timed_out(),
            Verdict::Accepted { .. } => self.window.answered(now - attempt.began),
            _ => {}
        }
        // Any answer but a failure shows that the receiver is there.
        if !matches!(verdict, Verdict::Failed(..))
            && self.health.pass(&request.history, attempt, now)
            && matches!(verdict, Verdict::Accepted { .. })
        {
            lane.inform(format_args!("export to {destination} works again"));
        }
        let (next, cause) = match verdict {
            Verdict::Accepted { rejected, message } => {
                if rejected > 0 {
                    lane.count_rejected_spans(rejected.min(count));
                    lane.warn(format_args!(
                        "{destination} rejected {rejected} of {count} spans: {message}"
                    ));
                } else if !message.is_empty() {
                    lane.warn(format_args!(
                        "{destination} took every span, and warns: {message}"
                    ));
                }
                let outcome = (rejected < count).then_some(()).ok_or(loss::REJECTED);
                return request.settle(outcome, lane);
            }
            Verdict::Refused(cause) => (Next::Drop, cause),
            Verdict::TooLarge(cause) if can_split => (
                Next::Split,
                format!("{cause}; lower this output's `max_batch_spans`"),
            ),
            Verdict::TooLarge(cause) => (Next::Drop, format!("{cause}; raise its limit")),
            Verdict::Failed(failure, cause) => {
                if failure == Failure::TimedOut {
                    self.exporter.transport.disconnect();
                }
                match (self.health).fail(&mut request.history, attempt, failure, can_split, now) {
                    Next::Drop => (
                        Next::Drop,
                        format!("{cause}, each time, while others passed"),
                    ),
                    next => (next, cause),
                }
            }
        };
        if next == Next::Drop {
            lane.warn(format_args!(
                "export to {destination} failed: {cause}; {count} spans are dropped"
            ));
            return request.settle(Err(loss::REJECTED), lane);
        }
        lane.count_retry();
        let how = if next == Next::Split {
            " in halves"
        } else {
            ""
        };
        lane.warn(format_args!(
            "export to {destination} failed: {cause}; trying again{how}"
        ));
        match next {
            Next::Split => {
                (request.split().into_iter().rev()).for_each(|half| self.waiting.push_front(half))
            }
            _ => self.waiting.push_back(request),
        }
    }
}

impl Reply {
    pub(super) fn send(mut self, verdict: Verdict) {
        self.verdict = Some(verdict);
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let panicked = || Verdict::Refused("its exporter panicked".into());
        let verdict = self.verdict.take().unwrap_or_else(panicked);
        // After shutdown nobody waits for it.
        drop(self.verdicts.send((self.request, verdict)));
        self.lane.wake();
    }
}
