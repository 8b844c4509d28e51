//! An exporter's thread. It keeps several requests in flight, but only one while the receiver is failing.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::concurrency::ConcurrencyLimit;
use super::request::{self, Request};
use super::result::{ExportResult, Failure};
use super::retry::{AttemptStart, Health, Next};
use super::{Attempt, Transport};
use crate::config;
use crate::output::ledger::loss;
use crate::output::queue::{OutputQueue, QueueStatus};
use crate::output::queued_trace::Representation;
use crate::output::sink::Sink;

pub(super) struct Exporter<T> {
    transport: T,
    /// Where the spans go, for messages.
    destination: String,
    timeout: Duration,
    max_in_flight: usize,
}

/// A request's id, and the result of its attempt.
type Finished = (u64, ExportResult);

/// Returns one attempt's result to the dispatcher. Dropping it without a result reports a panic.
pub(super) struct ResultSender {
    request: u64,
    result: Option<ExportResult>,
    results: Sender<Finished>,
    queue: Arc<OutputQueue>,
}

struct Dispatcher<'a, T: Transport> {
    exporter: Exporter<T>,
    queue: &'a Arc<OutputQueue>,
    health: Health,
    concurrency: ConcurrencyLimit,
    waiting: VecDeque<Request<T::Spans>>,
    in_flight: HashMap<u64, (Request<T::Spans>, AttemptStart)>,
    /// While the receiver is failing, new batches and waiting requests alternate, so that a request the
    /// receiver will never accept does not use up every attempt.
    new_batches_turn: bool,
    /// Holds at most one result for each attempt in flight.
    results: (Sender<Finished>, Receiver<Finished>),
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
    fn representation(&self) -> Representation {
        self.transport.representation()
    }

    fn run(self: Box<Self>, queue: &Arc<OutputQueue>) {
        let mut dispatcher = Dispatcher {
            concurrency: ConcurrencyLimit::new(self.max_in_flight, self.timeout),
            exporter: *self,
            queue,
            health: Health::default(),
            waiting: VecDeque::new(),
            in_flight: HashMap::new(),
            new_batches_turn: false,
            results: crossbeam_channel::unbounded(),
        };
        let close_by = dispatcher.run();
        let unanswered = dispatcher
            .in_flight
            .into_values()
            .map(|(request, _)| request);
        for request in unanswered.chain(dispatcher.waiting) {
            request.complete(Err(loss::SHUTDOWN), queue);
        }
        queue.abandon();
        if let Err(cause) = dispatcher
            .exporter
            .transport
            .close(close_by - Instant::now())
        {
            queue
                .log
                .warn(format_args!("its exporter did not shut down: {cause}"));
        }
    }
}

