//! The accept loop of every listener: HTTP/1.1 and HTTP/2 on one port, and a graceful stop.

use std::error::Error;
use std::pin::pin;
use std::time::{Duration, Instant};

use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tower_service::Service;

use super::throttle::Throttle;

const MAX_HEADER_BYTES: u32 = 256 << 10;
/// This is also how long an idle connection stays. It is longer than clients and load balancers
/// keep one, so that they are the ones to close it.
const HEADER_TIMEOUT: Duration = Duration::from_secs(620);
/// Many streams share one HTTP/2 connection, and a limit here would queue inference requests.
const MAX_STREAMS: u32 = 16_384;

/// Returns how much of `drain` is left.
pub(crate) async fn serve<S, B>(
    listener: TcpListener,
    service: S,
    stop: impl Future<Output = ()>,
    drain: Duration,
) -> Duration
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<Box<dyn Error + Send + Sync>>,
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    // No `Date` is added, since a proxy's client must get the headers that the upstream sent.
    let mut builder = auto::Builder::new(TokioExecutor::new());
    (builder.http1().timer(TokioTimer::new()))
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES as usize)
        .preserve_header_case(true)
        .auto_date_header(false);
    (builder.http2().timer(TokioTimer::new()))
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .auto_date_header(false);

    let (connections, warnings, mut stop) = (GracefulShutdown::new(), Throttle::new(1), pin!(stop));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => break,
        };
        match accepted {
            Ok((stream, _)) => {
                // Without this, small events wait for an acknowledgement. It fails only if the
                // client has gone.
                let _ = stream.set_nodelay(true);
                let service = TowerToHyperService::new(service.clone());
                let connection =
                    builder.serve_connection_with_upgrades(TokioIo::new(stream), service);
                let connection = connections.watch(connection.into_owned());
                tokio::spawn(async { drop(connection.await) });
            }
            Err(error) => {
                // Most likely out of file descriptors, which closing connections give back.
                warnings.warn(format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
    drop(listener);
    let stopped = Instant::now();
    if tokio::time::timeout(drain, connections.shutdown())
        .await
        .is_err()
    {
        log::warn!("some requests were still open after {drain:?}, and are cut");
    }
    drain.saturating_sub(stopped.elapsed())
}
