//! OpenTelemetry's environment variables, as the lowest layer of settings.
//!
//! As their specification asks, a value that is not valid gets a warning and counts as unset, and
//! the names of choices are read in any case. The variables may be meant for an SDK in the same
//! process, so none of them stops the start.

use std::ops::RangeInclusive;
use std::path::Path;

use super::{Config, Layers, MAX_BATCH_SPANS, MAX_QUEUE_TRACES, Output, env};
use crate::support::{text, tls, url};

const CAPTURE_CONTENT: &str = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT";
const ANY_NUMBER: RangeInclusive<u32> = 0..=u32::MAX;
pub(super) const PROTOCOLS: [&str; 3] = ["grpc", "http/protobuf", "http/json"];
const SAMPLERS: [&str; 6] = [
    "always_on",
    "always_off",
    "traceidratio",
    "parentbased_always_on",
    "parentbased_always_off",
    "parentbased_traceidratio",
];

/// Each span limit's setting, and its variables. The first that is set counts.
const SPAN_LIMITS: [(&str, &[&str]); 6] = [
    (
        "attribute_length",
        &[
            "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT",
            "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT",
        ],
    ),
    (
        "attributes",
        &[
            "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT",
            "OTEL_ATTRIBUTE_COUNT_LIMIT",
        ],
    ),
    ("events", &["OTEL_SPAN_EVENT_COUNT_LIMIT"]),
    ("links", &["OTEL_SPAN_LINK_COUNT_LIMIT"]),
    (
        "event_attributes",
        &[
            "OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT",
            "OTEL_ATTRIBUTE_COUNT_LIMIT",
        ],
    ),
    (
        "link_attributes",
        &[
            "OTEL_LINK_ATTRIBUTE_COUNT_LIMIT",
            "OTEL_ATTRIBUTE_COUNT_LIMIT",
        ],
    ),
];

/// The receiver that the variables name.
struct Endpoint {
    url: String,
    /// It is the variable for traces, whose path is used as it is.
    exact: bool,
}

/// The configuration that `named` comes to in this environment. `has_exporter` says that the
/// program brings an output of its own.
pub(crate) fn resolve(named: &Layers, has_exporter: bool) -> Result<Config, String> {
    let mut layers = Layers::default();
    general(&mut layers);
    let is_sdk_disabled = read("OTEL_SDK_DISABLED", boolean) == Some(true);
    if is_sdk_disabled {
        layers.insert(&["sampling", "level"], "off");
    }
    let finish = |layers| {
        let mut config = named.over(layers).config()?;
        config.process.is_sdk_disabled = is_sdk_disabled;
        Ok(config)
    };
    sampler(&mut layers);
    let Config {
        outputs, metrics, ..
    } = named.config()?;
    super::otel_metrics::apply(&mut layers, &metrics);
    let protocol = otlp("PROTOCOL", choice(&PROTOCOLS));
    let protocol = protocol.map(|(_, protocol)| protocol);
    let endpoint = endpoint(protocol);
    // What is meant for an endpoint that could not be read must not go to the general one.
    let is_general = endpoint.as_ref().is_some_and(|endpoint| !endpoint.exact);
    let withheld = is_general && env::var("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").is_some();

    if !has_exporter && outputs.values().all(|output| output.target.is_empty()) {
        let exporter_name = read("OTEL_TRACES_EXPORTER", choice(&["otlp", "none"]));
        // An endpoint that could not be read is no reason to send its credentials to the usual one.
        let wants_usual = exporter_name == Some("otlp") && first_set("ENDPOINT").is_none();
        let usual = wants_usual.then(|| Endpoint {
            url: format!(
                "http://localhost:{}",
                if protocol == Some("grpc") { 4317 } else { 4318 }
            ),
            exact: false,
        });
        match (exporter_name, endpoint.or(usual)) {
            (Some("none"), _) => {
                log::warn!("OTEL_TRACES_EXPORTER is `none`, so there is no output")
            }
            (_, None) => drop(layers.output("waterfall", "-")),
            (_, Some(endpoint)) => {
                let kind = match is_grpc(protocol, &endpoint.url) {
                    true => "otlp-grpc",
                    false => "otlp-http",
                };
                let name = layers.output(kind, &endpoint.url);
                layers.insert(&["outputs", &name, "exact_url"], endpoint.exact);
                exporter(&mut layers, &name, outputs.get(&name), protocol, withheld);
            }
        }
        return finish(layers);
    }

    // The variables describe one collector, so its credentials go to no other.
    let is_otlp = |kind: &str| matches!(kind, "otlp-grpc" | "otlp-http");
    let exporters: Vec<_> = (outputs.iter())
        .filter(|(name, output)| is_otlp(output.kind(name)))
        .collect();
    let authority = |text: &str| url::parse_grpc(text).ok()?.into_parts().authority;
    let described = exporters.iter().find(|(_, output)| match &endpoint {
        Some(endpoint) => authority(&endpoint.url) == authority(&output.target),
        // An endpoint that could not be read may still be another collector's.
        None => exporters.len() == 1 && first_set("ENDPOINT").is_none(),
    });
    match (described, first_set("HEADERS")) {
        (Some((name, output)), _) => exporter(&mut layers, name, Some(output), protocol, withheld),
        (None, Some(variable)) if !exporters.is_empty() => log::warn!(
            "{variable} is sent to no output, since it is not clear which one it is for; \
             name it in `outputs.NAME.headers_env`"
        ),
        (None, _) => {}
    }
    finish(layers)
}

