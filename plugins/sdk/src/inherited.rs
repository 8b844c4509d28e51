//! Values that a span inherits from its ancestors.

use std::collections::BTreeMap;

use crate::Span;

/// Finds the value of a span's nearest ancestor that has one, and caches the result along the path.
///
/// Walking [`Span::ancestors`] from every span is quadratic in the depth, while this visits each span once.
/// Create one for each kind of lookup, in each hook call.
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
    /// By span index, the value that the span's children inherit.
    known: BTreeMap<u32, Option<T>>,
}

impl<T: Clone, F: FnMut(Span<'_>) -> Option<T>> Inherited<T, F> {
    /// `find` returns a span's own value. Its results are cached, so later edits are not seen.
    pub fn new(find: F) -> Self {
        let known = BTreeMap::new();
        Self { find, known }
    }

    /// The value of the nearest ancestor of `span` that has one.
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
