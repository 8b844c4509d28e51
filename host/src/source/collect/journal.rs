//! Keeps every accepted span on disk until each output has delivered or stored its trace.
//!
//! A record is a byte for its kind, a number of 64 bits in little-endian, and then:
//!
//! | Kind | Number | Rest |
//! |---|---|---|
//! | 1 | The arrival number of its first span | An export request in protobuf |
//! | 2 | An arrival number | Trace ids of 16 bytes. Their spans that arrived before that number are delivered |
//!
//! A trace's spans may lie in several requests. Since it is marked as delivered in one step, a replay
//! has all of them or none, and no usage is counted under a second span. Records are deleted oldest
//! first, so a mark outlasts the spans that it is about. This is stored data.
//!
//! Each run has a log of its own, with its own arrival numbers. A later run copies nothing from it, and
//! so needs no room to replay it. It only adds marks.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;

use crate::Host;
use crate::model::TraceId;
use crate::state::{Log, Record};

const SPANS: u8 = 1;
const DELIVERED: u8 = 2;
const LEAD_BYTES: usize = 9;

pub(super) struct Journal {
    own: Run,
    /// The oldest first. One that is emptied keeps its place, as `None`.
    earlier: Vec<Option<Run>>,
    rounds: VecDeque<Round>,
    /// The last request could not be written.
    has_refused: bool,
}

/// The log of one run.
struct Run {
    log: Log,
    /// Oldest first, each with the gathering's arrival number after its last span. That is 0 for a
    /// mark, and `u64::MAX` for a request that is still to be replayed.
    records: VecDeque<(u64, Record)>,
    /// How many records have left the front.
    released: usize,
    /// In the run's own numbers, the end of the spans that the gathering has been given.
    gathered: u64,
}

/// The traces that were released together.
struct Round {
    trace_ids: Vec<u8>,
    /// Those of the gathering just afterwards.
    arrivals: Range<u64>,
    /// `Run::gathered` of each earlier run, at that time.
    gathered: Vec<u64>,
    /// The watermark of each output's queue, once the workers have passed these traces on.
    watermarks: Option<Vec<u64>>,
}

/// The log of an earlier run, before its replay.
pub(super) struct Leftover {
    log: Log,
    records: Vec<Record>,
}

/// What a replay reads: each request with its position among its run's records, and the marks.
pub(super) struct ReplayPlan {
    pub(super) run: usize,
    pub(super) requests: Vec<(usize, Record)>,
    pub(super) marks: Vec<Record>,
}

/// By trace, the arrival number before which its spans are delivered.
#[derive(Default)]
pub(super) struct Delivered(HashMap<[u8; 16], u64>);

/// One record of spans.
pub(super) struct StoredRequest {
    pub(super) first_arrival: u64,
    payload: Vec<u8>,
}

/// Which record of an earlier run some spans come from.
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

    /// The oldest open trace keeps all later records, so none should then wait for long.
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

    /// `end` is the gathering's arrival number after the spans that it was given of that record.
    pub(super) fn note_replayed(&mut self, from: Replayed, end: u64) {
        if let Some(run) = &mut self.earlier[from.run] {
            run.records[from.position - run.released].0 = end;
            run.gathered = run.gathered.max(from.end);
        }
    }

    /// `arrivals` are those of the gathering that the traces have just left.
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

    /// Forgets what a kill could no longer lose. No trace may be on its way to the workers' queue.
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
            // The oldest run first. A kill in between then leaves a trace's later spans, which are the
            // outer ones, and so those that its usage was counted under.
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

    /// `gathered` is what this run had given the gathering when the round was released.
    fn settle(&mut self, round: &Round, gathered: u64) {
        let needs_mark = gathered > 0 && !round.trace_ids.is_empty() && !self.records.is_empty();
        // If the mark cannot be written, a replay only repeats more.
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

/// The number of a record of this kind.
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
