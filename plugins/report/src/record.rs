//! The elements of the page's JSON array. `page/src/records.ts` has the same types.

use latency::Explanation;
use serde::Serialize;
use serde_json::Value as Json;
use serde_json::value::RawValue;

pub(crate) const SEPARATOR: &str = ",\n";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Record<'a> {
    /// The dictionary, the numbers of traces and the clock begin anew.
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
    /// How many traces the host has had besides its recent ones.
    Forgotten(i64),
    /// Since the start.
    LeftOut {
        requests: u64,
        models: Option<String>,
    },
}

/// What one call writes.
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

/// The JSON stands in a `<script>` element, which only a `<` can end.
pub(crate) fn escaped(json: String) -> String {
    if json.contains('<') {
        json.replace('<', "\\u003c")
    } else {
        json
    }
}
