//! Makes a span small enough for a receiver.

use std::borrow::Cow;

use crate::model::{Name, Span, Status, mark};
use crate::support::text;

/// Receivers refuse a request over 4 MiB, so a request is closed, and a span is cut, at this size.
pub(crate) const MAX_SPAN_WEIGHT: usize = 3 << 20;

/// Shortens the longest texts first. Only if that is not enough are things left out.
pub(super) fn cut(span: &Span, max_weight: usize) -> Cow<'_, Span> {
    let mut span = Cow::Borrowed(span);
    let mut longest = max_weight;
    while span.exported_weight() > max_weight {
        let span = span.to_mut();
        if longest > 1024 {
            longest /= 2;
            shorten(span, longest);
        } else {
            let halve = |dropped: &mut u32, length: usize| {
                *dropped = dropped.saturating_add(length.div_ceil(2) as u32)
            };
            halve(&mut span.dropped_events, span.events.len());
            halve(&mut span.dropped_events, span.tensors.len());
            halve(&mut span.dropped_links, span.links.len());
            span.events.truncate(span.events.len() / 2);
            span.tensors.truncate(span.tensors.len() / 2);
            span.links.truncate(span.links.len() / 2);
            if span.attributes.weight() > max_weight / 2 {
                halve(&mut span.attributes.dropped, span.attributes.entries.len());
                span.attributes
                    .entries
                    .truncate(span.attributes.entries.len() / 2);
            }
        }
        span.attributes.set(mark::TRUNCATED, true);
    }
    span
}

fn shorten(span: &mut Span, longest: usize) {
    let head = |text: &mut String| text.truncate(text::head(text, longest).len());
    let short = |name: &mut Name| *name = text::head(name, longest).into();
    head(&mut span.name);
    span.trace_state.take_if(|state| state.len() > longest);
    if let Status::Error(message) = &mut span.status {
        head(message);
    }
    span.events
        .iter_mut()
        .for_each(|event| short(&mut event.name));
    let events = span.events.iter_mut().map(|event| &mut event.attributes);
    let links = span.links.iter_mut().map(|link| &mut link.attributes);
    for table in events.chain(links).chain([&mut span.attributes]) {
        for entry in &mut table.entries {
            short(&mut entry.key);
            entry.value.truncate(longest);
        }
    }
}
