//! A bounded queue whose producers never make a system call.
//!
//! Waking a sleeping thread costs several times as much as recording a request. So a push wakes no
//! thread, and consumers poll instead, more often as the load rises.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;

use super::sync::{Condvar, Mutex};

/// Shorter sleeps would add latency to requests, since each poll takes a core and its caches.
const SHORTEST_SLEEP: Duration = Duration::from_millis(5);
/// With fewer items than this, a poll's cost is mostly the wake-up and cold caches. So a consumer sleeps
/// for about as long as this many items take to arrive.
const WORTHWHILE_ROUND: u32 = 64;
const LONGEST_SLEEP: Duration = Duration::from_millis(200);
/// A small queue is polled more often, so that a burst of up to 40,000 items or 320 MiB per second cannot
/// fill it between polls.
const SLEEP_PER_PLACE: Duration = Duration::from_micros(25);
const SLEEP_PER_MEBIBYTE: Duration = Duration::from_micros(3125);

pub(crate) struct PolledQueue<T> {
    items: ArrayQueue<T>,
    closed: AtomicBool,
    longest_sleep: Duration,
    /// The length of the first sleep once the queue is empty. Only the idle consumer that holds this lock
    /// polls. The others block on the lock and use no CPU.
    polling: Mutex<Duration>,
    woken: Mutex<bool>,
    wake: Condvar,
}

impl<T> PolledQueue<T> {
    /// `max_bytes` is the smallest of the memory budgets that the items count against.
    pub(crate) fn new(capacity: usize, max_bytes: usize) -> Self {
        let times = |sleep: Duration, count: usize| {
            sleep.saturating_mul(count.try_into().unwrap_or(u32::MAX))
        };
        let until_full =
            times(SLEEP_PER_PLACE, capacity).min(times(SLEEP_PER_MEBIBYTE, max_bytes >> 20));
        let longest_sleep = until_full.clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
        Self {
            longest_sleep,
            items: ArrayQueue::new(capacity),
            closed: AtomicBool::new(false),
            polling: Mutex::new(SHORTEST_SLEEP),
            woken: Mutex::default(),
            wake: Condvar::default(),
        }
    }

    /// Caps the poll interval, for items that must not wait long even after an idle period.
    pub(crate) fn polled_within(mut self, limit: Duration) -> Self {
        self.longest_sleep = self.longest_sleep.min(limit.max(SHORTEST_SLEEP));
        self
    }

    /// Gives the item back if the queue is full or closed.
    #[inline]
    pub(crate) fn push(&self, item: T) -> Result<(), T> {
        match self.is_closed() {
            true => Err(item),
            false => self.items.push(item),
        }
    }

    /// Makes a consumer poll immediately. This is a system call, so do not call it on a request's thread.
    pub(crate) fn wake(&self) {
        *self.woken.lock() = true;
        self.wake.notify_one();
    }

    #[inline]
    pub(crate) fn try_pop(&self) -> Option<T> {
        self.items.pop()
    }

    /// Waits for an item. Returns `None` once the queue is closed or `deadline` has passed.
    pub(crate) fn pop(&self, deadline: Option<Instant>) -> Option<T> {
        if let Some(item) = self.try_pop() {
            return Some(item);
        }
        let mut first_sleep = self.polling.lock();
        let mut sleep = *first_sleep;
        loop {
            let (item, now) = (self.items.pop(), Instant::now());
            if item.is_some() || self.is_closed() || deadline.is_some_and(|time| now >= time) {
                return item;
            }
            let until = deadline.map_or(now + sleep, |time| time.min(now + sleep));
            let mut woken = (self.wake).wait_while(self.woken.lock(), |woken| !*woken, until);
            *woken = false;
            let found = self.len().try_into().unwrap_or(u32::MAX).max(1);
            *first_sleep = (now.elapsed() * WORTHWHILE_ROUND / found)
                .clamp(SHORTEST_SLEEP, self.longest_sleep);
            sleep = self.longest_sleep.min(2 * sleep);
        }
    }

    /// Drops the queued items, rejects further pushes, and wakes the consumers so that they return.
    pub(crate) fn close(&self) {
        self.closed.store(true, SeqCst);
        while self.items.pop().is_some() {}
        self.wake();
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    pub(crate) fn capacity(&self) -> usize {
        self.items.capacity()
    }

    pub(crate) fn room(&self) -> usize {
        self.capacity() - self.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_that_is_small_in_items_or_in_bytes_is_polled_more_often() {
        let millis = |(items, mebibytes): (usize, usize)| {
            PolledQueue::<()>::new(items, mebibytes << 20)
                .longest_sleep
                .as_millis()
        };
        assert_eq!(
            [(8192, 64), (800, 64), (8192, 16), (8192, 1)].map(millis),
            [200, 20, 50, 5]
        );
    }

    #[test]
    fn each_item_is_found_without_a_wake_and_closing_ends_every_consumer() {
        let queue = PolledQueue::new(100, usize::MAX);
        let consume = || std::iter::from_fn(|| queue.pop(None)).sum::<u32>();
        let sum: u32 = std::thread::scope(|scope| {
            let consumers = [(); 3].map(|()| scope.spawn(consume));
            for item in 1..=10 {
                queue.push(item).unwrap();
                while queue.len() > 0 {
                    std::thread::yield_now();
                }
            }
            queue.close();
            consumers.map(|one| one.join().unwrap()).iter().sum()
        });
        assert_eq!((sum, queue.push(1)), (55, Err(1)));
    }
}
