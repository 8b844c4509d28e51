//! OTLP nests spans by resource and then by scope.

use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::model::Origin;

/// The scopes of one resource, each with its items. Neither list is empty.
pub(super) type Group<'a, T> = Vec<(&'a Origin, Vec<T>)>;

/// Its keys are addresses, which no client chooses.
type ByAddress<T> = IndexMap<usize, T, FxBuildHasher>;

/// Sorts items by resource and then by scope, each in the order of its first item.
pub(super) fn group<'a, T>(items: impl Iterator<Item = (&'a Arc<Origin>, T)>) -> Vec<Group<'a, T>> {
    let mut resources = ByAddress::<ByAddress<(&Origin, Vec<T>)>>::default();
    for (origin, item) in items {
        let scopes = resources
            .entry(Arc::as_ptr(&origin.resource).addr())
            .or_default();
        let scope = scopes.entry(Arc::as_ptr(origin).addr());
        scope.or_insert((origin, Vec::new())).1.push(item);
    }
    let scopes = resources.into_values();
    scopes
        .map(|scopes| scopes.into_values().collect())
        .collect()
}
