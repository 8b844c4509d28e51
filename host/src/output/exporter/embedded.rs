//! An embedder's own `SpanExporter` as an output. It gets one export at a time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry_sdk::error::OTelSdkError;
use opentelemetry_sdk::trace::SpanExporter;
use tokio::runtime::Runtime;

use super::dispatcher::Exporter;
use super::request::{Chunk, Chunks};
use super::result::ExportResult;
use super::{Attempt, EmbeddedExporter, Transport};
use crate::codec::otlp::{Converter, MAX_SPAN_BYTES, resource_to_sdk, truncate_span};
use crate::config;
use crate::model::{Resource, Trace};
use crate::output::queued_trace::{QueuedTrace, Representation};
use crate::support::thread;

struct Embedded<E> {
    exporter: E,
    runtime: Runtime,
    /// An exporter has one resource at a time.
    resource: Option<Resource>,
}

pub(crate) fn custom(exporter: impl SpanExporter + 'static) -> EmbeddedExporter {
    EmbeddedExporter(Box::new(|settings: &config::Output| {
        let transport = Embedded {
            exporter,
            runtime: thread::runtime("export").map_err(|error| error.to_string())?,
            resource: None,
        };
        Ok(Exporter::sink(transport, "its exporter".into(), settings))
    }))
}

impl<E: SpanExporter + 'static> Transport for Embedded<E> {
    /// A trace, and the index of one of its spans.
    type Spans = (Arc<Trace>, u32);

    const MIXES_RESOURCES: bool = false;

    fn representation(&self) -> Representation {
        Representation::WithoutTensorData
    }

    fn chunks(&mut self, queued: QueuedTrace) -> Chunks<Self::Spans> {
        let Some(mut trace) = queued.trace().cloned() else {
            return Chunks::new();
        };
        for index in 0..trace.span_count() {
            if trace.span(index).exported_weight() > MAX_SPAN_BYTES {
                truncate_span(Arc::make_mut(&mut trace), index, MAX_SPAN_BYTES);
            }
        }
        let chunks = trace.spans().zip(0..).map(|(span, index)| Chunk {
            origin: span.origin().clone(),
            count: 1,
            bytes: span.exported_weight(),
            spans: (trace.clone(), index),
        });
        chunks.collect()
    }

    fn send<'a>(&mut self, spans: impl Iterator<Item = &'a Self::Spans>, attempt: Attempt) {
        let (mut converters, mut batch) = (HashMap::new(), Vec::new());
        for (trace, index) in spans {
            let span = trace.span(*index);
            let resource = &*span.origin().resource;
            if batch.is_empty() && self.resource.as_ref() != Some(resource) {
                self.exporter.set_resource(&resource_to_sdk(resource));
                self.resource = Some(resource.clone());
            }
            let converter = converters.entry(Arc::as_ptr(span.origin()));
            let converter = converter.or_insert_with(|| Converter::new(span.origin()));
            batch.push(converter.convert(span));
        }
        // The exporter may need a Tokio runtime, or may block, as opentelemetry-otlp's does by default.
        // The runtime's own `block_on` would not allow blocking.
        let _entered = self.runtime.enter();
        let export = tokio::time::timeout(attempt.timeout, self.exporter.export(batch));
        attempt
            .reply
            .send(match futures_executor::block_on(export) {
                Ok(Ok(())) => ExportResult::accepted(0, ""),
                // SDK errors do not say whether a retry could help, so retrying is left to the exporter.
                Ok(Err(error)) => ExportResult::Refused(cause(error)),
                Err(_) => ExportResult::timed_out(attempt.timeout),
            });
    }

    fn close(self, time_left: Duration) -> Result<(), String> {
        let entered = self.runtime.enter();
        let result = self.exporter.shutdown_with_timeout(time_left);
        drop(entered);
        self.runtime.shutdown_background();
        result.map_err(cause)
    }
}

/// The SDK's own wording adds nothing to the cause.
fn cause(error: OTelSdkError) -> String {
    match error {
        OTelSdkError::InternalFailure(cause) => cause,
        other => other.to_string(),
    }
}
