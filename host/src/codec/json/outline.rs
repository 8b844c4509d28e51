//! What is kept of one JSON document.

use std::ops::Range;

/// The same JSON with only the declared values in it, and what was measured of it.
#[derive(Default)]
pub(crate) struct Outline {
    /// Valid JSON, except that its strings may not be UTF-8.
    pub(crate) json: Vec<u8>,
    pub(crate) measures: Vec<Measure>,
    /// The parts of `json` in which the events of a run may differ, in order.
    pub(crate) slots: Vec<(Fold, Range<usize>)>,
    /// Whether [`Fold::Choice`] tells choices apart here.
    pub(crate) has_choices: bool,
    /// The size of the content's strings and member names as written in the JSON, whether or not they are
    /// kept.
    pub(crate) text_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Measure {
    /// The number that its field was declared with.
    pub(crate) field: u32,
    pub(crate) value: u64,
}

/// How the values of a run of events become one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fold {
    Latest,
    Piece,
    Sum,
    Choice,
}

impl Outline {
    pub(crate) fn clear(&mut self) {
        self.json.clear();
        self.measures.clear();
        self.slots.clear();
        self.text_bytes = 0;
    }

    /// The memory that it holds.
    pub(crate) fn footprint(&self) -> usize {
        self.json.capacity()
            + self.measures.capacity() * size_of::<Measure>()
            + self.slots.capacity() * size_of::<(Fold, Range<usize>)>()
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.json.shrink_to_fit();
        self.measures.shrink_to_fit();
        self.slots.shrink_to_fit();
    }

    /// The parts of the JSON around the slots.
    pub(crate) fn skeleton(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [0]
            .into_iter()
            .chain(self.slots.iter().map(|(_, slot)| slot.end));
        let ends = self
            .slots
            .iter()
            .map(|(_, slot)| slot.start)
            .chain([self.json.len()]);
        starts.zip(ends).map(|(start, end)| &self.json[start..end])
    }

    /// The values that are folded in this way.
    pub(crate) fn values(&self, wanted: Fold) -> impl Iterator<Item = &[u8]> {
        let slots = self.slots.iter().filter(move |(fold, _)| *fold == wanted);
        slots.map(|(_, slot)| &self.json[slot.clone()])
    }

    /// Whether the two differ only in values that can be folded.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        if self.json == other.json {
            return self.slots == other.slots;
        }
        let folds = |outline: &'_ Self| {
            outline
                .slots
                .iter()
                .map(|&(fold, _)| fold)
                .collect::<smallvec::SmallVec<[_; 16]>>()
        };
        folds(self) == folds(other)
            && self.skeleton().eq(other.skeleton())
            && (!self.has_choices || self.values(Fold::Choice).eq(other.values(Fold::Choice)))
    }
}
