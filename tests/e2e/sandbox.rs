//! A plugin that misbehaves harms only its own edits.

use bytes::Bytes;
use http::Response;
use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};

use crate::support::process::Process;
use crate::support::{CHAT, PATIENCE, PROBE, Rig, builder, eventually, net, post, spans};

pub(crate) fn with_probe(settings: &[(&str, &str)]) -> Rig {
    Rig::with(|_| builder(settings).plugin(PROBE))
}

fn probe_stats(rig: &Rig) -> spanloom::PluginStats {
    rig.host
        .stats()
        .plugins
        .into_iter()
        .find(|plugin| plugin.name == "probe")
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_changes_no_response_and_is_logged_with_the_plugins_name() {
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(listener, None, async |request| {
        Response::new(Full::<Bytes>::new(
            request.collect().await.unwrap().to_bytes(),
        ))
    }));
    let (mut process, proxy) =
        Process::proxy(upstream, &["--plugin", PROBE, "--output=otlp-json=-"], &[]);
    let faults = [
        ("panic", "it panicked"),
        ("loop", "it ran past its `timeout`"),
        ("recurse", "it overflowed its stack"),
        ("grow", "it wants "),
    ];
    for model in faults.iter().flat_map(|&(fault, _)| [fault, "well"]) {
        let body = json!({"model": model}).to_string();
        let answer = net::send(proxy, post(CHAT, body.clone())).await;
        assert_eq!(
            (answer.status().as_u16(), answer.body()),
            (200, &body.into())
        );
    }

    let ended = process.stop();
    let spans = spans::from_json_lines(&ended.stdout);
    assert_eq!(spans.len(), 2 * faults.len());
    for ((fault, cause), pair) in faults.iter().zip(spans.chunks(2)) {
        assert!(
            ended
                .stderr
                .contains(&format!("plugin probe failed: {cause}")),
            "{}",
            ended.stderr
        );
        assert_eq!(
            (&pair[0].name, pair[0].under("probe.")),
            (&format!("chat {fault}"), json!({}))
        );
        assert_eq!(pair[0]["spanloom.failed_plugins"], json!(["probe"]));
        // The next trace is an instance's first.
        assert_eq!(
            (&pair[1]["probe.calls"], pair[1].under("spanloom.")),
            (&json!(1), json!({}))
        );
    }
    assert!(
        ended.stderr.contains(r"as ordered \u{1b}[2J"),
        "{}",
        ended.stderr
    );
}

#[test]
fn failures_are_counted_and_an_error_keeps_the_instance() {
    let rig = with_probe(&[]);
    for model in [
        "well",
        "refuse",
        "well",
        "bad-index",
        "well",
        "bad-value",
        "well",
        "flood-edits",
        "well",
    ] {
        rig.chat(model);
    }
    let calls: Value = rig
        .spans()
        .iter()
        .map(|span| span["probe.calls"].clone())
        .collect();
    assert_eq!(calls, json!([1, null, 3, null, 1, null, 1, null, 1]));
    let stats = probe_stats(&rig);
    assert_eq!(
        (stats.calls, stats.failures, stats.instances, stats.skipped),
        (9, 4, 4, 0)
    );
}

#[test]
fn enriching_and_naming_are_one_transaction() {
    let rig = with_probe(&[]);
    rig.chat("edit");
    let [edited, added] = rig.spans().try_into().unwrap();
    assert_eq!(
        (&*edited.name, edited.event_names()),
        ("named after replaced", vec!["added"])
    );
    assert_eq!(
        (&edited.raw["kind"], &edited.raw["status"]["code"]),
        (&json!(5), &json!(1))
    );
    assert_eq!(
        (&edited["gen_ai.operation.name"], &edited.events[0].2),
        (&Value::Null, &json!({"n": 1}))
    );
    assert!(added.is_child_of(&edited) && added["n"] == 2);

    rig.chat("edit-then-fail");
    let span = rig.span();
    assert_eq!(
        (&*span.name, span.event_names()),
        ("chat edit-then-fail", vec!["first"])
    );
    assert_eq!(
        (&span.raw["kind"], &span.raw["status"], span.under("probe.")),
        (&json!(2), &json!({}), json!({}))
    );
    assert_eq!(
        [
            &span["gen_ai.operation.name"],
            &span["gen_ai.request.model"]
        ],
        ["chat", "edit-then-fail"]
    );
}

