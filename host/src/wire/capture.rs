//! A bounded copy of a body, or of a gRPC message.

use std::borrow::Cow;
use std::sync::Arc;

use http::HeaderMap;
use http::header::CONTENT_LENGTH;

use super::inflate::{Encoding, Inflater};
use super::{INCOMPLETE, OVER_BUDGET, TOO_LARGE, Unread};
use crate::support::budget::{Budget, Lease};

#[derive(Clone)]
pub(crate) struct Limits {
    /// For one body, or one event of a stream, before and after decompression.
    pub(crate) max_body: usize,
    /// For all the copies together.
    pub(crate) budget: Arc<Budget>,
}

pub(crate) struct Capture {
    bytes: Vec<u8>,
    lease: Lease,
    encoding: Encoding,
    /// Why `bytes` is not all of the body.
    cut: Option<Unread>,
    /// How much of its start is worth keeping even so.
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
            cut: encoding.err().or(too_large.then_some(TOO_LARGE)),
            head: 0,
            max: limits.max_body,
            complete: false,
        }
    }

    /// For a body whose first `head` bytes say what it is, and whose rest is tensor data, which is
    /// copied only if `rest` is wanted. A compressed body can only be read whole.
    pub(super) fn with_head(mut self, head: usize, rest: bool) -> Self {
        if matches!(
            (self.encoding, self.cut),
            (Encoding::Identity, None | Some(TOO_LARGE))
        ) {
            self.head = head.min(self.max);
            self.max = if rest { self.max } else { self.head };
        }
        self
    }

    pub(crate) fn push(&mut self, chunk: &[u8]) {
        if self.cut.is_none() {
            if self.bytes.len() + chunk.len() > self.max {
                self.cut = Some(TOO_LARGE);
            } else if !self.lease.grow(chunk.len()) {
                self.cut = Some(OVER_BUDGET);
            } else {
                return self.bytes.extend_from_slice(chunk);
            }
            self.bytes.truncate(self.head);
            self.bytes.shrink_to_fit();
            self.lease.shrink_to(self.bytes.len());
        }
        let wanted = &chunk[..chunk.len().min(self.head - self.bytes.len())];
        match self.lease.grow(wanted.len()) {
            true => self.bytes.extend_from_slice(wanted),
            false => self.head = self.bytes.len(),
        }
    }

    pub(crate) fn complete(&mut self) {
        self.complete = true;
    }

    /// The most bytes that it may come to when decompressed.
    pub(super) fn limit(&self) -> usize {
        self.max
    }

    /// Whether more of the body would tell anything.
    pub(crate) fn wants_more(&self) -> bool {
        !self.complete && (self.cut.is_none() || self.bytes.len() < self.head)
    }

    /// The whole body, decompressed.
    pub(super) fn body(&self) -> Result<Cow<'_, [u8]>, Unread> {
        match (self.cut, Inflater::new(self.encoding)) {
            (Some(why), _) => Err(why),
            _ if !self.complete => Err(INCOMPLETE),
            (None, None) => Ok((&self.bytes).into()),
            (None, Some(mut inflater)) => inflater.push(&self.bytes, self.max).map(Cow::Owned),
        }
    }

    /// The whole body, or else as much of its start as there is and why that is all.
    pub(super) fn body_or_head(&self) -> (Cow<'_, [u8]>, Option<Unread>) {
        match (self.body(), self.encoding) {
            (Ok(body), _) => (body, None),
            (Err(why), Encoding::Identity) => ((&self.bytes).into(), Some(why)),
            (Err(why), _) => (Cow::default(), Some(why)),
        }
    }
}
