//! Whatever goes wrong around the host, or is sent to it, requests go on and losses are counted.

mod bugs;
mod collectors;
#[cfg(target_os = "linux")]
mod floods;
mod input;
#[cfg(target_os = "linux")]
mod machine;
mod receivers;
mod starts;

use std::net::SocketAddr;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

use crate::support::{CHAT, net, post};

const ANSWER: &str = r#"{"usage":{"prompt_tokens":3,"completion_tokens":1}}"#;

async fn upstream() -> SocketAddr {
    let (listener, address) = net::listener().await;
    tokio::spawn(net::serve(listener, None, answer));
    address
}

async fn answer(request: Request<Incoming>) -> Response<Full<Bytes>> {
    drop(request.collect().await);
    Response::new(ANSWER.into())
}

/// Sends chat requests over a few connections, and checks every answer.
async fn load(proxy: SocketAddr, requests: usize) {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let call = |_| async {
        let request = post(&format!("http://{proxy}{CHAT}"), r#"{"model":"m"}"#);
        let answer = client.request(request).await.unwrap();
        assert_eq!(answer.status(), 200);
        assert_eq!(answer.collect().await.unwrap().to_bytes(), ANSWER);
    };
    stream::iter(0..requests).for_each_concurrent(8, call).await;
}
