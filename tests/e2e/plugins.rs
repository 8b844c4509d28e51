//! Loading plugins: errors, grants, order, WASI, the cache, and plugins of the first release.

use std::path::Path;

use http::Request;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::sandbox::with_probe;
use crate::support::process::{Process, run};
use crate::support::{CHAT, PROBE, Rig, answer, builder, net, post, repository, spans};

/// The probe, with one text in it exchanged for another as long.
pub(crate) fn altered(exchanges: &[(&str, &str)]) -> Vec<u8> {
    let mut wasm = std::fs::read(PROBE).unwrap();
    for (from, to) in exchanges {
        for at in memchr::memmem::find_iter(&wasm.clone(), from) {
            wasm[at..at + from.len()].copy_from_slice(to.as_bytes());
        }
    }
    wasm
}

#[test]
fn each_fault_gives_one_error_with_the_file_the_cause_and_the_fix() {
    let (folder, probe) = (tempfile::tempdir().unwrap(), std::fs::read(PROBE).unwrap());
    let wat = |text: &str| wat::parse_str(text).unwrap();
    let no_hooks = altered(&[
        ("plugin/enrichment", "plugin/enrichmenx"),
        ("plugin/naming", "plugin/naminx"),
        ("plugin/formatting", "plugin/formattinx"),
        ("plugin/reading", "plugin/readinx"),
    ]);
    let foreign =
        wat(r#"(component (import "wasi:http/types@0.2.0" (instance (export "f" (func)))))"#);
    let twice = format!("--plugin={PROBE}");
    for (wasm, flag, cause, fix) in [
        (
            b"[package]".to_vec(),
            "",
            "it is not WebAssembly",
            "`spanloom plugin build` makes one",
        ),
        (
            vec![],
            "",
            "the file is empty",
            "`spanloom plugin build` makes one",
        ),
        (
            wat("(module)"),
            "",
            "a core WebAssembly module, not a component",
            "`spanloom plugin build` makes one",
        ),
        (
            probe[..probe.len() / 2].into(),
            "",
            "damaged or only partly written",
            "build or copy it again",
        ),
        (
            altered(&[("@1.2.0", "@2.0.0")]),
            "",
            "built for spanloom:plugin at 2.0.0",
            "build it against 1.2.0",
        ),
        (
            altered(&[("trace.span-count", "trace.span-total")]),
            "",
            "trace.span-total",
            "build it against",
        ),
        (
            foreign,
            "",
            "it imports `wasi:http/types@0.2.0`",
            "remove what needs the rest",
        ),
        (
            no_hooks,
            "",
            "it has no hooks",
            "export `enrichment`, `naming`, `formatting` or `reading`",
        ),
        (
            probe.clone(),
            "--set=plugins.probe.config.label=3",
            "rejected its configuration: invalid type: integer `3`",
            "correct `plugins.probe.config`",
        ),
        (
            probe.clone(),
            &twice,
            "its name, `probe`, is taken by",
            "load it under another name",
        ),
        (
            probe.clone(),
            "--set=plugins.probe.sha256=00",
            "its SHA-256 is",
            "restore the file",
        ),
    ] {
        let path = folder.path().join("p.wasm");
        std::fs::write(&path, wasm).unwrap();
        let flags = ["demo", flag, "--plugin", path.to_str().unwrap()];
        let ended = run(
            &flags
                .into_iter()
                .filter(|flag| !flag.is_empty())
                .collect::<Vec<_>>(),
            &[],
        );
        let error = &ended.stderr;
        assert!(
            ended.code == Some(1) && error.lines().count() == 1,
            "{cause}: {error}"
        );
        assert!(
            error.starts_with(&format!("error: plugin {}: ", path.display())),
            "{error}"
        );
        assert!(error.contains(cause) && error.contains(fix), "{error}");
    }
}

/// How often the probe saw the content and each header of a request that failed with an echo.
fn seen_with(grants: &[(&str, &str)]) -> [usize; 4] {
    let rig = with_probe(
        &[
            &[
                ("record.content", "true"),
                ("plugins.genai.headers", "['x-team']"),
            ],
            grants,
        ]
        .concat(),
    );
    let body = json!({"model": "report", "stop": "SECRET", "tools": [{"name": "SECRET"}], "system": "SECRET", "messages": [{"role": "user", "content": "SECRET"}]});
    let request = Request::post(CHAT)
        .header("x-user", "USER")
        .header("x-team", "TEAM")
        .header("x-upstream", "Bearer THIRD")
        .header("x-other", "THIRD");
    let stream = "data: {\"choices\":[{\"delta\":{\"content\":\"SECRET\"}}]}\n\ndata: {\"error\":\"SECRET\"}\n\n";
    let span = rig.exchange(
        request.body(body.to_string().into()).unwrap(),
        answer(200, "text/event-stream", stream),
    );
    assert!(
        span["gen_ai.input.messages"]
            .as_str()
            .unwrap()
            .contains("SECRET")
    );
    assert!(
        !["USER", "TEAM"]
            .iter()
            .any(|header| span.under("http.").to_string().contains(header))
    );
    let [singly, packed] = ["probe.seen", "probe.seen_in_snapshot"].map(|key| {
        let seen = span[key].as_str().unwrap();
        ["SECRET", "USER", "TEAM", "THIRD"].map(|text| seen.matches(text).count())
    });
    assert_eq!(singly, packed);
    singly
}

#[test]
fn a_plugin_sees_only_what_it_is_granted() {
    assert_eq!(seen_with(&[]), [0, 0, 0, 0]);
    let headers = ("plugins.probe.headers", "['X-User', 'x-upstream']");
    assert_eq!(seen_with(&[headers]), [0, 1, 0, 0]);
    // Five facts, the five attributes that `genai` made of them, and the error's message.
    assert_eq!(
        seen_with(&[("plugins.probe.content", "true")]),
        [11, 0, 0, 0]
    );
}

#[test]
fn plugins_run_in_order_and_built_ins_can_be_turned_off_or_replaced() {
    let outcome = |settings: &[(&str, &str)]| {
        let rig = Rig::new(settings);
        rig.chat("m");
        let span = rig.span();
        (
            span.name.clone(),
            span["probe.label"].as_str().map(String::from),
        )
    };
    let two = [
        ("plugins.a.path", PROBE),
        ("plugins.a.config.label", "a"),
        ("plugins.b.path", PROBE),
        ("plugins.b.config.label", "b"),
    ];
    assert_eq!(outcome(&two), ("chat m".into(), Some("b".into())));
    assert_eq!(
        outcome(&[&two[..], &[("plugins.b.order", "-1")]].concat())
            .1
            .unwrap(),
        "a"
    );
    assert_eq!(
        outcome(&[&two[..], &[("plugins.b.enabled", "false")]].concat())
            .1
            .unwrap(),
        "a"
    );
    assert_eq!(
        outcome(&[("plugins.genai.enabled", "false")]),
        ("request".into(), None)
    );
    let pin = format!("{:X}", Sha256::digest(std::fs::read(PROBE).unwrap()));
    assert_eq!(
        outcome(&[
            ("plugins.genai.path", PROBE),
            ("plugins.genai.sha256", &pin)
        ]),
        ("request".into(), Some(String::new()))
    );
}

#[test]
fn a_guard_that_fails_or_is_paused_lets_no_trace_pass() {
    let rig = with_probe(&[("plugins.probe.on_error", "drop")]);
    rig.chat("well");
    assert_eq!(rig.spans().len(), 1);
    (0..300).for_each(|_| rig.chat("panic"));
    let (spans, stats) = (rig.spans(), rig.host.stats());
    assert!(
        spans.is_empty() && stats.plugins.last().unwrap().skipped > 0,
        "{stats:?}"
    );
    assert_eq!(
        (stats.dropped["withheld"], stats.outputs[0].accepted),
        (300, 1)
    );

    // It is called on every trace, whatever prefixes it asks for.
    let rig = Rig::new(&[("plugins.triton.on_error", "drop")]);
    rig.chat("m");
    assert_eq!(
        (rig.spans().len(), rig.host.stats().plugins[1].calls),
        (1, 1)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn wasi_has_clocks_randomness_and_a_log_and_no_more() {
    let (_port, down) = net::closed_port();
    let (mut process, proxy) = Process::proxy(
        down,
        &["--plugin", PROBE, "--output=otlp-json=-"],
        &[("A", "variable")],
    );
    for model in [
        "wasi",
        "oversleep",
        "wasi",
        "nap-for-ever",
        "wasi",
        "hoard",
        "flood-log",
        "flood-stdout",
    ] {
        net::send(proxy, post(CHAT, json!({"model": model}).to_string())).await;
    }
    let ended = process.stop();
    let (log, spans) = (&ended.stderr, spans::from_json_lines(&ended.stdout));
    assert_eq!(
        spans[0]["probe.seen"],
        "slept: true, random: true, variables: 0, folders: 0"
    );
    let failed: Vec<_> = spans
        .iter()
        .map(|span| !span["spanloom.failed_plugins"].is_null())
        .collect();
    assert_eq!(failed[..6], [false, true, false, true, false, true]);
    assert!(
        log.contains("plugin probe: printed \\u{1b}[2J\n")
            && log.matches("ran past its `timeout`").count() >= 2,
        "{log}"
    );
    assert!(
        log.contains("plugin probe: line 0\n") && log.lines().count() < 350,
        "{log}"
    );
}

#[test]
fn the_cache_is_private_and_is_not_used_if_others_can_write_to_it() {
    use std::os::unix::fs::PermissionsExt;

    fn files(folder: &Path) -> Vec<(std::path::PathBuf, u64)> {
        let entries = folder
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let inode = |path: &Path| std::os::unix::fs::MetadataExt::ino(&path.metadata().unwrap());
        let found = entries.flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![(path.clone(), inode(&path))]
            }
        });
        // The rest is the cache's bookkeeping.
        found
            .filter(|(path, _)| {
                path.extension().is_none()
                    && !path.file_name().unwrap().to_string_lossy().starts_with('.')
            })
            .collect()
    }
    let home = tempfile::tempdir().unwrap();
    let cache = home.path().join("spanloom");
    let inspect = || {
        run(
            &["plugin", "inspect", PROBE],
            &[("XDG_CACHE_HOME", home.path().to_str().unwrap())],
        )
    };
    assert_eq!(inspect().stderr, "");
    let compiled = files(&cache);
    assert_eq!(
        (
            compiled.len(),
            cache.metadata().unwrap().permissions().mode() & 0o777
        ),
        (1, 0o700)
    );
    // A miss would have written the file anew.
    assert_eq!((inspect().code, files(&cache)), (Some(0), compiled.clone()));

    std::fs::write(&compiled[0].0, "damaged").unwrap();
    assert_eq!(inspect().code, Some(0));
    std::fs::set_permissions(&cache, std::fs::Permissions::from_mode(0o777)).unwrap();
    let ended = inspect();
    assert!(
        ended.code == Some(0) && ended.stderr.contains("other users can write to it"),
        "{}",
        ended.stderr
    );
}

