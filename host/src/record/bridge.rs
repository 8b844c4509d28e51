//! Support for building another tracing API, such as OpenTelemetry's, on top of this one.

use std::fmt;
use std::sync::Arc;

use super::buffer::{Op, Packed, Target};
use super::{SpanHandle, Timestamp, Tracer, Value};
use crate::model::{ERROR_TEXTS, Origin, SpanContext};

/// The library that makes some spans, which OpenTelemetry calls their instrumentation scope.
#[derive(Clone)]
pub struct Scope(pub(super) Arc<Origin>);

impl Tracer {
    /// Creates a scope for [`SpanHandle::set_scope`]. Pass an empty string for unknown values. Create it
    /// once and reuse it.
    pub fn scope(&self, name: &str, version: &str, schema_url: &str) -> Scope {
        Scope(Arc::new(Origin {
            resource: self.0.origin.load().resource.clone(),
            scope_name: name.into(),
            scope_version: version.into(),
            scope_schema: schema_url.into(),
            ..Origin::default()
        }))
    }
}

impl Scope {
    /// This scope under another host's resource, as in a forked child.
    pub(super) fn under(self, host: &Origin) -> Arc<Origin> {
        match Arc::ptr_eq(&self.0.resource, &host.resource) {
            true => self.0,
            false => Arc::new(Origin {
                resource: host.resource.clone(),
                ..Origin::clone(&self.0)
            }),
        }
    }
}

impl SpanHandle {
    /// Exports this span under another scope than Spanloom's own, which makes it
    /// [foreign](Self::mark_foreign).
    pub fn set_scope(&self, scope: &Scope) {
        self.write(|buffer, span| buffer.scope(span, scope));
    }

    /// Says that another tracer sets attributes on this span, its events or its links. As in a span
    /// that is collected, their texts count as content unless their keys are known to be safe.
    pub fn mark_foreign(&self) {
        self.write(|buffer, span| buffer.mark_foreign(span));
    }

    /// Sets the status to OK or to an error, and adds no event. As in a span that is collected, an
    /// error's message is exported whatever `record.content` says, and is sensitive.
    pub fn set_status(&self, status: Result<(), &str>) {
        self.write(|buffer, span| {
            if buffer.has_room(0) {
                let op = match status {
                    Ok(()) => Op::Ok,
                    Err(message) => Op::SensitiveError(buffer.name(span, message)),
                };
                buffer.push(span, op);
            }
        });
    }

    /// Adds the event `exception`, whose message and stack trace are sensitive in the same way.
    pub fn add_exception_at(&self, time: impl Into<Timestamp>, attributes: &[(&str, Value<'_>)]) {
        let time = Packed(time.into());
        self.write(|buffer, span| {
            if buffer.has_room_to_grow() {
                let name = buffer.name(span, "exception");
                buffer.push(span, Op::Event { name, time });
                for (key, value) in attributes {
                    buffer.set(
                        span,
                        Target::Event,
                        key,
                        value.clone(),
                        ERROR_TEXTS.contains(key),
                    );
                }
            }
        });
    }

    /// Like [`add_link`](Self::add_link), with attributes.
    pub fn add_link_with(&self, context: &SpanContext, attributes: &[(&str, Value<'_>)]) {
        self.write(|buffer, span| {
            if buffer.has_room_to_grow() {
                buffer.link(span, context);
                for (key, value) in attributes {
                    buffer.set(span, Target::Link, key, value.clone(), false);
                }
            }
        });
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.0.scope_name).finish()
    }
}
