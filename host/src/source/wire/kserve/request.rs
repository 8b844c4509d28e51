//! The copy of a request.
//!
//! A response may stream for minutes, and copies that waited for it would use up their budget. So a
//! worker reads a large one as soon as it is complete, and frees it.

use std::sync::Arc;

use super::{Names, Payload};
use crate::SpanHandle;
use crate::codec::Unread;
use crate::source::wire::Capture;
use crate::support::sync::Mutex;

/// Smaller copies are cheaper to hold than to queue for an early read.
const MIN_EARLY_BYTES: usize = 16 << 10;

pub(in crate::source::wire) enum RequestCopy {
    Held(Payload),
    /// Handed to a worker, which may have read it already. The request's thread never takes this lock.
    Handed(Arc<Mutex<Early>>),
}

pub(in crate::source::wire) enum Early {
    Waiting(Payload),
    Read((Names, Option<Unread>)),
}

impl RequestCopy {
    pub(in crate::source::wire) fn new(payload: Payload) -> Self {
        Self::Held(payload)
    }

    /// The payload, unless it was handed to a worker. A payload whose tensors are recorded is never handed
    /// over.
    pub(in crate::source::wire) fn payload(&self) -> Option<&Payload> {
        match self {
            Self::Held(payload) => Some(payload),
            Self::Handed(_) => None,
        }
    }

    pub(in crate::source::wire) fn capture(&mut self) -> Option<&mut Capture> {
        match self {
            Self::Held(payload) => Some(&mut payload.capture),
            Self::Handed(_) => None,
        }
    }

    pub(in crate::source::wire) fn wants_more(&self) -> bool {
        self.payload()
            .is_some_and(|payload| payload.capture.wants_more())
    }

    /// Hands a large copy to a worker to be read and freed early. Call it only when the copy is complete.
    pub(in crate::source::wire) fn read_early(self, span: &SpanHandle) -> Self {
        match self {
            Self::Held(payload)
                if !span.records_tensors() && payload.capture.size() >= MIN_EARLY_BYTES =>
            {
                let early = Arc::new(Mutex::new(Early::Waiting(payload)));
                let shared = Arc::downgrade(&early);
                span.run_early(move || _ = shared.upgrade().map(|early| early.lock().names()));
                Self::Handed(early)
            }
            unchanged => unchanged,
        }
    }

    /// The request's names, and the reason if the body could not be read.
    pub(super) fn names(&self) -> (Names, Option<Unread>) {
        match self {
            Self::Held(payload) => payload.names(),
            Self::Handed(early) => early.lock().names(),
        }
    }
}

impl Early {
    fn names(&mut self) -> (Names, Option<Unread>) {
        let names = match self {
            Self::Waiting(payload) => payload.names(),
            Self::Read(names) => names.clone(),
        };
        *self = Self::Read(names.clone());
        names
    }
}
