//! The memory that a received span really holds. Its weight is cheaper to work out, and can be
//! half of this.

use super::{Name, Origin, Resource, Span, Table, Value};

/// What an allocator takes for a block.
fn block(bytes: usize) -> usize {
    match bytes {
        0 => 0,
        _ => (bytes + 8).max(32).next_multiple_of(16),
    }
}

fn list<T>(items: &Vec<T>) -> usize {
    block(items.capacity() * size_of::<T>())
}

fn text(text: &String) -> usize {
    block(text.capacity())
}

fn name(name: &Name) -> usize {
    match name.is_heap_allocated() {
        true => block(name.capacity()),
        false => 0,
    }
}

fn value(value: &Value) -> usize {
    match value {
        Value::Bool(_) | Value::Int(_) | Value::Double(_) => 0,
        Value::Text(one) | Value::Other(one) => text(one),
        Value::Bytes(items) => list(items),
        Value::Texts(items) => list(items) + items.iter().map(text).sum::<usize>(),
        Value::Bools(items) => list(items),
        Value::Ints(items) => list(items),
        Value::Doubles(items) => list(items),
    }
}

fn table(table: &Table) -> usize {
    let entries = table.entries.iter().map(|e| name(&e.key) + value(&e.value));
    list(&table.entries) + entries.sum::<usize>()
}

/// An `Arc` has two counts before its value.
fn shared(bytes: usize) -> usize {
    block(2 * size_of::<usize>() + bytes)
}

impl Span {
    /// Without its origin, and with its share of the spare room in a list of spans.
    pub(crate) fn footprint(&self) -> usize {
        let state = |state: Option<&str>| state.map_or(0, |state| shared(state.len()));
        let events = (self.events.iter()).map(|event| name(&event.name) + table(&event.attributes));
        let links = (self.links.iter())
            .map(|link| state(link.context.tracestate()) + table(&link.attributes));
        size_of::<Self>() * 3 / 2
            + text(&self.name)
            + block(self.status.message().len())
            + state(self.trace_state.as_deref())
            + table(&self.attributes)
            + table(&self.facts)
            + list(&self.events)
            + list(&self.links)
            + events.chain(links).sum::<usize>()
    }
}

impl Origin {
    /// Without its resource.
    pub(crate) fn footprint(&self) -> usize {
        let texts = [&self.scope_name, &self.scope_version, &self.scope_schema];
        shared(size_of::<Self>()) + table(&self.scope) + texts.into_iter().map(text).sum::<usize>()
    }
}

impl Resource {
    pub(crate) fn footprint(&self) -> usize {
        shared(size_of::<Self>()) + table(&self.attributes) + text(&self.schema)
    }
}
