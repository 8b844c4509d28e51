//! An OTLP receiver that can be told to fail. The real-server suite has a real collector.

use std::collections::{HashSet, VecDeque};
use std::io::Read;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::net;
use super::spans::{self, Span};

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// An HTTP status, and the gRPC code that means the same.
    Status(u16, u8),
    /// gRPC's `ResourceExhausted` in the words of the OpenTelemetry Collector, or HTTP 413.
    TooLarge,
    Reject(i64),
    Stall,
    /// The stream, or over HTTP/1.1 the connection, is broken off.
    Reset,
    /// A 200 with a web page.
    Page,
}

#[derive(Default)]
pub(crate) struct Received {
    /// The path, headers and decompressed size of every request.
    pub(crate) requests: Vec<(String, HeaderMap, usize)>,
    pub(crate) spans: Vec<Span>,
    /// For the next requests.
    pub(crate) faults: VecDeque<Fault>,
    /// For every request after those.
    pub(crate) standing: Option<Fault>,
    /// For every request that has the word `poison` in it.
    pub(crate) on_poison: Option<Fault>,
    /// Larger requests get this, as from a receiver that does not say why.
    pub(crate) over: Option<(usize, Fault)>,
    /// How long each answer takes.
    pub(crate) latency: Duration,
    /// Under load, it keeps the spans' ids and nothing else.
    pub(crate) only_ids: bool,
    pub(crate) ids: HashSet<Vec<u8>>,
}

pub(crate) struct Collector {
    pub(crate) address: SocketAddr,
    pub(crate) received: Arc<Mutex<Received>>,
}

impl Collector {
    pub(crate) async fn start(faults: &[Fault]) -> Self {
        let collector = Self::on(net::listener().await.0, None);
        collector.received.lock().faults.extend(faults);
        collector
    }

    pub(crate) fn on(listener: TcpListener, tls: Option<TlsAcceptor>) -> Self {
        Self::serve(listener, tls, Arc::default())
    }

    pub(crate) fn serve(
        listener: TcpListener,
        tls: Option<TlsAcceptor>,
        received: Arc<Mutex<Received>>,
    ) -> Self {
        let (address, shared) = (listener.local_addr().unwrap(), received.clone());
        tokio::spawn(net::serve(listener, tls, move |request| {
            receive(request, shared.clone())
        }));
        Self { address, received }
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub(crate) fn spans(&self) -> Vec<Span> {
        self.received.lock().spans.clone()
    }
}

async fn receive(
    request: Request<Incoming>,
    received: Arc<Mutex<Received>>,
) -> Response<tonic::body::Body> {
    let (head, body) = request.into_parts();
    let Ok(body) = body.collect().await.map(|body| body.to_bytes()) else {
        return Response::default();
    };
    let content_type = &head.headers["content-type"];
    let grpc = content_type == "application/grpc";
    let mut body = body[if grpc { 5 } else { 0 }..].to_vec();
    if head.headers.contains_key("content-encoding") || head.headers.contains_key("grpc-encoding") {
        flate2::read::GzDecoder::new(&*std::mem::take(&mut body))
            .read_to_end(&mut body)
            .unwrap();
    }
    let decoded = || ExportTraceServiceRequest::decode(&*body).unwrap();
    let json = || match content_type == "application/json" {
        true => serde_json::from_slice(&body).unwrap(),
        false => serde_json::to_value(decoded()).unwrap(),
    };

    let fault = {
        let mut received = received.lock();
        received
            .requests
            .push((head.uri.to_string(), head.headers.clone(), body.len()));
        let is_poison = || memchr::memmem::find(&body, b"poison").is_some();
        let too_large = received.over.filter(|&(max, _)| body.len() > max);
        let fault = (received.faults.pop_front().or(received.standing))
            .or(received.on_poison.filter(|_| is_poison()))
            .or(too_large.map(|(_, fault)| fault));
        match fault {
            Some(fault) if !matches!(fault, Fault::Reject(_)) => {}
            _ if received.only_ids => {
                let scopes = decoded()
                    .resource_spans
                    .into_iter()
                    .flat_map(|resource| resource.scope_spans);
                received.ids.extend(
                    scopes
                        .flat_map(|scope| scope.spans)
                        .map(|span| span.span_id),
                );
            }
            _ => received.spans.extend(spans::from_request(&json())),
        }
        fault
    };
    let latency = received.lock().latency;
    if !latency.is_zero() {
        tokio::time::sleep(latency).await;
    }
    let (mut status, mut code, mut answer) = (200, 0, ExportTraceServiceResponse::default());
    let mut words = "no, thanks";
    match fault {
        None => {}
        Some(Fault::Stall) => std::future::pending().await,
        Some(Fault::Reset) => {
            let broken = futures_util::stream::iter([Err::<Frame<Bytes>, _>("reset")]);
            return Response::new(tonic::body::Body::new(StreamBody::new(broken)));
        }
        Some(Fault::Page) => {
            let page = Full::<Bytes>::from("<html>Please sign in</html>");
            let response = Response::builder().header("content-type", "text/html");
            return response.body(tonic::body::Body::new(page)).unwrap();
        }
        Some(Fault::Status(http, grpc)) => (status, code) = (http, grpc),
        Some(Fault::TooLarge) => {
            (status, code) = (413, 8);
            words = "grpc: received message larger than max (9 vs. 8)";
        }
        Some(Fault::Reject(rejected_spans)) => {
            let error_message = "too old".into();
            answer.partial_success = Some(ExportTracePartialSuccess {
                rejected_spans,
                error_message,
            });
        }
    }
    let answer = if status == 200 {
        answer.encode_to_vec()
    } else {
        words.into()
    };
    if !grpc {
        return Response::builder()
            .status(status)
            .header(
                "content-type",
                if status == 200 {
                    "application/x-protobuf"
                } else {
                    "text/plain"
                },
            )
            .body(tonic::body::Body::new(Full::<Bytes>::from(answer)))
            .unwrap();
    }
    if code != 0 {
        return tonic::Status::new(i32::from(code).into(), words).into_http();
    }
    let message = [&[0][..], &(answer.len() as u32).to_be_bytes(), &answer].concat();
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    let body = Full::<Bytes>::from(message).with_trailers(async { Some(Ok(trailers)) });
    Response::builder()
        .header("content-type", "application/grpc")
        .body(tonic::body::Body::new(body))
        .unwrap()
}
