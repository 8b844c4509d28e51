//! What OTLP over gRPC and over HTTP have in common.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Runtime;

use super::request::Piece;
use super::verdict::Verdict;
use super::{Attempt, Transport};
use crate::otlp::{Encoding, Run};
use crate::output::parcel::{Contents, Form, Parcel};
use crate::support::thread;

/// One of the two protocols.
pub(super) trait Client: Send + 'static {
    /// A channel or a pool, which connects when it is first used. Clones share its connections.
    type Connection: Clone + Send;

    fn connect(&self) -> Self::Connection;

    fn export(
        &self,
        connection: Self::Connection,
        request: Vec<u8>,
    ) -> impl Future<Output = Verdict> + Send + 'static;
}

pub(super) struct Otlp<C: Client> {
    client: C,
    connection: Option<C::Connection>,
    encoding: Encoding,
    /// Runs the tries, and answers pings and notices hang-ups between them.
    runtime: Runtime,
}

impl<C: Client> Otlp<C> {
    pub(super) fn new(client: C, encoding: Encoding) -> Result<Self, String> {
        Ok(Self {
            client,
            connection: None,
            encoding,
            runtime: thread::runtime("export").map_err(|error| error.to_string())?,
        })
    }
}

impl<C: Client> Transport for Otlp<C> {
    /// A trace's runs, which outputs share, and the index of one.
    type Spans = (Arc<[Run]>, usize);

    const MIXES_RESOURCES: bool = true;

    fn form(&self) -> Form {
        match self.encoding {
            Encoding::Protobuf => Form::Protobuf,
            // It takes long to write, and is larger than the trace.
            Encoding::Json => Form::WithoutTensorData,
        }
    }

    fn pieces(&self, parcel: &Parcel) -> Vec<Piece<Self::Spans>> {
        let runs = match &parcel.contents {
            Contents::Protobuf(runs) => runs.clone(),
            Contents::Trace(trace) => self.encoding.encode(trace),
        };
        let piece = |(index, run): (usize, &Run)| Piece {
            origin: run.origin.clone(),
            count: run.spans,
            bytes: run.bytes.len(),
            spans: (runs.clone(), index),
        };
        runs.iter().enumerate().map(piece).collect()
    }

    fn send<'a>(&mut self, spans: impl Iterator<Item = &'a Self::Spans>, attempt: Attempt) {
        let request = (self.encoding).request(spans.map(|(runs, index)| &runs[*index]));
        let _entered = self.runtime.enter();
        let connection = match attempt.isolated {
            true => self.client.connect(),
            false => (self.connection.get_or_insert_with(|| self.client.connect())).clone(),
        };
        let export = tokio::time::timeout(attempt.timeout, self.client.export(connection, request));
        self.runtime.spawn(async move {
            let verdict = export.await;
            (attempt.reply).send(verdict.unwrap_or_else(|_| Verdict::timed_out(attempt.timeout)));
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
