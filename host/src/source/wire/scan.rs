//! One body of an exchange on its way through the scanner.

use std::sync::Arc;

use http::HeaderMap;

use super::Limits;
use crate::codec::body::{BodyScanner, Declared, Options, Role, Scanned};
use crate::support::budget::Budget;

/// A text of content is kept at least as long as an error's message may need.
const MIN_CONTENT_BYTES: usize = 4096;

#[derive(Default)]
pub(super) struct Scan {
    /// Present until the body has ended.
    scanner: Option<Box<BodyScanner>>,
    scanned: Scanned,
}

impl Scan {
    /// `content_limit` is the most bytes of one value, if content is kept.
    pub(super) fn new(
        declared: &Arc<Declared>,
        headers: &HeaderMap,
        role: Role,
        content_limit: Option<usize>,
        limits: &Limits,
    ) -> Self {
        let options = Options {
            role,
            content_limit: content_limit.map(|limit| limit.max(MIN_CONTENT_BYTES)),
            max_bytes: limits.max_body,
            budget: &limits.budget,
        };
        Self {
            scanner: Some(Box::new(BodyScanner::new(declared, headers, options))),
            scanned: Scanned::default(),
        }
    }

    /// `observe` sees the bytes of a request as they are after decompression.
    pub(super) fn push(&mut self, chunk: &[u8], observe: impl FnMut(&[u8])) {
        if let Some(scanner) = &mut self.scanner {
            scanner.push(chunk, observe);
        }
    }

    #[cfg(feature = "proxy")]
    pub(super) fn push_scanned(&mut self, message: Self) {
        if let Some(scanner) = &mut self.scanner {
            scanner.push_scanned(message.scanned);
        }
    }

    pub(super) fn wants_more(&self) -> bool {
        self.scanner
            .as_ref()
            .is_some_and(|scanner| scanner.wants_more())
    }

    pub(super) fn has_seen_ending(&mut self) -> bool {
        (self.scanner.as_mut()).is_some_and(|scanner| scanner.has_seen_ending())
    }

    pub(super) fn is_form(&self) -> bool {
        self.scanner
            .as_ref()
            .is_some_and(|scanner| scanner.is_form())
    }

    /// Only the first call counts. `is_complete` says whether the body's last byte came.
    pub(super) fn end(&mut self, is_complete: bool) {
        if let Some(scanner) = self.scanner.take() {
            self.scanned = scanner.finish(is_complete);
        }
    }

    /// It has nothing until the body has ended.
    pub(super) fn scanned(&self) -> &Scanned {
        &self.scanned
    }

    pub(super) fn move_to(&mut self, budget: &Arc<Budget>) {
        match &mut self.scanner {
            Some(scanner) => scanner.move_to(budget),
            None => self.scanned.move_to(budget),
        }
    }
}
