//! The one monotonic clock.
//!
//! A request thread only reads the processor's counter. A worker turns its ticks into nanoseconds,
//! between readings of the system's clock that are taken every second. The counter's calibrated
//! rate alone would not do: it may be off by 50 ppm, and NTP slews the system's clock.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime};

use arc_swap::ArcSwap;

/// The calibrated TSC where there is a stable one, and otherwise the system's clock.
static COUNTER: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);

/// Earlier readings, oldest first. They thin out with age.
static HISTORY: LazyLock<ArcSwap<Vec<Reading>>> = LazyLock::new(ArcSwap::default);
const MAX_HISTORY: usize = 1024;
/// Several hosts in one process need no more readings than one does.
const MIN_NANOS_APART: u64 = 500_000_000;

/// Set in a [`Timestamp`] that holds nanoseconds, and clear in one that holds ticks.
const IN_NANOS: u64 = 1 << 63;

/// A moment, for spans and events whose time the caller knows better than "now".
#[derive(Clone, Copy, Debug)]
pub struct Timestamp(pub(super) u64);

/// The counter and the monotonic clock at one moment.
#[derive(Clone, Copy)]
struct Reading {
    ticks: u64,
    nanos: u64,
}

/// A current reading of the clocks, with the history needed to convert earlier timestamps to nanoseconds.
pub(crate) struct Anchor {
    now: Reading,
    /// Unix time less monotonic time.
    pub(crate) wall_offset: i64,
    history: Arc<Vec<Reading>>,
    /// The last reading's ticks, and nanoseconds per tick since then. This is the fast path for most
    /// timestamps.
    recent: (u64, f64),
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

    /// Ticks between two results of [`now`](Self::now). Cheap, but the unit is arbitrary, so use it only
    /// for comparisons.
    pub(crate) fn ticks_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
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

/// Adds a reading to the history. The first call also calibrates the counter, which takes a while.
pub(crate) fn synchronize() {
    let Anchor { now, history, .. } = Anchor::now();
    let is_due = |last: &Reading| now.nanos >= last.nanos + MIN_NANOS_APART;
    if history.last().is_none_or(is_due) {
        // If another thread updated the history first, keep that thread's reading.
        HISTORY.compare_and_swap(&history, Arc::new(extended(&history, now)));
    }
}

fn extended(history: &[Reading], now: Reading) -> Vec<Reading> {
    let thinned = match history.len() {
        MAX_HISTORY.. => MAX_HISTORY / 2,
        _ => 0,
    };
    let (older, newer) = history.split_at(thinned);
    let kept = older.iter().step_by(2).chain(newer).copied();
    // A machine that wakes from sleep may have reset its counter.
    kept.filter(|reading| reading.ticks < now.ticks)
        .chain([now])
        .collect()
}

impl Anchor {
    fn new(now: Reading, wall_offset: i64, history: Arc<Vec<Reading>>) -> Self {
        let last = history.last().filter(|last| last.ticks < now.ticks);
        let recent = last.map_or((now.ticks, 0.0), |last| {
            let nanos = now.nanos.saturating_sub(last.nanos);
            (last.ticks, nanos as f64 / (now.ticks - last.ticks) as f64)
        });
        Self {
            now,
            wall_offset,
            history,
            recent,
        }
    }

    pub(crate) fn now() -> Self {
        let history = HISTORY.load_full();
        // Being descheduled between the readings would shift a whole trace.
        let mut tries = 0;
        loop {
            let ticks = Timestamp::now().0;
            let (nanos, wall) = (monotonic_nanos(), SystemTime::now());
            tries += 1;
            if tries == 4 || COUNTER.delta_as_nanos(ticks, Timestamp::now().0) < 10_000 {
                let unix = wall.duration_since(SystemTime::UNIX_EPOCH);
                let wall_offset = unix.unwrap_or_default().as_nanos() as i64 - nanos as i64;
                return Self::new(Reading { ticks, nanos }, wall_offset, history);
            }
        }
    }

    pub(crate) fn nanos(&self) -> u64 {
        self.now.nanos
    }

    #[inline]
    pub(crate) fn nanos_of(&self, Timestamp(ticks): Timestamp) -> u64 {
        let (since, nanos_per_tick) = self.recent;
        if !(since..self.now.ticks).contains(&ticks) {
            return self.nanos_of_any(ticks);
        }
        // Signed numbers convert to and from floats in one instruction.
        let ago = (self.now.ticks - ticks) as i64 as f64 * nanos_per_tick;
        self.now.nanos.saturating_sub(ago as i64 as u64)
    }

    fn nanos_of_any(&self, ticks: u64) -> u64 {
        if ticks & IN_NANOS != 0 {
            return ticks & !IN_NANOS;
        }
        if ticks >= self.now.ticks {
            return self.now.nanos + COUNTER.delta_as_nanos(self.now.ticks, ticks);
        }
        let split = (self.history).partition_point(|reading| reading.ticks <= ticks);
        let (earlier, later) = self.history.split_at(split);
        let after = later.first().filter(|next| next.ticks < self.now.ticks);
        let after = after.unwrap_or(&self.now);
        after.nanos.saturating_sub(match earlier.last() {
            Some(before) => {
                let share = (after.ticks - ticks) as f64 / (after.ticks - before.ticks) as f64;
                (share * after.nanos.saturating_sub(before.nanos) as f64) as u64
            }
            None => COUNTER.delta_as_nanos(ticks, after.ticks),
        })
    }
}

fn monotonic_nanos() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_moment_is_placed_rightly_whatever_the_counters_rate() {
        const SECOND: u64 = 1_000_000_000;
        // The counter runs at 3 GHz, and after an hour NTP slows the clock by 100 ppm.
        let nanos_at = |ticks: u64| ticks / 3 - (ticks / 3).saturating_sub(3600 * SECOND) / 10_000;
        let reading = |ticks| Reading {
            ticks,
            nanos: nanos_at(ticks),
        };
        let history = (1..=4200).fold(Vec::new(), |history, second| {
            extended(&history, reading(3 * SECOND * second))
        });
        assert!(history.len() <= MAX_HISTORY);
        let anchor = Anchor::new(reading(3 * SECOND * 4200 + 1234), 0, Arc::new(history));
        for second in [1, 100, 3000, 3599, 3601, 4199, 4200] {
            let ticks = 3 * SECOND * second + 999;
            let error = anchor.nanos_of(Timestamp(ticks)).abs_diff(nanos_at(ticks));
            assert!(error < 1000, "{error} ns at {second} s");
        }
    }
}
