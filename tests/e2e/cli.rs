//! The command: its demo, its errors, its files and its signals.

use http::Request;
use rustix::process::Signal;

use crate::support::net::{self, Wire};
use crate::support::process::{Process, run};
use crate::support::{CHAT, PATIENCE, builder, chat, spans, traceparent};

#[test]
fn the_demo_needs_nothing_and_says_what_it_is() {
    let mut demo = Process::start(&["demo"], &[]);
    let ended = demo.wait();
    assert_eq!(
        demo.folder.path().read_dir().unwrap().count(),
        2,
        "only stdout and stderr"
    );
    let out = &ended.stdout;
    assert_eq!((ended.code, &*ended.stderr), (Some(0), ""));
    assert!(out.starts_with("This is a replay."), "{out}");
    assert!(
        out.contains("spanloom proxy --upstream http://127.0.0.1:8080\n")
            && out.ends_with("--output report=report.html\n"),
        "{out}"
    );
    for part in [
        "chat smollm2-135m-instruct",
        "tokens 41 in (40 cached), 8 out",
        "first token",
        "░█",
        "▒█",
        " · prefill 236.3 ms · decode ",
        "error: invalid_request_error: HTTP 400",
        "missed 88 tokens: system changed at /messages/0",
        "out OUT FP32[3]",
        "denoising_step 3",
        "first NaN or infinity: output OUT of log",
    ] {
        assert!(out.contains(part), "{part} is not in\n{out}");
    }
}

#[test]
fn a_mistake_gets_one_line_with_the_cause_and_the_fix() {
    let (_port, upstream) = net::closed_port();
    let upstream = format!("--upstream=http://{upstream}");
    for (argument, expected) in [
        (
            "--set=sampling.rte=2",
            "unknown setting `sampling.rte`; the nearest is `sampling.rate`",
        ),
        (
            "--set=queue.workers=0",
            "queue.workers is 0; it must be from 1 to 256",
        ),
        (
            "--set=plugins.genia.order=1",
            "no plugin has that name (the nearest is `genai`)",
        ),
        (
            "--set=plugins.genai.config.legacy=true",
            "unknown field `legacy`, expected one of",
        ),
        (
            "--set=plugins.genai.headers=['Authorization']",
            "holds a credential",
        ),
        ("--output=watrfall=-", "the nearest is `waterfall`"),
        ("--output=genai=-", "has no formatting hook"),
        (
            "--output=otlp-grpc=localhost:4317",
            "write `http://localhost:4317`",
        ),
        (
            "--output=otlp-json=http://localhost:4318",
            "use otlp-http or otlp-grpc",
        ),
        (
            "--output=otlp-json=no/such/file",
            "cannot write to no/such/file: No such file or directory (os error 2); create its folder",
        ),
        ("--config=none.toml", "none.toml: No such file"),
    ] {
        // The log would say that plugins are compiled, if this test is the first to need them.
        let quiet = [("SPANLOOM_LOG", "warn")];
        let ended = run(&["proxy", "--listen=0", &upstream, argument], &quiet);
        assert!(
            ended.code == Some(1) && ended.stderr.lines().count() == 1,
            "{}",
            ended.stderr
        );
        assert!(
            ended.stderr.starts_with("error: ") && ended.stderr.contains(expected),
            "{}",
            ended.stderr
        );
    }
}

#[tokio::test]
async fn a_proxy_refuses_to_be_its_own_upstream() {
    let (listener, address) = net::listener().await;
    let host = builder(&[]).build().unwrap();
    let proxy = spanloom::proxy::Proxy::new(&host, &format!("http://localhost:{}", address.port()))
        .unwrap();
    let error = proxy.serve(listener, async {}).await.unwrap_err();
    assert!(
        error.to_string().contains("the proxy's own address"),
        "{error}"
    );
}

#[test]
fn an_earlier_file_is_kept_and_one_in_use_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let open = || {
        builder(&[])
            .output("otlp-json", folder.path().join("out").display())
            .build()
    };
    for model in ["first", "second", "third"] {
        let host = open().unwrap();
        assert!(
            open()
                .unwrap_err()
                .to_string()
                .contains("another output or process is writing to it")
        );
        chat(&host, model);
        host.shutdown(PATIENCE).unwrap();
    }
    let name = |file| {
        spans::from_json_lines(&std::fs::read_to_string(folder.path().join(file)).unwrap())
            .remove(0)
            .name
    };
    assert_eq!(
        ["out.old-1", "out.old-2", "out"].map(name),
        ["chat first", "chat second", "chat third"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_context_that_arrives_while_tracing_is_off_is_warned_of_once() {
    let (_port, upstream) = net::closed_port();
    let (mut process, proxy) = Process::proxy(upstream, &["--set=sampling.level=off"], &[]);
    for _ in 0..2 {
        let request = Request::post(CHAT).header("traceparent", traceparent("01"));
        net::send(proxy, request.body("{}".into()).unwrap()).await;
        process.wait_for_log("while tracing is off");
    }
    let ended = process.stop();
    assert_eq!(
        (
            ended.stderr.matches("while tracing is off").count(),
            &*ended.stdout
        ),
        (1, "")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_signal_lets_open_streams_finish_and_then_flushes() {
    for signal in [Signal::INT, Signal::TERM] {
        let (listener, address) = net::listener().await;
        let (mut process, proxy) = Process::proxy(address, &["--output=otlp-json=-"], &[]);
        let (mut client, mut upstream) = Wire::open_stream(proxy, &listener, "m").await;

        process.signal(signal);
        process.wait_for_log("stopping");
        Wire::finish_stream(&mut client, &mut upstream).await;
        let ended = process.wait();
        let [span] = spans::from_json_lines(&ended.stdout).try_into().unwrap();
        assert_eq!(
            (ended.code, span.error(), span["spanloom.partial"].as_str()),
            (Some(0), None, None)
        );
    }
}
