//! What is sent again, and what never is.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use tokio::net::TcpListener;

use super::frames::{DATA, GOAWAY, HEADERS, Peer, RST_STREAM};
use super::{HTTP2, proxied, soon};
use crate::support::net::{self, Wire};
use crate::support::{CHAT, post};

const NO_ERROR: u8 = 0;
const INTERNAL_ERROR: u8 = 2;
const REFUSED_STREAM: u8 = 7;

/// Echoes from now on, and counts the requests.
fn echo(listener: TcpListener) -> Arc<AtomicUsize> {
    let requests = Arc::new(AtomicUsize::new(0));
    let counted = requests.clone();
    tokio::spawn(net::serve(
        listener,
        None,
        move |request: Request<Incoming>| {
            counted.fetch_add(1, Relaxed);
            async {
                Response::new(Full::<Bytes>::new(
                    request.collect().await.unwrap().to_bytes(),
                ))
            }
        },
    ));
    requests
}

#[tokio::test(flavor = "multi_thread")]
async fn over_http2_a_request_is_sent_again_only_if_the_upstream_disowns_it() {
    let goaway = |last_stream, code| Some((GOAWAY, 0, vec![0, 0, 0, last_stream, 0, 0, 0, code]));
    let reset = |code| Some((RST_STREAM, 1, vec![0, 0, 0, code]));
    for (frame, is_sent_again) in [
        (goaway(0, NO_ERROR), true),
        (goaway(0, INTERNAL_ERROR), true),
        (reset(REFUSED_STREAM), true),
        (goaway(1, NO_ERROR), false),
        (goaway(1, REFUSED_STREAM), false),
        (reset(INTERNAL_ERROR), false),
        (None, false),
    ] {
        for padding in [0, 2 << 20] {
            let (rig, proxy, listener) = proxied(&[HTTP2, ("proxy.max_replay_size", "0")]).await;
            let body = format!(r#"{{"pad":"{}","model":"m"}}"#, "x".repeat(padding));
            let call = tokio::spawn(net::send(proxy, post(CHAT, body.clone())));
            let mut first = Peer::accept(&listener).await;
            first.next(HEADERS).await.unwrap();
            first.next(DATA).await.unwrap();
            let requests = echo(listener);
            if let Some((kind, stream, payload)) = &frame {
                first.write(*kind, 0, *stream, payload).await;
            }
            first.close().await;

            let (response, span) = (soon(call).await.unwrap(), rig.span());
            let found = (
                response.status().as_u16(),
                requests.load(Relaxed),
                span.error(),
            );
            match is_sent_again {
                true => assert!(
                    found == (200, 1, None) && response.body() == &body,
                    "{frame:?} {found:?}"
                ),
                false => assert_eq!(found, (502, 0, Some("upstream_failed")), "{frame:?}"),
            }
            assert_eq!(span.name, "chat m");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upstream_that_refuses_every_stream_gets_ten_tries() {
    let (_rig, proxy, listener) = proxied(&[HTTP2]).await;
    let call = tokio::spawn(net::send(proxy, post(CHAT, "{}")));
    let mut peers = Vec::new();
    for _ in 0..10 {
        let mut peer = Peer::accept(&listener).await;
        peer.next(HEADERS).await.unwrap();
        peer.write(RST_STREAM, 0, 1, &[0, 0, 0, REFUSED_STREAM])
            .await;
        peers.push(peer);
    }
    assert_eq!(soon(call).await.unwrap().status(), 502);
}

#[tokio::test(flavor = "multi_thread")]
async fn over_http1_a_request_that_the_upstream_has_read_is_never_sent_again() {
    let (_rig, proxy, listener) = proxied(&[("proxy.idle_timeout", "1m")]).await;
    let first = tokio::spawn(net::send(proxy, post(CHAT, "{}")));
    let mut upstream = Wire::accept(&listener).await;
    upstream.read_to("{}").await;
    upstream
        .write("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        .await;
    first.await.unwrap();

    let requests = echo(listener);
    let second = tokio::spawn(net::send(proxy, post(CHAT, "{}")));
    upstream.read_to("{}").await;
    drop(upstream);
    assert_eq!(
        (
            second.await.unwrap().status().as_u16(),
            requests.load(Relaxed)
        ),
        (502, 0)
    );
}

/// The runtime has one thread, so the proxy meets the next request before it has seen the close.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn over_http1_a_request_on_a_connection_that_has_just_closed_is_sent_again() {
    let (_rig, proxy, listener) = proxied(&[("proxy.idle_timeout", "1m")]).await;
    let (mut client, mut pooled) = (Wire::connect(proxy).await, None);
    // The close comes at each point of the request's way through the proxy.
    for turns in (0..4).cycle().take(32) {
        client.post(CHAT, "", "{}").await;
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
        if pooled
            .take()
            .is_some_and(|upstream: Wire| upstream.has_input())
        {
            assert!(client.read_to("}}").await.starts_with("HTTP/1.1 502"));
            continue;
        }
        let mut upstream = Wire::accept(&listener).await;
        upstream.read_to("{}").await;
        upstream
            .write("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            .await;
        assert!(client.read_to("\r\n\r\n").await.starts_with("HTTP/1.1 200"));
        pooled = Some(upstream);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_is_used_again_after_a_clients_error_and_not_after_a_servers() {
    let (_rig, proxy, listener) = proxied(&[]).await;
    let mut client = Wire::connect(proxy).await;
    client.post(CHAT, "", "{}").await;
    let mut first = Wire::accept(&listener).await;
    for status in [404, 500] {
        first.read_to("{}").await;
        let head = format!("HTTP/1.1 {status} No\r\nContent-Length: 5\r\n\r\n");
        first.write(&head).await;
        first.write("sorry").await;
        client.read_to("sorry").await;
        client.post(CHAT, "", "{}").await;
    }
    assert_eq!(first.read_rest().await, "");
    Wire::accept(&listener).await.read_to("{}").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_is_not_used_again_right_after_a_stream() {
    let (_rig, proxy, listener) = proxied(&[]).await;
    let (mut client, mut first) = Wire::open_stream(proxy, &listener, "m").await;
    first.chunk("").await;
    client.read_to("0\r\n\r\n").await;
    client.post(CHAT, "", "{}").await;
    Wire::accept(&listener).await.read_to("{}").await;
    assert!(!first.has_input());
}
