//! Packed edits and declarations from a plugin that gets them wrong: that call fails, and no other.

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::spans::Span;
use crate::support::{Rig, builder, repository, seeded};

/// It has characters of one to four bytes.
const TEXT: &str = "aé€😀bc";

fn forger(settings: &[(&str, &str)]) -> Rig {
    let common = [
        ("record.max_value_size", "1MiB"),
        ("plugins.forger.timeout", "1m"),
    ];
    let settings = [&common, settings].concat();
    Rig::with(|_| builder(&settings).plugin(repository("tests/fixtures/forger.wasm")))
}

/// The two spans of a trace that carried this order.
fn carry_out(rig: &Rig, order: &Value) -> [Span; 2] {
    let span = rig.host.tracer().request("first").start();
    span.set_attribute("order", order.to_string());
    span.set_attribute("gen_ai.prompt", "SECRET");
    span.child("second").start().set_attribute("a", 0);
    span.end();
    rig.spans().try_into().unwrap()
}

/// Whether the call failed. If so the trace is as it was, and the next call succeeds.
fn fails(rig: &Rig, order: &Value) -> bool {
    let [first, second] = carry_out(rig, order);
    if first["spanloom.failed_plugins"].is_null() {
        return false;
    }
    let expected = json!({
        "order": order.to_string(), "gen_ai.prompt": "SECRET", "spanloom.failed_plugins": ["forger"],
    });
    assert_eq!((&*first.name, &first.attributes), ("first", &expected));
    assert_eq!(
        (&*second.name, &second.attributes),
        ("second", &json!({"a": 0}))
    );

    let healthy = json!({"edits": [set(0, json!({"Declared": 0}), json!({"Int": 1}))]});
    assert_eq!(carry_out(rig, &healthy)[0]["declared"], 1);
    true
}

fn failures(rig: &Rig) -> u64 {
    let plugins = rig.host.stats().plugins;
    let forger = plugins.iter().find(|one| one.name == "forger").unwrap();
    forger.failures
}

fn word((low, high): (u32, u32)) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn set(span: u32, key: Value, value: Value) -> Value {
    json!({"Set": [{"Attributes": span}, {"key": key, "value": value, "sensitive": false}]})
}

fn range((start, end): (u32, u32)) -> Value {
    json!({"start": start, "end": end})
}

/// Mostly one that is right.
fn index(count: u32) -> impl Strategy<Value = u32> {
    prop_oneof![30 => 0..count, 1 => Just(count), 1 => any::<u32>()]
}

fn text_range() -> impl Strategy<Value = (u32, u32)> {
    let whole = prop::sample::select(vec![(0, 1), (1, 3), (3, 10), (0, 12), (12, 12)]);
    prop_oneof![20 => whole, 2 => (0..14u32, 0..14u32), 1 => any::<(u32, u32)>()]
}

#[derive(Clone, Debug)]
enum Edit {
    Set((u32, u32), (u32, u32)),
    SetDeclared(u32),
    Remove((u32, u32)),
    Rename((u32, u32)),
}

/// The name and attributes that the edits give the second span, unless one of them is wrong.
fn expected(edits: &[(u32, Edit)]) -> Option<(String, Value)> {
    let text = |&(start, end): &(u32, u32)| TEXT.get(start as usize..end as usize);
    let mut spans = [("first", json!({})), ("second", json!({"a": 0}))];
    for (span, edit) in edits {
        let (name, attributes) = spans.get_mut(*span as usize)?;
        match edit {
            Edit::Set(key, value) => attributes[text(key)?] = text(value)?.into(),
            Edit::SetDeclared(0) => attributes["declared"] = true.into(),
            Edit::SetDeclared(_) => return None,
            Edit::Remove(key) => drop(attributes.as_object_mut()?.remove(text(key)?)),
            Edit::Rename(new) => *name = text(new)?,
        }
    }
    let [_, (name, attributes)] = spans;
    Some((name.into(), attributes))
}

