//! A trace without its content, for the outputs that may have none.

use super::span::StatusCode;
use super::trace::{Place, Trace};

impl Trace {
    /// Removes every sensitive value and status message, and all tensor data.
    pub(crate) fn remove_content(&mut self) {
        for index in 0..self.span_count() {
            for place in self.exported_tables(index).chain([Place::Facts(index)]) {
                let mut table = self.table_mut(place);
                for entry in (0..table.read().len()).rev() {
                    if table.read().at(entry).is_sensitive() {
                        table.remove(entry);
                    }
                }
            }
            let span = self.span(index);
            if span.sensitive_status && span.failed() {
                self.set_status(index, StatusCode::Error, "");
            }
        }
        for tensor in self.tensors_mut() {
            if tensor.data.take().is_some() {
                tensor.problem = Some("dropped");
            }
        }
    }
}
