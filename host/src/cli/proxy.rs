//! `spanloom proxy`.

use anyhow::{Context, Result};

use crate::cli::options::{self, Options};
use crate::cli::serve::Server;
use crate::cli::shutdown;
use crate::source::listen::{Port, Runtimes};
use crate::source::proxy;

#[derive(clap::Args)]
pub(crate) struct Proxy {
    /// The server to forward to, as in http://127.0.0.1:8080
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,

    /// Another server for gRPC, such as Triton's second port [default: the upstream]
    #[arg(long, value_name = "URL")]
    grpc_upstream: Option<String>,

    /// Where clients connect [default: 127.0.0.1:4400]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    listen: Option<String>,

    /// Where to serve the trace settings, health checks and /metrics [default: nowhere]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    admin: Option<String>,

    #[command(flatten)]
    options: Options,
}

impl Proxy {
    pub(crate) fn run(self) -> Result<()> {
        let server = Server::new()?;
        let configured = self.options.read_with(&[
            ("proxy.upstream", self.upstream),
            ("proxy.grpc_upstream", self.grpc_upstream),
            ("proxy.listen", self.listen),
            ("admin.listen", self.admin),
        ])?;
        let config = &configured.config;
        let upstream = config.proxy.upstream.clone().context(
            "there is no server to forward to; name it with --upstream URL, or as `proxy.upstream`",
        )?;
        proxy::check(config)?;
        let port = Port::bind(&config.proxy.listen, "--listen")?;
        let url = format!("{}://{}", config.proxy.tls.scheme(), port.address());
        let runtimes = Runtimes::start("proxy")?;
        let open = |host: &_| {
            Ok((
                proxy::Proxy::new(host, &upstream)?.on(&runtimes),
                port.open()?,
            ))
        };
        let Some((host, (proxy, listener))) = server.start(configured, open)? else {
            return Ok(());
        };
        log::info!("listening on {url} and forwarding to {upstream}");

        let result =
            server.unless_hurried(async { Ok(proxy.serve(listener, server.stop()).await?) });
        // Finish before `runtimes` is dropped, so that open requests are recorded as partial, not cancelled.
        shutdown::finish(&host, shutdown::FLUSH_TIMEOUT);
        result
    }
}
