//! The outlines of a body's events. Each run of similar events is folded together.
//!
//! Nearly all events of a stream differ only in a piece of text. A run is kept as its first event,
//! with the pieces joined, and its last event as it was. Each choice has a run of its own.

use std::mem;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Timestamp;
use crate::codec::json::{Allowance, Fold, Outline, Outliner, text};
use crate::codec::{TOO_LARGE, Unread};

const MAX_EVENTS: usize = 16_384;
/// With more choices than this, their events are not folded.
const MAX_RUNS: usize = 256;
/// What must stay free for a stream's next event, which may have its usage.
const HEADROOM_BYTES: usize = 4096;

/// One event, or a run of them.
pub(crate) struct Event {
    pub(crate) name: SmallVec<[u8; 32]>,
    pub(crate) is_error: bool,
    pub(crate) outline: Outline,
    pub(crate) count: u32,
    pub(crate) times: Times,
    /// The stream position of the first event in the run.
    position: u64,
}

/// The arrival times of the events in a run.
#[derive(Clone, Copy)]
pub(crate) struct Times {
    /// The time of the stream's event just before the run.
    pub(crate) previous: Timestamp,
    pub(crate) first: Timestamp,
    pub(crate) last: Timestamp,
    /// The longest gap between an event of the run, other than its first, and the stream's preceding event.
    pub(crate) longest_gap: (Timestamp, Timestamp),
}

#[derive(Default)]
pub(super) struct Events {
    closed: Vec<Event>,
    runs: Vec<Run>,
    seen: u64,
    last_time: Option<Timestamp>,
    /// Why events were dropped from the middle of the stream, if any were.
    pub(super) forgotten: Option<Unread>,
}

struct Run {
    lane: Option<Lane>,
    first: Event,
    /// By slot: the pieces of the events between the first and the last, and the sum of their numbers.
    middle: Vec<(Vec<u8>, f64)>,
    last: Option<Event>,
}

/// Identifies a sequence of events, such as one choice's, that is folded separately. Lanes may interleave.
/// An event with no lane ends every run.
type Lane = u64;

impl Events {
    pub(super) fn is_empty(&self) -> bool {
        self.seen == 0
    }

    /// Takes the outline that `outliner` has just finished. Only a stream's events are folded.
    pub(super) fn push(
        &mut self,
        outliner: &mut Outliner,
        name: &[u8],
        is_error: bool,
        now: Timestamp,
        folds: bool,
    ) {
        let times = Times {
            previous: self.last_time.replace(now).unwrap_or(now),
            first: now,
            last: now,
            longest_gap: (now, now),
        };
        self.seen += 1;
        let lane = lane(&outliner.outline);
        let mut event = Event {
            name: SmallVec::from_slice(name),
            is_error,
            outline: mem::take(&mut outliner.outline),
            count: 1,
            times,
            position: self.seen,
        };
        if let Some(run) = self.runs.iter_mut().find(|run| run.lane == lane)
            && run.is_like(&event)
            && run.fold_last(outliner)
        {
            // The buffers of the event that was folded serve for the next one.
            outliner.outline = run
                .last
                .replace(event)
                .map(|old| old.outline)
                .unwrap_or_default();
            return;
        }

        let is_full = self.runs.len() == MAX_RUNS;
        let ends = |run: &Run| is_full || lane.is_none() || run.lane.is_none() || run.lane == lane;
        while let Some(index) = self.runs.iter().position(ends) {
            self.runs
                .swap_remove(index)
                .close(&mut self.closed, &mut outliner.allowance);
        }
        if folds {
            self.runs.push(Run {
                lane,
                first: event,
                middle: Vec::new(),
                last: None,
            });
        } else {
            shrink(&mut event.outline, &mut outliner.allowance);
            self.closed.push(event);
        }
        self.make_room(outliner);
    }

    /// Drops events from the middle of the stream when memory is short. The start identifies the response
    /// and the end has the usage, so both are kept.
    fn make_room(&mut self, outliner: &mut Outliner) {
        let allowance = &mut outliner.allowance;
        // A run becomes two events, in a list that may be twice as long as it needs to be.
        let overhead = 4 * size_of::<Event>();
        let room = match allowance.take(overhead + HEADROOM_BYTES, false) {
            Ok(()) if self.closed.len() < MAX_EVENTS => return allowance.give_back(HEADROOM_BYTES),
            Ok(()) => {
                allowance.give_back(overhead + HEADROOM_BYTES);
                TOO_LARGE
            }
            Err(why) => why,
        };
        let quarter = self.closed.len().div_ceil(4);
        if self.closed.len() > 2 * quarter {
            for event in self.closed.drain(quarter..self.closed.len() - quarter) {
                allowance.give_back(event.outline.footprint() + overhead / 2);
            }
            self.forgotten.get_or_insert(room);
            if outliner.content_limit().is_some() {
                outliner.stop_content();
            }
        }
    }

