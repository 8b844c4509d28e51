//! Sends traces as OTLP.

use std::time::Duration;

use bytes::BytesMut;
use http::header::USER_AGENT;
use tokio::runtime::Runtime;

use super::client::{Client, Compressed, Pool, Signal};
use super::dispatcher::Exporter;
use super::request::{Chunk, Chunks};
use super::{Attempt, Transport, endpoint};
use crate::codec::otlp::{EncodedSpans, Encoding};
use crate::config;
use crate::output::queued_trace::{QueuedTrace, Representation};
use crate::output::sink::Sink;
use crate::support::thread;

struct Otlp {
    client: Client,
    pool: Option<Pool>,
    encoding: Encoding,
    gzip: bool,
    encoding_buffer: Vec<u8>,
    body_buffer: BytesMut,
    /// Runs the attempts. Between attempts, it answers pings and detects closed connections.
    runtime: Runtime,
}

/// An OTLP output that has not started.
pub(in crate::output) struct OtlpOutput {
    pub(in crate::output) sink: Box<dyn Sink>,
    pub(in crate::output) encoding: Encoding,
    /// The settings that decide who receives the traces and what they may contain. It keys the backlog.
    pub(in crate::output) identity: Vec<u8>,
}

impl OtlpOutput {
    pub(in crate::output) fn new(settings: &config::Output, is_grpc: bool) -> Result<Self, String> {
        let is_json = settings.json && !is_grpc;
        let encoding = if is_json {
            Encoding::Json
        } else {
            Encoding::Protobuf
        };
        let client = Client::new(settings, Signal::TRACES, is_grpc)?;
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
        Ok(Self {
            sink: Exporter::sink(transport, destination, settings),
            encoding,
            identity: identity(settings, is_json)?,
        })
    }
}

/// Backlogs on disk are keyed by this value, so its format must not change. It includes the headers,
/// because one endpoint may serve many accounts that differ only in their headers.
fn identity(settings: &config::Output, is_json: bool) -> Result<Vec<u8>, String> {
    let mut headers = endpoint::headers(settings)?;
    headers.remove(USER_AGENT);
    let line = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
        [name.as_str().as_bytes(), b": ", value.as_bytes()].concat()
    };
    let mut lines = Vec::from_iter(headers.iter().map(line));
    lines.sort_unstable();
    lines.push(
        format!(
            "{} json={is_json} content={}",
            settings.target, settings.content
        )
        .into(),
    );
    Ok(lines.join(&b'\n'))
}

impl Transport for Otlp {
    type Spans = EncodedSpans;

    const MIXES_RESOURCES: bool = true;

    fn representation(&self) -> Representation {
        match self.encoding {
            Encoding::Protobuf => Representation::Protobuf,
            // JSON is slow to encode and larger than the trace, so the output's thread encodes it.
            Encoding::Json => Representation::WithoutTensorData,
        }
    }

    fn chunks(&mut self, queued: QueuedTrace) -> Chunks<EncodedSpans> {
        let encoded = queued
            .contents
            .into_encoded(self.encoding, &mut self.encoding_buffer);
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
