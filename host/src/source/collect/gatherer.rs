//! Buffers received spans until their traces seem complete and the outputs have capacity for them. Accepted
//! spans are never dropped here: a full buffer refuses new ones instead.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::journal::{Journal, Leftover, ReplayPlan, Replayed};
use crate::codec::otlp::{self, Received};
use crate::output::Capacity;
use crate::pipeline::gather::Gathering;
use crate::state::Log;
use crate::support::budget::Lease;
use crate::support::sync::{Condvar, Mutex};
use crate::support::thread;
use crate::{Error, Host};

const TICK: Duration = Duration::from_millis(50);
/// The polling interval at shutdown, while traces are due but cannot be released yet.
const HURRIED_TICK: Duration = Duration::from_millis(5);
/// Each round scans every trace older than `collect.wait`. After a round that released nothing, the pause
/// grows with the number of open traces. Otherwise, rescanning traces that wait for their parents would take
/// most of the thread's time.
const PAUSE_PER_TRACE: Duration = Duration::from_micros(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a request waits for the replay to finish. Shorter than the senders' own timeouts.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(3);
const WORKER_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Gatherer {
    host: Host,
    state: Mutex<State>,
    wake: Condvar,
    /// Signals `closed` and `has_caught_up`.
    on_change: Condvar,
    has_journal: bool,
    /// Held while traces are passed to the host, so that two rounds never count on the same free capacity.
    releasing: Mutex<()>,
}

struct State {
    gathering: Gathering,
    /// Accounts for the memory that `gathering` uses.
    lease: Lease,
    journal: Option<Journal>,
    /// Some traces may lack spans that are still in the journal.
    is_replaying: bool,
    /// Everything that the journal held at startup has been replayed.
    has_caught_up: bool,
    closed: bool,
}

/// The collector is stopping, and the rest of a replay is left for the next start.
pub(super) struct Closed;

pub(super) enum NotAccepted {
    Closed,
    /// The spans could not be written to the journal.
    Journal(std::io::Error),
}

impl State {
    /// Whether shutdown began during a replay. Gathered traces may then lack spans that are still in the
    /// journal, and releasing them would count their usage under two spans.
    fn is_replay_interrupted(&self) -> bool {
        self.closed && self.is_replaying
    }
}

impl Gatherer {
    pub(super) fn start(host: &Host, journal: Option<Log>) -> Result<Arc<Self>, Error> {
        let gatherer = Arc::new(Self {
            host: host.clone(),
            has_journal: journal.is_some(),
            state: Mutex::new(State {
                gathering: Gathering::new(host.config().collect.clone()),
                lease: host.collect_counters().budget.lease(),
                has_caught_up: journal.is_none(),
                journal: journal.map(Journal::new),
                is_replaying: false,
                closed: false,
            }),
            wake: Condvar::default(),
            on_change: Condvar::default(),
            releasing: Mutex::default(),
        });
        let own = gatherer.clone();
        thread::spawn("gather", move || own.run())?;
        Ok(gatherer)
    }

    /// Journals and buffers the spans. Their memory is already reserved by `received.lease`.
    pub(super) fn add(&self, received: Received) -> Result<(), NotAccepted> {
        let counters = self.host.collect_counters();
        let count = received.spans.len() as u64;
        // Journal the re-encoded spans: the raw request may hold credentials, which decoding removed.
        let mut request = Vec::new();
        if self.has_journal {
            request.reserve(received.lease.bytes() / 2);
            otlp::write_received(&received.spans, &mut request);
        }
        let state = &mut *self.state.lock();
        if state.closed {
            return Err(NotAccepted::Closed);
        }
        if let Some(journal) = state.journal.as_mut().filter(|_| count > 0) {
            let first = state.gathering.arrivals().end;
            journal
                .add(&request, first..first + count)
                .map_err(NotAccepted::Journal)?;
            counters.journal_bytes.store(journal.bytes(), Relaxed);
        }
        counters.accepted_spans.add(count);
        self.gather(received, state);
        Ok(())
    }

    fn gather(
        &self,
        mut received: Received,
        State {
            gathering, lease, ..
        }: &mut State,
    ) {
        let (traces, bytes) = (gathering.len(), gathering.bytes());
        gathering.add(received.spans);
        (self.host.collect_counters().begun_traces).add((gathering.len() - traces) as u64);
        received.lease.transfer(gathering.bytes() - bytes, lease);
        if traces == 0 {
            self.wake.notify_one();
        }
    }

    /// Waits for the startup replay, and returns whether it has finished. New spans must not be added before
    /// then, because the rest of their trace may be in the journal.
    pub(super) fn wait_for_replay(&self) -> bool {
        let must_wait = |state: &mut State| !state.has_caught_up && !state.closed;
        let until = Instant::now() + REPLAY_TIMEOUT;
        (self.on_change)
            .wait_while(self.state.lock(), must_wait, until)
            .has_caught_up
    }

    pub(super) fn note_caught_up(&self) {
        self.state.lock().has_caught_up = true;
        self.on_change.notify_all();
    }

    pub(super) fn begin_replay(&self, leftovers: Vec<Leftover>) -> Result<Vec<ReplayPlan>, Closed> {
        let state = &mut *self.state.lock();
        let journal = state
            .journal
            .as_mut()
            .filter(|_| !state.closed)
            .ok_or(Closed)?;
        state.is_replaying = true;
        Ok(leftovers
            .into_iter()
            .map(|one| journal.resume(one))
            .collect())
    }

    pub(super) fn add_replayed(&self, received: Received, from: Replayed) -> Result<(), Closed> {
        let state = &mut *self.state.lock();
        let journal = state
            .journal
            .as_mut()
            .filter(|_| !state.closed)
            .ok_or(Closed)?;
        let count = received.spans.len() as u64;
        journal.note_replayed(from, state.gathering.arrivals().end + count);
        self.host.collect_counters().replayed_spans.add(count);
        self.gather(received, state);
        Ok(())
    }

    pub(super) fn end_replay(&self) {
        let state = &mut *self.state.lock();
        state.is_replaying &= state.closed;
        if let Some(journal) = &mut state.journal {
            // Add an empty round, so that the old records are deleted even if they had no undelivered trace.
            journal.note_released(std::iter::empty(), state.gathering.arrivals());
        }
        self.wake.notify_one();
    }

    /// Reports that a request did not fit in memory, so that old traces are released early.
    pub(super) fn note_pressure(&self) {
        self.state.lock().gathering.note_pressure();
        self.wake.notify_one();
    }

    /// Stops accepting spans. Buffered traces are then released as fast as the outputs can take them.
    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.wake.notify_one();
        self.on_change.notify_all();
    }

    /// Waits up to `timeout` for `close`, and returns whether the gatherer is closed.
    pub(super) fn wait_for_close(&self, timeout: Duration) -> bool {
        let until = Instant::now() + timeout;
        (self.on_change)
            .wait_while(self.state.lock(), |state| !state.closed, until)
            .closed
    }

    pub(super) fn is_empty(&self) -> bool {
        let _no_round_is_under_way = self.releasing.lock();
        let state = self.state.lock();
        state.gathering.is_empty() || state.is_replay_interrupted()
    }

    /// Closes the gatherer and passes all buffered traces to the host, which counts any that it drops.
    pub(super) fn finish(&self) {
        self.close();
        self.settle();
        // The remaining traces may be dropped, so detach the journal to keep them for the next start.
        drop(self.state.lock().journal.take());
        if self.state.lock().is_replay_interrupted() {
            log::warn!(
                "the replay of the journal had not ended, so what is gathered stays there for the next start"
            );
        }
        self.release(false);
    }

    fn settle(&self) {
        let _no_round_is_under_way = self.releasing.lock();
        if let Some(journal) = &mut self.state.lock().journal {
            journal.settle(&self.host);
            (self.host.collect_counters().journal_bytes).store(journal.bytes(), Relaxed);
        }
    }

    fn run(&self) {
        let intake = self.host.tracer().0.intake.clone();
        loop {
            let released = intake.contain(|| self.release(true)) == Some(true);
            self.settle();
            let state = self.state.lock();
            let is_settled = state.journal.as_ref().is_none_or(Journal::is_settled);
            let hurried = state.closed || state.gathering.is_under_pressure();
            let pause = match (state.gathering.is_empty(), hurried) {
                _ if state.is_replay_interrupted() => return,
                (true, _) if state.closed => return,
                (true, _) if is_settled => None,
                (false, true) if released => continue,
                (false, true) if state.closed => Some(HURRIED_TICK),
                (false, false) if !released && is_settled => Some(
                    (PAUSE_PER_TRACE * state.gathering.len() as u32).clamp(TICK, LONGEST_PAUSE),
                ),
                _ => Some(TICK),
            };
            drop(
                self.wake
                    .wait(state, pause.map(|pause| Instant::now() + pause)),
            );
        }
    }

    /// Passes the due traces to the host, and returns whether there were any. With `paced`, releases only as
    /// many as fit in every queue.
    fn release(&self, paced: bool) -> bool {
        let turn = self.releasing.lock();
        let counters = self.host.collect_counters();
        // Traces still with the workers are not in the output queues yet, so the free capacity would be
        // overstated.
        if paced && self.host.is_busy() {
            return false;
        }
        let room = if paced {
            self.host.room()
        } else {
            Capacity::UNLIMITED
        };

        let mut state = self.state.lock();
        let waits_for_replay = state.is_replaying && !state.gathering.is_under_pressure();
        if waits_for_replay || state.is_replay_interrupted() {
            return false;
        }
        let needs_room = state.journal.as_ref().is_some_and(Journal::needs_room);
        state.gathering.set_impatient(needs_room);
        let held = state.gathering.bytes();
        let forced = state.closed.then_some("shutdown");
        // Span origins and requests being decoded use the same budget, so the gathering gets only its share.
        let share = held as f64 / counters.budget.used().max(1) as f64;
        let max_bytes = (counters.budget.max() as f64 * share) as usize;
        let (due, _) = state.gathering.take_due(max_bytes, forced, room);
        let freed = held - state.gathering.bytes();
        let _until_the_workers_are_done = state.lease.split_off(freed);
        let arrivals = state.gathering.arrivals();
        if let Some(journal) = state.journal.as_mut().filter(|_| !due.is_empty()) {
            journal.note_released(
                due.iter().filter_map(|(parts, _)| parts.trace_id()),
                arrivals,
            );
        }
        drop(state);

        let recorder = self.host.tracer().0;
        let any = !due.is_empty();
        for (parts, _) in due {
            counters.released_traces.increment();
            counters.released_spans.add(parts.span_count() as u64);
            // Only plugins can see that a trace is partial. Recording it as an attribute would modify spans
            // that no plugin recognises.
            match recorder.intake.contain(|| parts.into_trace()).flatten() {
                Some(trace) => recorder.import(trace),
                None => {
                    recorder.intake.counters.sampled.increment();
                    recorder.intake.counters.lost_to_panic.increment();
                }
            }
        }
        drop(turn);
        if any && paced {
            self.host.drain(WORKER_TIMEOUT);
        }
        any
    }
}
