//! Trace files: always whole, never overwritten.

use std::path::Path;

use rustix::process::Signal;

use super::{infer, request_ids};
use crate::support::process::Process;
use crate::support::{PATIENCE, PROBE, builder, eventually, net, post, repository};

fn one_run(file: &Path, frequency: u8, ids: &[&str]) {
    let host = builder(&[])
        .output("triton", file.display())
        .set("sampling.log_frequency", frequency)
        .build()
        .unwrap();
    ids.iter().for_each(|id| infer(&host, "m", id, None));
    host.shutdown(PATIENCE).unwrap();
}

#[test]
fn an_earlier_runs_files_are_kept() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("t.json");
    one_run(&file, 0, &["a"]);
    one_run(&file, 2, &["b", "c", "d"]);
    std::fs::remove_file(folder.path().join("t.json.0")).unwrap();
    one_run(&file, 2, &["e"]);
    one_run(&file, 0, &[]);
    one_run(&file, 0, &["f"]);
    let mut files: Vec<_> = (folder.path().read_dir().unwrap().map(Result::unwrap))
        .map(|file| {
            format!(
                "{}: {}",
                file.file_name().display(),
                request_ids(&file.path()).concat()
            )
        })
        .collect();
    files.sort();
    assert_eq!(
        files,
        ["t.json.1: d", "t.json.2: e", "t.json.old-1: a", "t.json: f"]
    );
}

#[test]
fn a_file_that_is_emptied_in_place_starts_a_new_document() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("t.json");
    let host = builder(&[])
        .output("triton", file.display())
        .build()
        .unwrap();
    for ids in [["a", "b"], ["c", "d"]] {
        ids.iter().for_each(|id| infer(&host, "m", id, None));
        host.flush(PATIENCE).unwrap();
        assert_eq!(request_ids(&file), ids);
        std::fs::write(&file, "").unwrap();
    }
}

#[test]
fn a_path_that_cannot_be_written_stops_start_up() {
    for frequency in ["triton,log-frequency=0", "triton,log-frequency=5"] {
        let error = builder(&[])
            .trace_config("triton,file=/no/such/t.json")
            .trace_config(frequency)
            .build()
            .unwrap_err();
        let expected = "output triton: cannot write to /no/such/t.json: No such file or directory (os error 2); create its folder";
        assert!(error.to_string().starts_with(expected), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trace_reaches_its_file_unasked_and_survives_a_kill() {
    let (_port, down) = net::closed_port();
    let flags = [
        "--trace-config=triton,file=t.json",
        "--trace-config=level=TIMESTAMPS",
        "--trace-config=rate=1",
    ];
    let (mut process, proxy) = Process::proxy(down, &flags, &[]);
    for id in ["a", "b"] {
        net::send(
            proxy,
            post("/v2/models/m/infer", format!(r#"{{"id":"{id}"}}"#)),
        )
        .await;
        eventually("the file has it", || {
            process
                .file("t.json")
                .contains(&format!(r#""request_id":"{id}""#))
        });
    }
    eventually("the write is over", || {
        process.file("t.json").ends_with("}]}]")
    });
    process.signal(Signal::KILL);
    assert_eq!(process.wait().code, None);
    assert_eq!(
        request_ids(&process.folder.path().join("t.json")),
        ["a", "b"]
    );
}

#[test]
fn any_formatter_can_ask_for_indexed_files_and_an_old_triton_plugin_keeps_them() {
    let files_of = |kind: &str, settings: &[(&str, &str)]| {
        let folder = tempfile::tempdir().unwrap();
        let host = builder(settings)
            .output(kind, folder.path().join("t").display())
            .set("sampling.log_frequency", 2)
            .build()
            .unwrap();
        (0..3).for_each(|_| infer(&host, "m", "id", None));
        host.shutdown(PATIENCE).unwrap();
        let files = folder.path().read_dir().unwrap().map(Result::unwrap);
        let mut names = Vec::from_iter(files.map(|file| {
            let document = std::fs::read(file.path()).unwrap();
            serde_json::from_slice::<Vec<serde_json::Value>>(&document).unwrap();
            file.file_name()
        }));
        names.sort();
        names
    };
    let probe = ("plugins.probe.path", PROBE);
    assert_eq!(files_of("probe", &[probe]), ["t"]);
    let asks = ("plugins.probe.config.indexed_files", "true");
    // What a formatter writes in `finish` belongs to no trace, and goes to the file itself.
    assert_eq!(files_of("probe", &[probe, asks]), ["t", "t.0", "t.1"]);

    let old = repository("tests/fixtures/release-aa8b4e4/plugins/triton.wasm");
    let old = ("plugins.triton.path", old.to_str().unwrap());
    assert_eq!(files_of("triton", &[old]), ["t.0", "t.1"]);
}
