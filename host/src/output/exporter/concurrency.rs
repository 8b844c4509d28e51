//! How many requests an output keeps in flight.
//!
//! A receiver that handles one request at a time responds more slowly the more requests are in flight. It
//! still processes a request that has timed out, so the retry delivers a duplicate. The limit therefore
//! grows only while responses arrive well within the timeout.

use std::time::Duration;

pub(super) struct ConcurrencyLimit {
    size: usize,
    max: usize,
    /// A response that takes this long lowers the limit. It is a third of the timeout, since the limit
    /// can double before a slow response is seen.
    slow: Duration,
}

impl ConcurrencyLimit {
    pub(super) fn new(max: usize, timeout: Duration) -> Self {
        Self {
            size: 1,
            max,
            slow: timeout / 3,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn responded(&mut self, after: Duration) {
        let size = match after < self.slow {
            true => self.size + 1,
            false => self.size - 1,
        };
        self.size = size.clamp(1, self.max);
    }

    pub(super) fn timed_out(&mut self) {
        self.size = self.size.div_ceil(2);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_receiver_that_takes_one_at_a_time_is_never_given_more_than_it_can_answer_in_time() {
        let timeout = Duration::from_secs(10);
        for each in (1..100).map(|tenths| Duration::from_millis(tenths * 100)) {
            let (mut concurrency, mut sent) =
                (ConcurrencyLimit::new(256, timeout), VecDeque::new());
            for now in (0..1000).map(|step| each * step) {
                if let Some(began) = sent.pop_front() {
                    assert!(now - began <= timeout, "{each:?} for each");
                    concurrency.responded(now - began);
                }
                sent.resize(concurrency.size().max(sent.len()), now);
            }
        }
    }
}
