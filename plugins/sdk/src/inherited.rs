//! What a span takes from the spans above it.

use std::collections::BTreeMap;

use crate::Span;

/// Finds the nearest ancestor that has something, and remembers the way there.
///
/// Walking [`Span::ancestors`] from every span takes time in the square of the depth. With this,
/// each span is looked at once. Make one for each question, in each hook call.
///
/// ```
/// # use spanloom_plugin::{Inherited, Span, testing::TestTrace};
/// let trace = TestTrace::new("request");
/// trace.root().set_attribute("tenant", "acme");
/// let leaf = trace.root().add_child("a", 0, 1).add_child("b", 0, 1);
///
/// let mut tenant = Inherited::new(|span: Span<'_>| span.attributes().text("tenant"));
/// assert_eq!(tenant.above(*leaf).as_deref(), Some("acme"));
/// ```
pub struct Inherited<T, F = fn(Span<'_>) -> Option<T>> {
    find: F,
    /// The result for each span's children.
    known: BTreeMap<u32, Option<T>>,
}

impl<T: Clone, F: FnMut(Span<'_>) -> Option<T>> Inherited<T, F> {
    /// `find` says what a span has by itself. It is not asked again after an edit.
    pub fn new(find: F) -> Self {
        let known = BTreeMap::new();
        Self { find, known }
    }

    /// What the nearest ancestor of `span` has, if any has something.
    pub fn above(&mut self, span: Span<'_>) -> Option<T> {
        let (mut passed, mut found) = (Vec::new(), None);
        for ancestor in span.ancestors() {
            if let Some(known) = self.known.get(&ancestor.index()) {
                found.clone_from(known);
                break;
            }
            passed.push(ancestor.index());
            found = (self.find)(ancestor);
            if found.is_some() {
                break;
            }
        }
        self.known
            .extend(passed.into_iter().map(|index| (index, found.clone())));
        found
    }
}
