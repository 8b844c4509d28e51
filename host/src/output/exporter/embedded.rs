//! An embedder's own `SpanExporter` as an output.

use std::sync::Arc;

use opentelemetry_sdk::error::OTelSdkError;
use opentelemetry_sdk::trace::SpanExporter;

use super::{Courier, Custom, Item, Verdict, in_requests, same};
use crate::config;
use crate::model::Origin;
use crate::otlp::{Converter, MAX_SPAN_WEIGHT};
use crate::output::parcel::{Form, Parcel};
use crate::output::{Lane, Outcome, Sink};

struct Embedded<E> {
    exporter: E,
    courier: Courier,
    /// An exporter has one resource at a time.
    origin: Option<(Arc<Origin>, Converter)>,
}

pub(crate) fn custom(exporter: impl SpanExporter + 'static) -> Custom {
    Custom(Box::new(|settings: &config::Output| {
        Ok(Box::new(Embedded {
            exporter,
            courier: Courier::new("its exporter".into(), settings.timeout.0)?,
            origin: None,
        }))
    }))
}

impl<E: SpanExporter> Sink for Embedded<E> {
    fn form(&self) -> Form {
        Form::WithoutTensorData
    }

    fn deliver(&mut self, batch: &[Parcel], lane: &Lane) -> Vec<Outcome> {
        let traces: Vec<_> = batch.iter().filter_map(Parcel::trace).collect();
        let items = traces.iter().enumerate().flat_map(|(index, trace)| {
            trace.spans.iter().map(move |span| Item {
                trace: index,
                origin: &span.origin,
                weight: span.exported_weight().min(MAX_SPAN_WEIGHT),
                contents: span,
            })
        });
        in_requests(batch.len(), items, |items| {
            let origin = items[0].origin;
            self.origin.take_if(|(current, _)| !same(current, origin));
            let (_, converter) = self.origin.get_or_insert_with(|| {
                let (converter, resource) = Converter::new(origin);
                self.exporter.set_resource(&resource);
                (origin.clone(), converter)
            });
            self.courier.send(items.len() as u64, lane, async || {
                let spans =
                    (items.iter()).map(|item| converter.convert(traces[item.trace], item.contents));
                // Its errors do not say whether another try could help, so retrying is left to it.
                let result = self.exporter.export(spans.collect()).await;
                result.map_or_else(|error| Verdict::Never(cause(error)), |()| Verdict::Accepted)
            })
        })
    }

    fn close(self: Box<Self>, lane: &Lane) {
        let (entered, left) = (self.courier.runtime.enter(), lane.time_left());
        if let Err(error) = (self.exporter).shutdown_with_timeout(left.unwrap_or_default()) {
            let cause = cause(error);
            lane.warn(format_args!("its exporter did not shut down: {cause}"));
        }
        drop(entered);
        self.courier.stop();
    }
}

/// The SDK's own wording adds nothing to the cause.
fn cause(error: OTelSdkError) -> String {
    match error {
        OTelSdkError::InternalFailure(cause) => cause,
        other => other.to_string(),
    }
}