impl<T: Transport> Dispatcher<'_, T> {
    /// Sends requests until shutdown has begun and nothing more can be delivered in time. Returns the
    /// shutdown deadline.
    fn run(&mut self) -> Instant {
        loop {
            while let Ok((id, result)) = self.results.1.try_recv() {
                if let Some((request, attempt)) = self.in_flight.remove(&id) {
                    self.conclude(request, attempt, result);
                }
            }
            self.queue.set_failing(self.health.is_failing());
            let (status, now) = (self.queue.status(), Instant::now());
            let pause = (self.health.paused_until(status.hurried)).filter(|&until| until > now);
            if let Some(close_by) = status.close_by {
                let is_done = status.is_empty && self.waiting.is_empty();
                let can_send = !is_done && pause.is_none_or(|until| until < close_by);
                if now >= close_by || (self.in_flight.is_empty() && !can_send) {
                    return close_by;
                }
            }

            let max_in_flight = match self.health.is_failing() {
                true => 1,
                false => self.concurrency.size(),
            };
            let or_close = |time: Option<Instant>| time.into_iter().chain(status.close_by).min();
            if pause.is_some() || self.in_flight.len() >= max_in_flight {
                self.queue.wait(false, or_close(pause));
            } else if let Some(request) = self.next(&status, now) {
                self.send(request, &status, now);
            } else {
                let due = |request: &Request<_>| self.health.due(&request.retries, status.hurried);
                let first_due = self.waiting.iter().filter_map(due).min();
                self.queue.wait(true, or_close(first_due));
            }
        }
    }

    fn next(&mut self, status: &QueueStatus, now: Instant) -> Option<Request<T::Spans>> {
        let is_due =
            |request: &Request<_>| self.health.due(&request.retries, status.hurried) <= Some(now);
        let due = self.waiting.iter().position(is_due);
        let new_batches_turn = self.health.is_failing() && self.new_batches_turn;
        self.new_batches_turn = true;
        while (due.is_none() || new_batches_turn)
            && let Some(batch) = self.queue.take()
        {
            let mut requests =
                request::pack(batch, &mut self.exporter.transport, self.queue).into_iter();
            if let Some(first) = requests.next() {
                self.waiting.extend(requests);
                self.new_batches_turn = false;
                return Some(first);
            }
        }
        self.waiting.remove(due?)
    }

    fn send(&mut self, request: Request<T::Spans>, status: &QueueStatus, now: Instant) {
        let (id, timeout) = (request.retries.id(), self.exporter.timeout);
        let attempt = Attempt {
            timeout: status.close_by.map_or(timeout, |by| timeout.min(by - now)),
            isolated: request.retries.is_suspect(),
            reply: ResultSender {
                request: id,
                result: None,
                results: self.results.0.clone(),
                queue: self.queue.clone(),
            },
        };
        // The exporter may be the embedder's code. If it panics, dropping `reply` reports that.
        let send = || self.exporter.transport.send(request.spans(), attempt);
        drop(catch_unwind(AssertUnwindSafe(send)));
        let attempt = self.health.begin(&request.retries, now);
        self.in_flight.insert(id, (request, attempt));
    }

    fn conclude(
        &mut self,
        mut request: Request<T::Spans>,
        attempt: AttemptStart,
        result: ExportResult,
    ) {
        let (queue, now, count) = (self.queue, Instant::now(), request.span_count());
        let (destination, can_split) = (&self.exporter.destination, request.can_split());
        let result = match result {
            // Retry stored batches, or a gateway's brief 404 or an expired key would drop the whole backlog.
            ExportResult::Refused(cause) if queue.is_stored(request.batch()) => {
                ExportResult::Failed(Failure::Unavailable(None), cause)
            }
            other => other,
        };
        match result {
            ExportResult::Failed(Failure::TimedOut, _) => self.concurrency.timed_out(),
            ExportResult::Accepted { .. } => self.concurrency.responded(now - attempt.began),
            _ => {}
        }
        // Any result other than `Failed` shows that the receiver is up.
        if !matches!(result, ExportResult::Failed(..))
            && self.health.pass(&request.retries, attempt, now)
            && matches!(result, ExportResult::Accepted { .. })
        {
            queue
                .log
                .info(format_args!("export to {destination} works again"));
        }
        let (next, cause) = match result {
            ExportResult::Accepted { rejected, message } => {
                if rejected > 0 {
                    queue.count_rejected_spans(rejected.min(count));
                    queue.log.warn(format_args!(
                        "{destination} rejected {rejected} of {count} spans: {message}"
                    ));
                } else if !message.is_empty() {
                    queue.log.warn(format_args!(
                        "{destination} took every span, and warns: {message}"
                    ));
                }
                let outcome = (rejected < count).then_some(()).ok_or(loss::REJECTED);
                return request.complete(outcome, queue);
            }
            ExportResult::Invalid(cause) | ExportResult::Refused(cause) => (Next::Drop, cause),
            ExportResult::TooLarge(cause) if can_split => (
                Next::Split,
                format!("{cause}; lower this output's `max_batch_spans`"),
            ),
            ExportResult::TooLarge(cause) => (Next::Drop, format!("{cause}; raise its limit")),
            ExportResult::Failed(failure, cause) => {
                if failure == Failure::TimedOut {
                    self.exporter.transport.disconnect();
                }
                match (self.health).fail(&mut request.retries, attempt, failure, can_split, now) {
                    Next::Drop => (
                        Next::Drop,
                        format!("{cause}, each time, while others passed"),
                    ),
                    next => (next, cause),
                }
            }
        };
        if next == Next::Drop {
            queue.log.warn(format_args!(
                "export to {destination} failed: {cause}; {count} spans are dropped"
            ));
            return request.complete(Err(loss::REJECTED), queue);
        }
        queue.count_retry();
        let how = if next == Next::Split {
            " in halves"
        } else {
            ""
        };
        queue.log.warn(format_args!(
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

impl ResultSender {
    pub(super) fn send(mut self, result: ExportResult) {
        self.result = Some(result);
    }
}

impl Drop for ResultSender {
    fn drop(&mut self) {
        let panicked = || ExportResult::Invalid("its exporter panicked".into());
        let result = self.result.take().unwrap_or_else(panicked);
        // Sending fails after shutdown, when the dispatcher is gone.
        drop(self.results.send((self.request, result)));
        self.queue.wake();
    }
}
