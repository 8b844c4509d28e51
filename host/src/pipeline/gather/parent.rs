//! An engine's span for one prompt can end long before its parent span in the proxy, which reports the same
//! tokens. If they were released separately, the tokens would be counted twice. So a trace waits longer for
//! the parent of a span that has token usage.

use std::time::{Duration, Instant};

use super::parts::Parts;
use crate::model::{SpanId, SpanRef};

/// The longer wait, in multiples of `collect.wait`.
const WAITS: u32 = 16;
/// After this many timeouts in a row, assume that parent spans go to another collector, until one comes.
const MAX_MISSES: u32 = 32;
/// Assume the same when this many parents have been awaited for twice `collect.wait` and none has arrived.
const MAX_UNANSWERED: u32 = 256;
/// The most parents that one trace waits for.
const MAX_AWAITED: usize = 256;

/// Tracks whether awaited parent spans actually arrive, and turns the longer wait off while they do not.
#[derive(Default)]
pub(super) struct Parents {
    misses: u32,
    /// How many parents have been awaited since one last arrived, and when the first of these waits began.
    unanswered: Option<(u32, Instant)>,
}

impl Parents {
    /// Updates `awaited`, the parents that a trace waits for. Call it before `span` is added to `parts`.
    pub(super) fn note(&mut self, span: SpanRef<'_>, parts: &Parts, awaited: &mut Vec<SpanId>) {
        if let Some(at) = awaited.iter().position(|&id| id == span.id) {
            awaited.swap_remove(at);
            *self = Self::default();
        }
        // A proxy's own parent is a client, which seldom sends its spans here.
        if let Some(parent) = span.parent_id
            && awaited.len() < MAX_AWAITED
            && !awaited.contains(&parent)
            && span.origin().scope_name != env!("CARGO_PKG_NAME")
            && span.attributes().has_prefix("gen_ai.usage.")
        {
            match parts.has_lately_got(parent) {
                true => *self = Self::default(),
                false => {
                    awaited.push(parent);
                    let (count, _) = self.unanswered.get_or_insert_with(|| (0, Instant::now()));
                    *count = count.saturating_add(1);
                }
            }
        }
    }

    pub(super) fn note_miss(&mut self) {
        self.misses = self.misses.saturating_add(1);
    }

    /// How long a trace waits for parents, counted from the arrival of its first span.
    pub(super) fn patience(&self, wait: Duration, now: Instant) -> Duration {
        let is_flood =
            |(count, since)| count >= MAX_UNANSWERED && now - since >= wait.saturating_mul(2);
        match self.misses < MAX_MISSES && !self.unanswered.is_some_and(is_flood) {
            true => wait.saturating_mul(WAITS),
            false => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_traces_wait_only_until_it_is_clear_that_no_parent_comes() {
        let (wait, since) = (Duration::from_secs(1), Instant::now());
        for (count, seconds, expected) in [(255, 9, 16), (256, 1, 16), (256, 2, 0)] {
            let parents = Parents {
                misses: 0,
                unanswered: Some((count, since)),
            };
            assert_eq!(
                parents.patience(wait, since + wait * seconds),
                wait * expected
            );
        }
    }
}
