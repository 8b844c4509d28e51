//! Write Spanloom plugins in Rust.
//!
//! A plugin is a type that implements one or more of [`Enrich`], [`Name`] and [`Format`], named
//! in one call of [`export!`]. The type is also its own configuration: the host's table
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

mod bindings;
mod edit;
#[doc(hidden)]
pub mod glue;
mod hooks;
mod inherited;
pub mod log;
mod output;
mod read;
#[cfg(not(target_arch = "wasm32"))]
pub mod testing;
pub mod text;
mod value;

pub use bindings::spanloom::plugin::types::{
    Entry, Link, SpanKind, StatusCode, TensorStats, TraceId, Value,
};
pub use edit::{SpanMut, TableMut, TraceMut};
pub use hooks::{Enrich, Error, Format, Framing, Name, Result};
pub use inherited::Inherited;
pub use output::Output;
pub use read::{Event, Span, Table, Tensor, Trace};

// The host's resources in wasm, and stand-ins with the same methods in native tests.
#[cfg(target_arch = "wasm32")]
use bindings::spanloom::plugin::host as raw;
#[cfg(not(target_arch = "wasm32"))]
use testing::raw;
