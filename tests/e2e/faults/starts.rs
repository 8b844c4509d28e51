//! What clients and operators see while the plugins are being loaded.

use std::fs::File;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use rustix::process::Signal;

use super::{ANSWER, upstream};
use crate::support::process::Process;
use crate::support::{CHAT, PROBE, net, post};

/// Starts a command whose start lasts until the returned plugin file is written and closed.
fn held_up(command: &[&str], port_flag: &str) -> (Process, SocketAddr, File, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let plugin = folder.path().join("plugin.wasm");
    assert!(
        Command::new("mkfifo")
            .arg(&plugin)
            .status()
            .unwrap()
            .success()
    );
    // The port stays ours, and the command may bind it too.
    let port = tokio::net::TcpSocket::new_v4().unwrap();
    port.set_reuseaddr(true).unwrap();
    port.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = port.local_addr().unwrap();
    let flags = [
        format!("{port_flag}={address}"),
        format!("--plugin={}", plugin.display()),
        format!("--set=cache.dir={}", folder.path().display()),
    ];
    let without_builtins =
        ["genai", "triton", "diffusion"].map(|name| format!("--set=plugins.{name}.enabled=false"));
    let flags = flags.iter().chain(&without_builtins).map(String::as_str);
    let process = Process::start(
        &[command, &["--output=otlp-json=-"], &Vec::from_iter(flags)].concat(),
        &[],
    );
    // This returns once the command has opened the other end.
    let pipe = File::options().write(true).open(&plugin).unwrap();
    std::fs::remove_file(&plugin).unwrap();
    std::fs::copy(PROBE, &plugin).unwrap();
    (process, address, pipe, folder)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_port_opens_when_requests_can_be_traced_and_a_hangup_waits_for_that() {
    let upstream = format!("--upstream=http://{}", upstream().await);
    let (mut process, address, mut plugin, _folder) = held_up(&["proxy", &upstream], "--listen");
    assert!(TcpStream::connect(address).is_err());
    process.signal(Signal::HUP);

    plugin.write_all(&std::fs::read(PROBE).unwrap()).unwrap();
    drop(plugin);
    process.wait_for_log("compiling the plugin");
    process.wait_for_log("listening on");
    assert_eq!(net::send(address, post(CHAT, "{}")).await.body(), ANSWER);
    process.wait_for_log("the plugins are reloaded");
    assert!(process.stop().stdout.contains("probe.calls"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_does_not_wait_for_the_start() {
    let (mut process, address, _plugin, _folder) = held_up(&["collect"], "--http");
    assert!(TcpStream::connect(address).is_err());
    assert!(
        process
            .stop()
            .stderr
            .contains("stopping before the port has opened")
    );
}
