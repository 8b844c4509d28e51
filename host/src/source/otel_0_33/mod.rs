//! Adapters for a program that uses version 0.33 of the OpenTelemetry SDK, with `tracing` or not.
//!
//! [`SpanProcessor`] takes the SDK's spans through the plugins to the host's outputs:
//!
//! ```
//! use opentelemetry::trace::TracerProvider;
//! use opentelemetry_sdk::trace::SdkTracerProvider;
//! use spanloom::{Host, otel_0_33::SpanProcessor};
//! use tracing_subscriber::layer::SubscriberExt;
//!
//! let host = Host::builder().build()?;
//! let provider = SdkTracerProvider::builder()
//!     .with_span_processor(SpanProcessor::new(&host)?)
//!     .build();
//! let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("gateway"));
//!
//! tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
//!     // The `genai` plugin names this span `chat smollm2`.
//!     let _request = tracing::info_span!(
//!         "request",
//!         spanloom.fact.llm.operation = "chat",
//!         spanloom.fact.llm.request.model = "smollm2",
//!     );
//! });
//! provider.shutdown()?;
//! assert_eq!(host.stats().outputs[0].delivered, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`extract`] and [`inject`] carry a context between the two, so that either kind of span can
//! hang under the other. `TraceLayer::under_current_span` does both for each request.

mod processor;

use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
pub use processor::SpanProcessor;

use crate::{SpanContext, codec::otlp};

/// The context of the span in `context`, if it has a valid one.
///
/// ```
/// # let tracer = spanloom::Host::builder().build()?.tracer();
/// let parent = spanloom::otel_0_33::extract(&opentelemetry::Context::current());
/// let span = tracer.request("request").parent(parent).start();
/// # Ok::<(), spanloom::Error>(())
/// ```
pub fn extract(context: &Context) -> Option<SpanContext> {
    otlp::context_from_sdk(context.span().span_context())
}

/// A copy of `context` whose span is that of `span`. Its baggage and other values stay.
///
/// ```
/// # let span = spanloom::SpanHandle::default();
/// let current = opentelemetry::Context::current();
/// let _guard = span.context().map(|span| spanloom::otel_0_33::inject(span, &current).attach());
/// ```
pub fn inject(span: &SpanContext, context: &Context) -> Context {
    context.with_remote_span_context(otlp::context_to_sdk(span))
}
