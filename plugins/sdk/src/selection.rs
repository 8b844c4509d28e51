//! Choosing what a snapshot includes.

use std::sync::OnceLock;

use crate::bindings::spanloom::plugin::packed;
use crate::raw;

type Prefixes = &'static [&'static str];

/// The part of a trace that [`Trace::snapshot`](crate::Trace::snapshot) copies. Keep it in a `static`: each
/// selection is declared to the host once, and a plugin can declare at most 16.
///
/// Keys are selected by prefix, and `""` selects all. A snapshot omits keys that are not selected.
pub struct Selection {
    facts: Prefixes,
    attributes: Prefixes,
    every_span: bool,
    event_attributes: Option<Prefixes>,
    id: OnceLock<u32>,
}

impl Selection {
    /// Selects these facts and attributes, and the spans that have any of them.
    pub const fn new(facts: Prefixes, attributes: Prefixes) -> Self {
        Self {
            facts,
            attributes,
            every_span: false,
            event_attributes: None,
            id: OnceLock::new(),
        }
    }

    /// Also selects the spans that have no selected fact or attribute.
    #[must_use]
    pub const fn every_span(mut self) -> Self {
        self.every_span = true;
        self
    }

    /// Also selects the spans' events, with the event attributes that match these prefixes.
    #[must_use]
    pub const fn events(mut self, attributes: Prefixes) -> Self {
        self.event_attributes = Some(attributes);
        self
    }

    pub(crate) fn id(&self) -> u32 {
        let owned = |prefixes: Prefixes| prefixes.iter().map(|&prefix| prefix.into()).collect();
        *self.id.get_or_init(|| {
            raw::declare_selection(&packed::Selection {
                facts: owned(self.facts),
                attributes: owned(self.attributes),
                every_span: self.every_span,
                events: self.event_attributes.is_some(),
                event_attributes: owned(self.event_attributes.unwrap_or_default()),
            })
        })
    }
}
