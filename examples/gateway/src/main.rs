//! An inference gateway that routes by model, retries on another replica, and traces all of it.
//!
//! ```sh
//! GATEWAY_ADMIN_TOKEN=secret cargo run -p gateway -- examples/gateway/spanloom.toml \
//!   127.0.0.1:4400 smollm2=http://127.0.0.1:8080,http://127.0.0.1:8081
//! ```

mod routing;

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use spanloom::Host;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

const USAGE: &str = "usage: gateway CONFIG ADDRESS MODEL=URL[,URL]...";
/// axum would wait for a stream that never ends, and the process be killed with its traces unsent.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);

#[tokio::main]
async fn main() -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("spanloom=info"));
    match run(&Vec::from_iter(std::env::args().skip(1))).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(arguments: &[String]) -> Result<(), Box<dyn Error>> {
    let [config, address, models @ ..] = arguments else {
        return Err(USAGE.into());
    };
    let host = Host::builder().config_file(config).build()?;
    let app = routing::app(&host, models)?;

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let (stopping, stopped) = oneshot::channel();
    let stop = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        let _ = stopping.send(());
    };
    let listener = TcpListener::bind(address).await?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    let listener = axum::serve::ListenerExt::tap_io(listener, |tcp| drop(tcp.set_nodelay(true)));
    let overdue = async {
        let _ = stopped.await;
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        served = axum::serve(listener, app).with_graceful_shutdown(stop) => served?,
        () = overdue => eprintln!("some requests are still open, and are cancelled"),
    }
    Ok(host.shutdown(Duration::from_secs(5))?)
}
