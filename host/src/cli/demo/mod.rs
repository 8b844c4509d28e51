//! `spanloom demo`: recorded exchanges, replayed through the real proxy and plugins.

mod replay;

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use crate::Host;
use crate::source::convert::Converter;
use crate::source::proxy::Proxy;
use anyhow::{Context, Result};
use serde_json::Value;
use tokio::net::TcpListener;

use self::replay::Recording;
use crate::cli::options::Options;
use crate::cli::shutdown::{self, Delivery};

macro_rules! recordings {
    ($($name:literal),* $(,)?) => {
        [$(include_str!(concat!("../../../recordings/", $name, ".json"))),*]
    };
}

const RECORDINGS: &[&str] = &recordings![
    "llm/chat",
    "llm/chat_stream_usage",
    "llm/completions_stream",
    "llm/embeddings",
    "llm/responses_stream",
    "llm/messages_stream",
    "llm/error_400_bad_messages",
    "agent/turn_1",
    "agent/turn_2",
    "agent/turn_3",
    "triton/infer",
];

/// Triton's own trace of an ensemble, which shows the steps that a proxy cannot see.
pub(crate) const TRITON_FILE: &[u8] =
    include_bytes!("../../../recordings/triton/ensemble_trace.json");
/// What a diffusers pipeline exported through the OpenTelemetry SDK.
pub(crate) const DIFFUSERS_FILE: &[u8] =
    include_bytes!("../../../recordings/diffusion/diffusers.jsonl");

const OPENING: &str = "\
This is a replay. No model is running: exchanges recorded from real llama.cpp and Triton
servers go through the real proxy and plugins, at their recorded pace. The last two traces were
written by Triton itself and by a diffusers pipeline, and go through the plugins alone.
";

const CLOSING: &str = "
To trace your own server, run this and point your client at http://127.0.0.1:4400/v1:

    spanloom proxy --upstream http://127.0.0.1:8080

To see these traces in a browser, run the demo again with this flag, and open the file:

    --output report=report.html";

#[derive(clap::Args)]
pub(crate) struct Demo {
    #[command(flatten)]
    options: Options,
}

impl Demo {
    pub(crate) fn run(self) -> Result<()> {
        // If the user chose the outputs, stdout may carry structured data, so messages go to stderr.
        let own_output = !self.options.names_an_output();
        let say = |text: &str| match own_output {
            true => drop(writeln!(io::stdout(), "{text}")),
            false => drop(writeln!(io::stderr(), "{text}")),
        };
        let builder = self
            .options
            .builder()
            .set("sampling.models.pipeline.level", "timestamps,tensors");
        let host = if own_output {
            builder.output("waterfall", "-")
        } else {
            builder
        }
        .build()?;

        say(OPENING);
        let runtime = tokio::runtime::Runtime::new()?;
        for recording in RECORDINGS {
            runtime.block_on(play(&host, serde_json::from_str(recording)?))?;
        }
        // A response's last byte can reach the client just before its span ends.
        runtime.shutdown_timeout(Duration::from_secs(1));
        let mut converter = Converter::new(&host);
        let diffusers = ending_now(DIFFUSERS_FILE)?;
        let converted = [TRITON_FILE, &diffusers]
            .into_iter()
            .try_for_each(|file| converter.read(file))
            .and_then(|()| converter.finish());
        // `finish` logs what any output lost.
        if shutdown::finish(&host, shutdown::FLUSH_TIMEOUT) == Delivery::Whole {
            converted?;
        }
        say(CLOSING);
        Ok(())
    }
}

/// Shifts the timestamps of an OTLP/JSON trace to end at the present, so that a report shows it beside the
/// others.
fn ending_now(file: &[u8]) -> Result<Vec<u8>> {
    fn times(json: &mut Value) -> Vec<&mut Value> {
        match json {
            Value::Array(items) => items.iter_mut().flat_map(times).collect(),
            Value::Object(members) => (members.iter_mut())
                .flat_map(|(key, value)| {
                    if key.ends_with("UnixNano") {
                        vec![value]
                    } else {
                        times(value)
                    }
                })
                .collect(),
            _ => Vec::new(),
        }
    }
    let nanos = |time: &Value| {
        time.as_str()
            .and_then(|digits| digits.parse::<u128>().ok())
            .unwrap_or(0)
    };
    let mut trace: Value = serde_json::from_slice(file)?;
    let times = times(&mut trace);
    let end = times.iter().map(|time| nanos(time)).max().unwrap_or(0);
    let delay = UNIX_EPOCH.elapsed()?.as_nanos().saturating_sub(end);
    for time in times {
        *time = (nanos(time) + delay).to_string().into();
    }
    Ok(serde_json::to_vec(&trace)?)
}

async fn play(host: &Host, recording: Recording) -> Result<()> {
    let bind = async || {
        TcpListener::bind("127.0.0.1:0")
            .await
            .context("cannot listen on loopback")
    };
    let (upstream, listener) = (bind().await?, bind().await?);
    let proxy = Proxy::new(host, &format!("http://{}", upstream.local_addr()?))?;
    let address = listener.local_addr()?;
    tokio::spawn(recording.response.serve(upstream));

    let mut asked = Ok(());
    proxy
        .serve(listener, async {
            asked = recording.request.send(address).await
        })
        .await?;
    asked
}
