//! Merges files and flags into one configuration, and checks its keys.

use std::collections::BTreeSet;
use std::path::Path;

use toml::{Table, Value};

use super::{Config, Output, Plugin, Rule};
use crate::support::text;

/// Stands for any name in the list of known keys.
const ANY: &str = "NAME";

/// Settings so far. A later one replaces an earlier one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layers(Table);

impl Layers {
    pub(crate) fn file(&mut self, path: &Path) -> Result<(), String> {
        let in_file = |problem: String| format!("{}: {problem}", path.display());
        let text = text::read_file(path).map_err(|error| in_file(error.to_string()))?;
        let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
            // The parser's own message quotes the line, which may hold a secret.
            let before = error
                .span()
                .map_or("", |span| text::head(&text, span.start));
            let line = before.matches('\n').count() + 1;
            in_file(format!(
                "line {line} is not valid TOML: {}",
                error.message()
            ))
        })?;
        anchor_paths(&mut table, path.parent().unwrap_or(Path::new("")));
        self.add(table).map_err(in_file)
    }

    /// `key` is a dotted TOML key. `value` is TOML if that suits the key, and otherwise text.
    pub(crate) fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let with = |value: &Value| format!("{key} = {value}").parse::<Table>();
        let text = with(&value.into()).map_err(|_| {
            format!(
                "`{key}` is not a key; write one such as `sampling.rate`, with quotes around \
                     a part that has other characters than letters, digits, `-` and `_`"
            )
        })?;
        match value.parse().ok().and_then(|value| with(&value).ok()) {
            Some(typed) => self
                .add(typed)
                .or_else(|error| self.add(text).or(Err(error))),
            None => self.add(text),
        }
    }

    /// Sets a value that the host itself has made.
    pub(crate) fn insert(&mut self, path: &[&str], value: impl Into<Value>) {
        let nest = |value: Value, key: &&str| Table::from_iter([((*key).into(), value)]).into();
        if let Value::Table(table) = path.iter().rev().fold(value.into(), nest) {
            merge(&mut self.0, table);
        }
    }

    /// Adds an output that is named for its kind: `KIND`, then `KIND-2` and so on.
    pub(crate) fn output(&mut self, kind: &str, target: &str) -> String {
        let kind = &*kind.to_ascii_lowercase();
        let taken = |name: &String| {
            let output = self.0.get("outputs").and_then(|outputs| outputs.get(name));
            output.is_some_and(|output| output.get("target").is_some())
        };
        let numbered = (2..).map(|number| format!("{kind}-{number}"));
        let mut names = std::iter::once(kind.to_owned()).chain(numbered);
        let name = names.find(|name| !taken(name)).unwrap_or_default();
        self.insert(&["outputs", &name, "kind"], kind);
        self.insert(&["outputs", &name, "target"], target);
        name
    }

    /// The keys that have another value in `other`, or that only one of the two has.
    pub(crate) fn differences(&self, other: &Self) -> BTreeSet<String> {
        let [ours, theirs] = [self, other].map(|layers| flatten(layers.0.clone(), ""));
        let keys = ours.keys().chain(theirs.keys());
        keys.filter(|&key| ours.get(key) != theirs.get(key))
            .cloned()
            .collect()
    }

    /// These settings on top of `below`.
    pub(crate) fn over(&self, mut below: Self) -> Self {
        merge(&mut below.0, self.0.clone());
        below
    }

    pub(crate) fn config(&self) -> Result<Config, String> {
        let config = typed(self.0.clone())?;
        config.check()?;
        Ok(config)
    }

    /// Checks a layer alone, so that an error can say where it came from.
    fn add(&mut self, mut table: Table) -> Result<(), String> {
        if let Some(Value::Table(resource)) = table.get_mut("resource") {
            *resource = flatten(std::mem::take(resource), "");
        }
        check_keys(&table, &known_keys(), &known_keys(), "")?;
        typed(table.clone())?;
        merge(&mut self.0, table);
        Ok(())
    }
}

