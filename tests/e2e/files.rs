//! We delete, move and overwrite only what we made.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use spanloom::Host;

use crate::support::process::{Process, command, run};
use crate::support::{CACHE, PATIENCE, PROBE, Rig, builder, chat, eventually, repository, spans};

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files_under(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

#[test]
fn the_caches_folder_may_be_any_of_the_users() {
    let folder = tempfile::tempdir().unwrap();
    let settings = folder.path().join("spanloom.toml");
    fs::write(
        &settings,
        "cache.dir = '.'\nplugins.triton.enabled = false\nplugins.diffusion.enabled = false",
    )
    .unwrap();
    for name in [
        "notes.txt",
        "modules/a/b",
        "a/b/c/d.txt",
        "compiled-plugins/mine",
    ] {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::File::create(path)
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
    }
    let before = files_under(folder.path());

    let builder = Host::builder().config_file(&settings);
    let host = builder.output("otlp-json", "/dev/null").build().unwrap();
    drop(host);
    assert!(before.iter().all(|file| file.exists()));
    assert_eq!(files_under(folder.path()).len(), before.len() + 1);
}

#[test]
fn a_damaged_entry_of_the_cache_is_compiled_again() {
    let home = tempfile::tempdir().unwrap();
    let env = [("XDG_CACHE_HOME", home.path().to_str().unwrap())];
    let inspect = || run(&["plugin", "inspect", PROBE], &env);
    let expected = inspect().stdout;
    let largest = |file: &PathBuf| file.metadata().unwrap().len();
    let entry = files_under(home.path())
        .into_iter()
        .max_by_key(largest)
        .unwrap();
    let sound = fs::read(&entry).unwrap();

    let flipped = |at: usize| {
        let mut bytes = sound.clone();
        bytes[at] ^= 0x10;
        bytes
    };
    for damaged in [
        flipped(0),
        flipped(sound.len() / 3),
        sound[..sound.len() / 2].into(),
        Vec::new(),
    ] {
        fs::write(&entry, damaged).unwrap();
        let ended = inspect();
        assert_eq!((ended.code, &ended.stdout), (Some(0), &expected));
        assert!(ended.stderr.contains("is damaged"), "{}", ended.stderr);
    }
    assert_eq!(inspect().stderr, "");
}

#[test]
fn a_file_that_someone_has_edited_is_kept() {
    let edits: [fn(&Path); 2] = [
        |path| fs::write(path, "a note").unwrap(),
        |path| {
            write!(
                OpenOptions::new().append(true).open(path).unwrap(),
                "a note"
            )
            .unwrap()
        },
    ];
    for edit in edits {
        let rig = Rig::new(&[]);
        rig.chat("first");
        rig.host.flush(PATIENCE).unwrap();
        edit(&rig.folder.path().join("spans.jsonl"));
        let edited = rig.file("spans.jsonl");
        rig.chat("second");
        assert_eq!(rig.span().name, "chat second");
        assert_eq!(rig.file("spans.jsonl.old-1"), edited);
    }
}

#[test]
fn an_indexed_file_replaces_nothing_and_is_only_ever_our_own() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let start = || {
        let builder = builder(&[("sampling.count", "1")]);
        builder
            .output("triton", path("trace").display())
            .build()
            .unwrap()
    };

    let host = start();
    std::os::unix::fs::symlink("elsewhere", path("trace.0")).unwrap();
    chat(&host, "first");
    host.shutdown(PATIENCE).unwrap();
    assert!(path("trace.0").is_symlink());
    assert!(
        fs::read_to_string(path("trace.1"))
            .unwrap()
            .contains("first")
    );

    let host = start();
    fs::rename(path("trace"), path("moved")).unwrap();
    fs::write(path("trace"), "theirs").unwrap();
    chat(&host, "second");
    host.shutdown(PATIENCE).unwrap();
    assert_eq!(fs::read_to_string(path("trace")).unwrap(), "theirs");
    assert!(
        fs::read_to_string(path("moved"))
            .unwrap()
            .contains("second")
    );
}

#[test]
fn a_log_that_the_shell_has_opened_stays_and_grows() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    let mut log = fs::File::create(&path).unwrap();
    writeln!(log, "earlier").unwrap();
    let input = repository("host/recordings/triton/ensemble_trace.json");
    let mut convert = command(
        &[
            "convert",
            input.to_str().unwrap(),
            "--output=waterfall=/dev/stderr",
        ],
        &[],
    );
    assert!(convert.stderr(log).status().unwrap().success());
    let log = fs::read_to_string(&path).unwrap();
    let parts = ["earlier", "InferRequest", "converted 1 trace"].map(|part| log.find(part));
    assert!(parts[0] == Some(0) && parts.is_sorted(), "{log}");
}

