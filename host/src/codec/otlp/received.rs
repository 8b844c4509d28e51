//! The spans of one export request, and the memory that they take while it is decoded.
//!
//! A request of a few megabytes can decode to gigabytes, so the readers pay for each part before
//! they allocate it.

use std::sync::Arc;

use crate::model::{Origin, Resource, Trace};
use crate::support::budget::{Budget, Lease};

/// The budget is drawn on in steps of this, and not for every value.
const STEP_BYTES: usize = 16 << 10;

/// The decoded spans of one export request. Readers charge memory to it before they allocate, and it
/// rejects a request that does not fit in the budget.
pub(crate) struct Received {
    /// Each as a trace of its own.
    pub(crate) spans: Vec<Trace>,
    /// For the spans. Their origins carry leases of their own.
    pub(crate) lease: Lease,
    /// How many spans were left out, and why the first was.
    pub(crate) rejected: Option<(u64, String)>,
    /// What each span will cost besides its footprint.
    overhead: usize,
    /// The bytes of the finished spans, of the origins, and of the part that is being read.
    span_bytes: usize,
    origin_bytes: usize,
    part_bytes: usize,
    max_bytes: usize,
    /// The budget has run out. Reading continues without keeping anything, to learn whether the
    /// request could ever fit.
    full: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum DecodeError {
    Malformed(String),
    /// It does not fit now.
    Full,
    /// It would not fit even if nothing else were held.
    TooLarge,
}

pub(super) type Result<T> = std::result::Result<T, DecodeError>;

impl From<String> for DecodeError {
    fn from(problem: String) -> Self {
        Self::Malformed(problem)
    }
}

impl Received {
    pub(crate) fn new(budget: &Arc<Budget>, overhead: usize) -> Self {
        Self {
            spans: Vec::new(),
            lease: budget.lease(),
            rejected: None,
            overhead,
            span_bytes: 0,
            origin_bytes: 0,
            part_bytes: 0,
            max_bytes: budget.max(),
            full: false,
        }
    }

    /// Pays for memory that the current resource, scope or span is about to take.
    #[inline]
    pub(super) fn charge(&mut self, bytes: usize) -> Result<()> {
        self.part_bytes = self.part_bytes.saturating_add(bytes);
        let needed = self.span_bytes.saturating_add(self.part_bytes);
        if needed.saturating_add(self.origin_bytes) > self.max_bytes {
            return Err(DecodeError::TooLarge);
        }
        let missing = needed.saturating_sub(self.lease.bytes());
        if missing > 0
            && !self.full
            && !(self.lease.grow(missing + STEP_BYTES) || self.lease.grow(missing))
        {
            self.full = true;
            self.spans = Vec::new();
            self.lease.shrink_to(0);
        }
        Ok(())
    }

    /// Finishes the current part, replacing its temporary charges with the `bytes` that it keeps.
    fn keep(&mut self, bytes: usize) -> Result<()> {
        self.part_bytes = 0;
        self.charge(bytes)?;
        self.part_bytes = 0;
        Ok(())
    }

    fn keep_origin(&mut self, bytes: usize) -> Result<Lease> {
        self.keep(bytes)?;
        self.origin_bytes += bytes;
        Ok(self.lease.split_off(bytes))
    }

    pub(super) fn resource(&mut self, mut resource: Resource) -> Result<Arc<Resource>> {
        resource.attributes.shrink_to_fit();
        resource.charge = self.keep_origin(resource.footprint())?.into();
        Ok(Arc::new(resource))
    }

    pub(super) fn origin(&mut self, mut origin: Origin) -> Result<Arc<Origin>> {
        origin.scope.shrink_to_fit();
        origin.charge = self.keep_origin(origin.footprint())?.into();
        Ok(Arc::new(origin))
    }

    /// Takes a span, or the reason why it cannot be one.
    pub(super) fn span(&mut self, read: std::result::Result<Trace, String>) -> Result<()> {
        match read {
            Ok(span) => {
                let bytes = span.footprint() + self.overhead;
                self.keep(bytes)?;
                self.span_bytes += bytes;
                if !self.full {
                    self.spans.push(span);
                }
            }
            Err(problem) => {
                self.part_bytes = 0;
                self.rejected.get_or_insert((0, problem)).0 += 1;
            }
        }
        Ok(())
    }

    /// Finishes the request. It is malformed if all of its spans were rejected.
    pub(super) fn finish(mut self) -> Result<Self> {
        if self.full {
            return Err(DecodeError::Full);
        }
        match self.rejected.take_if(|_| self.spans.is_empty()) {
            Some((_, problem)) => Err(problem.into()),
            None => Ok(self),
        }
    }
}
