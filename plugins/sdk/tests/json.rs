//! The view of an outline agrees with `serde_json`.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;
use spanloom_plugin::api::{Document, Json};

fn any_json() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-999..999).prop_map(|eighths| Value::from(f64::from(eighths) / 8.0)),
        r#"[a-c"\\\n{\],:é😀 ]{0,9}"#.prop_map(Value::from),
    ];
    scalar.prop_recursive(4, 40, 5, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
            prop::collection::vec(("[a-c]{0,2}", inner), 0..5).prop_map(Value::from_iter),
        ]
    })
}

fn agrees(json: Json<'_>, value: &Value) -> bool {
    let inside = match value {
        Value::Object(all) => all.iter().all(|(name, one)| agrees(json.get(name), one)),
        Value::Array(all) => {
            json.elements().count() == all.len()
                && json.elements().zip(all).all(|(own, one)| agrees(own, one))
        }
        _ => true,
    };
    inside
        && !json.get("absent").exists()
        && json.raw().unwrap_or("null").parse::<Value>().ok().as_ref() == Some(value)
        && json.text().as_deref() == value.as_str()
        && json.boolean() == value.as_bool()
        && json.int() == value.as_i64()
        && json.double() == value.as_f64()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_value_is_found(value in any_json()) {
        for text in [format!("{value}"), format!("{value:#}")] {
            prop_assert!(agrees(Document::new(&text).root(), &value));
        }
    }

    #[test]
    fn other_text_causes_no_panic(text in r#"[\[\]{}",:\\a1é ]{0,20}"#) {
        let document = Document::new(&text);
        for json in document.root().elements() {
            prop_assert!(json.get("a").string().len() <= text.len());
        }
    }
}