#[test]
fn a_plugin_that_keeps_trapping_is_paused_and_then_tried_again() {
    let rig = with_probe(&[]);
    (0..500).for_each(|_| rig.chat("panic"));
    assert!(
        rig.spans()
            .iter()
            .all(|span| span["spanloom.failed_plugins"] == json!(["probe"]))
    );
    let stats = probe_stats(&rig);
    assert!(
        stats.failures >= 3 && stats.skipped > 0 && stats.failures + stats.skipped == 500,
        "{stats:?}"
    );
    eventually("the plugin runs again", || {
        rig.chat("well");
        rig.span()["probe.calls"] == 1
    });
}

#[test]
fn a_formatter_that_fails_leaves_a_whole_document_and_the_other_outputs_alone() {
    let rig = Rig::with(|folder| {
        builder(&[])
            .plugin(PROBE)
            .output("probe", folder.join("out.json").display())
    });
    assert_eq!(rig.file("out.json"), "[]");
    for model in ["format-panic", "a", "format-flood", "format-refuse", "b"] {
        rig.chat(model);
    }
    assert_eq!(
        (rig.spans().len(), &*rig.file("out.json")),
        (5, r#"["a","b"]"#)
    );
    rig.host.shutdown(PATIENCE).unwrap();
    assert_eq!(rig.file("out.json"), r#"["a","b","end"]"#);
    let ledger = &rig.host.stats().outputs[0];
    assert_eq!(
        (
            ledger.accepted,
            ledger.delivered,
            ledger.dropped["formatter_failed"]
        ),
        (5, 2, 3)
    );
}

#[test]
fn plugins_run_on_the_hosts_stacks_and_not_the_callers() {
    let small = std::thread::Builder::new().stack_size(256 << 10);
    let failed = small.spawn(|| {
        let rig = with_probe(&[]);
        rig.chat("recurse");
        rig.span()["spanloom.failed_plugins"].clone()
    });
    assert_eq!(failed.unwrap().join().unwrap(), json!(["probe"]));
}

#[test]
fn a_component_that_is_greedy_or_loops_as_it_starts_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let probe = std::fs::read(PROBE).unwrap();
    for (module, cause) in [
        ("(memory 16384)", "its `max_memory` is 67108864"),
        ("(table 10000000 funcref)", "its tables have more than"),
        (
            "(func $f (loop br 0)) (start $f)",
            "it ran past its `timeout`",
        ),
    ] {
        // A component's sections can simply be joined: this puts a module and its instance in a
        // nested component at the end of a working plugin, and instantiates that.
        let nested = wat::parse_str(format!(
            "(component (core module $m {module}) (core instance (instantiate $m)))"
        ));
        let path = folder.path().join("greedy.wasm");
        std::fs::write(&path, with_nested_instance(&probe, &nested.unwrap())).unwrap();
        let settings = [
            ("plugins.greedy.timeout", "5ms"),
            ("plugins.greedy.path", path.to_str().unwrap()),
        ];
        let error = builder(&settings).build().unwrap_err().to_string();
        assert!(
            error.contains("greedy.wasm: it failed while starting") && error.contains(cause),
            "{error}"
        );
    }
}

fn with_nested_instance(outer: &[u8], nested: &[u8]) -> Vec<u8> {
    const COMPONENT: u8 = 4;
    const INSTANCE: u8 = 5;
    let (mut rest, mut components) = (&outer[8..], 0);
    while let [id, after @ ..] = rest {
        let digits = after.iter().position(|byte| byte & 0x80 == 0).unwrap() + 1;
        let size = after[..digits]
            .iter()
            .rev()
            .fold(0, |size, byte| size << 7 | usize::from(byte & 0x7f));
        components += u8::from(*id == COMPONENT);
        rest = &after[digits + size..];
    }
    assert!(nested.len() < 128);
    [
        outer,
        &[COMPONENT, nested.len() as u8],
        nested,
        &[INSTANCE, 4, 1, 0, components, 0],
    ]
    .concat()
}
