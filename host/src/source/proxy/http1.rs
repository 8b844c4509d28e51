//! An HTTP/1.1 connection to the upstream.

use std::sync::Arc;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::{self, Handle};

use super::replay::Attempt;
use super::socket::Traffic;
use super::{BoxError, SendError};

pub(super) struct Connection {
    sender: SendRequest<Attempt>,
    traffic: Arc<Traffic>,
    /// The runtime that runs the connection's task.
    pub(super) runtime: runtime::Id,
}

impl Connection {
    pub(super) async fn open(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        traffic: Arc<Traffic>,
    ) -> Result<Self, BoxError> {
        let mut builder = Builder::new();
        let handshake = builder
            .preserve_header_case(true)
            .handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await?;
        // The result can be ignored: a connection error also fails the request in flight.
        tokio::spawn(connection.with_upgrades());
        Ok(Self {
            sender,
            traffic,
            runtime: Handle::current().id(),
        })
    }

    pub(super) fn is_ready(&self) -> bool {
        self.sender.is_ready()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    pub(super) async fn send(
        &mut self,
        request: Request<Attempt>,
    ) -> Result<Response<Incoming>, SendError> {
        let position = self.traffic.position();
        let mut failure = match self.sender.try_send_request(request).await {
            Ok(response) => return Ok(response),
            Err(failure) => failure,
        };
        let unprocessed =
            failure.take_message().is_some() || self.traffic.closed_before(position).await;
        Err(SendError {
            cause: failure.into_error().into(),
            unprocessed,
        })
    }
}
