//! What a snapshot has.

use std::sync::OnceLock;

use crate::bindings::spanloom::plugin::packed;
use crate::raw;

type Prefixes = &'static [&'static str];

/// The part of a trace that [`Trace::snapshot`](crate::Trace::snapshot) copies. Keep it in a
/// `static`, since it is declared to the host once, and a plugin can have 16.
///
/// Keys are selected by their prefixes, and `""` selects all. A snapshot does not have the others.
pub struct Selection {
    facts: Prefixes,
    attributes: Prefixes,
    every_span: bool,
    event_attributes: Option<Prefixes>,
    id: OnceLock<u32>,
}

impl Selection {
    /// The spans that have any of these facts or attributes, each with those.
    pub const fn new(facts: Prefixes, attributes: Prefixes) -> Self {
        Self {
            facts,
            attributes,
            every_span: false,
            event_attributes: None,
            id: OnceLock::new(),
        }
    }

    /// Adds the spans that have none of them.
    #[must_use]
    pub const fn every_span(mut self) -> Self {
        self.every_span = true;
        self
    }

    /// Adds the spans' events, each with these of its attributes.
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
