//! Sends an encoded metrics or logs request to an OTLP receiver, without retries. The request is either a
//! sender's, forwarded without decoding, or the host's own.

use std::time::Duration;

use bytes::BytesMut;
use http::HeaderValue;

pub(crate) use super::client::Signal;
use super::client::{Client, Compressed, Pool};
use super::endpoint;
use super::result::ExportResult;
use crate::config::{self, Config, MetricsProtocol};
use crate::support::url;

/// An export request as it came, without gRPC's prefix.
pub(crate) struct Relayed<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) encoding: Option<&'a HeaderValue>,
    pub(crate) is_json: bool,
}

/// Why a request was not delivered. A relay has no queue, so the sender must do any retrying.
pub(crate) struct NotRelayed {
    pub(crate) is_retryable: bool,
    pub(crate) cause: String,
}

pub(crate) struct Relay {
    pub(super) client: Client,
    pool: Pool,
    pub(super) timeout: Duration,
}

impl Relay {
    /// Creates a relay to the first OTLP output. Logs may contain prompts, so for logs the output must
    /// allow content and have no plugins or `only` filter.
    pub(crate) fn to_first_output(config: &Config, signal: Signal) -> Option<Self> {
        let gets_everything = |output: &config::Output| {
            output.content && output.plugins.is_empty() && output.only == config::Only::default()
        };
        (config.outputs.iter())
            .filter(|(_, output)| !signal.may_have_content || gets_everything(output))
            .find_map(|(name, output)| Self::beside_output(output.kind(name), output, signal))
    }

    /// Creates a relay to an output's receiver. Errors are ignored, as starting the output has reported them.
    fn beside_output(kind: &str, settings: &config::Output, signal: Signal) -> Option<Self> {
        match kind {
            "otlp-grpc" => Self::new(settings, signal, true).ok(),
            "otlp-http" => {
                let traces_path = Signal::TRACES.http_path;
                let traces =
                    endpoint::http_url(&settings.target, traces_path, settings.exact_url).ok()?;
                let query = (traces.query()).map_or(String::new(), |query| format!("?{query}"));
                let base = config::Output {
                    target: [url::shown(&traces).strip_suffix(traces_path)?, &query].concat(),
                    exact_url: false,
                    ..settings.clone()
                };
                Self::new(&base, signal, false).ok()
            }
            _ => None,
        }
    }

    pub(super) fn to_metrics_target(settings: &config::Metrics) -> Result<Self, String> {
        let output = config::Output {
            target: settings.target.clone().unwrap_or_default(),
            exact_url: settings.exact_url,
            timeout: settings.timeout,
            headers_env: settings.headers_env.clone(),
            headers_file: settings.headers_file.clone(),
            ca_file: settings.ca_file.clone(),
            client_cert_file: settings.client_cert_file.clone(),
            client_key_file: settings.client_key_file.clone(),
            ..config::Output::default()
        };
        Self::new(
            &output,
            Signal::METRICS,
            matches!(settings.kind, MetricsProtocol::OtlpGrpc),
        )
    }

    fn new(settings: &config::Output, signal: Signal, is_grpc: bool) -> Result<Self, String> {
        let client = Client::new(settings, signal, is_grpc)?;
        Ok(Self {
            pool: client.connect(),
            client,
            timeout: settings.timeout.0,
        })
    }

    pub(crate) async fn send(&self, relayed: Relayed<'_>) -> Result<(), NotRelayed> {
        if relayed.is_json && self.client.is_grpc {
            return Err(NotRelayed {
                is_retryable: false,
                cause: "JSON cannot go to an otlp-grpc output; send protobuf".into(),
            });
        }
        let encoding = relayed.encoding.filter(|encoding| *encoding != "identity");
        self.send_as(
            relayed.bytes,
            encoding.map_or(Compressed::No, Compressed::Already),
            relayed.is_json,
        )
        .await
    }

    pub(super) async fn send_as(
        &self,
        message: &[u8],
        compressed: Compressed<'_>,
        is_json: bool,
    ) -> Result<(), NotRelayed> {
        let request = self.client.request(
            [message].into_iter(),
            compressed,
            is_json,
            &mut BytesMut::new(),
        );
        let (is_retryable, cause) = match self.client.send(&self.pool, request, self.timeout).await
        {
            ExportResult::Accepted { .. } => return Ok(()),
            ExportResult::Failed(_, cause) => (true, cause),
            ExportResult::TooLarge(cause)
            | ExportResult::Invalid(cause)
            | ExportResult::Refused(cause) => (false, cause),
        };
        Err(NotRelayed {
            is_retryable,
            cause,
        })
    }
}