    pub(super) fn finish(mut self, allowance: &mut Allowance) -> Vec<Event> {
        for run in self.runs {
            run.close(&mut self.closed, allowance);
        }
        self.closed.sort_unstable_by_key(|event| event.position);
        self.closed
    }
}

fn lane(outline: &Outline) -> Option<Lane> {
    if outline.values(Fold::Sum).next().is_some() {
        // A sum is the same in any order, so such an event may join any run that it is like.
        return Some(
            outline
                .skeleton()
                .fold(0, |hash, part| xxh3_64_with_seed(part, hash)),
        );
    }
    let mut choices = outline.values(Fold::Choice).filter(|_| outline.has_choices);
    let choice = choices.next().filter(|_| choices.next().is_none())?;
    Some(xxh3_64_with_seed(choice, 0))
}

fn shrink(outline: &mut Outline, allowance: &mut Allowance) {
    let before = outline.footprint();
    outline.shrink_to_fit();
    allowance.give_back(before - outline.footprint());
}

fn number(json: &[u8]) -> f64 {
    serde_json::from_slice(json).unwrap_or_default()
}

impl Run {
    fn is_like(&self, event: &Event) -> bool {
        let latest = self.last.as_ref().unwrap_or(&self.first);
        latest.name == event.name
            && latest.is_error == event.is_error
            && latest.outline.is_like(&event.outline)
            && self.first.count < u32::MAX
    }

    /// Folds the run's last event into its first. Returns false if there is no room for its text.
    fn fold_last(&mut self, outliner: &mut Outliner) -> bool {
        let Some(last) = &self.last else {
            return true;
        };
        let slots = || {
            last.outline
                .slots
                .iter()
                .map(|(fold, slot)| (*fold, &last.outline.json[slot.clone()]))
        };
        if slots().any(|(fold, _)| matches!(fold, Fold::Piece | Fold::Sum)) {
            self.middle
                .resize_with(last.outline.slots.len(), Default::default);
            // Beyond this the text is longer than any value may be, and is cut off later.
            let enough = outliner
                .content_limit()
                .unwrap_or(usize::MAX)
                .saturating_mul(text::MAX_WRITTEN_PER_BYTE);
            let is_wanted = |fold, joined: &Vec<u8>| fold == Fold::Piece && joined.len() <= enough;
            for ((fold, piece), (joined, _)) in slots().zip(&mut self.middle) {
                if is_wanted(fold, joined)
                    && outliner
                        .allowance
                        .reserve(joined, piece.len(), true)
                        .is_err()
                {
                    outliner.stop_content();
                    return false;
                }
            }
            for ((fold, value), (joined, sum)) in slots().zip(&mut self.middle) {
                if is_wanted(fold, joined) {
                    joined.extend_from_slice(value);
                } else if fold == Fold::Sum {
                    *sum += number(value);
                }
            }
        }
        let times = &mut self.first.times;
        let length = |(from, to): (Timestamp, Timestamp)| to.ticks_since(from);
        let gap = (last.times.previous, last.times.first);
        if length(gap) > length(times.longest_gap) {
            times.longest_gap = gap;
        }
        times.last = last.times.last;
        self.first.count += 1;
        self.first.outline.text_bytes += last.outline.text_bytes;
        true
    }

    fn close(mut self, closed: &mut Vec<Event>, allowance: &mut Allowance) {
        let outline = &mut self.first.outline;
        shrink(outline, allowance);
        // From the back, so that the earlier slots stay where they are.
        for ((fold, slot), (joined, sum)) in outline.slots.iter().zip(self.middle).rev() {
            allowance.give_back(joined.capacity() - joined.len());
            let own = &outline.json[slot.clone()];
            let whole = match fold {
                Fold::Piece => [own, &joined].concat(),
                Fold::Sum => serde_json::Value::from(number(own) + sum)
                    .to_string()
                    .into(),
                Fold::Latest | Fold::Choice => continue,
            };
            outline.json = [
                &outline.json[..slot.start],
                &whole,
                &outline.json[slot.end..],
            ]
            .concat();
        }
        closed.push(self.first);
        if let Some(mut last) = self.last {
            shrink(&mut last.outline, allowance);
            closed.push(last);
        }
    }
}
