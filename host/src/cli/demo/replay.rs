//! Plays the client and the server of a recorded exchange.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Channel, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep_until};

#[derive(Deserialize)]
pub(super) struct Recording {
    pub(super) request: Request,
    pub(super) response: Response,
}

#[derive(Deserialize)]
pub(super) struct Request {
    method: String,
    path: String,
    headers: Vec<(String, String)>,
    body: String,
}

#[derive(Clone, Deserialize)]
pub(super) struct Response {
    status: u16,
    headers: Vec<(String, String)>,
    headers_offset_ms: f64,
    chunks: Vec<Chunk>,
}

#[derive(Clone, Deserialize)]
struct Chunk {
    offset_ms: f64,
    text: String,
}

impl Request {
    /// Sends the request, and reads the whole response.
    pub(super) async fn send(self, to: SocketAddr) -> Result<()> {
        let request = http::Request::builder()
            .method(&*self.method)
            .uri(format!("http://{to}{}", self.path));
        let request = self
            .headers
            .iter()
            .fold(request, |request, (k, v)| request.header(k, v));
        let client = Client::builder(TokioExecutor::new()).build_http();
        let response = client
            .request(request.body(Full::<Bytes>::from(self.body))?)
            .await?;
        response.into_body().collect().await?;
        Ok(())
    }
}

impl Response {
    /// Answers the requests of one connection.
    pub(super) async fn serve(self, listener: TcpListener) -> Result<()> {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let service = service_fn(|request| self.clone().respond(request));
        Ok(hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(stream), service)
            .await?)
    }

    async fn respond(
        self,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<Channel<Bytes, Infallible>>> {
        let arrival = Instant::now();
        let at = move |millis: f64| sleep_until(arrival + Duration::from_secs_f64(millis / 1e3));
        request.into_body().collect().await?;
        at(self.headers_offset_ms).await;
        let (mut sender, body) = Channel::new(1);
        tokio::spawn(async move {
            for chunk in self.chunks {
                at(chunk.offset_ms).await;
                drop(sender.send_data(chunk.text.into()).await);
            }
        });
        let response = http::Response::builder().status(self.status);
        Ok(self
            .headers
            .iter()
            .fold(response, |response, (k, v)| response.header(k, v))
            .body(body)?)
    }
}
