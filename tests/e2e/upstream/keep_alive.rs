//! Peers that have gone are found, and those that are only slow or quiet are left alone.

use std::time::Duration;

use http::{Request, Version};
use http_body_util::Full;

use super::frames::{DATA, GOAWAY, HEADERS, PING, Peer};
use super::{HTTP2, proxied, soon};
use crate::support::net::{self, Wire};
use crate::support::{CHAT, post};

const OFTEN: (&str, &str) = ("proxy.keep_alive_interval", "50ms");
const IMPATIENT: (&str, &str) = ("proxy.keep_alive_timeout", "200ms");
const ACK: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
/// From HPACK's static table.
const STATUS_200: [u8; 1] = [0x88];
const GET_ROOT: [u8; 6] = [0x82, 0x86, 0x84, 0x01, 0x01, b'h'];

#[tokio::test(flavor = "multi_thread")]
async fn an_upstream_that_answers_no_ping_fails_its_requests() {
    let (rig, proxy, listener) = proxied(&[HTTP2, OFTEN, IMPATIENT]).await;
    let call = tokio::spawn(net::send(proxy, post(CHAT, "{}")));
    let _frozen = Peer::accept(&listener).await;
    let response = soon(call).await.unwrap();
    assert!(
        String::from_utf8_lossy(response.body()).contains("keep-alive"),
        "{response:?}"
    );
    assert_eq!(rig.span().error(), Some("upstream_failed"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upstream_that_accepts_and_says_nothing_is_unreachable() {
    let (rig, proxy, _frozen) = proxied(&[HTTP2, ("proxy.connect_timeout", "200ms")]).await;
    assert_eq!(soon(net::send(proxy, post(CHAT, "{}"))).await.status(), 502);
    assert_eq!(rig.span().error(), Some("upstream_unreachable"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_response_outlasts_every_timeout_and_its_idle_connection_is_closed() {
    let short = [
        ("proxy.idle_timeout", "100ms"),
        ("proxy.client_idle_timeout", "500ms"),
    ];
    let (_rig, proxy, listener) = proxied(&[HTTP2, OFTEN, short[0], short[1]]).await;
    let mut request = post(CHAT, "{}");
    *request.version_mut() = Version::HTTP_2;
    let call = tokio::spawn(net::send(proxy, request));
    let mut upstream = Peer::accept(&listener).await;
    for ping in 0..40 {
        let payload = upstream.next(PING).await.unwrap();
        upstream.write(PING, ACK, 0, &payload).await;
        if ping == 20 {
            upstream.write(HEADERS, END_HEADERS, 1, &STATUS_200).await;
        }
    }
    upstream.write(DATA, END_STREAM, 1, b"at last").await;
    assert_eq!(call.await.unwrap().body(), "at last");
    assert!(upstream.next(GOAWAY).await.is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_grpc_server_gets_no_second_ping_until_it_has_sent_something() {
    let (_rig, proxy, listener) = proxied(&[OFTEN]).await;
    let request = Request::post("/a.B/C")
        .version(Version::HTTP_2)
        .header("content-type", "application/grpc");
    tokio::spawn(net::send(proxy, request.body(Full::default()).unwrap()));
    let mut upstream = Peer::accept(&listener).await;
    for (kind, flags, payload) in [(HEADERS, END_HEADERS, &STATUS_200), (DATA, 0, b"x")] {
        let ping = upstream.next(PING).await.unwrap();
        upstream.write(PING, ACK, 0, &ping).await;
        let second = tokio::time::timeout(Duration::from_millis(500), upstream.next(PING));
        assert!(second.await.is_err());
        upstream.write(kind, flags, 1, payload).await;
    }
    assert!(upstream.next(PING).await.is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_answers_no_ping_has_its_request_cancelled() {
    let (rig, proxy, listener) = proxied(&[("proxy.keep_alive_interval", "1s"), IMPATIENT]).await;
    let mut frozen = Peer::connect(proxy).await;
    frozen
        .write(HEADERS, END_HEADERS | END_STREAM, 1, &GET_ROOT)
        .await;
    let mut upstream = Wire::accept(&listener).await;
    assert!(upstream.read_rest().await.starts_with("GET / "));
    assert_eq!(rig.span().error(), Some("cancelled"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clients_connection_without_a_request_is_closed_whatever_it_speaks() {
    let (_rig, proxy, _listener) = proxied(&[("proxy.client_idle_timeout", "200ms")]).await;
    let (mut http2, mut mute) = (Peer::connect(proxy).await, Wire::connect(proxy).await);
    assert!(http2.next(GOAWAY).await.is_some() && http2.next(DATA).await.is_none());
    assert_eq!(mute.read_rest().await, "");
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn the_kernel_probes_both_sides() {
    let (_rig, proxy, listener) = proxied(&[]).await;
    let _open = Wire::open_stream(proxy, &listener, "m").await;
    let port = |address: std::net::SocketAddr| format!(":{:04X}", address.port());
    // In this table the second and third columns are the two ends, and timer 2 is keep-alive's.
    for (column, port) in [(1, port(proxy)), (2, port(listener.local_addr().unwrap()))] {
        crate::support::eventually("its keep-alive timer runs", || {
            let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
            let mut rows = table
                .lines()
                .map(|line| Vec::from_iter(line.split_whitespace()));
            rows.any(|row| row[column].ends_with(&port) && row[5].starts_with("02:"))
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_response_before_the_requests_body_leaves_the_clients_connection_usable() {
    let (_rig, proxy, listener) = proxied(&[]).await;
    let mut client = Wire::connect(proxy).await;
    for _ in 0..2 {
        client
            .write("POST /a HTTP/1.1\r\nhost: h\r\ncontent-length: 2\r\n\r\n")
            .await;
        let mut upstream = Wire::accept(&listener).await;
        upstream.read_to("\r\n\r\n").await;
        upstream
            .write("HTTP/1.1 500 No\r\nconnection: close\r\ncontent-length: 4\r\n\r\nfail")
            .await;
        drop(upstream);
        assert!(!client.read_to("fail").await.contains("connection: close"));
        tokio::time::sleep(Duration::from_millis(50)).await;
        client.write("{}").await;
    }
}
