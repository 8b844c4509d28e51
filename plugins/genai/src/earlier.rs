//! Remembers, in the store, which of other tracers' spans were counted in earlier traces. A sender may export
//! a span twice, and a long trace arrives in parts.

use std::collections::BTreeMap;
use std::time::Duration;

use spanloom_plugin::{Snapshot, SpanView, Trace, store};

use crate::call::{Author, Call, CountedBefore, Role};
use crate::counting::Verdict;

/// Longer than senders keep retrying.
const SPAN_LIFETIME: Duration = Duration::from_secs(10 * 60);
/// Covers the gap from one of an agent's calls to the next, or to the end of its run.
const TRACE_LIFETIME: Duration = Duration::from_secs(60 * 60);
/// Limits both the orphans stored for one trace and the ancestors walked in one search.
const MAX_PARENTS: usize = 256;

/// A call that was counted before the parent span of its part of the trace had arrived.
#[derive(Clone, Copy, PartialEq)]
struct Orphan {
    parent: u64,
    operation: u8,
    has_usage: bool,
}

pub(crate) struct Earlier<'t> {
    trace: Trace<'t>,
    trace_key: [u8; 16],
    orphans: Vec<Orphan>,
}

impl<'t> Earlier<'t> {
    /// Loads the trace's stored state, and marks the calls that were already counted in whole or in part.
    pub(crate) fn recall(
        trace: Trace<'t>,
        snapshot: &Snapshot<'_>,
        calls: &mut [Call<'_>],
    ) -> Self {
        let id = trace.id();
        let trace_key = (u128::from(id.high) << 64 | u128::from(id.low)).to_le_bytes();
        let stored = store::get(trace_key).unwrap_or_default();
        let earlier = Self {
            trace,
            trace_key,
            orphans: stored
                .as_chunks()
                .0
                .iter()
                .map(Orphan::from_bytes)
                .collect(),
        };
        earlier.mark_parents_of_orphans(snapshot, calls);
        for (span, call) in snapshot.spans().zip(calls) {
            if call.author != Author::Host && call.role != Role::Other {
                earlier.mark_if_seen(span, call);
            }
        }
        earlier
    }

    fn span_key(&self, id: u64) -> [u8; 24] {
        let mut key = [0; 24];
        key[..16].copy_from_slice(&self.trace_key);
        key[16..].copy_from_slice(&id.to_le_bytes());
        key
    }

    /// Marks a span that was seen before, or whose parent was seen before and describes the same call.
    fn mark_if_seen(&self, span: SpanView<'_>, call: &mut Call<'_>) {
        let own = [operation(call.role), call.has_usage().into()];
        if !store::insert(self.span_key(span.id()), own, SPAN_LIFETIME) {
            call.is_part = true;
            call.counted_before = Some(CountedBefore::Whole);
        } else if span.parent_index().is_none()
            && let Some(parent) = span.parent_id()
            && let Some(&[outer, has_usage]) = store::get(self.span_key(parent)).as_deref()
            && is_same_operation(outer, own[0])
        {
            call.is_part = true;
            call.counted_before = (has_usage == 1).then_some(CountedBefore::Whole);
        }
    }

    fn mark_parents_of_orphans(&self, snapshot: &Snapshot<'_>, calls: &mut [Call<'_>]) {
        if self.orphans.is_empty() {
            return;
        }
        let positions =
            BTreeMap::from_iter(snapshot.spans().map(|span| (span.index(), span.position())));
        for parent in self.trace.spans() {
            let id = parent.id();
            for orphan in self.orphans.iter().filter(|orphan| orphan.parent == id) {
                let above = [parent]
                    .into_iter()
                    .chain(parent.ancestors())
                    .take(MAX_PARENTS);
                let mut is_same_call = true;
                for &position in above.filter_map(|span| positions.get(&span.index())) {
                    let call = &mut calls[position];
                    is_same_call &= call.role == Role::Other
                        || is_same_operation(operation(call.role), orphan.operation);
                    if call.role == Role::Agent || (is_same_call && call.role != Role::Other) {
                        call.is_part = true;
                        call.counted_before = (orphan.has_usage.then_some(CountedBefore::Beneath))
                            .or(call.counted_before);
                    }
                }
            }
        }
    }

    /// Stores the calls counted in this trace, in case their ancestors arrive later.
    pub(crate) fn remember(
        mut self,
        snapshot: &Snapshot<'_>,
        calls: &[Call<'_>],
        verdicts: &[Verdict],
    ) {
        let mut has_orphans = false;
        for ((span, call), verdict) in snapshot.spans().zip(calls).zip(verdicts) {
            let has_usage = call.has_usage()
                && (verdict.counts_usage || call.counted_before == Some(CountedBefore::Beneath));
            if matches!(call.role, Role::Model(_))
                && (verdict.is_request || has_usage)
                && let Some(parent) = missing_parent(span)
            {
                let operation = operation(call.role);
                let orphan = Orphan {
                    parent,
                    operation,
                    has_usage,
                };
                if !self.orphans.contains(&orphan) && self.orphans.len() < MAX_PARENTS {
                    self.orphans.push(orphan);
                }
                has_orphans = true;
            }
        }
        if has_orphans {
            let bytes = Vec::from_iter(self.orphans.into_iter().flat_map(Orphan::to_bytes));
            store::set(self.trace_key, bytes, TRACE_LIFETIME);
        }
    }
}

/// The parent id of the span's topmost ancestor in this trace.
fn missing_parent(span: SpanView<'_>) -> Option<u64> {
    if span.parent_index().is_none() {
        return span.parent_id();
    }
    span.live()
        .ancestors()
        .take(MAX_PARENTS)
        .last()?
        .parent_id()
}

const AGENT: u8 = 0;
const UNKNOWN: u8 = 1;

/// Encodes a role in one byte. The operations in `Role::Model` all have different first letters.
fn operation(role: Role<'_>) -> u8 {
    match role {
        Role::Model(name) => name.and_then(|name| name.bytes().next()).unwrap_or(UNKNOWN),
        Role::Agent | Role::Other => AGENT,
    }
}

fn is_same_operation(a: u8, b: u8) -> bool {
    a != AGENT && b != AGENT && (a == b || a == UNKNOWN || b == UNKNOWN)
}

impl Orphan {
    fn from_bytes(&[operation, has_usage, parent @ ..]: &[u8; 10]) -> Self {
        Self {
            parent: u64::from_le_bytes(parent),
            operation,
            has_usage: has_usage == 1,
        }
    }

    fn to_bytes(self) -> impl Iterator<Item = u8> + use<> {
        [self.operation, self.has_usage.into()]
            .into_iter()
            .chain(self.parent.to_le_bytes())
    }
}
