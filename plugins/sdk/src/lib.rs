//! Write Spanloom plugins in Rust.
//!
//! A plugin is a type that implements one or more of [`Enrich`], [`Name`], [`Format`] and [`Read`],
//! named in one call of [`export!`]. The type is also its own configuration: the host's table
//! `plugins.NAME.config` is deserialised into it.
//!
//! ```
//! use spanloom_plugin::{Enrich, Result, TraceMut, export};
//!
//! #[derive(serde::Deserialize)]
//! struct Long {
//!     tokens: i64,
//! }
//!
//! impl Enrich for Long {
//!     fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
//!         for span in trace.spans() {
//!             if let Some(tokens) = span.facts().int("llm.usage.input_tokens") {
//!                 span.set_attribute("prompt.long", tokens > self.tokens);
//!             }
//!         }
//!         Ok(())
//!     }
//! }
//!
//! export!(Long: Enrich; prefixes = ["llm."]);
//!
//! // Hooks run natively too, on traces made with `testing`.
//! let trace = spanloom_plugin::testing::TestTrace::new("request");
//! trace.root().set_fact("llm.usage.input_tokens", 9000);
//! trace.enrich(&mut Long { tokens: 8000 })?;
//! assert_eq!(trace.root().attributes().boolean("prompt.long"), Some(true));
//! # Ok::<(), spanloom_plugin::Error>(())
//! ```
//!
//! Each read and each edit above is a call to the host. A plugin that makes many calls should take a
//! [`Snapshot`] and edit through a [`Batch`] instead, as the built-in plugins do.

pub mod api;
mod batch;
mod bindings;
mod edit;
mod flat;
#[doc(hidden)]
pub mod glue;
mod hooks;
mod inherited;
mod instrument;
mod key;
pub mod log;
mod output;
mod read;
mod selection;
mod snapshot;
pub mod store;
#[cfg(not(target_arch = "wasm32"))]
pub mod testing;
pub mod text;
mod value;
mod value_ref;

pub use batch::Batch;
pub use bindings::spanloom::plugin::declarations::Need;
pub use bindings::spanloom::plugin::types::{
    Entry, Link, SpanKind, StatusCode, TensorStats, TraceId, Value,
};
pub use edit::{SpanMut, TableMut, TraceMut};
pub use hooks::{Enrich, Error, Format, Framing, Name, Read, Result};
pub use inherited::Inherited;
pub use instrument::Instrument;
pub use key::Key;
pub use output::Output;
pub use read::{Event, Span, Table, Tensor, Trace};
pub use selection::Selection;
pub use snapshot::{EntryView, EventView, Snapshot, SpanView, TableView};
pub use value_ref::ValueRef;

// The host's resources in wasm, and stand-ins with the same methods in native tests.
#[cfg(target_arch = "wasm32")]
mod raw {
    pub(crate) use crate::bindings::spanloom::plugin::declarations::{
        declare_instrument, declare_selection,
    };
    pub(crate) use crate::bindings::spanloom::plugin::host::*;

    pub(crate) fn declare_key(key: &str) -> Option<u32> {
        Some(crate::bindings::spanloom::plugin::declarations::declare_key(key))
    }
}
#[cfg(not(target_arch = "wasm32"))]
use testing::raw;
