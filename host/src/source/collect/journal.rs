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
    log: Log,
    /// Oldest first, each with the arrival number after its last span.
    records: VecDeque<(u64, Record)>,
    rounds: VecDeque<Round>,
}

/// The traces that were released together.
struct Round {
    trace_ids: Vec<u8>,
    /// Those of the gathering just afterwards.
    arrivals: Range<u64>,
    /// Of each output, once the workers have passed these traces on.
    marks: Option<Vec<u64>>,
}

/// The journal of an earlier run.
pub(super) struct Leftover {
    pub(super) requests: Vec<Record>,
    marks: Vec<Record>,
    /// By trace, the arrival number before which its spans are delivered.
    delivered: HashMap<[u8; 16], u64>,
}

/// One record of spans.
pub(super) struct StoredRequest {
    arrival: u64,
    payload: Vec<u8>,
}

impl Journal {
    pub(super) fn new(log: Log) -> Self {
        Self {
            log,
            records: VecDeque::new(),
            rounds: VecDeque::new(),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.log.bytes()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.rounds.is_empty()
    }

    /// `arrivals` are the numbers that the request's spans are about to get.
    pub(super) fn add(&mut self, request: &[u8], arrivals: Range<u64>) -> io::Result<()> {
        if self.log.is_full() {
            return Err(io::Error::other("it has reached `state.max_size`"));
        }
        let count = (arrivals.end - arrivals.start) as u32;
        let appended = self
            .log
            .append(&[&lead(SPANS, arrivals.start), request], count);
        let record = appended.inspect_err(|_| self.log.delete_released())?;
        self.records.push_back((arrivals.end, record));
        Ok(())
    }

    /// `arrivals` are those of the gathering that the traces have just left.
    pub(super) fn note_released(
        &mut self,
        ids: impl Iterator<Item = TraceId>,
        arrivals: Range<u64>,
    ) {
        self.rounds.push_back(Round {
            trace_ids: ids.flat_map(TraceId::to_bytes).collect(),
            arrivals,
            marks: None,
        });
    }

    /// Forgets what a kill could no longer lose. No trace may be on its way to the workers' queue.
    pub(super) fn settle(&mut self, host: &Host) {
        if !host.is_busy() {
            let unmarked = self
                .rounds
                .iter_mut()
                .rev()
                .take_while(|round| round.marks.is_none());
            unmarked.for_each(|round| round.marks = Some(host.output_marks()));
        }
        let has_passed = |round: &mut Round| {
            round
                .marks
                .as_ref()
                .is_some_and(|marks| host.has_passed(marks))
        };
        while let Some(Round {
            trace_ids,
            arrivals,
            ..
        }) = self.rounds.pop_front_if(has_passed)
        {
            // Without this mark, a replay only repeats more.
            if let Ok(record) = self
                .log
                .append(&[&lead(DELIVERED, arrivals.end), &trace_ids], 0)
            {
                self.records.push_back((0, record));
            }
            while let Some((_, record)) =
                self.records.pop_front_if(|(end, _)| *end <= arrivals.start)
            {
                record.release();
            }
            self.log.delete_released();
        }
    }

    pub(super) fn sync(&mut self) {
        self.log.sync();
    }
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
    /// Takes over the journal of one run that has ended, if there is one.
    pub(super) fn adopt(log: &mut Log) -> Option<Self> {
        let records = log.adopt()?;
        if log.delete_expired() {
            log::warn!(
                "a part of the journal in {} is older than `state.max_age`, and is dropped",
                log.folder().display()
            );
        }
        let records = records.into_iter().filter(|record| !record.is_expired());
        let (marks, requests): (Vec<_>, _) = records.partition(|record| record.count() == 0);
        let mut delivered = HashMap::new();
        for record in &marks {
            log.read(record, |payload| {
                let before = number_of(DELIVERED, &payload)?;
                delivered.extend(
                    payload[LEAD_BYTES..]
                        .as_chunks()
                        .0
                        .iter()
                        .map(|&id| (id, before)),
                );
                Some(())
            });
        }
        Some(Self {
            requests,
            marks,
            delivered,
        })
    }

    pub(super) fn is_delivered(&self, trace: TraceId, request: &StoredRequest) -> bool {
        (self.delivered.get(&trace.to_bytes())).is_some_and(|&before| request.arrival < before)
    }

    pub(super) fn delete(self, log: &mut Log) {
        self.requests
            .into_iter()
            .chain(self.marks)
            .for_each(Record::release);
        log.delete_released();
    }
}

impl StoredRequest {
    pub(super) fn new(payload: Vec<u8>) -> Option<Self> {
        let arrival = number_of(SPANS, &payload)?;
        Some(Self { arrival, payload })
    }

    pub(super) fn protobuf(&self) -> &[u8] {
        &self.payload[LEAD_BYTES..]
    }
}
