//! Clients whose requests travel over HTTP/2 together.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream;
use http::{Request, Response, Version};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

use super::{HTTP2, accept_http2, proxied, soon};
use crate::support::net::{self, Wire};
use crate::support::{CHAT, Rig, builder, post};

/// Waits until a count has stopped growing.
async fn settled(count: &AtomicUsize) {
    let mut last = 0;
    while std::mem::replace(&mut last, count.load(Relaxed)) != last || last == 0 {
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

/// A body that has more for as long as it is read. `sent` counts its frames.
fn endless(sent: Arc<AtomicUsize>) -> tonic::body::Body {
    static EVENT: [u8; 8192] = [b'x'; 8192];
    let event = move || {
        sent.fetch_add(1, Relaxed);
        Ok::<_, Infallible>(Frame::data(Bytes::from_static(&EVENT)))
    };
    tonic::body::Body::new(StreamBody::new(stream::repeat_with(event)))
}

/// `/endless` streams as fast as it is read, and `/unread` never reads its request or answers.
async fn stalling(
    request: Request<Incoming>,
    sent: Arc<AtomicUsize>,
) -> Response<tonic::body::Body> {
    Response::new(match request.uri().path() {
        "/endless" => endless(sent),
        "/unread" => std::future::pending().await,
        _ => tonic::body::Body::new(Full::new(request.collect().await.unwrap().to_bytes())),
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_stop_reading_or_are_not_read_delay_no_other() {
    let (_rig, proxy, listener) = proxied(&[HTTP2]).await;
    let sent = Arc::new(AtomicUsize::new(0));
    let counted = sent.clone();
    tokio::spawn(net::serve(listener, None, move |request| {
        stalling(request, counted.clone())
    }));

    let mut stalled = Vec::new();
    for _ in 0..6 {
        let mut client = Wire::connect(proxy).await;
        client.post("/endless", "", "").await;
        client.read_to("\r\n\r\n").await;
        stalled.push(client);
        tokio::spawn(net::send(proxy, post("/unread", vec![0; 4 << 20])));
    }
    soon(settled(&sent)).await;
    for size in [10, 3 << 20] {
        let response = soon(net::send(proxy, post("/echo", vec![1; size]))).await;
        assert_eq!(response.body().len(), size);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn small_bodies_that_are_not_read_never_use_up_a_connections_window() {
    let (_rig, proxy, listener) = proxied(&[HTTP2]).await;
    let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        loop {
            let mut connection = accept_http2(&listener, &h2::server::Builder::new()).await;
            let arrived = arrived.clone();
            tokio::spawn(async move {
                while let Some(Ok((request, respond))) = connection.accept().await {
                    drop(arrived.send((request.into_body(), respond)));
                }
            });
        }
    });
    let mut unread = Vec::new();
    for _ in 0..5 {
        tokio::spawn(net::send(proxy, post("/", vec![0; 30_000])));
        let (mut body, respond) = soon(arrivals.recv()).await.unwrap();
        // The window is not given back.
        let mut length = 0;
        while let Some(data) = soon(body.data()).await {
            length += data.unwrap().len();
        }
        assert_eq!(length, 30_000);
        unread.push((body, respond));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_that_the_upstream_does_not_read_delays_no_other_on_the_clients_connection() {
    let (_rig, proxy, listener) = proxied(&[]).await;
    tokio::spawn(net::serve(listener, None, |request| {
        stalling(request, Arc::default())
    }));
    let client = Client::builder(TokioExecutor::new())
        .http2_only(true)
        .build_http();
    let call = |path, body| {
        client.request(
            Request::post(format!("http://{proxy}{path}"))
                .body(body)
                .unwrap(),
        )
    };
    let zeros = |size| tonic::body::Body::new(Full::new(Bytes::from(vec![0; size])));
    call("/echo", zeros(1)).await.unwrap();
    let sent = Arc::new(AtomicUsize::new(0));
    for _ in 0..3 {
        tokio::spawn(call("/unread", endless(sent.clone())));
    }
    soon(settled(&sent)).await;
    let response = soon(call("/echo", zeros(1 << 20))).await.unwrap();
    assert_eq!(response.collect().await.unwrap().to_bytes().len(), 1 << 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_beyond_the_upstreams_limit_get_another_connection() {
    for (limit, streams, is_grpc) in [(128, 400, false), (128, 400, true), (1, 20, false)] {
        let (_rig, proxy, listener) = proxied(&[HTTP2]).await;
        // Nobody gets an answer until every request has come.
        let all_here = Arc::new(tokio::sync::Barrier::new(streams));
        let connections = Arc::new(AtomicUsize::new(0));
        let counted = connections.clone();
        tokio::spawn(async move {
            loop {
                let mut settings = h2::server::Builder::new();
                let mut connection =
                    accept_http2(&listener, settings.max_concurrent_streams(limit)).await;
                let all_here = all_here.clone();
                counted.fetch_add(1, Relaxed);
                tokio::spawn(async move {
                    while let Some(Ok((request, mut respond))) = connection.accept().await {
                        let all_here = all_here.clone();
                        tokio::spawn(async move {
                            all_here.wait().await;
                            respond.send_response(Response::new(()), true).unwrap();
                            drop(request);
                        });
                    }
                });
            }
        });
        let client = Client::builder(TokioExecutor::new())
            .http2_only(is_grpc)
            .build_http();
        let call = |_| {
            let request = Request::post(format!("http://{proxy}/a.B/C"));
            let content_type = if is_grpc {
                "application/grpc"
            } else {
                "text/plain"
            };
            client.request(
                request
                    .header("content-type", content_type)
                    .body(Full::<Bytes>::from("x"))
                    .unwrap(),
            )
        };
        let responses = soon(join_all((0..streams).map(call))).await;
        assert!(
            responses
                .into_iter()
                .all(|response| response.unwrap().status() == 200)
        );
        assert_eq!(connections.load(Relaxed), streams.div_ceil(limit as usize));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn http1_can_be_forced_and_grpc_still_gets_http2() {
    let folder = tempfile::tempdir().unwrap();
    let ((tls, ca), (listener, upstream)) = (
        net::tls(folder.path(), &["h2", "http/1.1"]),
        net::listener().await,
    );
    tokio::spawn(net::serve(
        listener,
        Some(tls),
        async |request: Request<Incoming>| {
            Response::new(Full::<Bytes>::from(format!("{:?}", request.version())))
        },
    ));
    let rig = Rig::with(|_| {
        builder(&[("proxy.upstream_http1", "true")]).set("proxy.ca_file", ca.display())
    });
    let proxy = rig.proxy(&format!("https://{upstream}")).await;
    assert_eq!(net::send(proxy, post(CHAT, "{}")).await.body(), "HTTP/1.1");
    let grpc = Request::post("/a.B/C")
        .version(Version::HTTP_2)
        .header("content-type", "application/grpc");
    assert_eq!(
        net::send(proxy, grpc.body(Full::default()).unwrap())
            .await
            .body(),
        "HTTP/2.0"
    );

    let error = builder(&[HTTP2, ("proxy.upstream_http1", "true")])
        .build()
        .unwrap_err();
    assert!(error.to_string().contains("set only one of"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_leaves_cancels_its_stream_and_a_reset_reaches_it() {
    let (rig, proxy, listener) = proxied(&[HTTP2]).await;
    let mut client = Wire::connect(proxy).await;
    client.post(CHAT, "", "{}").await;
    let mut upstream = accept_http2(&listener, &h2::server::Builder::new()).await;
    let (_request, mut respond) = upstream.accept().await.unwrap().unwrap();
    let mut stream = respond.send_response(Response::new(()), false).unwrap();
    let second = tokio::spawn(async move {
        let (_request, mut respond) = upstream.accept().await.unwrap().unwrap();
        let mut stream = respond.send_response(Response::new(()), false).unwrap();
        stream.send_data("half".into(), false).unwrap();
        tokio::spawn(async move { upstream.accept().await.map(drop) });
        stream
    });
    client.read_to("\r\n\r\n").await;
    drop(client);
    let reset = soon(std::future::poll_fn(|cx| stream.poll_reset(cx))).await;
    assert_eq!(
        (reset.unwrap(), rig.span().error()),
        (h2::Reason::CANCEL, Some("cancelled"))
    );

    let mut client = Wire::connect(proxy).await;
    client.post(CHAT, "", "{}").await;
    client.read_to("half\r\n").await;
    second.await.unwrap().send_reset(h2::Reason::INTERNAL_ERROR);
    assert_eq!(
        (&*client.read_rest().await, rig.span().error()),
        ("", Some("incomplete_response"))
    );
}
