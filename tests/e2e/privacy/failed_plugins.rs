//! Content goes no further than a plugin that was trusted with it and failed.

use serde_json::json;

use crate::collect::{body, collected, span};
use crate::support::{PROBE, Rig, tenants_chat};

const TRUSTED_PROBE: [(&str, &str); 4] = [
    ("record.content", "true"),
    ("outputs.otlp-json.facts", "true"),
    ("plugins.probe.path", PROBE),
    ("plugins.probe.content", "true"),
];

#[test]
fn a_failure_or_a_pause_leaves_the_trace_without_content() {
    let for_one_output = [("outputs.otlp-json.plugins", "['probe']")];
    for placement in [&[][..], &for_one_output] {
        let rig = Rig::new(&[&TRUSTED_PROBE, placement].concat());
        tenants_chat(&rig, "t", "sound", "canary", false);
        assert!(rig.span().raw.to_string().contains("canary"));

        // The probe fails as the model's name tells it to.
        let mut orders = ["refuse", "loop"]
            .into_iter()
            .chain(std::iter::repeat("panic"));
        let skipped = || {
            rig.host
                .stats()
                .plugins
                .iter()
                .any(|plugin| plugin.skipped > 0)
        };
        while !skipped() {
            tenants_chat(&rig, "t", orders.next().unwrap(), "canary", false);
            let span = rig.span();
            assert!(!span.raw.to_string().contains("canary"), "{span:#?}");
            assert_eq!(span["spanloom.failed_plugins"], json!(["probe"]));
            assert_eq!(span["gen_ai.usage.input_tokens"], 7);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_collected_span_then_keeps_only_its_safe_keys() {
    let attributes =
        json!({"spanloom.fact.llm.request.model": "refuse", "note": "canary", "user.id": "u"});
    let request = [body("s", &[span(1, 0, "s", attributes)])];

    let trusted = collected(&Rig::new(&TRUSTED_PROBE), &request)
        .await
        .remove(0);
    assert_eq!(
        [&trusted["note"], &trusted["user.id"]],
        [&json!(null), &json!("u")]
    );

    let untrusted = Rig::new(&[("plugins.probe.path", PROBE)]);
    assert_eq!(collected(&untrusted, &request).await[0]["note"], "canary");
}
