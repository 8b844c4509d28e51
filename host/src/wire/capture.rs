//! A bounded copy of a body.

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
    copy: Result<(Vec<u8>, Encoding, Lease), Unread>,
    max: usize,
    complete: bool,
}

impl Capture {
    pub(crate) fn new(headers: &HeaderMap, limits: &Limits) -> Self {
        let length = headers
            .get(CONTENT_LENGTH)
            .and_then(|v| v.to_str().ok()?.parse().ok());
        let copy = match length {
            Some::<usize>(length) if length > limits.max_body => Err(TOO_LARGE),
            _ => {
                Encoding::of(headers).map(|encoding| (Vec::new(), encoding, limits.budget.lease()))
            }
        };
        Self {
            copy,
            max: limits.max_body,
            complete: false,
        }
    }

    pub(crate) fn push(&mut self, chunk: &[u8]) {
        let Ok((bytes, _, lease)) = &mut self.copy else {
            return;
        };
        if bytes.len() + chunk.len() > self.max {
            self.copy = Err(TOO_LARGE);
        } else if !lease.grow(chunk.len()) {
            self.copy = Err(OVER_BUDGET);
        } else {
            bytes.extend_from_slice(chunk);
        }
    }

    pub(crate) fn complete(&mut self) {
        self.complete = true;
    }

    /// Whether more of the body would tell anything.
    pub(crate) fn wants_more(&self) -> bool {
        self.copy.is_ok() && !self.complete
    }

    /// The whole body, decompressed.
    pub(super) fn body(&self) -> Result<Cow<'_, [u8]>, Unread> {
        let (bytes, encoding, _) = self.copy.as_ref().map_err(|&why| why)?;
        match Inflater::new(*encoding) {
            _ if !self.complete => Err(INCOMPLETE),
            None => Ok(bytes.into()),
            Some(mut inflater) => inflater.push(bytes, self.max).map(Cow::Owned),
        }
    }
}
