//! OpenTelemetry's environment variables, as the lowest layer of settings.

use super::{Config, Layers};
use crate::support::url;

const CAPTURE_CONTENT: &str = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT";

/// An empty variable is an unset one.
pub(crate) fn var(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The name and value of an exporter's variable: the one for traces, or else the general one.
fn otlp(suffix: &str) -> Option<(String, String)> {
    ["TRACES_", ""].iter().find_map(|signal| {
        let name = format!("OTEL_EXPORTER_OTLP_{signal}{suffix}");
        var(&name).map(|value| (name, value))
    })
}

/// Reads `key=value,key=value`, with percent-encoded values. An error quotes nothing, since the
/// values may be secrets.
pub(crate) fn pairs(text: &str) -> Result<Vec<(String, String)>, String> {
    let items = text.split(',').filter(|item| !item.trim().is_empty());
    (items.zip(1..))
        .map(|(item, number)| {
            let (key, value) = (item.split_once('='))
                .ok_or_else(|| format!("item {number} has no `=`; write `key=value,key=value`"))?;
            let value = percent_encoding::percent_decode_str(value.trim()).decode_utf8_lossy();
            Ok((key.trim().into(), value.into()))
        })
        .collect()
}

/// The configuration that `named` comes to in this environment. `has_exporter` says that the
/// program brings an output of its own.
pub(crate) fn resolve(named: &Layers, has_exporter: bool) -> Result<Config, String> {
    let mut env = Layers::default();
    general(&mut env)?;
    let outputs = named.config()?.outputs;
    let endpoint = otlp("ENDPOINT");

    if !has_exporter && outputs.values().all(|output| output.target.is_empty()) {
        match endpoint {
            Some((variable, url)) => default_exporter(&mut env, &variable, url)?,
            None => drop(env.output("waterfall", "-")),
        }
        return named.over(env).config();
    }

    // The variables describe one collector, so its credentials go to no other.
    let is_otlp = |kind: &str| matches!(kind, "otlp-grpc" | "otlp-http");
    let exporters: Vec<_> = (outputs.iter())
        .filter(|(name, output)| is_otlp(output.kind(name)))
        .collect();
    let authority = |text: &str| url::parse(text).ok()?.into_parts().authority;
    let described = exporters.iter().find(|(_, output)| match &endpoint {
        Some((_, url)) => authority(url) == authority(&output.target),
        None => exporters.len() == 1,
    });
    match (described, otlp("HEADERS")) {
        (Some((name, _)), _) => exporter(&mut env, name)?,
        (None, Some((variable, _))) if !exporters.is_empty() => log::warn!(
            "{variable} is sent to no output, since it is not clear which one it is for; \
             name it in `outputs.NAME.headers_env`"
        ),
        (None, _) => {}
    }
    named.over(env).config()
}

fn general(env: &mut Layers) -> Result<(), String> {
    let attributes = pairs(&var("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default());
    for (key, value) in attributes.map_err(|error| format!("OTEL_RESOURCE_ATTRIBUTES: {error}"))? {
        env.insert(&["resource", &key], value);
    }
    if let Some(name) = var("OTEL_SERVICE_NAME") {
        env.insert(&["resource", "service.name"], name);
    }
    let lower = |name| var(name).map(|value| value.to_ascii_lowercase());
    if let Some("true" | "span_only" | "span_and_event") = lower(CAPTURE_CONTENT).as_deref() {
        env.insert(&["record", "content"], true);
    }
    if lower("OTEL_SDK_DISABLED").as_deref() == Some("true") {
        env.insert(&["sampling", "level"], "off");
    }
    lower("OTEL_TRACES_SAMPLER").map_or(Ok(()), |name| sampler(env, &name))
}

fn sampler(env: &mut Layers, name: &str) -> Result<(), String> {
    let (parent, root) = match name.strip_prefix("parentbased_") {
        Some(root) => ("follow", root),
        None => ("ignore", name),
    };
    let argument = var("OTEL_TRACES_SAMPLER_ARG").map_or(Ok(1.0), |ratio| ratio.parse());
    let ratio = match root {
        "always_on" => 1.0,
        "always_off" => 0.0,
        "traceidratio" => argument.or(Err("OTEL_TRACES_SAMPLER_ARG must be from 0 to 1"))?,
        // It may be meant for an SDK in the same process, as `xray` would be.
        _ => {
            log::warn!(
                "OTEL_TRACES_SAMPLER is `{name}`, which is ignored; use always_on, always_off or \
                 traceidratio, with or without `parentbased_` before it"
            );
            return Ok(());
        }
    };
    env.insert(&["sampling", "parent"], parent);
    env.insert(&["sampling", "ratio"], ratio);
    Ok(())
}

fn default_exporter(env: &mut Layers, variable: &str, mut url: String) -> Result<(), String> {
    let protocol = match otlp("PROTOCOL") {
        Some((_, value)) if matches!(&*value, "grpc" | "http/protobuf" | "http/json") => value,
        Some((name, value)) => {
            return Err(format!(
                "{name} is `{value}`; use grpc, http/protobuf or http/json"
            ));
        }
        None if url.trim_end_matches('/').ends_with(":4317") => "grpc".into(),
        None => "http/protobuf".into(),
    };
    if protocol == "grpc" && !url.contains("://") {
        let insecure = otlp("INSECURE").is_some_and(|(_, on)| on.eq_ignore_ascii_case("true"));
        url = format!("{}://{url}", if insecure { "http" } else { "https" });
    }
    url::parse(&url).map_err(|error| format!("{variable}: {error}"))?;
    let name = env.output(
        if protocol == "grpc" {
            "otlp-grpc"
        } else {
            "otlp-http"
        },
        &url,
    );
    env.insert(
        &["outputs", &name, "exact_url"],
        variable.contains("TRACES"),
    );
    exporter(env, &name)
}

fn exporter(env: &mut Layers, name: &str) -> Result<(), String> {
    let mut set = |key: &str, value: toml::Value| env.insert(&["outputs", name, key], value);
    if let Some((variable, _)) = otlp("HEADERS") {
        set("headers_env", variable.into());
    }
    if otlp("PROTOCOL").is_some_and(|(_, protocol)| protocol == "http/json") {
        set("json", true.into());
    }
    if otlp("COMPRESSION").is_some_and(|(_, compression)| compression == "gzip") {
        set("gzip", true.into());
    }
    for (suffix, key) in [
        ("CERTIFICATE", "ca_file"),
        ("CLIENT_CERTIFICATE", "client_cert_file"),
        ("CLIENT_KEY", "client_key_file"),
    ] {
        if let Some((_, path)) = otlp(suffix) {
            set(key, path.into());
        }
    }
    let batch = |suffix| {
        let name = format!("OTEL_BSP_{suffix}");
        var(&name).map(|value| (name, value))
    };
    for (variable, key, in_millis) in [
        (otlp("TIMEOUT"), "timeout", true),
        (batch("SCHEDULE_DELAY"), "batch_delay", true),
        (batch("MAX_QUEUE_SIZE"), "max_queue_traces", false),
        (batch("MAX_EXPORT_BATCH_SIZE"), "max_batch_spans", false),
    ] {
        let Some((variable, value)) = variable else {
            continue;
        };
        let number: u32 = (value.parse())
            .map_err(|_| format!("{variable} is `{value}`; it must be a whole number"))?;
        let value = match number {
            // OpenTelemetry's way to say that there is no limit.
            0 if key == "timeout" => "24h".into(),
            _ if in_millis => format!("{number}ms").into(),
            _ => number.into(),
        };
        set(key, value);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn encoded_pairs_read_back(given in prop::collection::vec(("[a-z.-]{1,5}", "\\PC{0,8}"), 0..4)) {
            let encode = |text| percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC);
            let text: String = given.iter().map(|(key, value)| format!(" {key} = {},", encode(value))).collect();
            prop_assert_eq!(pairs(&text), Ok(given.clone()));
        }
    }
}
