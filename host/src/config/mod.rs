//! Every setting and its default. `docs/configuration.md` describes them.
//!
//! The types are also `Serialize`, because their defaults are the list of known keys.

mod address;
mod any_case;
pub(crate) mod env;
mod layers;
mod level;
pub(crate) mod otel;
mod otel_metrics;
pub(crate) mod triton;
mod units;
mod wanted_values;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) use address::Address;
use indexmap::IndexMap;
pub(crate) use layers::Layers;
pub use level::Level;
use serde::{Deserialize, Serialize};
pub(crate) use units::{Moment, Size, Time};
use wanted_values::WantedTraceId;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const MAX_QUEUE_TRACES: usize = 1 << 30;
const MAX_BATCH_SPANS: usize = 1 << 20;

/// Declares a table of settings, each with its default beside it.
macro_rules! settings {
    ($($(#[$outer:meta])* $name:ident {
        $($(#[$inner:meta])* $field:ident: $type:ty $(= $default:expr)?,)*
    })*) => {$(
        $(#[$outer])*
        #[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
        #[serde(default, expecting = "a table of settings")]
        pub(crate) struct $name {
            $($(#[$inner])* pub(crate) $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: settings!(@default $($default)?),)* }
            }
        }
    )*};
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
}

settings! {
    Config {
        /// The attributes of this process, such as `service.name`.
        resource: toml::Table,
        /// Triton's flags, unless the command line has some.
        trace_config: Vec<String>,
        sampling: Sampling,
        record: Record,
        span_limits: SpanLimits,
        metrics: Metrics,
        gpu: Gpu,
        queue: Queue,
        http: Http,
        proxy: Proxy,
        collect: Collect,
        ext_proc: ExtProc,
        admin: Admin,
        recent: Recent,
        cache: Cache,
        state: State,
        process: Process,
        plugins: IndexMap<String, Plugin>,
        outputs: IndexMap<String, Output>,
        /// Set if `--trace-config` chose that mode.
        #[serde(skip)]
        opentelemetry_mode: Option<triton::Reported>,
    }

    Sampling {
        #[serde(deserialize_with = "level::deserialize", serialize_with = "units::unset")]
        level: Option<Level>,
        rate: Option<u32>,
        count: i64 = -1,
        ratio: Option<f64>,
        log_frequency: u32,
        #[serde(deserialize_with = "any_case::choice")]
        parent: Parent,
        detail: u8 = 3,
        modules: Vec<String>,
        keep: Keep,
        models: IndexMap<String, Rule>,
    }

    /// One model's settings. What is left out follows the global ones.
    Rule {
        #[serde(deserialize_with = "level::deserialize", serialize_with = "units::unset")]
        level: Option<Level>,
        rate: Option<u32>,
        count: Option<i64>,
        log_frequency: Option<u32>,
    }

    Keep {
        errors: bool,
        slower_than: Option<Time>,
        first_token_slower_than: Option<Time>,
        non_finite: bool,
        nan: bool,
    }

    /// The traces that an output takes.
    Only {
        errors: bool,
        slower_than: Option<Time>,
        first_token_slower_than: Option<Time>,
        non_finite: bool,
        nan: bool,
        models: Vec<String>,
        request_ids: Vec<String>,
        trace_ids: Vec<WantedTraceId>,
        since: Option<Moment>,
        until: Option<Moment>,
        /// The values that are wanted, by the attribute's key.
        #[serde(deserialize_with = "wanted_values::deserialize")]
        attributes: BTreeMap<String, Vec<String>>,
    }

    Metrics {
        enabled: Option<bool>,
        /// Attributes that become labels of every instrument.
        labels: Vec<String>,
        /// By the name of the instrument.
        buckets: IndexMap<String, Vec<f64>>,
        max_series: usize = 2000,
        /// Where they are exported to. The settings after it are for that.
        target: Option<String>,
        #[serde(deserialize_with = "any_case::choice")]
        kind: MetricsProtocol,
        interval: Time = Time(Duration::from_secs(60)),
        #[serde(deserialize_with = "any_case::choice")]
        temporality: Temporality,
        timeout: Time = Time(Duration::from_secs(10)),
        gzip: bool,
        headers_env: Option<String>,
        headers_file: Option<PathBuf>,
        ca_file: Option<PathBuf>,
        client_cert_file: Option<PathBuf>,
        client_key_file: Option<PathBuf>,
        exact_url: bool,
    }

    Record {
        content: bool,
        /// Other tracers' keys that hold no content. One that ends in `*` is a prefix.
        safe_keys: Vec<String>,
        max_value_size: Size = Size(256 * KIB),
        max_trace_size: Size = Size(2 * MIB),
        max_trace_age: Time = Time(Duration::from_secs(30 * 60)),
        max_open_traces: usize = 65_536,
        max_open_size: Size = Size(256 * MIB),
        max_tensor_size: Size = Size(16 * MIB),
        max_tensor_memory: Size = Size(256 * MIB),
        /// Off, since older SDKs for Go and Rust ignore a `traceparent` whose flags are `03`.
        random_flag: bool,
    }

    /// OpenTelemetry's span limits, on what is exported.
    SpanLimits {
        attribute_length: Option<usize>,
        attributes: Option<usize>,
        events: Option<usize>,
        links: Option<usize>,
        event_attributes: Option<usize>,
        link_attributes: Option<usize>,
    }

    Gpu {
        pool_size: Size = Size(64 * MIB),
        copy_timeout: Time = Time(Duration::from_secs(10)),
        blocking_timeout: Time = Time(Duration::from_millis(20)),
        statistics_only: bool = false,
    }

    Queue {
        max_traces: usize = 8192,
        max_size: Size = Size(64 * MIB),
        workers: usize = 1,
    }

    Http {
        max_body_size: Size = Size(16 * MIB),
        max_buffered_size: Size = Size(256 * MIB),
        other_routes: bool = true,
        /// The name of an API, by the end of a path.
        #[serde(deserialize_with = "any_case::values")]
        routes: BTreeMap<String, String>,
        /// The response header that gives the client its trace id.
        trace_id_header: Option<String>,
        skip_paths: Vec<String> = HEALTH_CHECKS.map(String::from).into(),
    }

    Proxy {
        listen: Address = Address::from(4400),
        tls: Tls,
        upstream: Option<String>,
        grpc_upstream: Option<String>,
        /// If it is not set, only the models that need it are asked.
        ask_for_usage: Option<bool>,
        ca_file: Option<PathBuf>,
        upstream_http1: bool,
        upstream_http2: bool,
        connect_timeout: Time = Time(Duration::from_secs(10)),
        /// Under the five seconds after which llama.cpp and uvicorn close an idle connection. A
        /// request that is sent as they do so fails.
        idle_timeout: Time = Time(Duration::from_secs(4)),
        /// Longer than clients and load balancers keep a connection, so that they close it.
        client_idle_timeout: Time = Time(Duration::from_secs(620)),
        keep_alive_interval: Time = Time(Duration::from_secs(30)),
        keep_alive_timeout: Time = Time(Duration::from_secs(30)),
        max_replay_size: Size = Size(64 * MIB),
        drain_timeout: Time = Time(Duration::from_secs(20)),
    }

    Collect {
        grpc: Option<Address>,
        http: Option<Address>,
        tls: Tls,
        token_env: Option<String>,
        token_file: Option<PathBuf>,
        #[serde(deserialize_with = "any_case::choice")]
        other_signals: OtherSignals,
        /// Longer than the five seconds for which the SDKs hold a batch.
        wait: Time = Time(Duration::from_secs(7)),
        max_wait: Time = Time(Duration::from_secs(120)),
        max_size: Size = Size(128 * MIB),
        max_request_size: Size = Size(8 * MIB),
        drain_timeout: Time = Time(Duration::from_secs(20)),
    }

    ExtProc {
        listen: Address = Address::from(4401),
        tls: Tls,
        /// For a gateway that wants every body back, and does not say so.
        full_duplex: bool,
        drain_timeout: Time = Time(Duration::from_secs(20)),
    }

    /// A listener's PEM files.
    Tls {
        cert_file: Option<PathBuf>,
        key_file: Option<PathBuf>,
        client_ca_file: Option<PathBuf>,
    }

    Admin {
        listen: Option<Address>,
        tls: Tls,
        token_env: Option<String>,
        token_file: Option<PathBuf>,
    }

    /// The latest traces, which `/traces` and `Host::report` show.
    Recent {
        /// If it is not set, they are kept where the admin routes can show them safely.
        enabled: Option<bool>,
        content: bool,
        max_size: Size = Size(8 * MIB),
    }

    Process {
        /// Other processes may run with the same settings.
        multiprocess: bool,
        signal_traps: bool = true,
        /// Set by [`Builder::guest`](crate::Builder::guest).
        #[serde(skip)]
        is_guest: bool,
        /// `OTEL_SDK_DISABLED` is set, so level OFF stops the measuring of requests too.
        #[serde(skip)]
        is_sdk_disabled: bool,
    }

    Cache {
        enabled: bool = true,
        dir: Option<PathBuf>,
    }

    /// The journal of `collect`, and the backlogs of OTLP outputs.
    State {
        enabled: bool = true,
        dir: Option<PathBuf>,
        /// Of one process's journal, and of each of its backlogs.
        max_size: Size = Size(1024 * MIB),
        max_age: Time = Time(Duration::from_secs(3 * 86_400)),
        /// Set by the commands.
        #[serde(skip)]
        default_dir: Option<PathBuf>,
    }

    Plugin {
        enabled: bool = true,
        path: Option<PathBuf>,
        sha256: Option<String>,
        order: i32,
        #[serde(deserialize_with = "any_case::choice")]
        on_error: OnError,
        /// The grant of content. Built-ins have it unless told otherwise.
        content: Option<bool>,
        headers: Vec<String>,
        response_headers: Vec<String>,
        baggage: Vec<String>,
        request_fields: Vec<String>,
        response_fields: Vec<String>,
        timeout: Time = Time(Duration::from_millis(100)),
        max_memory: Size = Size(64 * MIB),
        max_transfer: Size = Size(8 * MIB),
        config: toml::Table,
        /// A file whose text it is given as `config.data`.
        data_file: Option<PathBuf>,
    }

    Output {
        /// The output's own name, if left out.
        #[serde(deserialize_with = "any_case::optional_choice")]
        kind: Option<String>,
        target: String,
        content: bool = true,
        only: Only,
        /// These run for this output alone.
        plugins: Vec<String>,
        #[serde(deserialize_with = "any_case::optional_choice")]
        requests: Option<Requests>,
        max_queue_traces: usize = 65_536,
        max_queue_size: Size = Size(64 * MIB),
        batch_delay: Time = Time(Duration::from_millis(500)),
        max_batch_spans: usize = 512,
        max_in_flight: usize = 8,
        timeout: Time = Time(Duration::from_secs(10)),
        json: bool,
        gzip: bool,
        /// Whether `otlp-json` has the facts too, for trying plugins on real traffic.
        facts: bool,
        headers_env: Option<String>,
        headers_file: Option<PathBuf>,
        ca_file: Option<PathBuf>,
        client_cert_file: Option<PathBuf>,
        client_key_file: Option<PathBuf>,
        /// Whether an HTTP target that has a path is used without adding `/v1/traces`.
        exact_url: bool,
    }
}

const HEALTH_CHECKS: [&str; 13] = [
    "/health",
    "/healthz",
    "/health_generate",
    "/live",
    "/livez",
    "/ready",
    "/readyz",
    "/ping",
    "/metrics",
    "/grpc.health.v1.Health/Check",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
    "/inference.GRPCInferenceService/ModelReady",
];

/// What a caller's `traceparent` means for sampling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Parent {
    /// Its sampled flag decides.
    #[default]
    Follow,
    /// Its flag is ignored.
    Ignore,
    /// Any parent forces a trace, as in Triton.
    Force,
}

/// What happens to a trace on which a plugin failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OnError {
    #[default]
    Skip,
    Drop,
}

/// What `collect` does with metrics and logs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OtherSignals {
    #[default]
    Forward,
    Discard,
}

/// Which requests an output gets.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Requests {
    /// Those that are sampled, or that a keep rule keeps.
    Sampled,
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum MetricsProtocol {
    #[default]
    OtlpHttp,
    OtlpGrpc,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Temporality {
    #[default]
    Cumulative,
    Delta,
}

impl Metrics {
    pub(crate) fn are_on(&self) -> bool {
        self.enabled.unwrap_or(self.target.is_some())
    }
}

impl Collect {
    /// Those for gRPC and for HTTP.
    pub(crate) fn addresses(&self) -> [Option<Address>; 2] {
        match [&self.grpc, &self.http] {
            [None, None] => [4317, 4318].map(|port| Some(Address::from(port))),
            named => named.map(Clone::clone),
        }
    }
}

impl Tls {
    pub(crate) fn scheme(&self) -> &'static str {
        self.cert_file.as_ref().map_or("http", |_| "https")
    }
}

impl Output {
    pub(crate) fn kind<'a>(&'a self, name: &'a str) -> &'a str {
        self.kind.as_deref().unwrap_or(name)
    }

    /// Such an output is for counting, which neither sampling nor a span limit may change.
    pub(crate) fn is_usage_log(&self, name: &str) -> bool {
        self.kind(name) == "usage"
    }

    pub(crate) fn takes_all_requests(&self, name: &str) -> bool {
        self.requests.map_or(self.is_usage_log(name), |requests| {
            requests == Requests::All
        })
    }
}

impl Config {
    /// Whether the requests that are not sampled must be recorded too.
    pub(crate) fn needs_every_request(&self) -> bool {
        self.metrics.are_on()
            || (self.outputs.iter()).any(|(name, output)| output.takes_all_requests(name))
    }

    pub(crate) fn has_usage_log(&self) -> bool {
        (self.outputs.iter()).any(|(name, output)| output.is_usage_log(name))
    }

    /// The attributes by which requests are billed and counted.
    pub(crate) fn owner_keys(&self) -> Vec<String> {
        let usual = ["tenant.id", "user.id", "session.id"].map(String::from);
        let of_usage_log = (self.plugins.get("usage"))
            .and_then(|usage| usage.config.get("attributes")?.clone().try_into().ok());
        [
            usual.into(),
            self.metrics.labels.clone(),
            of_usage_log.unwrap_or_default(),
        ]
        .concat()
    }

    /// The least of the budgets that a trace holds a part of while it waits for a worker.
    pub(crate) fn max_waiting_bytes(&self) -> usize {
        let others = (self.record.max_tensor_memory.0).min(self.http.max_buffered_size.0);
        others.min(self.queue.max_size.0)
    }

    /// Refuses the numbers that would make the host drop everything, or take all memory at once.
    fn check(&self) -> Result<(), String> {
        let within = |key: &str, value: usize, max: usize| match (1..=max).contains(&value) {
            true => Ok(()),
            false => Err(format!("{key} is {value}; it must be from 1 to {max}")),
        };
        within(
            "record.max_open_traces",
            self.record.max_open_traces,
            1 << 22,
        )?;
        within(
            "record.max_trace_size",
            self.record.max_trace_size.0,
            1 << 30,
        )?;
        within(
            "record.max_value_size",
            self.record.max_value_size.0,
            1 << 30,
        )?;
        within("queue.max_traces", self.queue.max_traces, 1 << 22)?;
        within("metrics.max_series", self.metrics.max_series, 1 << 20)?;
        within("queue.workers", self.queue.workers, 256)?;
        let timeout = |key: &str, value: Time| match value.0.is_zero() {
            true => Err(format!(
                "{key} is 0, so every try would time out; give a time such as \"10s\""
            )),
            false => Ok(()),
        };
        timeout("proxy.connect_timeout", self.proxy.connect_timeout)?;
        timeout("proxy.client_idle_timeout", self.proxy.client_idle_timeout)?;
        timeout("proxy.keep_alive_timeout", self.proxy.keep_alive_timeout)?;
        if self.proxy.upstream_http1 && self.proxy.upstream_http2 {
            return Err("set only one of proxy.upstream_http1 and proxy.upstream_http2".into());
        }
        if let Some(name) = &self.http.trace_id_header {
            let frames = [
                "connection",
                "content-encoding",
                "content-length",
                "content-type",
                "transfer-encoding",
            ];
            if !http::HeaderName::try_from(name).is_ok_and(|name| !frames.contains(&name.as_str()))
            {
                return Err(format!(
                    "http.trace_id_header is {name:?}; give a header of your own, such as \"x-trace-id\""
                ));
            }
        }
        let is_not_a_path =
            |path: &&String| !path.starts_with('/') || path.trim_end_matches('/').is_empty();
        if let Some(path) = self.http.routes.keys().find(is_not_a_path) {
            return Err(format!(
                "http.routes.{path:?}: give the end of a path, such as \"/ask\""
            ));
        }
        if self.state.max_size.0 == 0 || self.state.max_age.0.is_zero() {
            return Err("state.max_size or state.max_age is 0, so nothing could be kept; raise it, or set `state.enabled = false`".into());
        }
        timeout("metrics.timeout", self.metrics.timeout)?;
        if self.metrics.interval.0 < Duration::from_millis(100) {
            return Err("metrics.interval is under 100 ms; give a time such as \"60s\"".into());
        }
        timeout("gpu.copy_timeout", self.gpu.copy_timeout)?;
        timeout("gpu.blocking_timeout", self.gpu.blocking_timeout)?;
        for (name, plugin) in &self.plugins {
            timeout(&format!("plugins.{name}.timeout"), plugin.timeout)?;
        }
        for (name, output) in &self.outputs {
            let key = |key| format!("outputs.{name}.{key}");
            within(
                &key("max_queue_traces"),
                output.max_queue_traces,
                MAX_QUEUE_TRACES,
            )?;
            within(
                &key("max_batch_spans"),
                output.max_batch_spans,
                MAX_BATCH_SPANS,
            )?;
            within(&key("max_in_flight"), output.max_in_flight, 256)?;
            timeout(&key("timeout"), output.timeout)?;
        }
        Ok(())
    }
}
