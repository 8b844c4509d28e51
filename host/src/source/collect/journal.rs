//! Keeps every accepted span on disk until each output has delivered or stored its trace.
//!
//! A record is one byte for its kind, a 64-bit little-endian number, and a payload. Arrival numbers count the
//! spans in the order in which a run received them.
//!
//! | Kind | Number | Rest |
//! |---|---|---|
//! | 1 | The arrival number of its first span | An export request in protobuf |
//! | 2 | An arrival number | 16-byte trace ids. Their spans before that number have been delivered |
//!
//! A trace's spans may be spread over several requests. One mark (a record of kind 2) covers the whole trace,
//! so a replay has all of its spans or none, and its usage is never counted under a second span. Records are
//! deleted oldest first, so a mark outlives the spans that it covers. This format is persistent: later
//! releases read it.
//!
//! Each run has its own log and its own arrival numbers. A later run replays that log in place and only
//! appends marks to it, so a replay needs no disk space for a copy.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;

use crate::Host;
use crate::model::TraceId;
use crate::state::{Log, Record};

const SPANS: u8 = 1;
const DELIVERED: u8 = 2;
const LEAD_BYTES: usize = 9;

/// The logs of this run and of earlier runs. A request's record is deleted only after every output has
/// delivered or stored all the traces that have spans in it.
pub(super) struct Journal {
    own: Run,
    /// The logs of earlier runs, oldest first. An emptied log becomes `None`, so that indices stay valid.
    earlier: Vec<Option<Run>>,
    rounds: VecDeque<Round>,
    /// The last request could not be written.
    has_refused: bool,
}

/// The log of one run.
struct Run {
    log: Log,
    /// The records, oldest first, each with the arrival number that follows its last span in this process's
    /// `Gathering`. The number is 0 for a mark, and `u64::MAX` for a request not yet replayed.
    records: VecDeque<(u64, Record)>,
    /// How many records have been popped from the front of `records`.
    released: usize,
    /// The arrival number after the last span replayed into the `Gathering`, in this run's own numbering.
    gathered: u64,
}

/// The traces that were released together.
struct Round {
    trace_ids: Vec<u8>,
    /// `Gathering::arrivals` just after the release.
    arrivals: Range<u64>,
    /// `Run::gathered` of each earlier run, at that time.
    gathered: Vec<u64>,
    /// The watermark of each output's queue, once the workers have passed these traces on.
    watermarks: Option<Vec<u64>>,
}

/// The log of an earlier run that has not been replayed yet.
pub(super) struct Leftover {
    log: Log,
    records: Vec<Record>,
}

/// The records to replay from one run: the requests, each with its position in the run, and the marks.
pub(super) struct ReplayPlan {
    pub(super) run: usize,
    pub(super) requests: Vec<(usize, Record)>,
    pub(super) marks: Vec<Record>,
}

/// Maps each trace id to an arrival number. The trace's spans that arrived before it have been delivered.
#[derive(Default)]
pub(super) struct Delivered(HashMap<[u8; 16], u64>);

/// A record that holds an export request.
pub(super) struct StoredRequest {
    pub(super) first_arrival: u64,
    payload: Vec<u8>,
}

/// Identifies the record of an earlier run that a batch of replayed spans came from.
#[derive(Clone, Copy)]
pub(super) struct Replayed {
    pub(super) run: usize,
    pub(super) position: usize,
    /// That run's arrival number after the record's last span, or 0 if it could not be read.
    pub(super) end: u64,
}

