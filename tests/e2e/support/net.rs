//! Servers and clients on loopback.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{CHAT, PATIENCE};

pub(crate) const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";

pub(crate) async fn listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// A port that is ours and refuses connections, until the socket is told to listen.
pub(crate) fn closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

/// A certificate for 127.0.0.1, and the file that makes a client trust it.
pub(crate) fn tls(folder: &Path, alpn: &[&str]) -> (TlsAcceptor, PathBuf) {
    tls_for(None, folder, alpn)
}

/// The same, for a server that admits only the `client` with this certificate, if there is one.
pub(crate) fn tls_for(
    client: Option<&rcgen::Certificate>,
    folder: &Path,
    alpn: &[&str],
) -> (TlsAcceptor, PathBuf) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let path = folder.join("ca.pem");
    std::fs::write(&path, made.cert.pem()).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "the provider that the host uses")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let clients = client.map_or_else(WebPkiClientVerifier::no_client_auth, |client| {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(client.der().clone()).unwrap();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        verifier.build().unwrap()
    });
    let mut config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients)
        .with_single_cert(vec![made.cert.der().clone()], key)
        .unwrap();
    config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().into()).collect();
    (Arc::new(config).into(), path)
}

/// Serves HTTP/1.1 and HTTP/2. A request's extensions have the number of its connection.
pub(crate) async fn serve<F, B>(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
) where
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    for connection in 1u32.. {
        let (stream, _) = listener.accept().await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (handler, tls) = (handler.clone(), tls.clone());
        let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(connection);
            let answer = handler(request);
            async { Ok::<_, Infallible>(answer.await) }
        });
        tokio::spawn(async move {
            let server = auto::Builder::new(TokioExecutor::new());
            match tls {
                None => server.serve_connection(TokioIo::new(stream), service).await,
                Some(tls) => {
                    server
                        .serve_connection(TokioIo::new(tls.accept(stream).await?), service)
                        .await
                }
            }
        });
    }
}

/// Sends a request, in the version that it has, and reads the whole answer.
pub(crate) async fn send(to: SocketAddr, mut request: Request<Full<Bytes>>) -> Response<Bytes> {
    *request.uri_mut() = format!("http://{to}{}", request.uri()).parse().unwrap();
    let http2 = request.version() == http::Version::HTTP_2;
    let client = Client::builder(TokioExecutor::new())
        .http2_only(http2)
        .build_http();
    let (mut head, body) = client.request(request).await.unwrap().into_parts();
    let body = body.collect().await.unwrap();
    if let Some(trailers) = body.trailers() {
        head.extensions.insert(trailers.clone());
    }
    Response::from_parts(head, body.to_bytes())
}

/// Each sample of a Prometheus page by its name and labels, in whole numbers.
pub(crate) async fn metrics(from: SocketAddr, path: &str) -> BTreeMap<String, u64> {
    let page = send(from, Request::get(path).body(Full::default()).unwrap()).await;
    samples(str::from_utf8(page.body()).unwrap())
}

/// The same, of the page itself.
pub(crate) fn samples(page: &str) -> BTreeMap<String, u64> {
    let lines = page.lines().filter(|line| !line.starts_with('#'));
    let samples = lines.map(|line| line.rsplit_once(' ').unwrap());
    samples
        .map(|(name, value)| (name.into(), value.parse::<f64>().unwrap() as u64))
        .collect()
}

/// One end of a connection, for tests that say every byte.
pub(crate) struct Wire(TcpStream);

impl Wire {
    pub(crate) async fn connect(to: SocketAddr) -> Self {
        Self(TcpStream::connect(to).await.unwrap())
    }

    pub(crate) async fn accept(listener: &TcpListener) -> Self {
        Self(
            tokio::time::timeout(PATIENCE, listener.accept())
                .await
                .unwrap()
                .unwrap()
                .0,
        )
    }

    /// Asks `proxy` for a chat, and answers on `upstream` with the head of a stream. Returns the
    /// client's end and the upstream's.
    pub(crate) async fn open_stream(
        proxy: SocketAddr,
        upstream: &TcpListener,
        model: &str,
    ) -> (Self, Self) {
        let mut client = Self::connect(proxy).await;
        client
            .post(CHAT, "", &format!(r#"{{"model":"{model}"}}"#))
            .await;
        let mut upstream = Self::accept(upstream).await;
        upstream.read_to("}").await;
        upstream.write(STREAM_HEAD).await;
        client.read_to("\r\n\r\n").await;
        (client, upstream)
    }

    /// Ends a stream from [`open_stream`](Self::open_stream), and checks that the client got the end.
    pub(crate) async fn finish_stream(client: &mut Self, upstream: &mut Self) {
        upstream.chunk("data: [DONE]\n\n").await;
        upstream.chunk("").await;
        assert!(
            client
                .read_rest()
                .await
                .ends_with("[DONE]\n\n\r\n0\r\n\r\n")
        );
    }

    /// Whether the kernel has bytes for it, whatever the runtime has noticed.
    pub(crate) fn has_input(&self) -> bool {
        let peeked = socket2::SockRef::from(&self.0).peek(&mut [std::mem::MaybeUninit::uninit()]);
        peeked.is_ok()
    }

    pub(crate) async fn write(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    pub(crate) async fn post(&mut self, path: &str, headers: &str, body: &str) {
        let length = body.len();
        self.write(&format!(
            "POST {path} HTTP/1.1\r\nHost: h\r\n{headers}Content-Length: {length}\r\n\r\n{body}"
        ))
        .await;
    }

    pub(crate) async fn chunk(&mut self, text: &str) {
        self.write(&format!("{:x}\r\n{text}\r\n", text.len())).await;
    }

    /// What comes, up to and with `end`.
    pub(crate) async fn read_to(&mut self, end: &str) -> String {
        let mut read = Vec::new();
        while !read.ends_with(end.as_bytes()) {
            let byte = tokio::time::timeout(PATIENCE, self.0.read_u8()).await;
            let so_far = || {
                format!(
                    "{end:?} never came after {:?}",
                    String::from_utf8_lossy(&read)
                )
            };
            read.push(byte.ok().and_then(Result::ok).ok_or_else(so_far).unwrap());
        }
        String::from_utf8(read).unwrap()
    }

    pub(crate) async fn skip(&mut self, bytes: usize) {
        let skipped = tokio::io::copy(
            &mut (&mut self.0).take(bytes as u64),
            &mut tokio::io::sink(),
        )
        .await;
        assert_eq!(skipped.unwrap(), bytes as u64);
    }

    /// What comes until the other end closes.
    pub(crate) async fn read_rest(&mut self) -> String {
        let mut read = Vec::new();
        drop(
            tokio::time::timeout(PATIENCE, self.0.read_to_end(&mut read))
                .await
                .unwrap(),
        );
        String::from_utf8(read).unwrap()
    }
}
