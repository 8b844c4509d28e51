//! Holds received spans until their traces seem complete, and then until the outputs have room for
//! them. Nothing that was accepted is dropped here: when it is full, it accepts no more.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::codec::otlp::Received;
use crate::output::Capacity;
use crate::pipeline::gather::{Full, Gathering};
use crate::support::budget::Lease;
use crate::support::sync::{Condvar, Mutex};
use crate::support::thread;
use crate::{Error, Host};

const TICK: Duration = Duration::from_millis(50);
/// How soon to look for room again, while traces are due and cannot be released.
const HURRIED_TICK: Duration = Duration::from_millis(5);
const WORKER_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Gatherer {
    host: Host,
    state: Mutex<State>,
    wake: Condvar,
    /// Held while traces are on their way to the host, so that two rounds never share its room.
    releasing: Mutex<()>,
}

struct State {
    gathering: Gathering,
    /// For the bytes of `gathering`.
    lease: Lease,
    closed: bool,
}

impl Gatherer {
    pub(super) fn start(host: &Host) -> Result<Arc<Self>, Error> {
        let gatherer = Arc::new(Self {
            host: host.clone(),
            state: Mutex::new(State {
                gathering: Gathering::new(host.config().collect.clone()),
                lease: host.collect_counters().budget.lease(),
                closed: false,
            }),
            wake: Condvar::default(),
            releasing: Mutex::default(),
        });
        let own = gatherer.clone();
        thread::spawn("gather", move || own.run())?;
        Ok(gatherer)
    }

    /// Fails only once it is closed, since the spans bring their room with them.
    pub(super) fn add(&self, mut received: Received) -> Result<(), Full> {
        let counters = self.host.collect_counters();
        let state = &mut *self.state.lock();
        if state.closed {
            return Err(Full);
        }
        let gathering = &mut state.gathering;
        let (traces, bytes) = (gathering.len(), gathering.bytes());
        counters.accepted_spans.add(received.spans.len() as u64);
        gathering.add(received.spans);
        counters.begun_traces.add((gathering.len() - traces) as u64);
        (received.lease).transfer(gathering.bytes() - bytes, &mut state.lease);
        if traces == 0 {
            self.wake.notify_one();
        }
        Ok(())
    }

    /// A request has found no room, so old traces should make way.
    pub(super) fn note_pressure(&self) {
        self.state.lock().gathering.note_pressure();
        self.wake.notify_one();
    }

    /// Takes no more, and hands on all that it holds as fast as the outputs have room.
    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.wake.notify_one();
    }

    pub(super) fn is_empty(&self) -> bool {
        let _no_round_is_under_way = self.releasing.lock();
        self.state.lock().gathering.is_empty()
    }

    /// Closes it, and hands all that it holds to the host, which counts what it then drops.
    pub(super) fn finish(&self) {
        self.close();
        self.release(false);
    }

    fn run(&self) {
        let intake = self.host.tracer().0.intake.clone();
        loop {
            let released = intake.contain(|| self.release(true)) == Some(true);
            let state = self.state.lock();
            let hurried = state.closed || state.gathering.is_under_pressure();
            let pause = match (state.gathering.is_empty(), hurried) {
                (true, _) if state.closed => return,
                (true, _) => None,
                (false, true) if released => continue,
                (false, true) if state.closed => Some(HURRIED_TICK),
                (false, _) => Some(TICK),
            };
            drop(
                self.wake
                    .wait(state, pause.map(|pause| Instant::now() + pause)),
            );
        }
    }

    /// Hands on the traces that are due, and says whether there were any. If it is `paced`, they
    /// are only as many as every queue has room for.
    fn release(&self, paced: bool) -> bool {
        let turn = self.releasing.lock();
        let counters = self.host.collect_counters();
        // What the workers have not finished has not taken its room in the outputs yet.
        if paced && self.host.is_busy() {
            return false;
        }
        let room = if paced {
            self.host.room()
        } else {
            Capacity::UNLIMITED
        };

        let mut state = self.state.lock();
        let held = state.gathering.bytes();
        let forced = state.closed.then_some("shutdown");
        // The origins of the spans, and the requests that are being decoded, take room as well.
        let share = held as f64 / counters.budget.used().max(1) as f64;
        let max_bytes = (counters.budget.max() as f64 * share) as usize;
        let (due, _) = state.gathering.take_due(max_bytes, forced, room);
        let freed = held - state.gathering.bytes();
        let _until_the_workers_are_done = state.lease.split_off(freed);
        drop(state);

        let recorder = self.host.tracer().0;
        let any = !due.is_empty();
        for (parts, _) in due {
            counters.released_traces.increment();
            counters.released_spans.add(parts.span_count() as u64);
            // Only plugins are told of a partial trace. An attribute would change spans that none
            // of them knows.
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
