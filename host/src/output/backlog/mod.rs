//! An OTLP output's backlog on disk, and the thread that writes it and reads it back.
//!
//! Traces are stored when the queue is nearly full, when they have waited several seconds, and at
//! shutdown. Nothing is stored while the receiver keeps up.

mod stored_batch;

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::ledger::loss;
use super::queue::OutputQueue;
use crate::codec::otlp::Encoding;
use crate::config;
use crate::state::{Log, Record};

const TICK: Duration = Duration::from_secs(1);
/// How long a trace may stay only in memory after its batch is due.
const PATIENCE: Duration = Duration::from_secs(5);
/// Adoption repeats, because the process that this one replaces may exit after this one has started.
const ADOPTION_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Backlog {
    log: Log,
    encoding: Encoding,
    patience: Duration,
    /// The records that are only on disk.
    unread: VecDeque<Record>,
    /// The queue's watermark at each recent tick. `overdue` is the latest watermark older than `patience`.
    watermarks: VecDeque<(Instant, u64)>,
    overdue: u64,
    /// A write has failed since the last tick.
    has_failed: bool,
}

impl Backlog {
    pub(super) fn new(log: Log, encoding: Encoding, settings: &config::Output) -> Self {
        Self {
            log,
            encoding,
            patience: PATIENCE.saturating_add(settings.batch_delay.0),
            unread: VecDeque::new(),
            watermarks: VecDeque::new(),
            overdue: 0,
            has_failed: false,
        }
    }

    pub(super) fn run(mut self, queue: &OutputQueue) {
        let (mut next_tick, mut next_adoption) = (Instant::now(), Instant::now());
        loop {
            let status = queue.spill_status();
            status.finished.into_iter().for_each(finish);
            let now = Instant::now();
            if now >= next_adoption {
                next_adoption = now + ADOPTION_PERIOD;
                self.adopt(queue);
            }
            if now >= next_tick {
                next_tick = now + TICK;
                self.tick(queue);
            }
            self.log.delete_released();
            if status.is_last {
                break;
            }
            let watermark = if status.is_urgent {
                u64::MAX
            } else {
                self.overdue
            };
            let has_stored = !self.has_failed && self.store_next(watermark, queue);
            let has_restored = status.can_restore && self.restore_next(queue);
            queue.set_backlog_size(self.log.bytes(), self.log.age());
            if !has_stored && !has_restored {
                queue.wait_to_spill(next_tick);
            }
        }
        while self.store_next(u64::MAX, queue) {}
        queue.set_backlog_size(self.log.bytes(), self.log.age());
        // Dropping the log syncs its files and unlocks them for the next process.
        drop(self);
        queue.mark_spilled();
    }

    fn adopt(&mut self, queue: &OutputQueue) {
        let mut traces = 0;
        while let Some(records) = self.log.adopt() {
            traces += records.iter().map(Record::count).sum::<u64>();
            self.unread.extend(records);
        }
        if traces > 0 {
            queue.count_adopted(traces);
            log::info!(
                "output {}: {traces} traces from an earlier run are in its backlog",
                queue.name
            );
        }
    }

    fn tick(&mut self, queue: &OutputQueue) {
        self.has_failed = false;
        self.watermarks
            .push_back((Instant::now(), queue.watermark()));
        while let Some((_, watermark)) = self
            .watermarks
            .pop_front_if(|(time, _)| time.elapsed() >= self.patience)
        {
            self.overdue = watermark;
        }
        if self.log.delete_expired() {
            let mut traces = 0;
            self.unread.retain(|record| {
                traces += if record.is_expired() {
                    record.count()
                } else {
                    0
                };
                !record.is_expired()
            });
            queue.count_lost_on_disk(traces, loss::EXPIRED);
            queue.log.warn(format_args!(
                "{traces} traces in its backlog are older than `state.max_age`, and are dropped"
            ));
        }
    }

    /// Returns whether it has stored a batch.
    fn store_next(&mut self, watermark: u64, queue: &OutputQueue) -> bool {
        let Some(batch) = queue.next_to_store(watermark) else {
            return false;
        };
        let count = batch.traces.len() as u32;
        let written = if self.log.is_full() {
            Err(io::Error::other("it has reached `state.max_size`"))
        } else {
            stored_batch::write(batch.traces, self.encoding)
                .and_then(|payload| self.log.append(&[&payload], count))
        };
        self.has_failed = written.is_err();
        match written {
            Ok(record) => self.unread.extend(queue.note_stored(batch.id, record)),
            Err(error) => {
                queue.note_not_stored();
                let folder = self.log.folder().display();
                queue.log.warn(format_args!(
                    "cannot add to its backlog in {folder}: {error}; traces wait in memory"
                ));
            }
        }
        !self.has_failed
    }

    /// Returns whether there was a record to read.
    fn restore_next(&mut self, queue: &OutputQueue) -> bool {
        let Some(record) = self.unread.pop_front() else {
            return false;
        };
        let read = |payload: Vec<u8>| {
            stored_batch::read(&payload).filter(|traces| traces.len() as u64 == record.count())
        };
        match self.log.read(&record, read) {
            Some(traces) if !traces.is_empty() => queue.restore(traces, record),
            _ => {
                queue.count_lost_on_disk(record.count(), loss::DAMAGED);
                finish(record);
            }
        }
        true
    }
}

fn finish(record: Record) {
    record.mark_finished();
    record.release();
}
