//! `spanloom ext-proc`.

use anyhow::Result;

use crate::cli::options::{self, Options};
use crate::cli::serve::Server;
use crate::cli::shutdown;
use crate::source::ext_proc;
use crate::source::listen::{Port, Runtimes, Tls};

#[derive(clap::Args)]
pub(crate) struct ExtProc {
    /// Where the gateway connects [default: 127.0.0.1:4401]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    listen: Option<String>,

    /// Where to serve the trace settings, health checks and /metrics [default: nowhere]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    admin: Option<String>,

    #[command(flatten)]
    options: Options,
}

impl ExtProc {
    pub(crate) fn run(self) -> Result<()> {
        let server = Server::new()?;
        let flags = [
            ("ext_proc.listen", self.listen),
            ("admin.listen", self.admin),
        ];
        let configured = self.options.read_with(&flags)?;
        let settings = &configured.config.ext_proc;
        let tls = Tls::load(&settings.tls, "ext_proc")?;
        let port = Port::bind(&settings.listen, "--listen")?;
        let url = format!("{}://{}", settings.tls.scheme(), port.address());
        let runtimes = Runtimes::start("ext-proc")?;
        let Some((host, listener)) = server.start(configured, |_| port.open())? else {
            return Ok(());
        };
        log::info!("listening on {url} as an external processor");

        let result = server.unless_hurried(async {
            ext_proc::serve(&host, listener, tls, &runtimes, server.stop()).await;
            Ok(())
        });
        // Finish before `runtimes` is dropped, so that open streams are recorded as partial, not interrupted.
        shutdown::finish(&host, shutdown::FLUSH_TIMEOUT);
        result
    }
}
