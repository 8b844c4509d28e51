//! The accept loop of every listener: HTTP/1.1 and HTTP/2 on one port, with TLS or not, and a
//! graceful stop.

use std::convert::Infallible;
use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use pin_project_lite::pin_project;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tower_service::Service;

use super::Tls;
use crate::support::keep_alive::KeepAlive;
use crate::support::sync::Mutex;
use crate::support::throttle::Throttle;

const MAX_HEADER_BYTES: u32 = 256 << 10;
/// Many streams share one HTTP/2 connection, and a limit here would queue inference requests.
const MAX_STREAMS: u32 = 16_384;
/// A client loses its connection if it resets more than this many streams before we have accepted them.
const MAX_EARLY_RESETS: usize = 1024;
/// The largest flow-control window that HTTP/2 allows.
pub(crate) const MAX_WINDOW: u32 = (1 << 31) - 1;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

type BoxError = Box<dyn Error + Send + Sync>;

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// What the connections of one listener share.
struct Shared {
    options: Options,
    builder: auto::Builder<TokioExecutor>,
    warnings: Throttle,
}

#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) tls: Option<Arc<Tls>>,
    /// How long open requests may take to finish after shutdown begins.
    pub(crate) drain: Duration,
    /// How long a connection with no requests is kept open.
    pub(crate) idle_timeout: Duration,
    pub(crate) keep_alive: Option<KeepAlive>,
    /// Set if the service may leave a request body unread for a long time. The HTTP/2 connection window is
    /// then maximal, so that such a body does not block other streams.
    pub(crate) bodies_may_stall: bool,
    /// Connections are assigned to these round-robin. If empty, the caller's runtime serves them.
    pub(crate) runtimes: Vec<Handle>,
}

/// A request extension that identifies the client connection on which the request arrived.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct ConnectionId(u64);

/// How many requests a connection has open, and since when it has had none.
struct Activity(Mutex<(usize, Instant)>);

/// Counts a request as open in `Activity` until its response has been sent.
struct OpenRequest(Arc<Activity>);

pin_project! {
    struct Counted<B> {
        #[pin]
        body: B,
        _open: OpenRequest,
    }
}

impl Options {
    /// Default options, for listeners that configure only TLS and the drain timeout.
    pub(crate) fn new(tls: Option<Arc<Tls>>, drain: Duration) -> Self {
        let half_a_minute = Duration::from_secs(30);
        Self {
            tls,
            drain,
            idle_timeout: Duration::from_secs(620),
            keep_alive: KeepAlive::new(half_a_minute, half_a_minute),
            bodies_may_stall: false,
            runtimes: Vec::new(),
        }
    }

    fn builder(&self) -> auto::Builder<TokioExecutor> {
        // No `Date` is added, since a proxy's client must get the headers that the upstream sent.
        let mut builder = auto::Builder::new(TokioExecutor::new());
        (builder.http1().timer(TokioTimer::new()))
            .header_read_timeout(self.idle_timeout)
            .max_buf_size(MAX_HEADER_BYTES as usize)
            .preserve_header_case(true)
            .auto_date_header(false);
        (builder.http2().timer(TokioTimer::new()))
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_EARLY_RESETS)
            .initial_connection_window_size(self.bodies_may_stall.then_some(MAX_WINDOW))
            .auto_date_header(false);
        if let Some(KeepAlive { interval, timeout }) = self.keep_alive {
            (builder.http2().keep_alive_interval(interval)).keep_alive_timeout(timeout);
        }
        builder
    }
}

