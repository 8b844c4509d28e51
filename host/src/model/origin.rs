//! Where a span was recorded. Spans share these, so each is held once.

use std::sync::Arc;

use once_cell::race::OnceBox;

use super::table::OwnedTable;
use crate::support::budget::Charge;
use crate::support::footprint;

/// The process and the library that recorded a span: OTLP's resource and scope.
#[derive(Clone, Debug, Default)]
pub(crate) struct Origin {
    pub(crate) resource: Arc<Resource>,
    pub(crate) scope_name: String,
    pub(crate) scope_version: String,
    pub(crate) scope_schema: String,
    pub(crate) scope: OwnedTable,
    pub(crate) charge: Charge,
    pub(crate) without_content: FilteredCopy<Self>,
}

/// A process. It is held once, however many scopes it has.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Resource {
    pub(crate) attributes: OwnedTable,
    pub(crate) schema: String,
    pub(crate) charge: Charge,
    pub(crate) without_content: FilteredCopy<Self>,
}

/// Caches what the content filter made of its owner, or `None` if it removed nothing. A clone is
/// empty, since the owner's clone may be edited.
#[derive(Debug)]
pub(crate) struct FilteredCopy<T>(OnceBox<Option<Arc<T>>>);

impl<T> FilteredCopy<T> {
    pub(super) fn get_or_init(&self, filter: impl FnOnce() -> Option<Arc<T>>) -> Option<Arc<T>> {
        self.0.get_or_init(|| filter().into()).clone()
    }
}

impl<T> Default for FilteredCopy<T> {
    fn default() -> Self {
        Self(OnceBox::new())
    }
}

impl<T> Clone for FilteredCopy<T> {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl<T> PartialEq for FilteredCopy<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Origin {
    /// Allocated memory, excluding the resource.
    pub(crate) fn footprint(&self) -> usize {
        let texts = [&self.scope_name, &self.scope_version, &self.scope_schema];
        footprint::of_arc(size_of::<Self>())
            + self.scope.footprint()
            + texts.into_iter().map(footprint::of_string).sum::<usize>()
    }

    /// An upper bound on the encoded size, excluding the resource.
    pub(crate) fn weight(&self) -> usize {
        let texts = self.scope_name.len() + self.scope_version.len() + self.scope_schema.len();
        2 * super::OVERHEAD + texts + self.scope.read().weight()
    }
}

impl Resource {
    pub(crate) fn footprint(&self) -> usize {
        footprint::of_arc(size_of::<Self>())
            + self.attributes.footprint()
            + footprint::of_string(&self.schema)
    }

    /// An upper bound on the encoded size.
    pub(crate) fn weight(&self) -> usize {
        super::OVERHEAD + self.schema.len() + self.attributes.read().weight()
    }
}
