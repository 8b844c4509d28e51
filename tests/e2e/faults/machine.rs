//! Full disks, closed pipes and signals, for the real binary.

use std::io::{BufRead, BufReader, Write};

use http_body_util::BodyExt;
use rustix::process::Signal;

use super::{load, upstream};
use crate::support::collector::{Collector, Fault};
use crate::support::net::{self, Wire};
use crate::support::process::{Process, run};
use crate::support::{CACHE, CHAT, PATIENCE, eventually, post, repository, spans};

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_and_a_closed_pipe_harm_no_request_and_no_other_output() {
    let (upstream, collector) = (upstream().await, Collector::start(&[]).await);
    let (reader, writer) = std::io::pipe().unwrap();
    let mut process = Process::with_pipes(
        &[
            "proxy",
            "--listen=0",
            &format!("--upstream=http://{upstream}"),
            "--output=waterfall=-",
            "--output=otlp-json=/dev/full",
            "--output=triton=trace.json",
            &format!("--output=otlp-http={}", collector.url()),
        ],
        &[],
        [Some(writer.into()), None],
    );
    let proxy = process.address_after("listening on http://");
    drop(reader);
    // To a regular file, a limit on its size is a disk that fills in the middle of a write.
    process.limit_file_size(Some(16 << 10));
    load(proxy, 200).await;
    process.wait_for_log("cannot write to trace.json");
    eventually("the collector has them all", || {
        collector.spans().len() == 200
    });
    let records = |process: &Process| {
        let records = serde_json::from_str::<Vec<serde_json::Value>>(&process.file("trace.json"));
        records.map_or(0, |records| records.len())
    };
    eventually("the file is whole", || records(&process) > 0);
    let before = records(&process);

    process.limit_file_size(None);
    load(proxy, 10).await;
    let log = process.stop().stderr;
    assert!(records(&process) > before && collector.spans().len() == 210);
    for said in [
        "Broken pipe",
        "No space left on device",
        "output waterfall dropped 210 of 210 traces (write_failed)",
        "output otlp-json dropped 210 of 210 traces (write_failed)",
        "output triton dropped",
    ] {
        assert!(log.contains(said), "{said} is not in\n{log}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_that_nobody_reads_holds_up_no_request_no_output_and_no_exit() {
    let ((_port, down), (reader, mut writer)) = (net::closed_port(), std::io::pipe().unwrap());
    let mut process = Process::with_pipes(
        &[
            "proxy",
            "--listen=0",
            &format!("--upstream=http://{down}"),
            "--output=otlp-json=spans",
        ],
        &[],
        [None, Some(writer.try_clone().unwrap().into())],
    );
    let mut lines = BufReader::new(&reader).lines().map(Result::unwrap);
    let address = |line: String| {
        line.split_once("on http://")?
            .1
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    let proxy = lines.find_map(address).unwrap();
    let capacity = rustix::pipe::fcntl_getpipe_size(&writer).unwrap();
    writer.write_all(&vec![0; capacity]).unwrap();

    // The first of these is logged from the thread that serves it.
    for _ in 0..3 {
        let answer = tokio::time::timeout(PATIENCE, net::send(proxy, post(CHAT, "{}"))).await;
        assert_eq!(answer.unwrap().status(), 502);
    }
    process.stop();
    assert_eq!(process.file("spans").lines().count(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_under_load_finishes_streams_flushes_and_waits_for_nothing_that_is_stuck() {
    const STREAMS: usize = 40;
    let (listener, address) = net::listener().await;
    let stalled = Collector::start(&[Fault::Stall; 99]).await;
    // Nobody reads this pipe, so the output's thread comes to block on it.
    let (_reader, writer) = std::io::pipe().unwrap();
    let mut process = Process::with_pipes(
        &[
            "proxy",
            "--listen=0",
            &format!("--upstream=http://{address}"),
            "--set=proxy.drain_timeout=10s",
            "--output=otlp-json=spans",
            "--output=otlp-json=-",
            &format!("--output=otlp-grpc={}", stalled.url()),
        ],
        &[],
        [Some(writer.into()), None],
    );
    let proxy = process.address_after("listening on http://");
    let mut streams = Vec::new();
    for _ in 0..=STREAMS {
        streams.push(Wire::open_stream(proxy, &listener, "stream").await);
    }
    let _never_ends = streams.pop();

    tokio::spawn(net::serve(listener, None, super::answer));
    load(proxy, 200).await;
    let callers = [(); 4].map(|()| tokio::spawn(call_until_refused(proxy)));
    eventually("the load is on", || {
        process.file("spans").lines().count() > 220
    });
    process.signal(Signal::TERM);
    process.wait_for_log("stopping");
    // The callers end first. One could get a stream's connection, on which nobody would answer.
    let mut answered = 200;
    for caller in callers {
        answered += caller.await.unwrap();
    }
    for (mut client, mut upstream) in streams {
        Wire::finish_stream(&mut client, &mut upstream).await;
    }

    let ended = process.wait();
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
    let spans = spans::from_json_lines(&process.file("spans"));
    let count = |name: &str, partial: Option<&str>| {
        let is_one =
            |span: &&spans::Span| span.name == name && span["spanloom.partial"].as_str() == partial;
        spans
            .iter()
            .filter(is_one)
            .filter(|span| span.error().is_none())
            .count()
    };
    assert_eq!(
        [
            count("chat m", None),
            count("chat stream", None),
            count("chat stream", Some("shutdown"))
        ],
        [answered, STREAMS, 1]
    );
    for said in ["still open after 10s", "had not reached an output in time"] {
        assert!(ended.stderr.contains(said), "{}", ended.stderr);
    }
}

/// Returns how many answers it got. One that began must be whole.
async fn call_until_refused(proxy: std::net::SocketAddr) -> usize {
    use hyper_util::{client::legacy::Client, rt::TokioExecutor};

    let (client, mut answered) = (Client::builder(TokioExecutor::new()).build_http(), 0);
    let request = || post(&format!("http://{proxy}{CHAT}"), r#"{"model":"m"}"#);
    while let Ok(answer) = client.request(request()).await {
        assert_eq!(answer.collect().await.unwrap().to_bytes(), super::ANSWER);
        answered += 1;
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
    answered
}

#[test]
fn convert_fails_if_its_summary_cannot_be_written() {
    let input = repository("host/recordings/samples.jsonl");
    let ended = run(
        &[
            "convert",
            input.to_str().unwrap(),
            "--output=summary=/dev/full",
        ],
        &[],
    );
    let log = ended.stderr;
    assert!(
        log.contains("output summary lost its ending, and with it 7 traces"),
        "{log}"
    );
    assert_eq!(ended.code, Some(1));
}

#[test]
fn plugins_run_under_a_limit_on_address_space() {
    let script = "ulimit -v 3000000; exec \"$0\" demo";
    let ended = std::process::Command::new("sh")
        .args(["-c", script, env!("CARGO_BIN_EXE_spanloom")])
        .env("XDG_CACHE_HOME", CACHE)
        // Each of glibc's arenas reserves 64 MiB, and a larger machine would have more of them.
        .env("MALLOC_ARENA_MAX", "2")
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&ended.stderr), "");
    assert!(String::from_utf8_lossy(&ended.stdout).contains("chat "));
}
