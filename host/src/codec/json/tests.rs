//! The scanner and the outliner against `serde_json`, on documents that are split at every point.

use std::sync::Arc;

use proptest::prelude::*;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::*;
use crate::support::budget::Budget;
use crate::support::testing;

fn outliner(fields: &[(&str, Use)], content_limit: Option<usize>) -> Outliner {
    let fields = Vec::from_iter(
        fields
            .iter()
            .map(|(pointer, purpose)| (Pointer::pattern(pointer), purpose.clone())),
    );
    let allowance = Allowance::new(&Budget::new(1 << 24), 1 << 24);
    Outliner::new(
        Arc::new(Pointers::new(&fields).unwrap()),
        content_limit,
        allowance,
    )
}

/// Says whether the chunks are one valid document.
fn scan<'a>(chunks: impl IntoIterator<Item = &'a [u8]>, outliner: &mut Outliner) -> bool {
    let mut scanner = Scanner::default();
    outliner.reset();
    let mut chunks = chunks.into_iter().chain([&b" "[..]]);
    while let Some(chunk) = chunks.next() {
        match scanner.push(chunk, outliner) {
            Progress::Unfinished => {}
            Progress::Failed(..) => return false,
            Progress::Finished(length) => {
                let mut rest = chunk[length..].iter().chain(chunks.flatten());
                return rest.all(|byte| b" \t\r\n".contains(byte));
            }
        }
    }
    false
}

fn outline(document: &Value, fields: &[(&str, Use)], content_limit: Option<usize>) -> Value {
    let mut outliner = outliner(fields, content_limit);
    assert!(scan([document.to_string().as_bytes()], &mut outliner));
    serde_json::from_slice(&outliner.outline.json).unwrap()
}

fn measures(text: &str, fields: &[(&str, Use)], size: usize) -> Vec<u64> {
    let mut outliner = outliner(fields, None);
    assert!(scan(text.as_bytes().chunks(size), &mut outliner));
    outliner
        .outline
        .measures
        .iter()
        .map(|measure| measure.value)
        .collect()
}

#[test]
fn only_what_is_declared_is_shown() {
    let document = json!({
        "model": "m", "user": "ann", "n": 2, "seed": 7, "stream": true, "empty": "",
        "messages": [{"content": "hello", "image": "AAAA"}], "usage": {"in": {"cached": 3}},
        "data": [{"id": "a"}, {"id": "b", "x": 1}, {"id": "c"}],
    });
    let fields = [
        ("/model", Use::Scalar),
        ("/user", Use::Number),
        ("/n", Use::Number),
        ("/seed", Use::Shape),
        ("/stream", Use::Shape),
        ("/empty", Use::Text),
        ("/messages", Use::Content),
        ("/messages/*/image", Use::Omit),
        ("/usage", Use::Json),
        ("/data/1/id", Use::Scalar),
    ];
    let mut expected = json!({
        "model": "m", "user": "\0", "n": 2, "seed": 0, "stream": true, "empty": "",
        "messages": [], "usage": {"in": {"cached": 3}}, "data": [null, {"id": "b"}],
    });
    assert_eq!(outline(&document, &fields, None), expected);
    expected["messages"] = json!([{"content": "hello", "image": "\0"}]);
    assert_eq!(outline(&document, &fields, Some(99)), expected);
}

