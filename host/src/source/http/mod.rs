//! A tower layer that traces inference traffic.
//!
//! Each request gets one span, which ends with the response's last byte. The bodies of the
//! APIs of language models, such as `/v1/chat/completions`,
//! and of KServe's v2 protocol over HTTP and gRPC are read for facts as they pass, and are never
//! changed. One is held up only while some model has sampling settings of its own: a request that
//! names its model in its body is then read before your service is called. So put layers for
//! authentication, timeouts and body limits outside this one.
//!
//! The request's extensions get a [`SpanHandle`](crate::SpanHandle), and its `traceparent` is
//! rewritten to name the span, so a handler that forwards the headers continues the trace.
//!
//! ```
//! use axum::{Extension, Router, routing::post};
//! use spanloom::{Host, SpanHandle, http::TraceLayer};
//!
//! async fn chat(Extension(span): Extension<SpanHandle>) -> &'static str {
//!     let _routing = span.child("choose a replica").start();
//!     "{}"
//! }
//!
//! let host = Host::builder().build()?;
//! let app: Router = Router::new()
//!     .route("/v1/chat/completions", post(chat))
//!     .layer(TraceLayer::new(&host));
//! # Ok::<(), spanloom::Error>(())
//! ```

mod body;
mod exchange;
mod future;
mod layer;

pub use body::TracedBody;
pub use exchange::Exchange;
pub use future::ResponseFuture;
pub use layer::{Trace, TraceLayer};

pub use crate::source::wire::headers::{extract, inject};