#[test]
fn edits_apply_in_order_unless_one_names_what_is_not_there() {
    let edit = prop_oneof![
        (text_range(), text_range()).prop_map(|(key, value)| Edit::Set(key, value)),
        index(1).prop_map(Edit::SetDeclared),
        text_range().prop_map(Edit::Remove),
        text_range().prop_map(Edit::Rename),
    ];
    let rig = forger(&[]);
    let edits = prop::collection::vec((index(2), edit), 0..10);
    let result = seeded(300).run(&edits, |edits| {
        let text = |at| json!({"Text": range(at)});
        let packed = edits.iter().map(|&(span, ref edit)| match *edit {
            Edit::Set(key, value) => set(span, text(key), text(value)),
            Edit::SetDeclared(id) => set(span, json!({"Declared": id}), json!({"Boolean": true})),
            Edit::Remove(key) => json!({"Remove": [{"Attributes": span}, text(key)]}),
            Edit::Rename(name) => json!({"SetName": [span, range(name)]}),
        });
        let flat = edits.iter().flat_map(|&(span, ref edit)| match *edit {
            Edit::Set(key, value) => [word((0, span)), word(key), 0, word(value)],
            Edit::SetDeclared(id) => [word((0, span)), word((id, u32::MAX)), 1, 1],
            Edit::Remove(key) => [word((2, span)), word(key), 0, 0],
            Edit::Rename(name) => [word((3, span)), 0, 0, word(name)],
        });
        for order in [
            json!({"edits": Value::from_iter(packed), "text": TEXT}),
            json!({"words": Value::from_iter(flat), "text": TEXT}),
        ] {
            match expected(&edits) {
                Some(expected) => {
                    let [first, second] = carry_out(&rig, &order);
                    prop_assert!(first["spanloom.failed_plugins"].is_null());
                    prop_assert_eq!((second.name, second.attributes), expected);
                }
                None => prop_assert!(fails(&rig, &order)),
            }
        }
        Ok(())
    });
    result.unwrap();
    // Each wrong order fails once in each form.
    let failures = failures(&rig);
    assert!((100..500).contains(&failures), "{failures}");
}

#[test]
fn any_words_are_edits_or_fail_the_call() {
    let rig = forger(&[]);
    let half = || prop_oneof![8 => Just(0), 6 => 0..8u32, 1 => Just(u32::MAX), 1 => any::<u32>()];
    let any_word = (half(), half()).prop_map(word);
    let words = prop_oneof![6 => prop::collection::vec(any_word.clone(), 4), 1 => prop::collection::vec(any_word, 1..9)];
    let result = seeded(200).run(&words, |words| {
        let order = json!({"words": words, "text": TEXT, "values": [{"Ints": [1]}]});
        let is_unknown = words.len() % 4 != 0 || words[0] as u32 > 6 || words[0] >> 32 > 1;
        prop_assert!(fails(&rig, &order) || !is_unknown);
        Ok(())
    });
    result.unwrap();
    let failures = failures(&rig);
    assert!((50..195).contains(&failures), "{failures}");
    assert_eq!(rig.host.stats().panics, 0);
}

#[test]
fn bad_counts_bytes_and_text_take_back_the_edits_before_them() {
    let rig = forger(&[]);
    let memory = prop::collection::vec(
        prop_oneof![9 => Just(0), 3 => 0..6u8, 1 => any::<u8>()],
        256,
    );
    let count = prop_oneof![4 => 0..4u32, 1 => (1u32 << 22)..];
    let text = prop_oneof![3 => Just(TEXT.into()), 1 => prop::collection::vec(any::<u8>(), 12)];
    let text_bytes = prop_oneof![6 => 0..=12u32, 1 => (1u32 << 28)..];
    let calls = (memory, count, text, text_bytes);
    let result = seeded(300).run(&calls, |(memory, count, text, text_bytes)| {
        let is_text =
            (text.get(..text_bytes as usize)).is_some_and(|text| str::from_utf8(text).is_ok());
        let failed = fails(
            &rig,
            &json!({
                "edits": [set(1, json!({"Declared": 0}), json!({"Int": 1}))],
                "raw": {"memory": memory, "count": count, "text": text, "text_bytes": text_bytes},
            }),
        );
        match count {
            0 => prop_assert_eq!(failed, !is_text),
            // Random bytes may happen to be edits.
            1..4 => prop_assert!(failed || is_text),
            _ => prop_assert!(failed),
        }
        Ok(())
    });
    result.unwrap();
    assert_eq!(rig.host.stats().panics, 0);
}

