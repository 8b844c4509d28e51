//! Estimates the memory that allocations use, including allocator overhead.

/// The memory that an allocator uses for a block of this size.
pub(crate) fn block(bytes: usize) -> usize {
    match bytes {
        0 => 0,
        _ => (bytes + 8).max(32).next_multiple_of(16),
    }
}

pub(crate) fn of_vec<T>(items: &Vec<T>) -> usize {
    block(items.capacity() * size_of::<T>())
}

pub(crate) fn of_string(text: &String) -> usize {
    block(text.capacity())
}

/// An `Arc` has two counts before its value.
pub(crate) fn of_arc(value_bytes: usize) -> usize {
    block(2 * size_of::<usize>() + value_bytes)
}
