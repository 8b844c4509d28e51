//! The folder itself, and the usage log.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::json;

use super::{collect, one_span, segments};
use crate::collect::send;
use crate::support::process::{self, Process};
use crate::support::{CHAT, eventually, net, post};

#[tokio::test(flavor = "multi_thread")]
async fn it_is_private_and_a_proxy_keeps_its_backlog_there_with_no_setting() {
    let (home, (_held, closed)) = (tempfile::tempdir().unwrap(), net::closed_port());
    let env = [
        ("XDG_STATE_HOME", ""),
        ("HOME", home.path().to_str().unwrap()),
    ];
    let (mut process, proxy) = Process::proxy(
        closed,
        &[&format!("--output=otlp-grpc=http://{closed}")],
        &env,
    );
    assert_eq!(net::send(proxy, post(CHAT, "{}")).await.status(), 502);
    let log = process.stop().stderr;
    assert!(
        log.contains("has 1 traces in its backlog") && !log.contains("dropped"),
        "{log}"
    );

    let state = home.path().join(".local/state/spanloom");
    let [file] = &segments(&state)[..] else {
        panic!("{log}");
    };
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(
        [mode(&state), mode(file.parent().unwrap()), mode(file)],
        [0o700, 0o700, 0o600]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn without_its_default_folder_a_command_runs_in_memory_and_says_so() {
    let not_a_folder = tempfile::NamedTempFile::new().unwrap();
    for (setting, says_so) in [
        ("--set=state.enabled=true", true),
        ("--set=state.enabled=false", false),
    ] {
        let (mut process, address, _) =
            collect(not_a_folder.path(), &["--output=otlp-json=spans", setting]);
        assert_eq!(send(address, &one_span(1, "call", json!({}))).await, 200);
        assert_eq!(process.stop().stderr.contains("in memory only"), says_so);
        assert_eq!(process.file("spans").lines().count(), 1);
    }
    let named = format!("--set=state.dir={}/state", not_a_folder.path().display());
    for command in [&["collect", "--http=0", &named][..], &["check", &named]] {
        let ended = process::run(command, &[]);
        assert!(
            ended.code == Some(1) && ended.stderr.contains("set `state.dir` to"),
            "{}",
            ended.stderr
        );
    }
}

#[test]
fn a_backlog_without_an_output_is_named_and_expires_and_nothing_else_is_deleted() {
    let home = tempfile::tempdir().unwrap();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let write = |path: String| {
        let path = home.path().join("spanloom").join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, "bytes").unwrap();
        path
    };
    let (folder, segment) = (
        "backlog-vendor-0123456789abcdef",
        "00000000000000aa-0000000001",
    );
    let old = write(format!("{folder}/{segment}-1000.segment-v1"));
    let kept = [
        format!("{folder}/{segment}-{now}.segment-v1"),
        format!("{folder}/{segment}-1000.segment-v2"),
        format!("{folder}/notes.txt"),
        format!("backup/{segment}-1000.segment-v1"),
    ]
    .map(write);
    let (mut process, ..) = collect(home.path(), &[]);
    process.wait_for_log("5 bytes that wait for an output vendor");
    assert!(!old.exists() && kept.iter().all(|file| file.exists()));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_usage_log_has_a_request_with_no_flush_and_no_stop() {
    let (_held, closed) = net::closed_port();
    let (process, proxy) = Process::proxy(
        closed,
        &["--output=usage=usage", "--set=sampling.ratio=0"],
        &[],
    );
    net::send(proxy, post(CHAT, r#"{"model": "m", "messages": []}"#)).await;
    eventually("it is written", || process.file("usage").ends_with('\n'));
}