#[test]
fn each_limit_is_where_the_wit_says() {
    let keys = |count| json!({"keys": Value::from_iter((0..count).map(|at| format!("k{at}")))});
    let long_key = |bytes| json!({"keys": ["k".repeat(bytes)]});
    let selections = |count, prefixes| {
        let selection = json!({
            "facts": [], "attributes": vec![""; prefixes], "every_span": true, "events": true,
            "event_attributes": [],
        });
        json!({"selections": vec![selection; count], "snapshots": [0]})
    };
    let entries = |count: u32| {
        let key = |at: u32| json!({"Text": range((4 * at, 4 * at + 4))});
        let edits = (0..count).map(|at| set(1, key(at), json!({"Int": 1})));
        let text: String = (0..count).map(|at| format!("{at:04}")).collect();
        json!({"edits": Value::from_iter(edits), "text": text})
    };
    let transfer = |repeat| {
        let edit = set(1, json!({"Declared": 0}), json!({"Text": range((0, 1000))}));
        json!({"edits": [edit], "text": "x".repeat(1000), "repeat": repeat})
    };
    let rig = forger(&[("plugins.forger.max_transfer", "1MiB")]);
    // A failure gives the next pair a new instance, which has declared one key.
    for (within, past) in [
        (json!({}), json!({"snapshots": [0]})),
        (keys(1023), keys(1024)),
        (long_key(1024), long_key(1025)),
        (selections(16, 1), selections(1, 1)),
        (selections(1, 256), selections(1, 257)),
        (entries(1024), entries(1280)),
        (transfer(500), transfer(2000)),
    ] {
        assert!(!fails(&rig, &within), "{within:.200}");
        assert!(fails(&rig, &past), "{past:.200}");
    }
}

#[test]
fn a_call_that_edits_nothing_pays_for_its_text_and_values_all_the_same() {
    let rig = forger(&[("plugins.forger.max_transfer", "1MiB")]);
    assert!(fails(
        &rig,
        &json!({"text": "x".repeat(1000), "repeat": 2000})
    ));
    let values = json!([{"Text": "x".repeat(1000)}]);
    assert!(!fails(&rig, &json!({"values": values, "repeat": 500})));
    assert!(fails(&rig, &json!({"values": values, "repeat": 2000})));
}

#[test]
fn text_that_an_edit_names_is_paid_for_once() {
    let rig = forger(&[("plugins.forger.max_transfer", "1MiB")]);
    let edit = set(
        1,
        json!({"Declared": 0}),
        json!({"Text": range((0, 10_000))}),
    );
    let order = |repeat| json!({"edits": [edit], "text": "x".repeat(10_000), "repeat": repeat});
    assert!(!fails(&rig, &order(90)));
    assert!(fails(&rig, &order(180)));
}

#[test]
fn packed_edits_need_the_same_grants() {
    let edit = set(0, json!({"Text": range((0, 13))}), json!({"Int": 1}));
    let order = json!({"edits": [edit], "text": "gen_ai.prompt"});
    for (granted, expected) in [("false", json!("SECRET")), ("true", json!(1))] {
        let rig = forger(&[("plugins.forger.content", granted)]);
        assert_eq!(carry_out(&rig, &order)[0]["gen_ai.prompt"], expected);
    }
    let edit = json!({"Remove": [{"Resource": 0}, {"Declared": 0}]});
    assert!(fails(&forger(&[]), &json!({"edits": [edit]})));
}
