//! The admin listener of a command, which answers probes before there is a host.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use tower_service::Service;

use super::{Admin, AdminBody, DRAIN};
use crate::source::listen::health::{self, Readiness};
use crate::source::listen::{Port, Tls, server};
use crate::{Error, Host, config};

/// It serves for as long as the runtime lives.
pub(crate) struct Starting {
    address: SocketAddr,
    readiness: Readiness,
    admin: Arc<OnceLock<Admin>>,
}

impl Starting {
    /// Every route gives 503 for now.
    pub(crate) fn serve(
        port: Port,
        settings: &config::Admin,
        readiness: Readiness,
    ) -> Result<Self, Error> {
        let starting = Self {
            address: port.address(),
            readiness: readiness.clone(),
            admin: Arc::default(),
        };
        let admin = starting.admin.clone();
        let service = tower::service_fn(move |request: Request<Incoming>| {
            let (admin, readiness) = (admin.get().cloned(), readiness.clone());
            async move {
                match admin {
                    Some(mut admin) => admin.call(request).await,
                    None => Ok::<_, Infallible>(not_yet(request, readiness).await),
                }
            }
        });
        let options = server::Options::new(Tls::load(&settings.tls, "admin")?, DRAIN);
        tokio::spawn(server::serve(
            port.open()?,
            service,
            std::future::pending(),
            options,
        ));
        Ok(starting)
    }

    /// Opens the routes, and logs where they are.
    pub(crate) fn finish(self, host: &Host) -> Result<(), Error> {
        let mut admin = Admin::new(host)?.on(Some(self.address.ip()));
        admin.readiness = self.readiness;
        let scheme = host.config().admin.tls.scheme();
        let admin = self.admin.get_or_init(|| admin);
        admin.log_routes(&format!("{scheme}://{}", self.address));
        Ok(())
    }
}

async fn not_yet(request: Request<Incoming>, readiness: Readiness) -> Response<AdminBody> {
    if health::has_path(request.uri().path()) {
        return health::respond(request, readiness).await.map(AdminBody);
    }
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    response.map(AdminBody)
}
