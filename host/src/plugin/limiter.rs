//! Caps an instance's memories and tables, each kind taken together.

use wasmtime::{ResourceLimiter, Result, bail};

const MAX_TABLE_ELEMENTS: usize = 200_000;

pub(super) struct Limiter {
    max_memory: usize,
    /// Memory that the current call may use beyond `max_memory`.
    pub(super) extra_memory: usize,
    memory: usize,
    table_elements: usize,
}

impl Limiter {
    pub(super) fn new(max_memory: usize) -> Self {
        Self {
            max_memory,
            extra_memory: 0,
            memory: 0,
            table_elements: 0,
        }
    }

    /// Whether memory has grown past `max_memory`. Wasm memory never shrinks, so such an instance must be
    /// replaced.
    pub(super) fn is_oversized(&self) -> bool {
        self.memory > self.max_memory
    }
}

// These trap instead of refusing: a guest that is refused memory aborts without saying why.
impl ResourceLimiter for Limiter {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.memory = self.memory.saturating_add(desired - current);
        if self.memory > self.max_memory.saturating_add(self.extra_memory) {
            bail!(
                "it wants {} bytes of memory, and its `max_memory` is {}",
                self.memory,
                self.max_memory
            );
        }
        Ok(true)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.table_elements = self.table_elements.saturating_add(desired - current);
        if self.table_elements > MAX_TABLE_ELEMENTS {
            bail!("its tables have more than {MAX_TABLE_ELEMENTS} elements");
        }
        Ok(true)
    }

    fn instances(&self) -> usize {
        256
    }

    fn tables(&self) -> usize {
        64
    }

    fn memories(&self) -> usize {
        4
    }
}