#[test]
fn non_finite_numbers_become_text_and_escaped_names_match() {
    let mut outliner = outliner(&[("/model", Use::Json)], None);
    assert!(scan(
        [&br#"{"mod\u0065l": [NaN, -Infinity, "NaN"]}"#[..]],
        &mut outliner
    ));
    assert_eq!(
        outliner.outline.json,
        br#"{"mod\u0065l":["NaN","-Infinity","NaN"]}"#
    );
}

#[test]
fn lists_and_base64_are_measured() {
    let fields = [("/*", Use::Length(0)), ("/*", Use::Base64Length(1))];
    assert_eq!(
        measures(
            r#"[[1.5, [2, 3], "a"], [], "AAA\/AA==", {"a": 1}]"#,
            &fields,
            3
        ),
        [3, 0, 4]
    );
}

#[test]
fn a_hash_leaves_out_white_space_and_the_named_members() {
    let fields = [("/*", Use::Hash(0, ["mark".to_owned()].into()))];
    let text = r#"[{"a":[{"b":"c"}]}, { "mark":{"x":[1]}, "a": [ {"b": "c", "mark": 1} ] }, {"a":[{"b":"d"}]}, {"a":[{"bc":""}]}]"#;
    let [plain, marked, other_text, other_name] = measures(text, &fields, 5)[..] else {
        panic!("expected four hashes");
    };
    assert!(plain == marked && plain != other_text && plain != other_name);
}

#[test]
fn depth_has_a_limit_and_costs_no_stack() {
    let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    let mut outliner = outliner(&[("", Use::Json)], None);
    assert!(scan([nested(1 << 17).as_bytes()], &mut outliner));
    assert!(outliner.is_truncated && outliner.outline.json.len() < 300);
    assert!(!scan([nested((1 << 17) + 1).as_bytes()], &mut outliner));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_whole_copy_equals_the_document_wherever_it_is_split(document in testing::json(), is_pretty: bool) {
        let text = if is_pretty { format!("{document:#}") } else { document.to_string() };
        let mut outliner = outliner(&[("", Use::Json), ("", Use::Hash(0, [].into()))], None);
        let mut hashes = Vec::new();
        for middle in 0..=text.len() {
            let (first, second) = text.as_bytes().split_at(middle);
            prop_assert!(scan([first, second], &mut outliner));
            prop_assert_eq!(String::from_utf8_lossy(&outliner.outline.json), document.to_string());
            hashes.extend(outliner.outline.measures.iter().map(|measure| measure.value));
        }
        hashes.dedup();
        prop_assert_eq!(hashes.len(), 1);
    }

    #[test]
    fn a_string_is_valid_if_serde_json_says_so(
        inside in r#"(a{0,70}|\\{1,5}|\\["nt/ux]|\\u[0-9aFg]{3,4}|\\\\|é|\n|\x1f){0,12}"#,
    ) {
        let text = format!("\"{inside}\"");
        let expected = serde_json::from_str::<IgnoredAny>(&text).is_ok();
        let mut outliner = outliner(&[], None);
        for middle in 0..=text.len() {
            let (first, second) = text.as_bytes().split_at(middle);
            prop_assert_eq!(scan([first, second], &mut outliner), expected, "split at {}", middle);
        }
    }

    #[test]
    fn a_damaged_document_is_valid_if_serde_json_says_so(
        document in testing::json(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), r#"[\[\]{},:"\\0-2eE.+\- nt]?"#), 1..3),
        size in 1..80usize,
    ) {
        let mut bytes = format!("[{document}]").into_bytes();
        for (place, new) in edits {
            let place = place.index(bytes.len());
            bytes.splice(place..=place, new.bytes());
        }
        // Taking its quotes away makes a word of a text.
        prop_assume!(!bytes.windows(3).any(|word| word == b"NaN" || word == b"Inf"));
        let expected = serde_json::from_slice::<IgnoredAny>(&bytes).is_ok();
        prop_assert_eq!(scan(bytes.chunks(size), &mut outliner(&[("", Use::Json)], None)), expected);
    }

    #[test]
    fn a_capture_finds_what_serde_json_finds(names in prop::collection::vec("[a~/12]{0,2}", 3), asked in "(/([a12]|~[01]){0,2}){1,4}") {
        let document = json!({&names[0]: {&names[1]: [7, {&names[2]: "x"}]}, "1": [0, true]});
        let escaped = Vec::from_iter(names.iter().map(|name| name.replace('~', "~0").replace('/', "~1")));
        for pointer in [asked, format!("/{}/{}/1/{}", escaped[0], escaped[1], escaped[2])] {
            let mut outliner = outliner(&[(&pointer, Use::Capture(4))], None);
            prop_assert!(scan(document.to_string().as_bytes().chunks(2), &mut outliner));
            let scalar = document.pointer(&pointer).filter(|value| !value.is_array() && !value.is_object());
            prop_assert_eq!(outliner.captured, Vec::from_iter(scalar.map(|value| (4, value.to_string().into()))));
            prop_assert_eq!(outliner.outline.json, b"{}");
        }
    }

    #[test]
    fn a_long_text_is_cut_just_after_its_limit(text in "[aé\n\u{1}中\u{1F600}]{0,60}", limit in 0..40usize, is_ascii: bool, size in 1..30usize) {
        let escaped: String = text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
        let written = if is_ascii { format!("\"{escaped}\"") } else { json!(text).to_string() };
        let mut outliner = outliner(&[("", Use::Text)], Some(limit));
        prop_assert!(scan(written.as_bytes().chunks(size), &mut outliner));
        let kept: String = serde_json::from_slice(&outliner.outline.json).unwrap();
        prop_assert_eq!(kept, &text[..text.ceil_char_boundary(limit + 1)]);
    }
}