/// Serves until `stop` completes, and then drains open requests. Returns the unused part of the drain
/// timeout.
pub(crate) async fn serve<S, B>(
    listener: TcpListener,
    service: S,
    stop: impl Future<Output = ()>,
    options: Options,
) -> Duration
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible>
        + Clone
        + Send
        + 'static,
    S::Future: Send,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let shared = Arc::new(Shared {
        builder: options.builder(),
        options,
        warnings: Throttle::new(1),
    });
    // Each open connection holds a receiver.
    let stopping = watch::Sender::new(());
    let (mut stop, mut runtimes) = (pin!(stop), shared.options.runtimes.iter().cycle());
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => break,
        };
        let placed = accepted.and_then(|(stream, _)| match runtimes.next() {
            Some(runtime) => {
                let _entered = runtime.enter();
                Ok((TcpStream::from_std(stream.into_std()?)?, runtime.clone()))
            }
            None => Ok((stream, Handle::current())),
        });
        match placed {
            Ok((stream, runtime)) => {
                runtime.spawn(converse(
                    stream,
                    shared.clone(),
                    service.clone(),
                    stopping.subscribe(),
                ));
            }
            Err(error) => {
                // Most likely out of file descriptors. Wait for closing connections to free some.
                (shared.warnings).warn(format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
    drop(listener);
    let (stopped, drain) = (Instant::now(), shared.options.drain);
    stopping.send_replace(());
    if tokio::time::timeout(drain, stopping.closed())
        .await
        .is_err()
    {
        log::warn!("some requests were still open after {drain:?}, and are cancelled");
    }
    drain.saturating_sub(stopped.elapsed())
}

async fn converse<S, B>(
    stream: TcpStream,
    shared: Arc<Shared>,
    service: S,
    mut stopping: watch::Receiver<()>,
) where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible>
        + Clone
        + Send
        + 'static,
    S::Future: Send,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    static IDS: AtomicU64 = AtomicU64::new(1);
    let id = ConnectionId(IDS.fetch_add(1, Relaxed));
    let Shared {
        options, builder, ..
    } = &*shared;
    let stream = tokio::select! {
        biased;
        opened = shared.open(stream) => opened,
        _ = stopping.changed() => None,
    };
    let Some(stream) = stream else { return };

    let activity = Arc::new(Activity(Mutex::new((0, Instant::now()))));
    let counted = activity.clone();
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(id);
        let (mut service, open) = (service.clone(), OpenRequest::new(&counted));
        async move {
            let Ok(()) = poll_fn(|cx| service.poll_ready(cx)).await;
            let Ok(response) = service.call(request).await;
            Ok::<_, Infallible>(response.map(|body| Counted { body, _open: open }))
        }
    });
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = &mut connection => return,
        _ = stopping.changed() => {}
        () = activity.idle_for(options.idle_timeout) => {}
    }
    // On HTTP/2 this sends a GOAWAY, so a request in flight is either served or safe to retry.
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        // A client that has vanished never acknowledges the GOAWAY.
        () = async {
            tokio::time::sleep(options.idle_timeout).await;
            activity.idle_for(options.idle_timeout).await;
        } => {}
    }
}

impl Shared {
    async fn open(&self, stream: TcpStream) -> Option<Box<dyn Transport>> {
        // Nagle's algorithm would delay small events. This fails only if the client has disconnected.
        let _ = stream.set_nodelay(true);
        if let Some(keep_alive) = self.options.keep_alive {
            keep_alive.probe(&stream);
        }
        let Some(tls) = &self.options.tls else {
            return Some(Box::new(stream));
        };
        // Boxed, so that the handshake future does not inflate the tasks of plaintext connections.
        let handshake = Box::pin(tls.acceptor().accept(stream));
        match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake)
            .await
            .ok()?
        {
            Ok(stream) => Some(Box::new(stream)),
            Err(error) => {
                // Skip load balancer probes, which connect and disconnect, and so give another error kind.
                if error.kind() == std::io::ErrorKind::InvalidData {
                    (self.warnings).warn(format_args!("a TLS handshake failed: {error}"));
                }
                None
            }
        }
    }
}

impl Activity {
    async fn idle_for(&self, timeout: Duration) {
        loop {
            let left = match *self.0.lock() {
                (0, since) => timeout.saturating_sub(since.elapsed()),
                _ => timeout,
            };
            if left.is_zero() {
                return;
            }
            tokio::time::sleep(left).await;
        }
    }
}

impl OpenRequest {
    fn new(activity: &Arc<Activity>) -> Self {
        activity.0.lock().0 += 1;
        Self(activity.clone())
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let (open, since) = &mut *self.0.0.lock();
        *open -= 1;
        *since = Instant::now();
    }
}

impl<B: Body> Body for Counted<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        self.project().body.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
