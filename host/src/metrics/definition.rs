//! What a plugin says of an instrument, and the rules for that.

use crate::support::text;

const MAX_LABELS: usize = 16;
const MAX_BUCKETS: usize = 64;
const MAX_NAME_BYTES: usize = 128;
const MAX_UNIT_BYTES: usize = 32;
const MAX_DESCRIPTION_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Definition {
    pub(crate) name: String,
    pub(crate) unit: String,
    pub(crate) description: String,
    pub(crate) kind: Kind,
    /// Keys of the measured span's attributes.
    pub(crate) labels: Vec<String>,
    /// Default label values, each used unless `labels` supplies a value for its key.
    pub(crate) fixed_labels: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Counter,
    /// With the upper bounds of its buckets.
    Histogram(Vec<f64>),
}

impl Definition {
    pub(super) fn check(&self) -> Result<(), String> {
        check_name(&self.name)?;
        if self.name.to_ascii_lowercase().starts_with("spanloom") {
            return Err("names that begin with `spanloom` are the host's; choose another".into());
        }
        if !self.unit.is_ascii()
            || self.unit.len() > MAX_UNIT_BYTES
            || self.description.len() > MAX_DESCRIPTION_BYTES
        {
            return Err(format!(
                "a unit has up to {MAX_UNIT_BYTES} ASCII characters, and a description up to {MAX_DESCRIPTION_BYTES} bytes"
            ));
        }
        if let Kind::Histogram(buckets) = &self.kind {
            check_buckets(buckets)?;
        }
        let (keys, values): (Vec<_>, Vec<_>) = self.fixed_labels.iter().cloned().unzip();
        if values.iter().any(|value| value.len() > MAX_NAME_BYTES) {
            return Err(format!(
                "a fixed label's value has up to {MAX_NAME_BYTES} bytes"
            ));
        }
        check_labels(&self.labels).and(check_labels(&keys))
    }

    /// Prometheus writes `_` for a `.` or a `-`, and OpenTelemetry ignores case.
    pub(super) fn shares_a_name_with(&self, other: &Self) -> bool {
        let plain = |name: &str| name.to_ascii_lowercase().replace(['.', '-'], "_");
        plain(&self.name) == plain(&other.name)
    }

    /// Merges this definition into the existing metric `earlier`, adopting its buckets and description.
    pub(super) fn join(&mut self, earlier: &Self) -> Result<(), String> {
        let is_counter = |one: &Self| one.kind == Kind::Counter;
        if (&self.name, &self.unit, is_counter(self))
            != (&earlier.name, &earlier.unit, is_counter(earlier))
        {
            return Err(format!(
                "`{}` exists with another kind, unit or spelling; rename one, or restart",
                earlier.name
            ));
        }
        self.kind = earlier.kind.clone();
        self.description = earlier.description.clone();
        Ok(())
    }
}

fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    match name.as_bytes() {
        [first, ..]
            if first.is_ascii_alphabetic()
                && name.len() <= MAX_NAME_BYTES
                && name.bytes().all(is_allowed) =>
        {
            Ok(())
        }
        _ => Err(format!(
            "`{}` is not a name; begin with a letter, and use up to {MAX_NAME_BYTES} letters, digits, `_`, `.` and `-`",
            text::printable(text::head(name, MAX_NAME_BYTES))
        )),
    }
}

pub(super) fn check_labels(keys: &[String]) -> Result<(), String> {
    if keys.len() > MAX_LABELS {
        return Err(format!(
            "there are more than {MAX_LABELS} labels; leave some out"
        ));
    }
    if keys.iter().any(|key| key == "le") {
        return Err("`le` is Prometheus's label for buckets; choose another".into());
    }
    keys.iter().try_for_each(|key| check_name(key))
}

pub(super) fn check_buckets(bounds: &[f64]) -> Result<(), String> {
    let rises = bounds.is_sorted_by(|a, b| a < b) && bounds.iter().all(|bound| bound.is_finite());
    match rises && (1..=MAX_BUCKETS).contains(&bounds.len()) {
        true => Ok(()),
        false => Err(format!(
            "buckets are 1 to {MAX_BUCKETS} finite numbers, each greater than the one before"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counter(name: &str, unit: &str) -> Definition {
        Definition {
            name: name.into(),
            unit: unit.into(),
            description: String::new(),
            kind: Kind::Counter,
            labels: Vec::new(),
            fixed_labels: Vec::new(),
        }
    }

    #[test]
    fn a_definition_that_would_spoil_the_page_is_refused() {
        assert_eq!(counter("a.b-c_1", "s").check(), Ok(()));
        for name in ["", "1a", "a b", "a\n", "é", "Spanloom_x", &"a".repeat(129)] {
            assert!(counter(name, "").check().is_err(), "{name}");
        }
        for buckets in [
            &[][..],
            &[1.0, 1.0],
            &[2.0, 1.0],
            &[f64::NAN],
            &[f64::INFINITY],
        ] {
            assert!(check_buckets(buckets).is_err(), "{buckets:?}");
        }
        assert!(check_labels(&["le".into()]).is_err());

        let first = counter("a.b", "s");
        for (name, unit, joins) in [
            ("a.b", "s", true),
            ("a.b", "ms", false),
            ("A_b", "s", false),
        ] {
            let mut later = counter(name, unit);
            assert!(later.shares_a_name_with(&first));
            assert_eq!(later.join(&first).is_ok(), joins, "{name} {unit}");
        }
    }
}
