//! Finds the ranges to mask in plain text.
//!
//! Each pattern is one pass of a finite automaton. No built-in pattern can read far past the end of a match
//! more than once, so the whole search takes linear time.

use std::ops::Range;

use regex::Regex;

use crate::cards;

/// `WESTERN` is Latin, Greek and Cyrillic, and `EASTERN` the letters of other scripts. Each part of an email
/// address must use only one of the two, since Chinese text puts no space before an address.
const WESTERN: &str = r"A-Za-z0-9\x{C0}-\x{52F}";
const EASTERN: &str = r"\x{530}-\x{1FFF}\x{3040}-\x{D7FF}";

const PHONE: &str = r"\+[1-9](?:[ \x{A0}.()/-]{0,2}[0-9]){7,14}";
const JWT: &str = r"eyJ[A-Za-z0-9_-]{5,}\.[A-Za-z0-9_-]{2,}\.[A-Za-z0-9_.-]*";
/// A truncated key matches to the end of the text.
const PRIVATE_KEY: &str = r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?s:.*?)(?:-----END [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----|$)";
/// A key must start a word, or "task-force-…" would match `sk-`. An escaped `\n` is also a word boundary.
const API_KEY: &str = concat!(
    r"(?:(?-u:\b)|_|\\[nrt])(?:",
    r"(?:sk-|[sr]k_live_|[sr]k_test_|gsk_|xai-|pplx-|nvapi-|r8_|hf_|gh[pousr]_|github_pat_|glpat-",
    r"|xox[abeprs]-|npm_|pypi-|AIza|ya29\.)[A-Za-z0-9_-]{20,}",
    r"|A[KS]IA[A-Z0-9]{16})",
);
/// A key with no recognisable format is detected by the name before it. Only the key is masked.
const KEY_NAME: &str = r"(?i-u:api[ _-]?key|access[ _-]?key|secret(?:[ _-]?key)?|token|password)";
const KEY: &str = r"[A-Za-z0-9/+_.~-]{20,}={0,2}";

pub(crate) struct Finder {
    patterns: Vec<Regex>,
    named_key: Regex,
    member_name: Regex,
    member_value: Regex,
}

impl Finder {
    pub(crate) fn new(own_patterns: &[String]) -> Result<Self, String> {
        let compile = |pattern: &str| {
            Regex::new(pattern).map_err(|error| {
                // The error message shows the pattern over several lines, and ends with the cause.
                let message = error.to_string();
                let cause = message.lines().last().unwrap_or_default();
                format!(
                    "the pattern `{pattern}` cannot be used: {}",
                    cause.trim_start_matches("error: ")
                )
            })
        };
        let label = format!("(?:[{WESTERN}-]+|[{EASTERN}]+)");
        let email = format!(
            r"(?:[{WESTERN}_%+-][{WESTERN}._%+'-]*|[{EASTERN}]+)(?:@|%40)(?:{label}\.)+(?:[{WESTERN}&&[^0-9]]{{2,}}|[{EASTERN}]{{2,}})"
        );
        let built_in = [&*email, PHONE, JWT, PRIVATE_KEY, API_KEY];
        let all = built_in
            .into_iter()
            .chain(own_patterns.iter().map(String::as_str));
        Ok(Self {
            patterns: all.map(compile).collect::<Result<_, _>>()?,
            named_key: compile(&format!(
                r#"(?:(?i-u:bearer )|{KEY_NAME}["']? {{0,3}}[:=] {{0,3}}["']?){KEY}"#
            ))?,
            member_name: compile(&format!(r#"{KEY_NAME}"$"#))?,
            member_value: compile(&format!(r#"^"{KEY}"?$"#))?,
        })
    }

    /// Whether a member of a JSON object holds a secret key. `name` and `value` include their quotes.
    pub(crate) fn is_named_key(&self, name: &str, value: &str) -> bool {
        self.member_value.is_match(value) && self.member_name.is_match(name)
    }

    /// The ranges to mask, sorted and non-overlapping.
    pub(crate) fn find(&self, text: &str) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        for pattern in &self.patterns {
            let matches = pattern.find_iter(text).map(|one| one.range());
            found.extend(matches.filter(|range| !range.is_empty()));
        }
        for named in self.named_key.find_iter(text) {
            let name = named
                .as_str()
                .trim_end_matches('=')
                .rfind([' ', ':', '=', '"', '\'']);
            found.push(named.start() + name.map_or(0, |end| end + 1)..named.end());
        }
        cards::find(text, &mut found);
        // `found` consists of a few sorted runs, which the stable sort only has to merge.
        found.sort_by_key(|range| range.start);
        found.dedup_by(|next, earlier| {
            let overlaps = next.start < earlier.end;
            if overlaps {
                earlier.end = earlier.end.max(next.end);
            }
            overlaps
        });
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> Vec<&str> {
        let finder = Finder::new(&[r"ACCT-\d{8}".into(), "z*".into()]).unwrap();
        finder
            .find(text)
            .into_iter()
            .map(|range| &text[range])
            .collect()
    }

    #[test]
    fn each_kind_is_found_whole_and_alone() {
        let key = |prefix: &str| format!("{prefix}{}", "aB3".repeat(12));
        let keys = ["sk-proj-", "sk-ant-api03-", "hf_", "ghp_", "xoxb-", "AIza"].map(key);
        let private_key = [
            "-----BEGIN RSA PRIVATE",
            " KEY-----\nMIIE\n-----END RSA PRIVATE",
            " KEY-----",
        ]
        .concat();
        let others = [
            "ann.o'neil+x@mail.example.co.uk",
            "jürgen@bücher.example",
            "ann%40example.com",
            "4111111111111111",
            "4111 1111 1111 1111",
            "3782-822463-10005",
            "+44 (0)20 7946 0958",
            "+14155550123",
            "AKIAIOSFODNN7EXAMPLE",
            "eyJhbGciOiJub25lIn0.eyJhIjoxfQ.c2ln",
            "ACCT-12345678",
            &private_key,
        ];
        for secret in keys.iter().map(String::as_str).chain(others) {
            for around in ["§", "see §, 12 more", "请联系§获取", "'§'"] {
                assert_eq!(found(&around.replace('§', secret)), [secret], "{around}");
            }
        }
        assert_eq!(
            found("12 4111 1111 1111 1111 12/29 737"),
            ["4111 1111 1111 1111"]
        );
        assert_eq!(found("写信给，用户@例子.中国。"), ["用户@例子.中国"]);
        for lead in ["Bearer ", "AWS_SECRET_ACCESS_KEY=", "'api_key': '"] {
            assert_eq!(found(&key(lead)), [key("")]);
        }
    }

    #[test]
    fn what_only_looks_like_one_stays() {
        for text in [
            "4111111111111112",
            "1767225600008 1767225600000000008",
            "0.4111111111111111",
            "a3f4111111111111111c9",
            "23 45 67 89 10 11 12 13 14 15 16 17",
            "2026-12-29T17:00:00+01:00",
            "the task-force-for-better-model-names",
            "react@18.2.0 and claude@20240229",
            "max_tokens: 100",
        ] {
            assert_eq!(found(text), [""; 0], "{text}");
        }
    }

    #[test]
    fn a_wrong_pattern_is_named_with_its_cause() {
        let error = Finder::new(&["(a".into()]).err().unwrap();
        assert_eq!(error, "the pattern `(a` cannot be used: unclosed group");
    }
}
