//! The elements of the page's JSON array. `page/src/records.ts` has the same types.

use latency::Explanation;
use serde::Serialize;
use serde_json::Value as Json;
use serde_json::value::RawValue;

pub(crate) const SEPARATOR: &str = ",\n";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Record<'a> {
    /// Resets the dictionary, the trace numbering and the clock.
    Start,
    /// The next entries of the dictionary.
    #[serde(rename = "d")]
    Definitions(Vec<Json>),
    /// A trace with its requests.
    #[serde(rename = "t")]
    Trace(Json),
    /// The spans of the trace with this number.
    #[serde(rename = "s")]
    Spans(u64, &'a RawValue),
    Findings(Explanation),
    /// How many traces the host has seen besides the recent ones.
    Forgotten(i64),
    /// What has been left out since `Start`.
    LeftOut {
        requests: u64,
        models: Option<String>,
    },
}

/// The records that one hook call writes.
#[derive(Default)]
pub(crate) struct Piece(String);

impl Piece {
    pub(crate) fn push(&mut self, record: &Record<'_>) {
        if !self.0.is_empty() {
            self.0.push_str(SEPARATOR);
        }
        self.0
            .push_str(&escaped(serde_json::to_string(record).unwrap_or_default()));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

/// Escapes `<`, since the JSON is embedded in a `<script>` element and only a `<` can end that.
pub(crate) fn escaped(json: String) -> String {
    if json.contains('<') {
        json.replace('<', "\\u003c")
    } else {
        json
    }
}
