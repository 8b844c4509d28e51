//! `spanloom collect`.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use spanloom::collect::Collector;
use tokio::net::TcpListener;

use crate::options::Options;
use crate::serve::{self, Signals};

const HAND_ON_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Collect {
    /// Where to receive OTLP over gRPC [default: 127.0.0.1:4317, unless --http is given]
    #[arg(long, value_name = "ADDR", value_parser = serve::address)]
    grpc: Option<SocketAddr>,

    /// Where to receive OTLP over HTTP [default: 127.0.0.1:4318, unless --grpc is given]
    #[arg(long, value_name = "ADDR", value_parser = serve::address)]
    http: Option<SocketAddr>,

    /// Where to serve /healthz, /metrics and the trace settings [default: nowhere]
    #[arg(long, value_name = "ADDR", value_parser = serve::address)]
    admin: Option<SocketAddr>,

    #[command(flatten)]
    options: Options,
}

impl Collect {
    pub(crate) fn run(self) -> Result<()> {
        serve::raise_descriptor_limit();
        let runtime = tokio::runtime::Runtime::new()?;
        let _entered = runtime.enter();
        let usual = |port| {
            (self.grpc.is_none() && self.http.is_none())
                .then_some((Ipv4Addr::LOCALHOST, port).into())
        };
        let listen = |address: Option<SocketAddr>, flag| {
            address
                .map(|address| serve::listen(address, flag))
                .transpose()
        };
        let (grpc, http) = (
            listen(self.grpc.or(usual(4317)), "--grpc")?,
            listen(self.http.or(usual(4318)), "--http")?,
        );
        let admin = listen(self.admin, "--admin")?;
        let host = self.options.builder().build()?;
        let (collector, signals) = (Collector::new(&host)?, Signals::watch()?);
        serve::reload_on_hangup(&host)?;
        serve::admin(&host, admin)?;

        let receive = async |listener: Option<TcpListener>, protocol| {
            if let Some(listener) = listener {
                log::info!(
                    "receiving OTLP over {protocol} on http://{}",
                    listener.local_addr()?
                );
                collector.serve(listener, signals.clone().stop()).await?;
            }
            anyhow::Ok(())
        };
        let both =
            async { tokio::try_join!(receive(grpc, "gRPC"), receive(http, "HTTP")).map(drop) };
        let result = runtime.block_on(signals.clone().unless_hurried(both));
        collector.finish(HAND_ON_TIMEOUT);
        serve::finish(&host);
        result
    }
}