fn typed(table: Table) -> Result<Config, String> {
    serde_path_to_error::deserialize(Value::Table(table))
        .map_err(|error| format!("{}: {}", error.path(), error.inner().message()))
}

fn merge(into: &mut Table, from: Table) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(into)), Value::Table(from)) => merge(into, from),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}

/// TOML reads `service.name = "x"` as a table in a table, and the attribute has a dotted name.
pub(super) fn flatten(table: Table, prefix: &str) -> Table {
    let entries = table.into_iter().flat_map(|(key, value)| match value {
        Value::Table(inner) => flatten(inner, &format!("{prefix}{key}.")),
        value => Table::from_iter([(format!("{prefix}{key}"), value)]),
    });
    entries.collect()
}

/// Makes the paths in a file relative to that file.
fn anchor_paths(table: &mut Table, folder: &Path) {
    for (key, value) in table.iter_mut() {
        match value {
            // What these hold is not ours to interpret.
            Value::Table(_) if ["config", "only", "resource"].contains(&&**key) => {}
            Value::Table(inner) => anchor_paths(inner, folder),
            Value::String(path) => {
                let file = key == "target" && path != "-" && !path.contains(':');
                if file || key == "path" || key == "dir" || key.ends_with("_file") {
                    *path = folder.join(&*path).to_string_lossy().into();
                }
            }
            _ => {}
        }
    }
}

/// The defaults as a tree. An empty table in it takes any key.
fn known_keys() -> serde_json::Value {
    let mut config = Config::default();
    config.plugins.insert(ANY.into(), Plugin::default());
    config.outputs.insert(ANY.into(), Output::default());
    config.sampling.models.insert(ANY.into(), Rule::default());
    serde_json::to_value(config).unwrap_or_default()
}

fn check_keys(
    table: &Table,
    known: &serde_json::Value,
    all: &serde_json::Value,
    prefix: &str,
) -> Result<(), String> {
    let Some(known) = known.as_object().filter(|known| !known.is_empty()) else {
        return Ok(());
    };
    for (key, value) in table {
        let path = format!("{prefix}{key}");
        match (known.get(key).or(known.get(ANY)), value) {
            (Some(known), Value::Table(inner)) => check_keys(inner, known, all, &(path + "."))?,
            (Some(_), _) => {}
            (None, _) => return Err(unknown(path, value, all)),
        }
    }
    Ok(())
}

fn unknown(mut path: String, mut value: &Value, all: &serde_json::Value) -> String {
    while let Some((key, inner)) = value.as_table().and_then(|table| table.iter().next()) {
        (path, value) = (format!("{path}.{key}"), inner);
    }
    let name = path
        .split('.')
        .nth(1)
        .filter(|_| path.split('.').count() > 2);
    let candidates = leaves(all, "")
        .into_iter()
        .map(|key| match (name, key.split('.').nth(1)) {
            (Some(name), Some(ANY)) => key.replace(ANY, name),
            _ => key,
        });
    let nearest = text::nearest(&path, candidates).unwrap_or_default();
    match (path.split('.').next(), name) {
        (Some("plugins"), Some(name)) => format!(
            "unknown setting `{path}`; the nearest is `{nearest}`, and the plugin's own settings \
             go under `plugins.{name}.config`"
        ),
        _ => format!("unknown setting `{path}`; the nearest is `{nearest}`"),
    }
}

