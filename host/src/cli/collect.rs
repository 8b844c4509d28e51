//! `spanloom collect`.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::net::TcpListener;

use crate::cli::options::{self, Options};
use crate::cli::serve::Server;
use crate::cli::shutdown::{self, Delivery};
use crate::source::collect::{self, Collector};
use crate::source::listen::Port;

/// The time allowed after the drain to close the output files and count undelivered traces.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Collect {
    /// Where to receive OTLP over gRPC [default: 127.0.0.1:4317, unless --http is given]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    grpc: Option<String>,

    /// Where to receive OTLP over HTTP [default: 127.0.0.1:4318, unless --grpc is given]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    http: Option<String>,

    /// Where to serve health checks, /metrics and the trace settings [default: nowhere]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    admin: Option<String>,

    #[command(flatten)]
    options: Options,
}

impl Collect {
    pub(crate) fn run(self) -> Result<()> {
        let server = Server::new()?;
        let configured = self.options.read_with(&[
            ("collect.grpc", self.grpc),
            ("collect.http", self.http),
            ("admin.listen", self.admin),
        ])?;
        let config = &configured.config;
        let [grpc, http] = config.collect.addresses();
        let grpc = Port::bind_if(grpc.as_ref(), "--grpc")?;
        let http = Port::bind_if(http.as_ref(), "--http")?;
        collect::check(&config.collect)?;
        let scheme = config.collect.tls.scheme();
        let open = |host: &_| {
            let open = |port: Option<Port>| port.map(Port::open).transpose();
            Ok((Collector::new(host)?, open(grpc)?, open(http)?))
        };
        let Some((host, (collector, grpc, http))) = server.start(configured, open)? else {
            return Ok(());
        };

        let receive = async |listener: Option<TcpListener>, protocol| {
            if let Some(listener) = listener {
                let address = listener.local_addr()?;
                log::info!("receiving OTLP over {protocol} on {scheme}://{address}");
                collector.serve(listener, server.stop()).await?;
            }
            anyhow::Ok(())
        };
        let both =
            async { tokio::try_join!(receive(grpc, "gRPC"), receive(http, "HTTP")).map(drop) };
        let result = server.unless_hurried(both);
        let drained = server.unless_hurried(async {
            collector.drain().await;
            Ok(())
        });
        let delivery = shutdown::finish(&host, CLOSE_TIMEOUT);
        result.and(drained)?;
        ensure!(
            delivery != Delivery::Lossy,
            "spans that were accepted did not reach every output; the warnings say how many"
        );
        Ok(())
    }
}
