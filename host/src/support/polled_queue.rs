//! A bounded queue whose producers never make a system call.
//!
//! Waking a thread that sleeps costs several times as much as recording a request. So a push wakes
//! nobody, and consumers poll: often after work, and ever less often while there is none.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use parking_lot::{Condvar, Mutex};

/// Shorter sleeps would add latency to requests, since each poll takes a core and its caches.
const SHORTEST_SLEEP: Duration = Duration::from_millis(5);
/// A poll that finds fewer items than this mostly pays for cold caches, so the next one comes later.
const WORTHWHILE_ROUND: usize = 64;
const LIGHT_LOAD_SLEEP: Duration = Duration::from_millis(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(200);
/// A small queue is polled more often, so that a burst of one item in this time cannot fill it.
const SLEEP_PER_PLACE: Duration = Duration::from_micros(25);

pub(crate) struct PolledQueue<T> {
    items: ArrayQueue<T>,
    closed: AtomicBool,
    /// The first sleep after work. The one idle consumer that polls holds it. The others wait for
    /// it, and use no CPU.
    polling: Mutex<Duration>,
    woken: Mutex<bool>,
    wake: Condvar,
}

impl<T> PolledQueue<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            items: ArrayQueue::new(capacity),
            closed: AtomicBool::new(false),
            polling: Mutex::new(SHORTEST_SLEEP),
            woken: Mutex::default(),
            wake: Condvar::new(),
        }
    }

    /// Gives the item back if the queue is full or closed.
    #[inline]
    pub(crate) fn push(&self, item: T) -> Result<(), T> {
        match self.is_closed() {
            true => Err(item),
            false => self.items.push(item),
        }
    }

    /// Makes a consumer look now. This is a system call, so it is not for a request's thread.
    pub(crate) fn wake(&self) {
        *self.woken.lock() = true;
        self.wake.notify_one();
    }

    #[inline]
    pub(crate) fn try_pop(&self) -> Option<T> {
        self.items.pop()
    }

    /// Waits for an item. There is none once the queue is closed, or at `deadline`.
    pub(crate) fn pop(&self, deadline: Option<Instant>) -> Option<T> {
        if let Some(item) = self.try_pop() {
            return Some(item);
        }
        let mut first_sleep = self.polling.lock();
        let longest_sleep = SLEEP_PER_PLACE
            .saturating_mul(self.capacity().try_into().unwrap_or(u32::MAX))
            .clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
        let mut sleep = *first_sleep;
        loop {
            let (item, now) = (self.items.pop(), Instant::now());
            if item.is_some() || self.is_closed() || deadline.is_some_and(|time| now >= time) {
                return item;
            }
            let until = deadline.map_or(now + sleep, |time| time.min(now + sleep));
            let mut woken = self.woken.lock();
            (self.wake).wait_while_until(&mut woken, |woken| !*woken, until);
            *woken = false;
            *first_sleep = match self.len() {
                WORTHWHILE_ROUND.. => SHORTEST_SLEEP,
                _ => longest_sleep.min(LIGHT_LOAD_SLEEP),
            };
            sleep = longest_sleep.min(2 * sleep);
        }
    }

    /// Drops the items, takes no more, and lets the consumers return.
    pub(crate) fn close(&self) {
        self.closed.store(true, Relaxed);
        while self.items.pop().is_some() {}
        self.wake();
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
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
    fn each_item_is_found_without_a_wake_and_closing_ends_every_consumer() {
        let queue = PolledQueue::new(100);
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
