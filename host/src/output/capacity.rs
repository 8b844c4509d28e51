//! Back-pressure. A source that can wait asks how much room there is, and holds back the rest.

/// What the queues ahead of a source can take now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub(crate) traces: usize,
    pub(crate) bytes: usize,
    /// How much more the source should hand in before it asks again. The last trace may exceed it.
    pub(crate) round_bytes: usize,
    /// They are empty, so waiting would make no more room. One trace of any size is then let in.
    pub(crate) is_idle: bool,
}

impl Capacity {
    /// For a source that cannot wait any longer. The queues count what they then drop.
    pub(crate) const UNLIMITED: Self = Self {
        traces: usize::MAX,
        bytes: usize::MAX,
        round_bytes: usize::MAX,
        is_idle: true,
    };

    /// Takes the room for one trace, if there is that much.
    pub(crate) fn admit(&mut self, bytes: usize) -> bool {
        let has_room = self.traces > 0 && self.round_bytes > 0 && bytes <= self.bytes;
        let fits = std::mem::take(&mut self.is_idle) || has_room;
        if fits {
            self.traces = self.traces.saturating_sub(1);
            self.bytes = self.bytes.saturating_sub(bytes);
            self.round_bytes = self.round_bytes.saturating_sub(bytes);
        }
        fits
    }

    /// For a trace that must pass both.
    pub(crate) fn min(self, other: Self) -> Self {
        Self {
            traces: self.traces.min(other.traces),
            bytes: self.bytes.min(other.bytes),
            round_bytes: self.round_bytes.min(other.round_bytes),
            is_idle: self.is_idle && other.is_idle,
        }
    }
}
