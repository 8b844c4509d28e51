//! One context's timing events, and the mapping of their times to the host's clock.
//!
//! CUDA gives only the time between two events. So an event of our own is recorded on an idle
//! stream while the host's clock is watched, and the others are measured from that anchor.

use std::time::{Duration, Instant};

use super::driver::{Driver, Event, Failure, OwnedStream};
use crate::support::sync::Mutex;

/// The most timers that are running or in flight in one context.
const TIMERS: usize = 512;
/// The two clocks drift apart by microseconds each second.
const ANCHOR_LIFE: Duration = Duration::from_secs(1);
/// An event that takes longer was queued behind other work, and its time is not known.
const ANCHOR_PATIENCE: Duration = Duration::from_micros(500);

pub(super) struct DeviceClock {
    driver: Driver,
    pairs: Vec<EventPair>,
    free_pairs: Mutex<Vec<usize>>,
    /// Only the waiter locks this.
    anchor: Mutex<Anchor>,
}

pub(super) struct EventPair {
    pub(super) start: Event,
    pub(super) end: Event,
}

struct Anchor {
    stream: OwnedStream,
    event: Event,
    /// When `event` completed.
    time: Option<Instant>,
    /// The event used to try for a new anchor, so that a failed attempt keeps the current one.
    spare: Event,
    next_try: Instant,
}

impl DeviceClock {
    pub(super) fn new(driver: Driver) -> Result<Self, Failure> {
        let pair = |_| {
            let start = driver.create_timing_event()?;
            let end = driver.create_timing_event()?;
            Ok(EventPair { start, end })
        };
        let anchor = Anchor {
            stream: driver.create_stream()?,
            event: driver.create_timing_event()?,
            time: None,
            spare: driver.create_timing_event()?,
            next_try: Instant::now(),
        };
        Ok(Self {
            driver,
            pairs: (0..TIMERS).map(pair).collect::<Result<_, _>>()?,
            free_pairs: Mutex::new((0..TIMERS).collect()),
            anchor: Mutex::new(anchor),
        })
    }

    pub(super) fn take_pair(&self) -> Option<usize> {
        self.free_pairs.lock().pop()
    }

    pub(super) fn pair(&self, index: usize) -> &EventPair {
        &self.pairs[index]
    }

    pub(super) fn give_back_pair(&self, index: usize) {
        self.free_pairs.lock().push(index);
    }

    /// The host time at which `event` completed, or `None` without an anchor. The event must be complete,
    /// and the context must be current.
    pub(super) fn time_of(&self, event: &Event) -> Result<Option<Instant>, Failure> {
        let mut anchor = self.anchor.lock();
        if Instant::now() >= anchor.next_try {
            anchor.renew(self.driver)?;
        }
        let Some(time) = anchor.time else {
            return Ok(None);
        };
        let seconds = self.driver.seconds_between(&anchor.event, event)?;
        let distance = Duration::try_from_secs_f64(seconds.abs()).ok();
        Ok(distance.and_then(|distance| match seconds < 0.0 {
            true => time.checked_sub(distance),
            false => time.checked_add(distance),
        }))
    }
}

impl Anchor {
    fn renew(&mut self, driver: Driver) -> Result<(), Failure> {
        // The last try may still be queued.
        if !driver.is_complete(&self.spare)? {
            return Ok(());
        }
        let recorded = Instant::now();
        driver.record(&self.spare, self.stream.borrowed())?;
        let mut is_complete = false;
        let mut waited = Duration::ZERO;
        while !is_complete && waited < ANCHOR_PATIENCE {
            is_complete = driver.is_complete(&self.spare)?;
            waited = recorded.elapsed();
        }
        // A rough first anchor serves until there is a good one.
        let is_good = is_complete && waited < ANCHOR_PATIENCE;
        if is_good || (is_complete && self.time.is_none()) {
            std::mem::swap(&mut self.event, &mut self.spare);
            self.time = Some(recorded + waited / 2);
        }
        if is_good {
            self.next_try = recorded + ANCHOR_LIFE;
        }
        Ok(())
    }
}
