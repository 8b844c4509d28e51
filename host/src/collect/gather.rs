//! Holds spans until their traces seem complete, and then until the outputs have room for them.
//! Nothing that was accepted is dropped here: when it is full, it accepts no more.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::{IndexMap, IndexSet};
use parking_lot::{Condvar, Mutex};

use crate::model::{Span, SpanKind, Trace, TraceId};
use crate::otlp::import;
use crate::support::thread;
use crate::{Error, Host, config};

const TICK: Duration = Duration::from_millis(50);
/// This many of the traces that have gone on are remembered, to know a late span for one.
const REMEMBERED: usize = 1 << 17;
/// A trace goes on at this weight, complete or not.
const MAX_TRACE_WEIGHT: usize = 8 << 20;

pub(super) struct Gatherer {
    host: Host,
    settings: config::Collect,
    state: Mutex<State>,
    wake: Condvar,
    /// Held while traces are on their way to the host, so that two rounds never share its room.
    releasing: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    open: IndexMap<TraceId, Open>,
    weight: usize,
    gone: IndexSet<TraceId>,
    /// A request was refused, so old traces should make way.
    pressed: bool,
    closed: bool,
}

struct Open {
    spans: Vec<Span>,
    weight: usize,
    first: Instant,
    last: Instant,
    /// A span that began the request in its process has come. Those end last.
    has_top: bool,
}

pub(super) enum Refusal {
    Full,
    /// It would not fit even if nothing else were here.
    TooLarge,
}

impl Gatherer {
    pub(super) fn start(host: &Host) -> Result<Arc<Self>, Error> {
        let gatherer = Arc::new(Self {
            host: host.clone(),
            settings: host.config().collect.clone(),
            state: Mutex::default(),
            wake: Condvar::new(),
            releasing: Mutex::default(),
        });
        let own = gatherer.clone();
        thread::spawn("gather", move || own.run())?;
        Ok(gatherer)
    }

    /// Takes all of the spans or none.
    pub(super) fn add(&self, spans: Vec<(TraceId, Span)>) -> Result<(), Refusal> {
        let (weight, max): (usize, _) = (
            spans.iter().map(|(_, span)| span.weight()).sum(),
            self.settings.max_size.0,
        );
        let (mut state, now) = (self.state.lock(), Instant::now());
        if weight > max {
            return Err(Refusal::TooLarge);
        }
        if state.closed || state.weight + weight > max {
            state.pressed = true;
            return Err(Refusal::Full);
        }
        if state.open.is_empty() {
            self.wake.notify_one();
        }
        state.weight += weight;
        for (id, span) in spans {
            let new = || Open {
                spans: Vec::new(),
                weight: 0,
                first: now,
                last: now,
                has_top: false,
            };
            let open = state.open.entry(id).or_insert_with(new);
            open.weight += span.weight();
            open.last = now;
            open.has_top |=
                span.parent_id.is_none() || span.remote_parent || span.kind == SpanKind::Server;
            open.spans.push(span);
        }
        Ok(())
    }

    fn run(&self) {
        loop {
            let released = self.release(Some(self.host.room()));
            let mut state = self.state.lock();
            match () {
                () if state.closed => return,
                () if state.open.is_empty() => self.wake.wait(&mut state),
                () if released && state.pressed => {}
                () => drop(self.wake.wait_for(&mut state, TICK)),
            }
        }
    }

    pub(super) fn finish(&self, timeout: Duration) {
        let began = Instant::now();
        self.state.lock().closed = true;
        self.wake.notify_one();
        while !self.state.lock().open.is_empty() {
            if !self.release((began.elapsed() < timeout).then(|| self.host.room())) {
                std::thread::sleep(TICK);
            }
        }
    }

    /// Hands on the traces that are due, as far as `room` (traces and bytes) allows, and says
    /// whether there were any.
    fn release(&self, room: Option<(usize, usize)>) -> bool {
        let _turn = self.releasing.lock();
        let due = self.take_due(room.unwrap_or((usize::MAX, usize::MAX)));
        let (any, recorder) = (!due.is_empty(), self.host.tracer().0);
        for (id, spans, partial) in due {
            // The flag is for plugins. An attribute would change spans that none of them knows.
            let trace = import::assemble(id, spans);
            recorder.import(Trace {
                partial: trace.partial.or(partial),
                ..trace
            });
        }
        if any && room.is_some() {
            self.host.drain(Duration::from_secs(5));
        }
        any
    }

    fn take_due(
        &self,
        (mut traces, mut bytes): (usize, usize),
    ) -> Vec<(TraceId, Vec<Span>, Option<&'static str>)> {
        let (settings, now, mut due) = (&self.settings, Instant::now(), Vec::new());
        let State {
            open,
            weight,
            gone,
            pressed,
            closed,
        } = &mut *self.state.lock();
        let max = settings.max_size.0;
        *pressed = (*pressed && *weight > max / 2)
            || *weight > max / 4 * 3
            || (*pressed && open.len() == 1);
        open.retain(|&id, trace| {
            let quiet = trace.has_top && (*closed || now - trace.last >= settings.wait.0);
            let partial = match () {
                () if quiet => None,
                () if *closed => Some("shutdown"),
                () if now - trace.first >= settings.max_wait.0 => Some("age"),
                () if trace.weight > MAX_TRACE_WEIGHT
                    || (*pressed && (*weight > max / 2 || due.is_empty())) =>
                {
                    Some("size")
                }
                () => return true,
            };
            if traces == 0 || trace.weight > bytes {
                // An output that is idle takes one trace of any size.
                if !(due.is_empty() && self.host.is_idle()) {
                    return true;
                }
            }
            (traces, bytes, *weight) = (
                traces.saturating_sub(1),
                bytes.saturating_sub(trace.weight),
                *weight - trace.weight,
            );
            let late = !gone.insert(id);
            due.push((
                id,
                std::mem::take(&mut trace.spans),
                late.then_some("late").or(partial),
            ));
            false
        });
        if gone.len() > 2 * REMEMBERED {
            gone.drain(..REMEMBERED);
        }
        due
    }
}