fn general(layers: &mut Layers) {
    for (key, value) in read("OTEL_RESOURCE_ATTRIBUTES", env::pairs).unwrap_or_default() {
        layers.insert(&["resource", &key], value);
    }
    if let Some(name) = env::var("OTEL_SERVICE_NAME") {
        layers.insert(&["resource", "service.name"], name);
    }
    let modes = &[
        "true",
        "span_only",
        "span_and_event",
        "false",
        "no_content",
        "event_only",
    ];
    if let Some("true" | "span_only" | "span_and_event") = read(CAPTURE_CONTENT, choice(modes)) {
        layers.insert(&["record", "content"], true);
    }
    for (key, variables) in SPAN_LIMITS {
        if let Some(limit) = variables
            .iter()
            .find_map(|name| read(name, number(ANY_NUMBER)))
        {
            layers.insert(&["span_limits", key], limit);
        }
    }
}

fn sampler(layers: &mut Layers) {
    let Some(name) = read("OTEL_TRACES_SAMPLER", choice(&SAMPLERS)) else {
        return;
    };
    let (parent, root) = match name.strip_prefix("parentbased_") {
        Some(root) => ("follow", root),
        None => ("ignore", name),
    };
    let share = |value: &str| match value.parse() {
        Ok(share @ 0.0..=1.0) => Ok(share),
        _ => Err(expected(value, "a number from 0 to 1")),
    };
    let ratio: f64 = match root {
        "always_on" => 1.0,
        "always_off" => 0.0,
        _ => read("OTEL_TRACES_SAMPLER_ARG", share).unwrap_or(1.0),
    };
    layers.insert(&["sampling", "parent"], parent);
    layers.insert(&["sampling", "ratio"], ratio);
}

pub(super) fn is_grpc(protocol: Option<&str>, url: &str) -> bool {
    match protocol {
        _ if url.starts_with("grpc://") || url.starts_with("grpcs://") => true,
        Some(protocol) => protocol == "grpc",
        None => url.trim_end_matches('/').ends_with(":4317"),
    }
}

/// An endpoint for gRPC may come without one.
pub(super) fn with_scheme(
    value: &str,
    protocol: Option<&str>,
    is_insecure: impl Fn() -> bool,
) -> Result<String, String> {
    let url = match value.contains("://") || !is_grpc(protocol, value) {
        true => value.to_owned(),
        false if is_insecure() => format!("http://{value}"),
        false => format!("https://{value}"),
    };
    url::parse_grpc(&url).map(|_| url)
}

fn endpoint(protocol: Option<&str>) -> Option<Endpoint> {
    let is_insecure = || otlp("INSECURE", boolean).is_some_and(|(_, insecure)| insecure);
    let (variable, url) = otlp("ENDPOINT", |value| {
        with_scheme(value, protocol, is_insecure)
    })?;
    let exact = variable.contains("TRACES");
    Some(Endpoint { url, exact })
}

