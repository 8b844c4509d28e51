//! Triton's `--trace-config` flags, as settings.

use super::{Layers, Level};
use crate::support::{text, url};

const DEFAULT_URL: &str = "http://localhost:4318/v1/traces";
const KEYS: [&str; 11] = [
    "level",
    "rate",
    "count",
    "mode",
    "triton,file",
    "triton,log-frequency",
    "opentelemetry,url",
    "opentelemetry,resource",
    "opentelemetry,bsp_max_queue_size",
    "opentelemetry,bsp_schedule_delay",
    "opentelemetry,bsp_max_export_batch_size",
];

/// What Triton's settings API reports of its OpenTelemetry mode.
pub(crate) type Reported = Vec<(&'static str, String)>;

/// Each flag's key and value.
struct Flags<'a>(Vec<(&'static str, &'a str)>);

impl<'a> Flags<'a> {
    fn parse(flags: &'a [String]) -> Result<Self, String> {
        let mut known = Vec::new();
        for flag in flags {
            let (key, value) = (flag.split_once('=')).ok_or_else(|| {
                format!("`{flag}` has no value; write KEY=VALUE or MODE,KEY=VALUE")
            })?;
            match KEYS.iter().find(|known| key.trim() == **known) {
                Some(key) => known.push((*key, value.trim())),
                // Triton passes over these, so command lines that have them must keep working.
                None => {
                    let tail = |known: &&str| known.rsplit(',').next() == key.rsplit(',').next();
                    let nearest = KEYS
                        .into_iter()
                        .find(tail)
                        .or(text::nearest(key, KEYS))
                        .unwrap_or_default();
                    log::warn!(
                        "--trace-config: `{key}` is unknown and is ignored; the nearest is `{nearest}`"
                    );
                }
            }
        }
        Ok(Self(known))
    }

    fn all(&self, key: &str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter(move |flag| flag.0 == key)
            .map(|flag| flag.1)
    }

    fn number(&self, key: &str, min: i64, default: i64) -> Result<i64, String> {
        let Some(text) = self.all(key).last() else {
            return Ok(default);
        };
        (text
            .parse::<i32>()
            .map(i64::from)
            .ok()
            .filter(|&number| number >= min))
        .ok_or_else(|| {
            format!(
                "{key} is `{text}`; it must be a whole number from {min} to {}",
                i32::MAX
            )
        })
    }
}

/// Adds what `flags` say, with Triton's defaults for what they leave out.
pub(crate) fn apply(flags: &[String], layers: &mut Layers) -> Result<Option<Reported>, String> {
    let flags = Flags::parse(flags)?;
    let levels: Vec<_> = ["off"].into_iter().chain(flags.all("level")).collect();
    let level: Level = levels
        .join(",")
        .parse()
        .map_err(|error| format!("{error}"))?;
    layers.insert(&["sampling", "level"], levels);
    layers.insert(&["sampling", "rate"], flags.number("rate", 0, 1000)?);
    layers.insert(&["sampling", "count"], flags.number("count", -1, -1)?);
    // Triton counts inference requests alone.
    layers.insert(&["http", "other_routes"], false);

    let mode = flags
        .all("mode")
        .last()
        .unwrap_or("triton")
        .to_ascii_lowercase();
    let reported = match &*mode {
        "triton" => {
            layers.insert(&["sampling", "parent"], "ignore");
            layers.insert(
                &["sampling", "log_frequency"],
                flags.number("triton,log-frequency", 0, 0)?,
            );
            match flags.all("triton,file").last() {
                Some(file) => drop(layers.output("triton", file)),
                None if level == Level::OFF => {}
                None => log::warn!("--trace-config names no `triton,file`, so it adds no output"),
            }
            None
        }
        "opentelemetry" => Some(opentelemetry(&flags, layers)?),
        _ => return Err(format!("mode is `{mode}`; use triton or opentelemetry")),
    };
    for (key, _) in flags
        .0
        .iter()
        .filter(|(key, _)| key.contains(',') && !key.starts_with(&mode))
    {
        log::warn!("--trace-config: `{key}` is ignored, since the mode is {mode}");
    }
    Ok(reported)
}

fn opentelemetry(flags: &Flags<'_>, layers: &mut Layers) -> Result<Reported, String> {
    let target = flags.all("opentelemetry,url").last().unwrap_or(DEFAULT_URL);
    // Triton takes a URL without a scheme.
    let target = if target.contains("://") {
        target.into()
    } else {
        format!("http://{target}")
    };
    let mut reported = vec![("url", url::shown(&url::parse(&target)?))];
    let name = layers.output("otlp-http", &target);
    layers.insert(&["outputs", &name, "exact_url"], true);
    layers.insert(&["outputs", &name, "json"], true);
    layers.insert(&["sampling", "parent"], "force");
    for (key, default, setting) in [
        ("bsp_schedule_delay", 5000, "batch_delay"),
        ("bsp_max_export_batch_size", 512, "max_batch_spans"),
        ("bsp_max_queue_size", 2048, "max_queue_traces"),
    ] {
        let number = flags.number(
            &format!("opentelemetry,{key}"),
            (setting != "batch_delay").into(),
            default,
        )?;
        let value: toml::Value = if setting == "batch_delay" {
            format!("{number}ms").into()
        } else {
            number.into()
        };
        layers.insert(&["outputs", &name, setting], value);
        reported.push((key, number.to_string()));
    }
    if super::env::var("OTEL_SERVICE_NAME").is_none() {
        layers.insert(&["resource", "service.name"], "triton-inference-server");
    }
    for attribute in flags.all("opentelemetry,resource") {
        let (key, value) = (attribute.split_once('=')).ok_or_else(|| {
            format!("the resource `{attribute}` has no value; write resource=KEY=VALUE")
        })?;
        layers.insert(&["resource", key], value);
        reported.push(("resource", attribute.into()));
    }
    Ok(reported)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_flags_give_settings_or_a_reason(
            flags in prop::collection::vec("((triton|opentelemetry|é),)?(mode|level|rate|count|file|url|resource|log-frequency|bsp_max_queue_size|)=?(triton|opentelemetry|tensors|-?[0-9]{1,20}|[a=,.é]{0,4})", 1..4),
        ) {
            let mut layers = Layers::default();
            match apply(&flags, &mut layers).and_then(|_| layers.config()) {
                // Triton's defaults apply, so there is always a rate.
                Ok(config) => prop_assert!(config.sampling.rate.is_some()),
                Err(reason) => prop_assert!(reason.contains(' ')),
            }
        }
    }
}
