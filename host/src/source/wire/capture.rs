//! A bounded copy of a KServe body, or of a gRPC message.

use std::borrow::Cow;
use std::sync::Arc;

use http::HeaderMap;
use http::header::CONTENT_LENGTH;

use crate::codec::inflate::{Encoding, Inflater};
use crate::codec::{INCOMPLETE, OVER_BUDGET, TOO_LARGE, Unread};
use crate::support::budget::{Budget, Lease};

#[derive(Clone)]
pub(crate) struct Limits {
    /// For one copy before and after decompression, and for one body's outlines.
    pub(crate) max_body: usize,
    /// For all of those together.
    pub(crate) budget: Arc<Budget>,
}

pub(crate) struct Capture {
    bytes: Vec<u8>,
    lease: Lease,
    encoding: Encoding,
    /// How many bytes have passed, and how many will at most.
    length: usize,
    expected: usize,
    /// Set to the reason once `bytes` cannot hold the whole body.
    incomplete: Option<Unread>,
    /// How many leading bytes to keep even if the copy is incomplete.
    head: usize,
    max: usize,
    complete: bool,
}

impl Capture {
    pub(super) fn new(headers: &HeaderMap, limits: &Limits) -> Self {
        let length = headers
            .get(CONTENT_LENGTH)
            .and_then(|v| v.to_str().ok()?.parse::<usize>().ok());
        let encoding = Encoding::of(headers);
        let too_large = length.is_some_and(|length| length > limits.max_body);
        Self {
            bytes: Vec::new(),
            lease: limits.budget.lease(),
            encoding: encoding.unwrap_or(Encoding::Identity),
            length: 0,
            expected: length.unwrap_or(usize::MAX),
            incomplete: encoding.err().or(too_large.then_some(TOO_LARGE)),
            head: 0,
            max: limits.max_body,
            complete: false,
        }
    }

    /// For a body whose first `head` bytes are metadata and whose remainder is tensor data. The remainder
    /// is copied only if `rest` is true. A compressed body is always copied whole.
    pub(super) fn with_head(mut self, head: usize, rest: bool) -> Self {
        if matches!(
            (self.encoding, self.incomplete),
            (Encoding::Identity, None | Some(TOO_LARGE))
        ) {
            self.head = head.min(self.max);
            self.max = if rest { self.max } else { self.head };
        }
        self
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.length += bytes.len();
        if self.incomplete.is_none() && self.length > self.max {
            self.give_up(TOO_LARGE);
        }
        if self.incomplete.is_none() {
            if self
                .lease
                .reserve(&mut self.bytes, bytes.len(), self.expected.min(self.max))
            {
                return self.bytes.extend_from_slice(bytes);
            }
            self.give_up(OVER_BUDGET);
        }
        let wanted = &bytes[..bytes.len().min(self.head - self.bytes.len())];
        match self.lease.reserve(&mut self.bytes, wanted.len(), self.head) {
            true => self.bytes.extend_from_slice(wanted),
            false => self.head = self.bytes.len(),
        }
    }

    /// Charges the copy to another budget, and discards the copy if that budget is full.
    pub(super) fn move_to(&mut self, budget: &Arc<Budget>) {
        let mut lease = budget.lease();
        if !lease.grow(self.lease.bytes()) {
            self.head = 0;
            self.give_up(OVER_BUDGET);
        }
        self.lease = lease;
    }

    fn give_up(&mut self, why: Unread) {
        self.incomplete = Some(why);
        self.bytes.truncate(self.head);
        self.bytes.shrink_to_fit();
        self.lease.shrink_to(self.bytes.len());
    }

    /// The memory that the copy holds.
    pub(super) fn size(&self) -> usize {
        self.lease.bytes()
    }

    pub(crate) fn complete(&mut self) {
        self.complete = true;
    }

    /// The most bytes that it may come to when decompressed.
    pub(super) fn limit(&self) -> usize {
        self.max
    }

    /// Whether more bytes of the body would be kept.
    pub(crate) fn wants_more(&self) -> bool {
        !self.complete && (self.incomplete.is_none() || self.bytes.len() < self.head)
    }

    /// The whole body, decompressed.
    pub(super) fn body(&self) -> Result<Cow<'_, [u8]>, Unread> {
        match self.incomplete {
            Some(why) => Err(why),
            None if !self.complete => Err(INCOMPLETE),
            None => match Inflater::new(self.encoding, self.max)? {
                None => Ok((&self.bytes).into()),
                Some(mut inflater) => inflater.collect(&self.bytes, self.max).map(Cow::Owned),
            },
        }
    }

    /// The whole body, or else its available prefix and the reason why the rest is missing.
    pub(super) fn body_or_head(&self) -> (Cow<'_, [u8]>, Option<Unread>) {
        match (self.body(), self.encoding) {
            (Ok(body), _) => (body, None),
            (Err(why), Encoding::Identity) => ((&self.bytes).into(), Some(why)),
            (Err(why), _) => (Cow::default(), Some(why)),
        }
    }
}
