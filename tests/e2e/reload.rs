//! Plugins change while the host runs.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::Signal;

use crate::plugins::altered;
use crate::support::process::Process;
use crate::support::{
    CHAT, PATIENCE, PROBE, Rig, builder, eventually, net, post, spans, tenants_chat,
};

/// The probe, with its label under another key.
fn second_version() -> Vec<u8> {
    altered(&[("probe.label", "probe.newer")])
}

fn settings(folder: &Path, text: &str) {
    std::fs::write(
        folder.join("s.toml"),
        format!("[plugins.probe]\npath = 'p.wasm'\n{text}"),
    )
    .unwrap();
}

fn rig() -> Rig {
    Rig::with(|folder| {
        std::fs::copy(PROBE, folder.join("p.wasm")).unwrap();
        settings(folder, "config.label = 'one'");
        builder(&[])
            .config_file(folder.join("s.toml"))
            .output("probe", folder.join("out").display())
    })
}

fn probed(rig: &Rig) -> String {
    rig.chat("m");
    rig.span().under("probe.").to_string()
}

#[test]
fn a_reload_takes_new_code_and_settings_and_leaves_the_rest_alone() {
    let rig = rig();
    assert_eq!(probed(&rig), r#"{"calls":1,"label":"one"}"#);
    rig.host.reload_plugins().unwrap();
    assert_eq!(probed(&rig), r#"{"calls":2,"label":"one"}"#);
    settings(rig.folder.path(), "config.label = 'two'");
    rig.host.reload_plugins().unwrap();
    assert_eq!(probed(&rig), r#"{"calls":1,"label":"two"}"#);
    std::fs::write(rig.folder.path().join("p.wasm"), second_version()).unwrap();
    rig.host.reload_plugins().unwrap();
    assert_eq!(probed(&rig), r#"{"calls":1,"newer":"two"}"#);

    // Each formatter has its last call, in one document. Counters go on.
    rig.host.shutdown(PATIENCE).unwrap();
    assert_eq!(rig.file("out"), r#"["m","m","end","m","end","m","end"]"#);
    let counts: Vec<_> = rig
        .host
        .stats()
        .plugins
        .iter()
        .map(|plugin| (plugin.calls, plugin.instances))
        .collect();
    assert_eq!(counts, [(4, 1), (0, 0), (0, 0), (4 + 4 + 3, 6)]);
}

#[test]
fn a_reload_that_fails_changes_nothing() {
    let (rig, new) = (rig(), second_version());
    let (folder, mut calls) = (rig.folder.path(), 0);
    let mut refused = |wasm: &[u8], text: &str, cause: &str| {
        std::fs::write(folder.join("p.wasm"), wasm).unwrap();
        settings(folder, text);
        let error = rig.host.reload_plugins().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        calls += 1;
        assert_eq!(
            probed(&rig),
            format!(r#"{{"calls":{calls},"label":"one"}}"#)
        );
    };
    for length in [0, 8, new.len() / 2, new.len() - 1] {
        refused(&new[..length], "", "p.wasm: ");
    }
    refused(&new, "config.label = 1", "rejected its configuration");
    refused(&new, "label = ", "line 3 is not valid TOML");
    refused(&new, "enabled = false", "would be gone");
    // The first plugin is good, and is not taken without the second.
    refused(
        &new,
        "[plugins.second]\npath = 'none.wasm'",
        "none.wasm: cannot read it",
    );
}

#[tokio::test(flavor = "multi_thread")]
#[cfg(target_os = "linux")]
async fn five_hundred_reloads_under_traffic_lose_no_trace_and_memory_levels_off() {
    let (folder, (_port, down)) = (tempfile::tempdir().unwrap(), net::closed_port());
    let (path, versions) = (
        folder.path().join("p.wasm"),
        [std::fs::read(PROBE).unwrap(), second_version()],
    );
    std::fs::write(&path, &versions[0]).unwrap();
    let flags = [
        "--plugin",
        path.to_str().unwrap(),
        "--output=otlp-json=out",
        "--output=probe=formatted",
        "--set=plugins.triton.enabled=false",
        "--set=plugins.diffusion.enabled=false",
    ];
    let (mut process, proxy) = Process::proxy(down, &flags, &[]);
    let done = Arc::new(AtomicBool::new(false));
    let traffic = tokio::spawn({
        let done = done.clone();
        async move {
            let mut sent = 0;
            while !done.load(Relaxed) && sent < 50_000 {
                assert_eq!(
                    net::send(proxy, post(CHAT, r#"{"model":"m"}"#))
                        .await
                        .status(),
                    502
                );
                sent += 1;
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
            sent
        }
    });

    let mut resident = Vec::new();
    for reload in 1..=500 {
        std::fs::write(&path, &versions[reload % 2]).unwrap();
        process.signal(Signal::HUP);
        eventually("the reload", || {
            process
                .file("stderr")
                .matches("the plugins are reloaded")
                .count()
                == reload
        });
        resident.push(process.resident_kibibytes());
    }
    done.store(true, Relaxed);
    let sent = traffic.await.unwrap();
    process.stop();

    let spans = spans::from_json_lines(&process.file("out"));
    let with = |key| spans.iter().filter(|span| span[key] == "").count();
    assert!(with("probe.label") > 0 && with("probe.newer") > 0);
    assert_eq!(
        (spans.len(), with("probe.label") + with("probe.newer")),
        (sent, sent)
    );
    assert_eq!(process.file("formatted").matches("\"m\"").count(), sent);
    // Keeping each version would take over 100 MiB between these two.
    let most = |range: std::ops::Range<usize>| *resident[range].iter().max().unwrap();
    assert!(
        most(400..500) < most(100..200) + 16 * 1024,
        "{} KiB, then {}",
        most(100..200),
        most(400..500)
    );
}

#[test]
fn a_reload_applies_sampling_names_what_needs_a_restart_and_reopens_a_renamed_file() {
    let write = |folder: &Path, text: &str| std::fs::write(folder.join("s.toml"), text).unwrap();
    let rig = Rig::with(|folder| {
        write(folder, "sampling.rate = 2");
        builder(&[])
            .config_file(folder.join("s.toml"))
            .output("triton", folder.join("out").display())
    });
    let (host, folder) = (&rig.host, rig.folder.path());
    let traced_of_six = || {
        for _ in 0..6 {
            host.tracer()
                .request("request")
                .start()
                .record_error("bad", "it failed");
        }
        rig.spans().len()
    };
    assert_eq!(traced_of_six(), 3);

    // An update lasts as long as the file's sampling is unchanged.
    host.update_trace_settings(None, &spanloom::TraceUpdate::new().rate(6))
        .unwrap();
    assert_eq!((host.reload().unwrap(), traced_of_six()), (vec![], 1));
    write(
        folder,
        "sampling = { rate = 3, modules = ['a'] }\nqueue.workers = 2\nplugins.genai.order = 1",
    );
    assert_eq!(
        host.reload().unwrap(),
        ["queue.workers", "sampling.modules"]
    );
    assert_eq!(traced_of_six(), 2);
    write(folder, "sampling = { ratio = 0, keep.errors = true }");
    assert_eq!((host.reload().unwrap(), traced_of_six()), (vec![], 6));

    std::fs::rename(folder.join("out"), folder.join("out.1")).unwrap();
    let before = rig.file("out.1");
    write(folder, "sampling.ratio = 7");
    assert!(
        host.reload()
            .unwrap_err()
            .to_string()
            .contains("sampling.ratio is 7")
    );
    assert_eq!(traced_of_six(), 6);
    assert_eq!(rig.file("out.1"), before);
    assert!(
        rig.file("out")
            .parse::<serde_json::Value>()
            .unwrap()
            .is_array()
    );
}

#[test]
fn a_reload_never_pairs_new_plugins_with_old_outputs() {
    const REMOVE_USAGE: &str = "plugins.attributes.config.remove = ['gen_ai.usage.*']";
    const REMOVE_PROMPT: &str = "plugins.attributes.config.remove = ['gen_ai.input.*']";
    const VENDOR: &str = "outputs.vendor = { kind = 'otlp-json', target = 'vendor' }";
    const VENDOR_WITH_PLUGIN: &str =
        "outputs.vendor = { kind = 'otlp-json', target = 'vendor', plugins = ['attributes'] }";
    const CONTENT: &str = "record.content = true";
    for (before, after, key) in [
        (
            &[VENDOR][..],
            &[VENDOR_WITH_PLUGIN, REMOVE_USAGE][..],
            "outputs.vendor.plugins",
        ),
        (
            &[],
            &[VENDOR_WITH_PLUGIN, REMOVE_USAGE],
            "outputs.vendor.plugins",
        ),
        (&[CONTENT, REMOVE_PROMPT], &[], "record.content"),
    ] {
        let write = |folder: &Path, lines: &[&str]| {
            std::fs::write(folder.join("s.toml"), lines.join("\n")).unwrap();
        };
        let rig = Rig::with(|folder| {
            write(folder, before);
            builder(&[]).config_file(folder.join("s.toml"))
        });
        write(rig.folder.path(), after);
        let results = [rig.host.reload().map(drop), rig.host.reload_plugins()];

        tenants_chat(&rig, "t", "m", "canary", false);
        let span = rig.span();
        assert_eq!(span["gen_ai.usage.input_tokens"], 7);
        assert!(!span.raw.to_string().contains("canary"));
        for error in results.map(|result| result.unwrap_err().to_string()) {
            assert!(error.contains(key) && error.contains("restart"), "{error}");
        }
    }
}

#[test]
fn metrics_give_the_version_and_whether_the_last_reload_worked() {
    let rig = rig();
    let sample = |name: &str| net::samples(&rig.host.prometheus_metrics())[name];
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(
        sample(&format!("spanloom_build_info{{version=\"{version}\"}}")),
        1
    );
    assert_eq!(sample("spanloom_last_reload_successful"), 1);
    for (text, works) in [("no_such_key = 1", false), ("config.label = 'two'", true)] {
        settings(rig.folder.path(), text);
        assert_eq!(rig.host.reload().is_ok(), works);
        assert_eq!(sample("spanloom_last_reload_successful"), u64::from(works));
    }
}
