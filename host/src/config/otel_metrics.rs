//! OpenTelemetry's variables for metrics. `OTEL_EXPORTER_OTLP_ENDPOINT` alone exports no metrics,
//! so a setup that sends only traces stays that way.

use std::path::Path;

use super::otel::{
    PROTOCOLS, boolean, certificate_file, choice, is_grpc, key_file, number, otlp_for, read,
    timeout, with_scheme,
};
use super::{Layers, Metrics, env};
use crate::support::tls;

const OWN_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT";
const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

/// `named` is what the other settings say.
pub(super) fn apply(layers: &mut Layers, named: &Metrics) {
    let exporter = read("OTEL_METRICS_EXPORTER", choice(&["otlp", "none"]));
    let has_own_endpoint = env::var(OWN_ENDPOINT).is_some();
    // The variables describe one collector, so its credentials go to no other.
    if named.target.is_some() || !exporter.map_or(has_own_endpoint, |name| name == "otlp") {
        return;
    }
    let protocol = otlp("PROTOCOL", choice(&PROTOCOLS));
    let protocol = protocol.map(|(_, protocol)| protocol);
    let is_insecure = || otlp("INSECURE", boolean).is_some_and(|(_, insecure)| insecure);
    let url = |name| read(name, |value| with_scheme(value, protocol, is_insecure));
    let target = match (has_own_endpoint, env::var(ENDPOINT).is_some(), protocol) {
        (true, ..) => url(OWN_ENDPOINT),
        (_, true, _) => url(ENDPOINT),
        (.., Some("grpc")) => Some("http://localhost:4317".into()),
        _ => Some("http://localhost:4318".into()),
    };
    let Some(target) = target else { return };

    let mut set = |key: &str, value: toml::Value| layers.insert(&["metrics", key], value);
    if is_grpc(protocol, &target) {
        set("kind", "otlp-grpc".into());
    }
    set("target", target.into());
    set("exact_url", has_own_endpoint.into());
    if let Some((variable, _)) = otlp("HEADERS", env::headers) {
        set("headers_env", variable.into());
    }
    if let Some((_, "gzip")) = otlp("COMPRESSION", choice(&["gzip", "none"])) {
        set("gzip", true.into());
    }
    if let Some((_, "delta" | "lowmemory")) = otlp(
        "TEMPORALITY_PREFERENCE",
        choice(&["cumulative", "delta", "lowmemory"]),
    ) {
        set("temporality", "delta".into());
    }
    if let Some(millis) = read("OTEL_METRIC_EXPORT_INTERVAL", number(100..=u32::MAX)) {
        set("interval", format!("{millis}ms").into());
    }
    let general_timeout = otlp("TIMEOUT", timeout).map(|(_, time)| time);
    if let Some(time) = read("OTEL_METRIC_EXPORT_TIMEOUT", timeout).or(general_timeout) {
        set("timeout", time.into());
    }

    if let Some((_, path)) = otlp("CERTIFICATE", certificate_file) {
        set("ca_file", path.into());
    }
    match (
        otlp("CLIENT_CERTIFICATE", certificate_file),
        otlp("CLIENT_KEY", key_file),
    ) {
        (Some((_, certificate)), Some((_, key)))
            if tls::are_a_pair(Path::new(&certificate), Path::new(&key)) =>
        {
            set("client_cert_file", certificate.into());
            set("client_key_file", key.into());
        }
        (Some((variable, _)), _) | (_, Some((variable, _))) => {
            log::warn!(
                "{variable} is ignored for metrics: mutual TLS needs a certificate and its key"
            );
        }
        (None, None) => {}
    }
}

/// The name and value of the variable for metrics, or else of the general one.
fn otlp<T>(suffix: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<(String, T)> {
    otlp_for("METRICS", suffix, parse)
}
