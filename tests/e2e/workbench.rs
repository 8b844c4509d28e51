//! `spanloom plugin new`, `build`, `test` and `inspect`. The real-server suite builds projects too.

use std::path::Path;

use crate::support::process::run;
use crate::support::{PROBE, Rig, builder, repository};

fn files(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let mut found = Vec::new();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        match entry.path().is_dir() {
            true => found.extend(
                files(&entry.path())
                    .into_iter()
                    .map(|(rest, bytes)| (format!("{name}/{rest}"), bytes)),
            ),
            false => found.push((name, std::fs::read(entry.path()).unwrap())),
        }
    }
    found.sort();
    found
}

#[test]
fn a_new_project_carries_the_whole_sdk_and_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let new = |name: &str| {
        run(
            &[
                "plugin",
                "new",
                folder.path().join(name).to_str().unwrap(),
                "--kind=formatter",
            ],
            &[],
        )
    };
    assert!(
        new("my-lines").stdout.ends_with(
            "spanloom demo --plugin target/spanloom/my-lines.wasm --output my-lines=-\n"
        )
    );
    for part in ["src", "wit"] {
        assert!(
            files(&folder.path().join("my-lines/sdk").join(part))
                == files(&repository("plugins/sdk").join(part)),
            "{part}"
        );
    }
    for (name, error) in [
        ("my-lines", "exists already"),
        ("My Plugin", "cannot be a plugin's name"),
        ("genai", "is reserved"),
    ] {
        let ended = new(name);
        assert!(
            ended.code == Some(1) && ended.stderr.contains(error),
            "{}",
            ended.stderr
        );
    }
}

#[test]
fn a_missing_target_or_toolchain_is_explained() {
    use std::os::unix::fs::PermissionsExt;

    let (tools, project) = (
        tempfile::tempdir().unwrap(),
        repository("examples/plugins/csv"),
    );
    let build = |folder: &Path| {
        run(
            &["plugin", "build", folder.to_str().unwrap()],
            &[("PATH", tools.path().to_str().unwrap())],
        )
        .stderr
    };
    assert!(build(tools.path()).contains("has no Cargo.toml"));
    assert!(build(&project).contains("cannot run rustc; install Rust"));
    let rustc = tools.path().join("rustc");
    std::fs::write(&rustc, "#!/bin/sh\necho /no/such/lib\n").unwrap();
    std::fs::set_permissions(&rustc, std::fs::Permissions::from_mode(0o755)).unwrap();
    assert!(build(&project).contains("add it with `rustup target add wasm32-unknown-unknown`"));
}

#[test]
fn inspect_says_what_a_plugin_is() {
    let out = run(
        &[
            "plugin",
            "inspect",
            repository("host/builtins/genai.wasm").to_str().unwrap(),
        ],
        &[],
    )
    .stdout;
    for line in [
        "name       genai",
        concat!("version    ", env!("CARGO_PKG_VERSION")),
        "hooks      enrichment",
        "interface  spanloom:plugin@1.2.0",
        "           spanloom:plugin/host@1.2.0",
    ] {
        assert!(
            out.lines().any(|found| found == line),
            "{line} is not in\n{out}"
        );
    }
}

#[test]
fn test_runs_on_the_samples() {
    let ended = run(
        &[
            "plugin",
            "test",
            PROBE,
            "--set=plugins.probe.config.label=x",
        ],
        &[],
    );
    // The probe asks for every value.
    let (hidden, shown): (Vec<_>, Vec<_>) =
        (ended.stdout.lines()).partition(|line| line.starts_with("  hidden: "));
    assert!(
        hidden
            .iter()
            .any(|line| line.contains("`plugins.probe.content = true`"))
    );
    let out = &shown.join("\n");
    assert!(
        ended.code == Some(0) && out.contains("\n9 traces, no failures; in "),
        "{out}{}",
        ended.stderr
    );
    assert!(out.starts_with("chat smollm2-135m-instruct (") && out.contains("s)\n  + attribute probe.calls = 1\n  + attribute probe.label = \"x\"\n  + measurement probe.calls = 1\n  > \"smollm2"), "{out}");
    assert!(
        out.contains("InferRequest (") && out.contains("the end of the output"),
        "{out}"
    );

    let genai = repository("host/builtins/genai.wasm").display().to_string();
    let out = run(
        &[
            "plugin",
            "test",
            &genai,
            &format!("--set=plugins.genai.path={genai}"),
        ],
        &[],
    )
    .stdout;
    assert!(
        out.contains("  ~ name = \"chat smollm2-135m-instruct\", was \"POST\"\n")
            && out.contains("(not called: "),
        "{out}"
    );
}

#[test]
fn test_runs_on_your_own_traces_and_shows_changes_logs_and_failures() {
    let rig = Rig::with(|_| builder(&[("outputs.otlp-json.facts", "true")]));
    ["edit", "panic", "panic", "panic", "wasi"]
        .into_iter()
        .for_each(|model| rig.chat(model));
    rig.spans();
    let ended = run(
        &[
            "plugin",
            "test",
            PROBE,
            rig.folder.path().join("spans.jsonl").to_str().unwrap(),
        ],
        &[],
    );
    assert_eq!(
        (ended.code, &*ended.stderr),
        (
            Some(1),
            "error: the plugin failed 3 times on 5 traces; the causes are above\n"
        )
    );
    for part in [
        "  ~ name = \"named after replaced\", was \"chat edit\"\n  ~ kind = Consumer, was Server\n",
        "  ~ attribute gen_ai.request.model = \"replaced\", was \"edit\"\n",
        "  - attribute gen_ai.operation.name\n",
        "  + event added\n  + event added: n = 1\n  - event first\n",
        "  + span under span 0  (span 1, added)\n",
        "chat panic (FAILED after ",
        "as ordered \\u{1b}[2J\n  failed: it panicked",
        "  info: printed",
    ] {
        assert!(
            ended.stdout.contains(part),
            "{part} is not in\n{}",
            ended.stdout
        );
    }
}
