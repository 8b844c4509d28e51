//! Triton's settings API, apart from its two transports: names with lists of texts.

use http::StatusCode;

use crate::support::text::printable;
use crate::{Host, Level, TraceSettings, TraceUpdate};

/// The keys that can change something. Triton passes over any other, and so do we.
pub(super) const KEYS: [&str; 5] = [
    "trace_file",
    "trace_level",
    "trace_rate",
    "trace_count",
    "log_frequency",
];

/// A key and its values. A key may repeat.
pub(super) type Setting = (&'static str, Vec<String>);

pub(super) struct Refusal(pub(super) StatusCode, pub(super) String);

impl Refusal {
    pub(super) fn bad(message: String) -> Self {
        Self(StatusCode::BAD_REQUEST, message)
    }
}

/// Applies `changes`, in which no values clears a key, and returns the settings in force.
pub(super) fn exchange(
    host: &Host,
    model: Option<&str>,
    changes: Option<Vec<Setting>>,
) -> Result<Vec<Setting>, Refusal> {
    let Some(changes) = changes else {
        return Ok(report(host, &host.trace_settings(model)));
    };
    if changes.iter().any(|(key, _)| *key == "trace_file") {
        let message = "the trace file cannot be changed over the network; restart with another";
        return Err(Refusal(StatusCode::NOT_IMPLEMENTED, message.into()));
    }
    let update = changes
        .iter()
        .try_fold(TraceUpdate::new(), |update, (key, values)| {
            Ok(match *key {
                "trace_level" => update.level(level(values)?),
                "trace_rate" => update.rate(number(key, values, 0)?.map(i32::unsigned_abs)),
                "trace_count" => update.count(number(key, values, -1)?.map(i64::from)),
                _ => update.log_frequency(number(key, values, 0)?.map(i32::unsigned_abs)),
            })
        });
    let settings = update.and_then(|update| {
        host.update_trace_settings(model, &update)
            .map_err(|error| error.to_string())
    });
    Ok(report(host, &settings.map_err(Refusal::bad)?))
}

fn level(names: &[String]) -> Result<Option<Level>, String> {
    let levels = names.iter().map(|name| {
        name.parse::<Level>()
            .map_err(|error| printable(&error.to_string()))
    });
    let levels = levels.collect::<Result<Vec<_>, _>>()?;
    if levels.len() > 1 && levels.contains(&Level::OFF) {
        return Err("the trace level OFF cannot be combined with another; send it alone".into());
    }
    Ok(levels.into_iter().reduce(|all, level| all | level))
}

fn number(key: &str, values: &[String], min: i32) -> Result<Option<i32>, String> {
    match values {
        [] => Ok(None),
        [text] => match text.trim().parse() {
            Ok(number) if number >= min => Ok(Some(number)),
            _ => Err(format!(
                "{key} is `{}`; it must be a whole number from {min} to {}",
                printable(text),
                i32::MAX
            )),
        },
        _ => Err(format!("{key} has {} values; send one", values.len())),
    }
}

fn report(host: &Host, settings: &TraceSettings) -> Vec<Setting> {
    let named = [
        (Level::TIMESTAMPS, "TIMESTAMPS"),
        (Level::TENSORS, "TENSORS"),
    ];
    let levels = named
        .iter()
        .filter(|(level, _)| settings.level.contains(*level))
        .map(|row| row.1);
    let levels = levels.chain((settings.level == Level::OFF).then_some("OFF"));
    let mut rest = vec![
        ("trace_rate", settings.rate.to_string()),
        ("trace_count", settings.count.to_string()),
    ];
    match &host.config().opentelemetry_mode {
        Some(reported) => {
            rest.push(("trace_mode", "opentelemetry".into()));
            rest.extend(reported.iter().cloned());
        }
        None => {
            let file = host
                .config()
                .outputs
                .iter()
                .find(|(name, output)| output.kind(name) == "triton");
            rest.push(("log_frequency", settings.log_frequency.to_string()));
            rest.push((
                "trace_file",
                file.map(|(_, output)| output.target.clone())
                    .unwrap_or_default(),
            ));
            rest.push(("trace_mode", "triton".into()));
        }
    }
    let rest = rest.into_iter().map(|(key, value)| (key, vec![value]));
    [("trace_level", levels.map(String::from).collect())]
        .into_iter()
        .chain(rest)
        .collect()
}
