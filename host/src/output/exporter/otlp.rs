//! What OTLP over gRPC and over HTTP have in common.

use std::time::Duration;

use tokio::runtime::Runtime;

use super::request::{Chunk, Chunks};
use super::result::ExportResult;
use super::{Attempt, Transport};
use crate::otlp::{EncodedSpans, Encoding, ExportRequest};
use crate::output::queued_trace::{Contents, QueuedTrace, Representation};
use crate::support::thread;

/// One of the two protocols.
pub(super) trait Client: Send + 'static {
    /// A channel or a pool, which connects when it is first used. Clones share its connections.
    type Connection: Clone + Send;

    fn connect(&self) -> Self::Connection;

    fn export(
        &mut self,
        connection: Self::Connection,
        request: ExportRequest,
    ) -> impl Future<Output = ExportResult> + Send + use<Self>;
}

pub(super) struct Otlp<C: Client> {
    client: C,
    connection: Option<C::Connection>,
    encoding: Encoding,
    encoding_buffer: Vec<u8>,
    /// Runs the tries, and responds to pings and notices hang-ups between them.
    runtime: Runtime,
}

impl<C: Client> Otlp<C> {
    pub(super) fn new(client: C, encoding: Encoding) -> Result<Self, String> {
        Ok(Self {
            client,
            connection: None,
            encoding,
            encoding_buffer: Vec::new(),
            runtime: thread::runtime("export").map_err(|error| error.to_string())?,
        })
    }
}

impl<C: Client> Transport for Otlp<C> {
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
        let request = self.encoding.request(spans);
        let _entered = self.runtime.enter();
        let connection = match attempt.isolated {
            true => self.client.connect(),
            false => (self.connection.get_or_insert_with(|| self.client.connect())).clone(),
        };
        let export = tokio::time::timeout(attempt.timeout, self.client.export(connection, request));
        self.runtime.spawn(async move {
            let result = export.await;
            (attempt.reply)
                .send(result.unwrap_or_else(|_| ExportResult::timed_out(attempt.timeout)));
        });
    }

    fn disconnect(&mut self) {
        self.connection = None;
    }

    fn close(self, _: Duration) -> Result<(), String> {
        // A name lookup that hangs must not hold up the exit.
        self.runtime.shutdown_background();
        Ok(())
    }
}