fn leaves(tree: &serde_json::Value, path: &str) -> Vec<String> {
    match tree.as_object().filter(|table| !table.is_empty()) {
        Some(table) => (table.iter())
            .flat_map(|(key, inner)| leaves(inner, &format!("{path}{key}.")))
            .collect(),
        None => vec![path.trim_end_matches('.').into()],
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_unknown_key_names_the_nearest_known_one() {
        for (typed, nearest) in [
            ("sampling.rat", "sampling.rate"),
            ("samplng.rate", "sampling.rate"),
            ("rate", "sampling.rate"),
            ("http.content", "record.content"),
            ("plugins.genai.on_eror", "plugins.genai.on_error"),
            ("output.main.gzip", "outputs.main.gzip"),
        ] {
            let error = Layers::default().set(typed, "1").unwrap_err();
            let expected = format!("unknown setting `{typed}`; the nearest is `{nearest}`");
            assert!(error.starts_with(&expected), "{error}");
        }
    }

    #[test]
    fn a_choice_is_read_in_any_case() {
        for (key, choice) in [
            ("sampling.parent", "Force"),
            ("sampling.level", "Tensors"),
            ("metrics.kind", "OTLP-gRPC"),
            ("metrics.temporality", "DELTA"),
            ("collect.other_signals", "Discard"),
            ("plugins.genai.on_error", "Drop"),
            ("outputs.main.requests", "All"),
            ("outputs.main.kind", "OTLP-JSON"),
            ("http.routes.'/Ask'", "Messages"),
        ] {
            let read = |choice: &str| {
                let mut layers = Layers::default();
                layers.set(key, choice).unwrap();
                layers.config().unwrap()
            };
            assert_eq!(read(choice), read(&choice.to_lowercase()));
        }
    }

    #[test]
    fn a_wrong_value_names_its_key_and_what_would_do() {
        for (key, value, expected) in [
            (
                "sampling.rate",
                "-1",
                "sampling.rate: invalid value: integer `-1`",
            ),
            ("sampling.level", "all", "use OFF, TIMESTAMPS or TENSORS"),
            ("sampling.parent", "obey", "`follow`, `ignore`, `force`"),
            ("record.max_trace_age", "30", "such as \"250ms\""),
            ("http.max_body_size", "1 furlong", "such as 65536"),
            ("sampling", "3", "expected a table of settings"),
        ] {
            let error = Layers::default().set(key, value).unwrap_err();
            assert!(
                error.starts_with(key) && error.contains(expected),
                "{error}"
            );
        }
    }

    #[test]
    fn a_flag_needs_no_quotes_and_replaces_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("spanloom.toml");
        let file = "\u{feff}[sampling]\r\nrate = 5\r\n[resource]\r\nservice.name = 'a'\r\n\
                    [outputs.waterfall]\r\ntarget = 'out.txt'\r\nmax_queue_size = '1.5 MiB'\r\n";
        std::fs::write(&path, file).unwrap();
        let mut layers = Layers::default();
        layers.file(&path).unwrap();
        layers.set("sampling.rate", "7").unwrap();
        layers.set("resource.service.name", "my gateway").unwrap();
        layers.set("plugins.p.sha256", "1234").unwrap();

        let config = layers.config().unwrap();
        assert_eq!(config.sampling.rate, Some(7));
        assert_eq!(config.resource["service.name"].as_str(), Some("my gateway"));
        assert_eq!(config.plugins["p"].sha256.as_deref(), Some("1234"));
        let output = &config.outputs["waterfall"];
        assert_eq!(Path::new(&output.target), folder.path().join("out.txt"));
        assert_eq!(output.max_queue_size.0, 3 << 19);
    }

    #[test]
    fn the_manual_lists_every_setting() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
        let manual = std::fs::read_to_string(path).unwrap();
        for key in leaves(&known_keys(), "") {
            let short = key.rsplit("NAME.").next().unwrap();
            assert!(
                manual.contains(&format!("`{short}`")),
                "{key} is not in the manual"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_that_is_set_stays_that_text(text in "\\PC{0,4}[\"'\\[{=#\n\\\\]{0,2}[a-z]{1,3} ") {
            let mut layers = Layers::default();
            layers.set("outputs.a.target", &format!("/{text}")).unwrap();
            prop_assert_eq!(&layers.config().unwrap().outputs["a"].target[1..], text);
        }
    }
}