impl Journal {
    pub(super) fn new(log: Log) -> Self {
        Self {
            own: Run::new(log, Vec::new()),
            earlier: Vec::new(),
            rounds: VecDeque::new(),
            has_refused: false,
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        (self.earlier.iter().flatten().chain([&self.own]))
            .map(|run| run.log.bytes())
            .sum()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.rounds.is_empty()
    }

    /// Whether the journal is short of space. Traces should then be released early, because the oldest open
    /// trace prevents the deletion of all later records.
    pub(super) fn needs_room(&self) -> bool {
        self.has_refused || self.own.log.is_half_full()
    }

    /// `arrivals` are the numbers that the request's spans are about to get.
    pub(super) fn add(&mut self, request: &[u8], arrivals: Range<u64>) -> io::Result<()> {
        let Run { log, records, .. } = &mut self.own;
        self.has_refused = true;
        if log.is_full() {
            return Err(io::Error::other("it has reached `state.max_size`"));
        }
        let count = (arrivals.end - arrivals.start) as u32;
        let appended = log.append(&[&lead(SPANS, arrivals.start), request], count);
        records.push_back((
            arrivals.end,
            appended.inspect_err(|_| log.delete_released())?,
        ));
        self.has_refused = false;
        Ok(())
    }

    pub(super) fn resume(&mut self, Leftover { log, records }: Leftover) -> ReplayPlan {
        let handles = records.iter().map(Record::for_reading).enumerate();
        let (marks, requests): (Vec<_>, _) = handles.partition(|(_, record)| is_mark(record));
        self.earlier.push(Some(Run::new(log, records)));
        ReplayPlan {
            run: self.earlier.len() - 1,
            requests,
            marks: marks.into_iter().map(|(_, record)| record).collect(),
        }
    }

    /// Notes that a record was replayed. `end` is the `Gathering`'s next arrival number once its spans are
    /// added.
    pub(super) fn note_replayed(&mut self, from: Replayed, end: u64) {
        if let Some(run) = &mut self.earlier[from.run] {
            run.records[from.position - run.released].0 = end;
            run.gathered = run.gathered.max(from.end);
        }
    }

    /// Starts a round for the released traces `ids`. `arrivals` is `Gathering::arrivals` after their removal.
    pub(super) fn note_released(
        &mut self,
        ids: impl Iterator<Item = TraceId>,
        arrivals: Range<u64>,
    ) {
        let gathered = |run: &Option<Run>| run.as_ref().map_or(0, |run| run.gathered);
        self.rounds.push_back(Round {
            trace_ids: ids.flat_map(TraceId::to_bytes).collect(),
            arrivals,
            gathered: self.earlier.iter().map(gathered).collect(),
            watermarks: None,
        });
    }

    /// Marks the rounds that every output has delivered or stored, and deletes the records no longer needed.
    /// The caller must ensure that no released trace has yet to enter the workers' queue.
    pub(super) fn settle(&mut self, host: &Host) {
        if !host.is_busy() {
            let without_watermarks = self
                .rounds
                .iter_mut()
                .rev()
                .take_while(|round| round.watermarks.is_none());
            without_watermarks.for_each(|round| round.watermarks = Some(host.output_watermarks()));
        }
        let has_passed = |round: &mut Round| {
            round
                .watermarks
                .as_ref()
                .is_some_and(|watermarks| host.has_passed(watermarks))
        };
        while let Some(round) = self.rounds.pop_front_if(has_passed) {
            // Mark the oldest run first. If the process is killed partway, a trace's later spans are left to
            // replay. Those are the outer spans, which its usage was counted under.
            for (slot, &gathered) in self.earlier.iter_mut().zip(&round.gathered) {
                slot.iter_mut().for_each(|run| run.settle(&round, gathered));
                slot.take_if(|run| run.records.is_empty());
            }
            self.own.settle(&round, round.arrivals.end);
        }
    }
}

impl Run {
    fn new(log: Log, records: Vec<Record>) -> Self {
        let unreplayed = |record: Record| (if is_mark(&record) { 0 } else { u64::MAX }, record);
        Self {
            log,
            records: records.into_iter().map(unreplayed).collect(),
            released: 0,
            gathered: 0,
        }
    }

    /// Appends the round's mark, and deletes finished records. `gathered` is the value of `Run::gathered`
    /// when the round was released.
    fn settle(&mut self, round: &Round, gathered: u64) {
        let needs_mark = gathered > 0 && !round.trace_ids.is_empty() && !self.records.is_empty();
        // A failed write is tolerable: a replay then only delivers more duplicates.
        if needs_mark
            && let Ok(mark) = self
                .log
                .append(&[&lead(DELIVERED, gathered), &round.trace_ids], 0)
        {
            self.records.push_back((0, mark));
        }
        while let Some((_, record)) = self
            .records
            .pop_front_if(|(end, _)| *end <= round.arrivals.start)
        {
            record.release();
            self.released += 1;
        }
        self.log.delete_released();
    }
}

fn is_mark(record: &Record) -> bool {
    record.count() == 0
}

fn lead(kind: u8, number: u64) -> Vec<u8> {
    [&[kind][..], &number.to_le_bytes()].concat()
}

/// Returns the record's number field, or `None` if the record is not of `kind`.
fn number_of(kind: u8, payload: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(
        *payload.strip_prefix(&[kind])?.first_chunk()?,
    ))
}

impl Leftover {
    /// Takes over the logs of the runs that have ended, the oldest first.
    pub(super) fn all(folder: &mut Log) -> Vec<Self> {
        let mut all = Vec::new();
        while let Some((mut log, mut records)) = folder.resume() {
            if log.delete_expired() {
                log::warn!(
                    "a part of the journal in {} is older than `state.max_age`, and is dropped",
                    log.folder().display()
                );
                records.retain(|record| !record.is_expired());
            }
            all.push(Self { log, records });
        }
        all.sort_by_key(|leftover| std::cmp::Reverse(leftover.log.age()));
        all
    }
}

impl Delivered {
    pub(super) fn add(&mut self, mark: &[u8]) -> Option<()> {
        let before = number_of(DELIVERED, mark)?;
        for &id in mark[LEAD_BYTES..].as_chunks().0 {
            let known = self.0.entry(id).or_default();
            *known = before.max(*known);
        }
        Some(())
    }

    pub(super) fn has(&self, trace: TraceId, request: &StoredRequest) -> bool {
        (self.0.get(&trace.to_bytes())).is_some_and(|&before| request.first_arrival < before)
    }
}

impl StoredRequest {
    pub(super) fn new(payload: Vec<u8>) -> Option<Self> {
        let first_arrival = number_of(SPANS, &payload)?;
        Some(Self {
            first_arrival,
            payload,
        })
    }

    pub(super) fn protobuf(&self) -> &[u8] {
        &self.payload[LEAD_BYTES..]
    }
}
