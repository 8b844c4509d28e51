//! Sends traces as OTLP.

use std::time::Duration;

use bytes::BytesMut;
use tokio::runtime::Runtime;

use super::client::{Client, Compressed, Pool, Signal};
use super::dispatcher::Exporter;
use super::request::{Chunk, Chunks};
use super::{Attempt, Transport};
use crate::codec::otlp::{EncodedSpans, Encoding};
use crate::config;
use crate::output::queued_trace::{Contents, QueuedTrace, Representation};
use crate::output::sink::Sink;
use crate::support::thread;

struct Otlp {
    client: Client,
    pool: Option<Pool>,
    encoding: Encoding,
    gzip: bool,
    encoding_buffer: Vec<u8>,
    body_buffer: BytesMut,
    /// Runs the tries, and responds to pings and notices hang-ups between them.
    runtime: Runtime,
}

pub(in crate::output) fn grpc(settings: &config::Output) -> Result<Box<dyn Sink>, String> {
    sink(
        Client::new(settings, Signal::TRACES, true)?,
        Encoding::Protobuf,
        settings,
    )
}

pub(in crate::output) fn http(settings: &config::Output) -> Result<Box<dyn Sink>, String> {
    let encoding = if settings.json {
        Encoding::Json
    } else {
        Encoding::Protobuf
    };
    sink(
        Client::new(settings, Signal::TRACES, false)?,
        encoding,
        settings,
    )
}

fn sink(
    client: Client,
    encoding: Encoding,
    settings: &config::Output,
) -> Result<Box<dyn Sink>, String> {
    let destination = client.destination();
    let transport = Otlp {
        client,
        pool: None,
        encoding,
        gzip: settings.gzip,
        encoding_buffer: Vec::new(),
        body_buffer: BytesMut::new(),
        runtime: thread::runtime("export").map_err(|error| error.to_string())?,
    };
    Ok(Exporter::sink(transport, destination, settings))
}

impl Transport for Otlp {
    type Spans = EncodedSpans;

    const MIXES_RESOURCES: bool = true;

    fn representation(&self) -> Representation {
        match self.encoding {
            Encoding::Protobuf => Representation::Protobuf,
            // It takes long to write, and is larger than the trace.
            Encoding::Json => Representation::WithoutTensorData,
        }
    }

    fn chunks(&mut self, queued: QueuedTrace) -> Chunks<EncodedSpans> {
        let encoded = match queued.contents {
            Contents::Protobuf(encoded) => encoded,
            Contents::Trace(trace) => self.encoding.encode(&trace, &mut self.encoding_buffer),
        };
        let chunk = |spans: EncodedSpans| Chunk {
            origin: spans.origin.clone(),
            count: spans.count,
            bytes: spans.bytes.len(),
            spans,
        };
        encoded.into_iter().map(chunk).collect()
    }

    fn send<'a>(&mut self, spans: impl Iterator<Item = &'a Self::Spans>, attempt: Attempt) {
        let message = self.encoding.request(spans);
        let is_json = matches!(self.encoding, Encoding::Json);
        let request = self.client.request(
            message.parts(),
            Compressed::if_wanted(self.gzip),
            is_json,
            &mut self.body_buffer,
        );
        let _entered = self.runtime.enter();
        let isolated = attempt.isolated.then(|| self.client.connect());
        let pool = (isolated.as_ref())
            .unwrap_or_else(|| self.pool.get_or_insert_with(|| self.client.connect()));
        let export = self.client.send(pool, request, attempt.timeout);
        self.runtime
            .spawn(async move { attempt.reply.send(export.await) });
    }

    fn disconnect(&mut self) {
        self.pool = None;
    }

    fn close(self, _: Duration) -> Result<(), String> {
        // A name lookup that hangs must not hold up the exit.
        self.runtime.shutdown_background();
        Ok(())
    }
}