#[test]
fn an_input_is_no_output_however_that_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let input = folder.path().join("trace.json");
    fs::copy(
        repository("host/recordings/triton/ensemble_trace.json"),
        &input,
    )
    .unwrap();
    let name = input.to_str().unwrap();
    for flag in [
        "--set=outputs.triton.target=",
        "--trace-config=triton,file=",
    ] {
        let ended = Process::start(&["convert", name, &format!("{flag}{name}")], &[]).wait();
        assert!(
            ended.stderr.contains("is both an input and an output"),
            "{}",
            ended.stderr
        );
        assert_eq!(files_under(folder.path()), std::slice::from_ref(&input));
    }
}

#[test]
fn only_a_file_that_gets_no_content_is_open_to_others() {
    let rig = Rig::with(|folder| {
        // As an earlier release may have left it.
        fs::write(folder.join("waterfall"), "").unwrap();
        builder(&[
            ("sampling.log_frequency", "1"),
            ("outputs.usage.content", "false"),
        ])
        .output("waterfall", folder.join("waterfall").display())
        .output("triton", folder.join("trace").display())
        .output("tensors", folder.join("tensors").display())
        .output("usage", folder.join("usage").display())
    });
    rig.chat("m");
    rig.host.flush(PATIENCE).unwrap();
    let mode = |name| rig.folder.path().join(name).metadata().unwrap().mode() & 0o777;
    assert_eq!(
        ["spans.jsonl", "waterfall", "trace.0", "tensors"].map(mode),
        [0o600; 4]
    );
    fs::write(rig.folder.path().join("ordinary"), "").unwrap();
    assert_eq!(mode("usage"), mode("ordinary"));
}

#[test]
fn a_deleted_file_is_started_anew_with_or_without_traffic() {
    let rig = Rig::new(&[]);
    let path = rig.folder.path().join("spans.jsonl");
    fs::remove_file(&path).unwrap();
    rig.chat("first");
    assert_eq!(rig.span().name, "chat first");

    fs::remove_file(&path).unwrap();
    eventually("it is there again", || path.exists());
}

#[test]
fn emptying_a_file_under_load_leaves_no_hole() {
    let rig = Rig::with(|folder| builder(&[]).output("triton", folder.join("trace").display()));
    let [lines, array] = ["spans.jsonl", "trace"].map(|name| rig.folder.path().join(name));
    let files = [&lines, &array].map(|path| OpenOptions::new().write(true).open(path).unwrap());
    for _ in 0..200 {
        (0..20).for_each(|_| rig.chat("m"));
        // The last truncation of a round falls among its writes.
        let delivered = || rig.host.stats().outputs[0].delivered;
        let before = delivered();
        std::thread::scope(|scope| {
            scope.spawn(|| rig.host.flush(PATIENCE).unwrap());
            while delivered() == before
                && rig.host.stats().outputs[0].pending + rig.host.stats().queued > 0
            {
                for file in &files {
                    let mut first = [1];
                    fs::File::open(&lines)
                        .unwrap()
                        .read_at(&mut first, 0)
                        .unwrap();
                    assert_ne!(first, [0]);
                    file.set_len(0).unwrap();
                }
            }
        });
        spans::from_json_lines(&rig.file("spans.jsonl"));
        let document = rig.file("trace");
        assert!(
            document.is_empty() || document.parse::<serde_json::Value>().is_ok(),
            "{document:?}"
        );
    }
}

#[test]
fn convert_at_a_file_size_limit_leaves_whole_lines_and_says_so() {
    let input = repository("host/recordings/samples.jsonl");
    for output in ["--output=otlp-json=out", "--output=otlp-json=- >out"] {
        let folder = tempfile::tempdir().unwrap();
        let script = format!("ulimit -f 9; exec \"$0\" convert \"$1\" {output}");
        let ended = std::process::Command::new("sh")
            .args(["-c", &script, env!("CARGO_BIN_EXE_spanloom")])
            .arg(&input)
            .env("XDG_CACHE_HOME", CACHE)
            .current_dir(&folder)
            .output()
            .unwrap();
        let log = String::from_utf8(ended.stderr).unwrap();
        assert_eq!(ended.status.code(), Some(1), "{log}");
        assert!(log.contains("File too large"), "{log}");
        let written = fs::read_to_string(folder.path().join("out")).unwrap();
        assert!(written.ends_with('\n') && !spans::from_json_lines(&written).is_empty());
    }
}
