//! The process's readiness, and the gRPC health service that reports it.

use std::future::pending;

use futures_util::stream::{self, BoxStream, StreamExt};
use http::{Request, Response};
use tokio::sync::watch;
use tonic::Status;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::{self, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tower_service::Service;

/// A health request holds only a service name.
const MAX_REQUEST_BYTES: usize = 4096;

/// Whether the process accepts requests. False during startup and while draining.
pub(crate) type Readiness = watch::Receiver<bool>;

/// Reports the process's status for every service name.
struct Health(Readiness);

/// Returns a `Readiness` that is true until `stop` completes, and a future that the caller must await in
/// place of `stop`.
pub(crate) fn ready_until(stop: impl Future<Output = ()>) -> (Readiness, impl Future<Output = ()>) {
    let (is_ready, readiness) = watch::channel(true);
    (readiness, async move {
        stop.await;
        is_ready.send_replace(false);
    })
}

pub(crate) fn has_path(path: &str) -> bool {
    path.starts_with("/grpc.health.v1.Health/")
}

pub(crate) async fn respond<B>(
    request: Request<B>,
    readiness: Readiness,
) -> Response<tonic::body::Body>
where
    B: http_body::Body<Error: Into<tonic::codegen::StdError> + Send> + Send + 'static,
{
    let mut server =
        HealthServer::new(Health(readiness)).max_decoding_message_size(MAX_REQUEST_BYTES);
    let Ok(response) = server.call(request).await;
    response
}

fn status(is_serving: bool) -> HealthCheckResponse {
    let status = if is_serving {
        ServingStatus::Serving
    } else {
        ServingStatus::NotServing
    };
    HealthCheckResponse {
        status: status.into(),
    }
}

#[async_trait::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        _: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<HealthCheckResponse>, Status> {
        Ok(status(*self.0.borrow()).into())
    }

    /// The stream ends when the drain begins, so that it does not delay shutdown.
    async fn watch(
        &self,
        _: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<Self::WatchStream>, Status> {
        let mut readiness = self.0.clone();
        readiness.mark_changed();
        let statuses = stream::unfold(Some((readiness, false)), |state| async {
            let (mut readiness, was_serving) = state?;
            if readiness.changed().await.is_err() {
                pending::<()>().await;
            }
            let is_serving = *readiness.borrow_and_update();
            let next = (is_serving || !was_serving).then_some((readiness, is_serving));
            Some((Ok(status(is_serving)), next))
        });
        Ok(statuses.boxed().into())
    }
}
