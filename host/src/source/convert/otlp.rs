//! OTLP/JSON, a span at a time, gathered into traces.

use std::io::Read;
use std::sync::Arc;

use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1 as proto;

use super::cursor::Position;
use super::error::{ConvertError, Faults, Feed};
use super::json::Reader;
use super::recovery;
use crate::codec::otlp::{import, json_reader};
use crate::model::{Trace, TraceId};
use crate::pipeline::gather::{Parts, Pending};

/// What a request's list is called: in OTLP/JSON, by its protobuf name, and by Tempo.
pub(super) const REQUEST_KEYS: [&str; 3] = ["resourceSpans", "resource_spans", "batches"];
/// A trace's spans are joined if the spans between them take no more memory than this.
const MAX_BYTES: usize = 24 << 20;
/// The most spans buffered while waiting for later members of their object, such as a schema URL.
const MAX_WAITING: usize = 4096;

/// The traces that may have more spans to come, oldest first.
#[derive(Default)]
pub(super) struct Window {
    traces: Pending<TraceId, Parts>,
    scratch: Trace,
}

/// A `ResourceSpans` as far as it has been read.
#[derive(Default)]
struct Group {
    resource: (Resource, String),
    scopes: Vec<Scope>,
    /// Some exporters give their scopes under the older key as well.
    has_scopes: bool,
}

#[derive(Default)]
struct Scope {
    scope: (InstrumentationScope, String),
    spans: Vec<(Position, proto::Span)>,
}

/// Reads a value with one of [`json_reader`]'s functions. `null` is the default.
fn read<T: Default>(
    reader: &mut Reader<impl Read>,
    read: fn(&serde_json::Value) -> Result<T, String>,
) -> Result<T, ConvertError> {
    let position = reader.position();
    match reader.mended_value()? {
        serde_json::Value::Null => Ok(T::default()),
        value => read(&value).map_err(|problem| position.error(&problem)),
    }
}

fn url(json: &serde_json::Value) -> Result<String, String> {
    Ok(json.as_str().unwrap_or_default().into())
}

impl Window {
    /// Reads the array `resourceSpans`.
    pub(super) fn read(
        &mut self,
        reader: &mut Reader<impl Read>,
        feed: &mut Feed<'_>,
    ) -> Result<(), ConvertError> {
        reader.elements(|reader| {
            recovery::expect_no_request(reader)?;
            let mut group = Group::default();
            let result = reader.members(|reader, name| {
                match &*name {
                    "resource" => group.resource.0 = read(reader, json_reader::resource)?,
                    "schemaUrl" | "schema_url" => group.resource.1 = read(reader, url)?,
                    "scopeSpans"
                    | "scope_spans"
                    | "instrumentationLibrarySpans"
                    | "instrumentation_library_spans"
                        if !group.has_scopes =>
                    {
                        reader.elements(|reader| self.read_scope(reader, &mut group, feed))?
                    }
                    "spans" => return Err(reader.error("`spans` must be under `scopeSpans`")),
                    _ => drop(reader.mended_value()?),
                }
                Ok(())
            });
            self.take(&mut group, &mut reader.faults, feed).and(result)
        })
    }

    fn read_scope(
        &mut self,
        reader: &mut Reader<impl Read>,
        group: &mut Group,
        feed: &mut Feed<'_>,
    ) -> Result<(), ConvertError> {
        if group
            .scopes
            .iter()
            .map(|scope| scope.spans.len() + 1)
            .sum::<usize>()
            > MAX_WAITING
        {
            self.take(group, &mut reader.faults, feed)?;
            group.scopes.clear();
        }
        recovery::expect_no_request(reader)?;
        let at = group.scopes.len();
        group.has_scopes = true;
        group.scopes.push(Scope::default());
        reader.members(|reader, name| {
            match &*name {
                "scope" | "instrumentationLibrary" | "instrumentation_library" => {
                    group.scopes[at].scope.0 = read(reader, json_reader::scope)?
                }
                "schemaUrl" | "schema_url" => group.scopes[at].scope.1 = read(reader, url)?,
                "spans" => reader.elements(|reader| {
                    let position = reader.position();
                    match reader.mended_value().map(|span| json_reader::span(&span)) {
                        Ok(Ok(span)) => group.scopes[at].spans.push((position, span)),
                        Ok(Err(problem)) => reader.faults.note(position.error(&problem))?,
                        Err(fault) if recovery::skip_object(reader)? => {
                            reader.faults.note(fault)?
                        }
                        Err(fault) => return Err(fault),
                    }
                    if group.scopes[at].spans.len() < MAX_WAITING {
                        Ok(())
                    } else {
                        self.take(group, &mut reader.faults, feed)
                    }
                })?,
                _ => drop(reader.mended_value()?),
            }
            Ok(())
        })
    }

    fn take(
        &mut self,
        group: &mut Group,
        faults: &mut Faults,
        feed: &mut Feed<'_>,
    ) -> Result<(), ConvertError> {
        let (resource, schema) = group.resource.clone();
        let resource = Arc::new(import::resource(resource, schema));
        // Charge the shared resource and scope to the first span only.
        let mut shared_bytes = resource.footprint();
        for scope in &mut group.scopes {
            let (library, schema) = scope.scope.clone();
            let origin = Arc::new(import::origin(resource.clone(), library, schema));
            shared_bytes += origin.footprint();
            for (position, span) in scope.spans.drain(..) {
                match import::span(span, &origin, &mut self.scratch) {
                    Ok(span) => self.add(span, std::mem::take(&mut shared_bytes), feed)?,
                    Err(problem) => faults.note(position.error(&problem))?,
                }
            }
        }
        Ok(())
    }

    /// `shared_bytes` is the size of the span's resource and scope, or 0 if an earlier span was charged for
    /// them.
    pub(super) fn add(
        &mut self,
        span: Trace,
        shared_bytes: usize,
        feed: &mut Feed<'_>,
    ) -> Result<(), ConvertError> {
        let bytes = span.footprint() + shared_bytes;
        let parts = &mut self.traces.add(span.id, bytes, Parts::default).value;
        parts.push_imported(span);
        while self.traces.bytes() > MAX_BYTES {
            self.release_oldest(feed)?;
        }
        Ok(())
    }

    fn release_oldest(&mut self, feed: &mut Feed<'_>) -> Result<(), ConvertError> {
        let parts = self.traces.oldest().and_then(|id| self.traces.remove(id));
        parts.and_then(Parts::into_trace).map_or(Ok(()), feed)
    }

    pub(super) fn drain(&mut self, feed: &mut Feed<'_>) -> Result<(), ConvertError> {
        (0..self.traces.len()).try_for_each(|_| self.release_oldest(feed))
    }
}