/// These files are never rebuilt, and their hashes are here to see to that.
const FIRST_RELEASE: [(&str, &str); 4] = [
    (
        "genai",
        "29cc36acd2a2121051543e3d26192a93691b258e697a41abd68ba39857f4cb0a",
    ),
    (
        "triton",
        "b66fa5e40c18f88a0058a2b98cc7362b4b21147e639550fcd9a322c9c7dfab52",
    ),
    (
        "waterfall",
        "63e97ec69d9f440397be386fc226f2195669a6e293ccab4fce41dea178400ae8",
    ),
    (
        "probe",
        "86723c5e2ddc562d899f55344b02da54b602184b91df48ef6ab2b72cda1f8ec9",
    ),
];

#[test]
fn plugins_compiled_against_1_0_0_still_work() {
    let path = |name: &str| repository(&format!("tests/fixtures/plugins-1.0.0/{name}.wasm"));
    let rig = Rig::with(|folder| {
        let builder = builder(&[
            ("sampling.level", "timestamps,tensors"),
            ("plugins.diffusion.enabled", "false"),
        ]);
        let builder = FIRST_RELEASE
            .iter()
            .fold(builder, |builder, (name, sha256)| {
                let key = |key| format!("plugins.{name}.{key}");
                builder
                    .set(&key("path"), path(name).display())
                    .set(&key("sha256"), sha256)
                    .set(&key("content"), true)
            });
        FIRST_RELEASE[1..]
            .iter()
            .fold(builder, |builder, (name, _)| {
                builder.output(name, folder.join(name).display())
            })
    });
    for model in ["m", "edit", "wasi"] {
        rig.chat(model);
    }
    let mut converter = spanloom::convert::Converter::new(&rig.host);
    converter
        .read(&std::fs::read(repository("host/recordings/triton/ensemble_trace.json")).unwrap()[..])
        .unwrap();
    converter.finish().unwrap();

    let names: Value = rig.spans().into_iter().map(|span| span.name).collect();
    let expected = [
        "chat m",
        "named after replaced",
        "added",
        "chat wasi",
        "InferRequest",
        "pipeline",
        "scale",
        "log",
        "compute",
        "compute",
    ];
    assert_eq!(names, json!(expected));
    assert_eq!(rig.file("probe"), r#"["m","edit","wasi",""]"#);
    assert!(rig.file("triton").contains(r#""data":"1,8,-2""#));
    assert!(
        rig.file("waterfall")
            .contains("first NaN or infinity: output OUT of log")
    );
    assert!(
        rig.host
            .stats()
            .plugins
            .iter()
            .all(|plugin| plugin.calls > 0 && plugin.failures == 0)
    );
}

/// Loads a fixture of WIT 1.1.0. The digest shows that it has not been rebuilt.
fn with_1_1_0_plugin(builder: spanloom::Builder, name: &str, sha256: &str) -> spanloom::Builder {
    let path = repository(&format!("tests/fixtures/plugins-1.1.0/{name}.wasm"));
    builder
        .set(&format!("plugins.{name}.path"), path.display())
        .set(&format!("plugins.{name}.sha256"), sha256)
}

#[test]
fn plugins_compiled_against_1_1_0_still_work() {
    let plugins = [
        (
            "genai",
            "4f2c8755edc0354ba280b5c1c67d29fc3f9246f899f96093b9676282303f8a14",
        ),
        (
            "attributes",
            "e6d73248cd6d1c76598f0d331fea2c4fac7c58639d6dc8457433a5c61a68e6fb",
        ),
        (
            "tensors",
            "4126496d2db5750ac7bab63bfffd2ba567a28d9f3fee29e1203013c39cd70b4a",
        ),
    ];
    let rig = Rig::with(|folder| {
        let settings = [
            ("sampling.level", "timestamps,tensors"),
            ("metrics.enabled", "true"),
            ("plugins.attributes.headers", "['x-tenant']"),
            (
                "plugins.attributes.config.copy",
                "{'tenant.id' = 'header:x-tenant'}",
            ),
        ];
        let load = |builder, (name, sha256)| {
            with_1_1_0_plugin(builder, name, sha256).set(&format!("plugins.{name}.content"), true)
        };
        (plugins.into_iter().fold(builder(&settings), load))
            .output("tensors", folder.join("tar").display())
    });
    crate::support::tenants_chat(&rig, "acme", "m", "hello", false);
    let span = rig.span();
    assert_eq!(
        (&*span.name, &span.attributes["tenant.id"]),
        ("chat m", &json!("acme"))
    );
    assert!(
        rig.host
            .prometheus_metrics()
            .contains("gen_ai_client_token_usage")
    );

    let (role, dtype) = (
        spanloom::inference::TensorRole::QueueInput,
        spanloom::inference::DataType::Uint8,
    );
    (rig.host.tracer().request("r").start()).add_tensor(role, "T", dtype, &[5], b"bytes");
    rig.spans();
    let tar = std::fs::read(rig.folder.path().join("tar")).unwrap();
    assert!(memchr::memmem::find(&tar, b"\nbytes").is_some());
}

#[test]
fn the_first_releases_plugins_import_every_function_of_1_0_0() {
    let all: Vec<u8> = FIRST_RELEASE
        .iter()
        .flat_map(|(name, _)| {
            std::fs::read(repository(&format!(
                "tests/fixtures/plugins-1.0.0/{name}.wasm"
            )))
            .unwrap()
        })
        .collect();
    let wit = std::fs::read_to_string(repository("tests/fixtures/plugins-1.0.0/host.wit")).unwrap();
    let functions: Vec<_> = wit
        .lines()
        .filter_map(|line| Some(line.split_once(": func(")?.0.trim()))
        .collect();
    let imported = |name: &&str| {
        ["trace", "edits", "output"].iter().any(|owner| {
            memchr::memmem::find(&all, format!("[method]{owner}.{name}").as_bytes()).is_some()
        })
    };
    assert_eq!(
        functions
            .iter()
            .filter(|name| !imported(name))
            .collect::<Vec<_>>(),
        [&"log"]
    );
}

#[test]
fn a_plugin_compiled_against_1_1_0_still_discards_a_trace() {
    let sha256 = "8b106458b9b9e6077aceae105140231b755c4283a059720a2c8cbf86ac845f7c";
    let rig = Rig::with(|_| with_1_1_0_plugin(builder(&[]), "probe", sha256));
    rig.chat("discard");
    rig.chat("m");
    assert_eq!(rig.span()["gen_ai.request.model"], "m");
}
