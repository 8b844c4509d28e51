//! A tracing host for AI inference.
//!
//! Requests record neutral facts. Off their thread, sandboxed WebAssembly plugins turn the facts
//! into span names and attributes, and outputs export or format the result. No failure of a
//! plugin, a collector or a disk reaches a request.
//!
//! ```
//! use std::time::Duration;
//! use spanloom::{Host, SpanContext, llm::Operation};
//!
//! # let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
//! let host = Host::builder().output("waterfall", "-").build()?;
//! let tracer = host.tracer();
//!
//! let span = tracer.request("request").parent(SpanContext::parse(traceparent, None)).start();
//! span.llm_request(Operation::Chat).model("smollm2").max_tokens(40);
//! span.child("tokenize").start().end();
//! span.llm_usage().input_tokens(41).output_tokens(8);
//! span.end();
//!
//! host.shutdown(Duration::from_secs(30))?;
//! assert_eq!(host.stats().outputs[0].delivered, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The host logs through the [`log`] crate.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cli` (default) | the `spanloom` binary, and the next four |
//! | `admin` | the module `admin`: the settings routes, health checks and `/metrics` |
//! | `collect` | the module `collect`: an OTLP receiver |
//! | `http` | the module `http`: a tower layer that traces inference traffic |
//! | `proxy` | the module `proxy`: a reverse proxy around that layer |
//! | `cuda` | the module `gpu`: capture of GPU tensors. It needs a CUDA version, from `cuda-12000` or from your own dependency on cudarc 0.19 |
//! | `cudarc-0_19` | the safe form of that capture, for the slices of cudarc 0.19 |
//! | `otel-0_33` | the module `otel_0_33` and other adapters for version 0.33 of the OpenTelemetry SDK |

// Parts of the core exist for the optional modules, and a build with them checks for dead code.
#![cfg_attr(
    not(all(feature = "cli", feature = "otel-0_33")),
    allow(dead_code, unused_imports, reason = "see above")
)]

// Imports point up this list, which is the order of the pipeline.
mod error;
mod support;

mod config;

mod model;

mod sampling;

mod record;

mod codec;

mod metrics;

mod plugin;

mod state;

mod output;

mod pipeline;

mod host;

mod source;

#[cfg(feature = "admin")]
pub mod admin;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use config::Level;
pub use error::Error;
pub use host::{Builder, Host, Unflushed};
pub use model::{SpanContext, SpanId, SpanKind, TraceId};
pub use pipeline::{CollectStats, OutputStats, PluginStats, Stats};
pub use record::{
    RequestBuilder, Scope, Span, SpanBuilder, SpanHandle, Timestamp, Tracer, Value, image,
    inference, llm, stage,
};
pub use sampling::{TraceSettings, TraceUpdate};
#[cfg(feature = "collect")]
pub use source::collect;
pub use source::convert;
#[cfg(feature = "cuda")]
pub use source::gpu;
#[cfg(feature = "http")]
pub use source::http;
#[cfg(feature = "otel-0_33")]
pub use source::otel_0_33;
#[cfg(feature = "proxy")]
pub use source::proxy;

#[cfg(test)]
use support::testing::seeded;
