//! What an operator scripts and probes. The real-server suite has TLS, tokens and gRPC's health.

use std::io::Write;
use std::net::SocketAddr;

use http::Request;
use http_body_util::Full;
use rustix::process::Signal;

use crate::support::net::{self, Wire};
use crate::support::process::{Process, run};
use crate::support::{PROBE, eventually, files_under, repository};

async fn status(from: SocketAddr, path: &str) -> u16 {
    let request = Request::get(path).body(Full::default()).unwrap();
    net::send(from, request).await.status().as_u16()
}

#[test]
fn the_settings_that_we_ship_pass_the_check() {
    let shipped = [files_under("deploy"), files_under("examples")].concat();
    // These name components that a clone does not have. The real-server suite builds and runs them.
    let unbuilt = repository("examples/plugins");
    let settings = Vec::from_iter(
        shipped
            .iter()
            .filter(|file| file.ends_with("spanloom.toml") && !file.starts_with(&unbuilt)),
    );
    assert!(settings.len() >= 4);
    for file in settings {
        let config = ("SPANLOOM_CONFIG", file.to_str().unwrap());
        let ended = run(&["check"], &[config, ("GATEWAY_ADMIN_TOKEN", "dummy")]);
        assert_eq!(ended.code, Some(0), "{file:?}: {}", ended.stderr);
    }
}

#[test]
fn the_check_names_what_a_start_would_refuse() {
    for (flag, cause) in [
        ("--set=sampling.rat=1", "sampling.rate"),
        ("--set=trace_config=['rate=fast']", "trace_config"),
        ("--plugin=missing.wasm", "missing.wasm"),
        ("--output=watrefall=-", "waterfall"),
        ("--output=usage=missing/usage", "missing/usage"),
        ("--set=metrics.target=nowhere", "metrics.target"),
        ("--set=proxy.grpc_upstream=ftp://h", "upstream"),
        ("--set=collect.token_env=UNSET", "UNSET"),
        ("--set=ext_proc.tls.key_file=key.pem", "ext_proc.tls"),
    ] {
        let ended = run(&["check", flag], &[]);
        assert!(
            ended.code == Some(1) && ended.stderr.contains(cause),
            "{flag}: {}",
            ended.stderr
        );
    }
}

#[test]
fn the_variable_names_the_settings_file_unless_a_flag_does() {
    let variable = [("SPANLOOM_CONFIG", "missing.toml")];
    assert!(run(&["check"], &variable).stderr.contains("missing.toml"));
    assert_eq!(
        run(&["check", "--config=/dev/null"], &variable).code,
        Some(0)
    );
}

#[test]
fn the_check_leaves_a_running_servers_files_and_ports_alone() {
    let arguments = ["ext-proc", "--listen=0", "--output=triton=trace.json"];
    let mut running = Process::start(&arguments, &[]);
    let address = running.address_after("listening on http://");
    let file = running.folder.path().join("trace.json");
    let flags = [
        format!("--set=ext_proc.listen={address}"),
        format!(
            "--set=trace_config=['level=TIMESTAMPS', 'triton,file={}']",
            file.display()
        ),
    ];
    let ended = run(&["check", &flags[0], &flags[1]], &[]);
    assert_eq!(
        ended.stdout,
        "the settings are usable, and traces go to triton\n"
    );
    assert!(!file.with_extension("json.old-1").exists());
    assert_eq!(running.stop().code, Some(0));
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let script = run(&["completions", shell], &[]).stdout;
        assert!(
            script.contains("ext-proc") && script.contains("grpc-upstream"),
            "{shell}"
        );
    }
}

#[tokio::test]
async fn it_is_not_ready_while_it_starts_or_drains() {
    // It starts only once its plugin has come through this pipe.
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("probe.wasm");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    let (upstream, upstream_address) = net::listener().await;
    // Nobody else is given this port, and the proxy may share it.
    let reserved = tokio::net::TcpSocket::new_v4().unwrap();
    reserved.set_reuseaddr(true).unwrap();
    reserved.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let admin = reserved.local_addr().unwrap();
    let flags = [
        format!("--upstream=http://{upstream_address}"),
        format!("--admin={admin}"),
        format!("--plugin={}", pipe.display()),
    ];
    let mut proxy = Process::start(
        &["proxy", "--listen=0", &flags[0], &flags[1], &flags[2]],
        &[],
    );
    eventually("it listens", || std::net::TcpStream::connect(admin).is_ok());
    assert_eq!(status(admin, "/readyz").await, 503);

    let mut writer = std::fs::File::options().write(true).open(&pipe).unwrap();
    writer.write_all(&std::fs::read(PROBE).unwrap()).unwrap();
    drop(writer);
    let address = proxy.address_after("listening on http://");
    assert_eq!(status(admin, "/readyz").await, 200);

    let (mut client, mut server) = Wire::open_stream(address, &upstream, "m").await;
    proxy.signal(Signal::TERM);
    proxy.wait_for_log("stopping when");
    assert_eq!(
        (
            status(admin, "/readyz").await,
            status(admin, "/healthz").await
        ),
        (503, 200)
    );
    Wire::finish_stream(&mut client, &mut server).await;
    assert_eq!(proxy.wait().code, Some(0));
}
