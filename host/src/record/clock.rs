//! The one monotonic clock.
//!
//! A request thread only reads the processor's counter. Its ticks become nanoseconds on a worker,
//! against a fresh reading of the system's clocks, so an error of calibration never adds up.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// The calibrated TSC where there is a stable one, and otherwise the system's clock.
static COUNTER: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);

/// Set in a [`Timestamp`] that holds nanoseconds, and clear in one that holds ticks.
const IN_NANOS: u64 = 1 << 63;

/// A moment, for spans and events whose time the caller knows better than "now".
#[derive(Clone, Copy, Debug)]
pub struct Timestamp(pub(super) u64);

/// The clocks at one moment.
pub(crate) struct Anchor {
    ticks: u64,
    pub(crate) nanos: u64,
}

impl Timestamp {
    /// Now. This costs less than [`Instant::now`].
    #[inline]
    pub fn now() -> Self {
        Self(COUNTER.raw() & !IN_NANOS)
    }

    /// A reading of `CLOCK_MONOTONIC`, as C++'s `steady_clock` and Python's `monotonic_ns` give
    /// it on Linux. Triton's trace format keeps the number as it is.
    pub fn from_monotonic_nanos(nanos: u64) -> Self {
        Self(nanos.min(!IN_NANOS) | IN_NANOS)
    }

    /// The time from `earlier` to this, or zero.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        let anchor = Anchor::now();
        Duration::from_nanos(
            anchor
                .nanos_of(self)
                .saturating_sub(anchor.nanos_of(earlier)),
        )
    }

    /// The moment that is `ahead` of now, or else `behind` it.
    fn from_now(ahead: Duration, behind: Duration) -> Self {
        let nanos =
            (Duration::from_nanos(monotonic_nanos()).saturating_add(ahead)).saturating_sub(behind);
        Self::from_monotonic_nanos(nanos.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

impl From<Instant> for Timestamp {
    fn from(instant: Instant) -> Self {
        let now = Instant::now();
        Self::from_now(instant - now, now - instant)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        match time.elapsed() {
            Ok(behind) => Self::from_now(Duration::ZERO, behind),
            Err(ahead) => Self::from_now(ahead.duration(), Duration::ZERO),
        }
    }
}

impl Anchor {
    pub(crate) fn now() -> Self {
        // Being descheduled between the two readings would shift a whole trace.
        let mut tries = 0;
        loop {
            let (ticks, nanos, after) = (Timestamp::now().0, monotonic_nanos(), Timestamp::now().0);
            tries += 1;
            if tries == 4 || COUNTER.delta_as_nanos(ticks, after) < 10_000 {
                return Self { ticks, nanos };
            }
        }
    }

    pub(crate) fn nanos_of(&self, time: Timestamp) -> u64 {
        match time.0 {
            nanos if nanos & IN_NANOS != 0 => nanos & !IN_NANOS,
            ticks if ticks > self.ticks => self.nanos + COUNTER.delta_as_nanos(self.ticks, ticks),
            ticks => (self.nanos).saturating_sub(COUNTER.delta_as_nanos(ticks, self.ticks)),
        }
    }

    /// Unix time less monotonic time. Call it right after [`Anchor::now`].
    pub(crate) fn wall_offset(&self) -> i64 {
        let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        unix.as_nanos() as i64 - self.nanos as i64
    }
}

#[cfg(unix)]
fn monotonic_nanos() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[cfg(not(unix))]
fn monotonic_nanos() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    // An offset leaves room for moments before the first reading.
    (1 << 50) + START.elapsed().as_nanos() as u64
}
