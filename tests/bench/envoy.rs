//! `spanloom ext-proc` behind Envoy, beside a processor that does nothing.

use std::convert::Infallible;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::channel::{Channel, Sender};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::TokioExecutor;
use prost::Message;
use tonic::codec::{BufferSettings, Streaming};
use tonic_prost::ProstDecoder;

use crate::footprint::{open_streams, raise_descriptor_limit};
use crate::latency::{CHAT_CALLS, chat_micros};
use crate::process::{DELIVERED, Process};
use crate::{figure, ratio, server};

pub(crate) const FLAG: &str = "--be-the-processor";
const STREAMS: usize = 1_000;
/// An empty `request_headers` in a `ProcessingResponse`, with its prefix.
const CONTINUE: &[u8] = &[0, 0, 0, 0, 2, 0x0a, 0];

#[derive(Message)]
struct ProcessingRequest {
    #[prost(message, optional, tag = "5")]
    response_body: Option<HttpBody>,
    #[prost(bool, tag = "10")]
    observability_mode: bool,
}

#[derive(Message)]
struct HttpBody {
    #[prost(bool, tag = "2")]
    end_of_stream: bool,
}

pub(crate) fn run() {
    raise_descriptor_limit();
    let (upstream, receiver) = (Process::server(), Process::server());
    let output = format!("--output=otlp-http=http://{}", receiver.address);
    let start = || Process::spanloom(&["ext-proc", "--listen=0", &output]);
    let (mut ours, noop) = (start(), Process::ourselves(FLAG));
    let envoys = [None, Some(noop.address), Some(ours.address)]
        .map(|processor| Process::envoy(upstream.address, processor));

    let [alone, with_noop, with_ours] = chat_micros(envoys.each_ref());
    ours.wait_for_metric(DELIVERED, CHAT_CALLS);
    server::wait_for_spans(receiver.address, CHAT_CALLS);
    figure("envoy_alone", alone, "us");
    figure("extproc_added_by_noop", with_noop - alone, "us");
    figure("extproc_added_by_spanloom", with_ours - alone, "us");
    ratio("extproc_vs_noop", with_ours - alone, with_noop - alone);

    let mut ours = start();
    let envoy = Process::envoy(upstream.address, Some(ours.address));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _open = runtime.block_on(open_streams(envoy.address, STREAMS, false));
    ours.wait_for_metric("spanloom_traces_open", STREAMS);
    figure(
        "extproc_memory_1000_streams",
        ours.resident_megabytes(),
        "MB",
    );
}

pub(crate) fn be_the_processor() {
    server::serve(|stream| {
        let service = hyper::service::service_fn(|request: Request<Incoming>| async {
            let (replies, body) = Channel::new(2);
            tokio::spawn(do_nothing(request.into_body(), replies));
            Response::builder()
                .header("content-type", "application/grpc")
                .body(body)
        });
        tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service));
    });
}

/// Like Spanloom it ends a stream when it can, which spares Envoy from keeping it for 5 s.
async fn do_nothing(incoming: Incoming, mut replies: Sender<Bytes, Infallible>) {
    let decoder = ProstDecoder::<ProcessingRequest>::new(BufferSettings::default());
    let mut messages = Streaming::new_request(decoder, incoming, None, None);
    while let Ok(Some(message)) = messages.message().await {
        if !message.observability_mode {
            drop(replies.send_data(CONTINUE.into()).await);
            break;
        }
        if message.response_body.is_some_and(|body| body.end_of_stream) {
            break;
        }
    }
    let trailers = HeaderMap::from_iter([(tonic::Status::GRPC_STATUS, 0.into())]);
    drop(replies.send_trailers(trailers).await);
    drop(replies);
    while let Ok(Some(_)) = messages.message().await {}
}
