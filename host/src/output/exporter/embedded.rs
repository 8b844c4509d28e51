//! An embedder's own `SpanExporter` as an output.

use opentelemetry_sdk::trace::SpanExporter;

use super::{Custom, Exporter, Verdict, cause, runtime};
use crate::config;

/// Its errors do not say whether another try could help, so retrying is left to it.
pub(crate) fn custom(exporter: impl SpanExporter + 'static) -> Custom {
    Custom(Box::new(|| {
        let judge = |result| match result {
            Ok(()) => Verdict::Accepted,
            Err(error) => Verdict::Never(cause(error)),
        };
        let (name, timeout) = ("its exporter".into(), config::Output::default().timeout.0);
        Ok(Box::new(Exporter::new(
            exporter,
            runtime()?,
            name,
            timeout,
            judge,
        )))
    }))
}