/// `named` is what the other settings say of this output. `withheld` keeps from it the credentials
/// that are set for traces alone.
fn exporter(
    layers: &mut Layers,
    name: &str,
    named: Option<&Output>,
    protocol: Option<&str>,
    withheld: bool,
) {
    let mut set = |key: &str, value: toml::Value| layers.insert(&["outputs", name, key], value);
    if let Some((variable, _)) = credential("HEADERS", withheld, env::headers) {
        set("headers_env", variable.into());
    }
    if protocol == Some("http/json") {
        set("json", true.into());
    }
    if let Some((_, "gzip")) = otlp("COMPRESSION", choice(&["gzip", "none"])) {
        set("gzip", true.into());
    }

    if let Some((_, path)) = otlp("CERTIFICATE", certificate_file) {
        set("ca_file", path.into());
    }
    match (
        credential("CLIENT_CERTIFICATE", withheld, certificate_file),
        credential("CLIENT_KEY", withheld, key_file),
    ) {
        (Some((_, certificate)), Some((variable, key)))
            if !tls::are_a_pair(Path::new(&certificate), Path::new(&key)) =>
        {
            log::warn!("{variable} is ignored: it is not the key of {certificate}");
        }
        (Some((_, certificate)), Some((_, key))) => {
            set("client_cert_file", certificate.into());
            set("client_key_file", key.into());
        }
        (Some((_, certificate)), None) if named.is_some_and(|o| o.client_key_file.is_some()) => {
            set("client_cert_file", certificate.into());
        }
        (None, Some((_, key))) if named.is_some_and(|o| o.client_cert_file.is_some()) => {
            set("client_key_file", key.into());
        }
        (Some((variable, _)), None) | (None, Some((variable, _))) => {
            log::warn!("{variable} is ignored: mutual TLS needs both a certificate and a key");
        }
        (None, None) => {}
    }

    if let Some((_, time)) = otlp("TIMEOUT", timeout) {
        set("timeout", time.into());
    }
    if let Some(millis) = read("OTEL_BSP_SCHEDULE_DELAY", number(ANY_NUMBER)) {
        set("batch_delay", format!("{millis}ms").into());
    }
    for (variable, key, max) in [
        (
            "OTEL_BSP_MAX_QUEUE_SIZE",
            "max_queue_traces",
            MAX_QUEUE_TRACES,
        ),
        (
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE",
            "max_batch_spans",
            MAX_BATCH_SPANS,
        ),
    ] {
        if let Some(count) = read(variable, number(1..=max as u32)) {
            set(key, count.into());
        }
    }
}

pub(super) fn read<T>(name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
    parse(&env::var(name)?)
        .inspect_err(|problem| log::warn!("{name} is ignored: {problem}"))
        .ok()
}

/// The names of an exporter's variable: the one for `signal`, and then the general one.
fn otlp_names(signal: &str, suffix: &str) -> impl Iterator<Item = String> {
    [
        format!("OTEL_EXPORTER_OTLP_{signal}_{suffix}"),
        format!("OTEL_EXPORTER_OTLP_{suffix}"),
    ]
    .into_iter()
}

/// The name and value of the first of them that is valid.
pub(super) fn otlp_for<T>(
    signal: &str,
    suffix: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Option<(String, T)> {
    otlp_names(signal, suffix).find_map(|name| read(&name, &parse).map(|value| (name, value)))
}

fn otlp<T>(suffix: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<(String, T)> {
    otlp_for("TRACES", suffix, parse)
}

fn credential<T>(
    suffix: &str,
    withheld: bool,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Option<(String, T)> {
    otlp_names("TRACES", suffix).find_map(|name| {
        let parse = |value: &str| match parse(value)? {
            _ if withheld && name.contains("TRACES") => {
                Err("so is the endpoint that it is for".into())
            }
            value => Ok(value),
        };
        read(&name, parse).map(|value| (name, value))
    })
}

fn first_set(suffix: &str) -> Option<String> {
    otlp_names("TRACES", suffix).find(|name| env::var(name).is_some())
}

fn expected(value: &str, what: &str) -> String {
    format!("it is `{}`; use {what}", text::printable(value))
}

pub(super) fn choice(
    choices: &'static [&'static str],
) -> impl Fn(&str) -> Result<&'static str, String> {
    move |value| {
        let found = choices.iter().find(|name| name.eq_ignore_ascii_case(value));
        (found.copied()).ok_or_else(|| expected(value, &format!("one of {}", choices.join(", "))))
    }
}

pub(super) fn certificate_file(path: &str) -> Result<String, String> {
    tls::certificates(Path::new(path)).map(|_| path.to_owned())
}

pub(super) fn key_file(path: &str) -> Result<String, String> {
    tls::private_key(Path::new(path)).map(|_| path.to_owned())
}

/// From milliseconds to the text of a setting.
pub(super) fn timeout(value: &str) -> Result<String, String> {
    Ok(match number(ANY_NUMBER)(value)? {
        // OpenTelemetry's way to say that there is no limit.
        0 => "24h".into(),
        millis => format!("{millis}ms"),
    })
}

pub(super) fn boolean(value: &str) -> Result<bool, String> {
    choice(&["true", "false"])(value).map(|name| name == "true")
}

pub(super) fn number(range: RangeInclusive<u32>) -> impl Fn(&str) -> Result<u32, String> {
    move |value| match value.parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => {
            let what = format!("a whole number from {} to {}", range.start(), range.end());
            Err(expected(value, &what))
        }
    }
}
