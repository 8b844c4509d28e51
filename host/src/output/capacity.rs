//! Back-pressure. A source that can wait checks the free capacity, and holds back the traces that do not fit.

/// The free capacity of the queues downstream of a source.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub(crate) traces: usize,
    pub(crate) bytes: usize,
    /// How many more bytes the source may submit before it checks the capacity again. The last trace may
    /// exceed this.
    pub(crate) round_bytes: usize,
    /// The queues are empty, so waiting would free no capacity. One trace of any size is then admitted.
    pub(crate) is_idle: bool,
}

impl Capacity {
    /// For a source that cannot wait any longer. The queues drop and count what does not fit.
    pub(crate) const UNLIMITED: Self = Self {
        traces: usize::MAX,
        bytes: usize::MAX,
        round_bytes: usize::MAX,
        is_idle: true,
    };

    /// Reserves capacity for one trace. Returns whether the trace fits.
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

    /// The capacity for traces that must fit in both `self` and `other`.
    pub(crate) fn min(self, other: Self) -> Self {
        Self {
            traces: self.traces.min(other.traces),
            bytes: self.bytes.min(other.bytes),
            round_bytes: self.round_bytes.min(other.round_bytes),
            is_idle: self.is_idle && other.is_idle,
        }
    }
}
