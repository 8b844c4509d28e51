//! `spanloom proxy`.

use std::net::SocketAddr;

use anyhow::Result;

use crate::options::Options;
use crate::serve::{self, Signals};

#[derive(clap::Args)]
pub(crate) struct Proxy {
    /// The server to forward to, as in http://127.0.0.1:8080
    #[arg(long, value_name = "URL")]
    upstream: String,

    /// Where clients connect
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4400", value_parser = serve::address)]
    listen: SocketAddr,

    /// Where to serve the trace settings, /healthz and /metrics [default: nowhere]
    #[arg(long, value_name = "ADDR", value_parser = serve::address)]
    admin: Option<SocketAddr>,

    #[command(flatten)]
    options: Options,
}

impl Proxy {
    pub(crate) fn run(self) -> Result<()> {
        serve::raise_descriptor_limit();
        let runtime = tokio::runtime::Runtime::new()?;
        let _entered = runtime.enter();
        // The port comes first: if another copy has it, this one must not move its files aside.
        let listener = serve::listen(self.listen, "--listen")?;
        let admin = self
            .admin
            .map(|address| serve::listen(address, "--admin"))
            .transpose()?;
        let host = self.options.builder().build()?;
        let proxy = spanloom::proxy::Proxy::new(&host, &self.upstream)?;
        let signals = Signals::watch()?;
        serve::reload_on_hangup(&host)?;
        serve::admin(&host, admin)?;
        log::info!(
            "listening on http://{} and forwarding to {}",
            listener.local_addr()?,
            self.upstream
        );

        let serving = async { Ok(proxy.serve(listener, signals.clone().stop()).await?) };
        let result = runtime.block_on(signals.clone().unless_hurried(serving));
        // While the runtime lives, so that requests still open are partial and not cancelled.
        serve::finish(&host);
        result
    }
}
