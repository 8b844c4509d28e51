//! Holds received spans until their traces seem complete, and then until the outputs have room for
//! them. Nothing that was accepted is dropped here: when it is full, it accepts no more.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::gather::{Gathering, Refusal};
use crate::model::{Span, TraceId};
use crate::support::thread;
use crate::{Error, Host};

const TICK: Duration = Duration::from_millis(50);

pub(super) struct Gatherer {
    host: Host,
    gathering: Mutex<Gathering>,
    /// It changes only while `gathering` is locked.
    closed: AtomicBool,
    wake: Condvar,
    /// Held while traces are on their way to the host, so that two rounds never share its room.
    releasing: Mutex<()>,
}

impl Gatherer {
    pub(super) fn start(host: &Host) -> Result<Arc<Self>, Error> {
        let gatherer = Arc::new(Self {
            host: host.clone(),
            gathering: Mutex::new(Gathering::new(host.config().collect.clone())),
            closed: AtomicBool::new(false),
            wake: Condvar::new(),
            releasing: Mutex::default(),
        });
        let own = gatherer.clone();
        thread::spawn("gather", move || own.run())?;
        Ok(gatherer)
    }

    /// Takes all of the spans or none.
    pub(super) fn add(&self, spans: Vec<(TraceId, Span)>) -> Result<(), Refusal> {
        let mut gathering = self.gathering.lock();
        if self.closed.load(Relaxed) {
            return Err(Refusal::Full);
        }
        if gathering.is_empty() {
            self.wake.notify_one();
        }
        gathering.add(spans)
    }

    fn run(&self) {
        loop {
            let released = self.release(Some(self.host.room()));
            let mut gathering = self.gathering.lock();
            match () {
                () if self.closed.load(Relaxed) => return,
                () if gathering.is_empty() => self.wake.wait(&mut gathering),
                () if released && gathering.is_pressed() => {}
                () => drop(self.wake.wait_for(&mut gathering, TICK)),
            }
        }
    }

    pub(super) fn finish(&self, timeout: Duration) {
        let (began, gathering) = (Instant::now(), self.gathering.lock());
        self.closed.store(true, Relaxed);
        drop(gathering);
        self.wake.notify_one();
        while !self.gathering.lock().is_empty() {
            if !self.release((began.elapsed() < timeout).then(|| self.host.room())) {
                std::thread::sleep(TICK);
            }
        }
    }

    /// Hands on the traces that are due, as far as `room` (traces and bytes) allows, and says
    /// whether there were any.
    fn release(&self, room: Option<(usize, usize)>) -> bool {
        let _turn = self.releasing.lock();
        let ((mut traces, mut bytes), mut any) = (room.unwrap_or((usize::MAX, usize::MAX)), false);
        let cut = self.closed.load(Relaxed).then_some("shutdown");
        let due = self.gathering.lock().take_due(cut, |weight| {
            // An output that is idle takes one trace of any size.
            let fits = (traces > 0 && weight <= bytes) || (!any && self.host.is_idle());
            if fits {
                (traces, bytes) = (traces.saturating_sub(1), bytes.saturating_sub(weight));
                any = true;
            }
            fits
        });
        // Only plugins are told of a partial trace. An attribute would change spans that none of
        // them knows.
        let recorder = self.host.tracer().0;
        (due.into_iter().filter_map(|(id, due)| due.into_trace(id)))
            .for_each(|trace| recorder.import(trace));
        if any && room.is_some() {
            self.host.drain(Duration::from_secs(5));
        }
        any
    }
}
