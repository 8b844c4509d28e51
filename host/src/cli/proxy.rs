//! `spanloom proxy`.

use anyhow::{Context, Result};

use crate::cli::options::{self, Options};
use crate::cli::serve::{self, Signals};
use crate::listen::Port;

#[derive(clap::Args)]
pub(crate) struct Proxy {
    /// The server to forward to, as in http://127.0.0.1:8080
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,

    /// Where clients connect [default: 127.0.0.1:4400]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    listen: Option<String>,

    /// Where to serve the trace settings, /healthz and /metrics [default: nowhere]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    admin: Option<String>,

    #[command(flatten)]
    options: Options,
}

impl Proxy {
    pub(crate) fn run(self) -> Result<()> {
        serve::raise_descriptor_limit();
        let runtime = tokio::runtime::Runtime::new()?;
        let _entered = runtime.enter();
        let signals = Signals::watch()?;
        let configured = self.options.read_with(&[
            ("proxy.upstream", self.upstream),
            ("proxy.listen", self.listen),
            ("admin.listen", self.admin),
        ])?;
        let config = &configured.config;
        let upstream = config.proxy.upstream.clone().context(
            "there is no server to forward to; name it with --upstream URL, or as `proxy.upstream`",
        )?;
        let port = Port::bind(&config.proxy.listen, "--listen")?;
        let admin = Port::bind_if(config.admin.listen.as_ref(), "--admin")?;
        let Some(host) = runtime.block_on(serve::start(configured, &signals))? else {
            return Ok(());
        };
        let proxy = crate::proxy::Proxy::new(&host, &upstream)?;
        let listener = port.open()?;
        serve::admin(&host, admin)?;
        log::info!(
            "listening on http://{} and forwarding to {}",
            listener.local_addr()?,
            upstream
        );

        let serving = async { Ok(proxy.serve(listener, signals.clone().stop()).await?) };
        let result = runtime.block_on(signals.clone().unless_hurried(serving));
        // While the runtime lives, so that requests still open are partial and not cancelled.
        serve::finish(&host, serve::FLUSH_TIMEOUT);
        result
    }
}
