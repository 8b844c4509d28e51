//! The other processes of a run. Each listens on loopback, and ends when it is dropped.

use std::fs::{DirEntry, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{client, server};

pub(crate) const CACHE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/bench-cache");
pub(crate) const DELIVERED: &str = "spanloom_output_delivered_total";
const ENVOY_EXAMPLE: &str = include_str!("../../examples/envoy/envoy.yaml");
const PEER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.ci/peer");
/// A peer may have to be installed first.
const PATIENCE: Duration = Duration::from_secs(900);

pub(crate) struct Process {
    child: Child,
    pub(crate) address: SocketAddr,
    folder: TempDir,
    /// The others end with their input.
    needs_signal: bool,
}

impl Process {
    pub(crate) fn server() -> Self {
        Self::ourselves(server::FLAG)
    }

    pub(crate) fn ourselves(flag: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        Self::start(command.arg(flag), folder(), false).once_it_says_where()
    }

    /// With the example's configuration. Without a processor, it has no filter for one.
    pub(crate) fn envoy(upstream: SocketAddr, processor: Option<SocketAddr>) -> Self {
        let (address, mut config) = (free_address(), ENVOY_EXAMPLE.to_owned());
        let unused = free_address();
        for (given, own) in [
            (10000, address),
            (8080, upstream),
            (4401, processor.unwrap_or(unused)),
        ] {
            config = config.replace(&format!(": {given}}}"), &format!(": {}}}", own.port()));
        }
        if processor.is_none() {
            let at = |filter| config.find(&format!("- name: {filter}")).unwrap();
            config.replace_range(at("spanloom.context")..at("router"), "");
        }
        let (mut command, folder) = (Command::new(PEER), folder());
        let path = folder.path().join("envoy.yaml");
        std::fs::write(&path, config).unwrap();
        (command.args(["envoy", "--disable-hot-restart", "--concurrency", "1", "-c"])).arg(path);
        Self::start(&mut command, folder, true).once_it_listens(address)
    }

    pub(crate) fn proxy(upstream: SocketAddr, flags: &[&str]) -> Self {
        let upstream = format!("--upstream=http://{upstream}");
        Self::spanloom(&[&["proxy", "--listen=0", &upstream], flags].concat())
    }

    pub(crate) fn spanloom(arguments: &[&str]) -> Self {
        Self::spanloom_under(Command::new(env!("CARGO_BIN_EXE_spanloom")), arguments)
    }

    /// `cores` is a list for `taskset`, such as `0,1`.
    pub(crate) fn spanloom_on(cores: &str, arguments: &[&str]) -> Self {
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", cores, env!("CARGO_BIN_EXE_spanloom")]);
        Self::spanloom_under(command, arguments)
    }

    /// Its admin listener is only for us, so what that would turn on stays off, as it is by default.
    fn spanloom_under(mut command: Command, arguments: &[&str]) -> Self {
        let folder = folder();
        command
            .args(arguments)
            .args([
                "--admin=0",
                "--set=metrics.enabled=false",
                "--set=recent.enabled=false",
            ])
            .arg(format!("--set=cache.dir={CACHE}"))
            .env_clear()
            .env("XDG_STATE_HOME", folder.path())
            .current_dir(&folder);
        Self::start(&mut command, folder, true).once_it_says_where()
    }

    /// An OTLP/HTTP collector that passes spans on with gzip, which this version cannot turn off.
    pub(crate) fn rotel(receiver: SocketAddr) -> Self {
        let (mut command, address) = (Command::new(PEER), free_address());
        command
            .args(["rotel", "start", "--otlp-grpc-endpoint=127.0.0.1:0"])
            .arg(format!("--otlp-http-endpoint={address}"))
            .args(["--exporter=otlp", "--otlp-exporter-protocol=http"])
            .arg(format!("--otlp-exporter-endpoint=http://{receiver}"))
            .stdout(Stdio::null());
        Self::start(&mut command, folder(), true).once_it_listens(address)
    }

    /// With one of the models in `tests/real/models`, and these values of `--trace-config`.
    pub(crate) fn triton(model: &str, trace_config: &[&str]) -> Self {
        let (mut command, folder) = (Command::new(PEER), folder());
        let flag = |value: &&str| {
            let value = value.replace("FOLDER", folder.path().to_str().unwrap());
            format!("--trace-config={value}")
        };
        command.arg("triton").arg(folder.path()).arg(model);
        command.args(trace_config.iter().map(flag));
        Self::start(&mut command, folder, false).once_it_says_where()
    }

    /// The same, with `library` preloaded.
    pub(crate) fn triton_with(library: &Path, model: &str, settings: &str) -> Self {
        let (mut command, folder) = (Command::new(PEER), folder());
        let config = folder.path().join("spanloom.toml");
        let usual = format!("admin.listen = 0\nmetrics.enabled = false\ncache.dir = {CACHE:?}");
        std::fs::write(&config, format!("{usual}\n{settings}")).unwrap();
        command.arg("triton").arg(folder.path()).arg(model);
        command
            .env("LD_PRELOAD", library)
            .env("SPANLOOM_CONFIG", config);
        Self::start(&mut command, folder, false).once_it_says_where()
    }

    /// A plain proxy that keeps its connections alive and logs nothing.
    pub(crate) fn nginx(upstream: SocketAddr) -> Self {
        let address = free_address();
        let (mut command, folder) = (Command::new(PEER), folder());
        let config = include_str!("nginx.conf")
            .replace("UPSTREAM", &upstream.to_string())
            .replace("LISTEN", &address.to_string());
        std::fs::write(folder.path().join("nginx.conf"), config).unwrap();
        (command.args(["nginx", "-e", "stderr", "-c", "nginx.conf", "-p"])).arg(folder.path());
        Self::start(&mut command, folder, true).once_it_listens(address)
    }

    fn start(command: &mut Command, folder: TempDir, needs_signal: bool) -> Self {
        let log = File::create(folder.path().join("log")).unwrap();
        Self {
            child: command.stdin(Stdio::piped()).stderr(log).spawn().unwrap(),
            address: ([127, 0, 0, 1], 0).into(),
            folder,
            needs_signal,
        }
    }

    fn once_it_says_where(mut self) -> Self {
        self.address = self.wait_for(|log| {
            address_after(log, "listening on http://")
                .or_else(|| address_after(log, "over HTTP on http://"))
        });
        self
    }

    fn once_it_listens(mut self, address: SocketAddr) -> Self {
        self.address = self.wait_for(|_| TcpStream::connect(address).ok().map(|_| address));
        self
    }

    /// Waits until `find`, which is given the log, finds something.
    pub(crate) fn wait_for<T>(&mut self, find: impl Fn(&str) -> Option<T>) -> T {
        let began = Instant::now();
        loop {
            let ended = self.child.try_wait().unwrap().is_some();
            let log = std::fs::read_to_string(self.file("log")).unwrap();
            if let Some(found) = find(&log) {
                return found;
            }
            assert!(!ended && began.elapsed() < PATIENCE, "it failed:\n{log}");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Waits until the proxy's metric `name` is `value`, and checks that it has dropped nothing.
    pub(crate) fn wait_for_metric(&mut self, name: &str, value: usize) {
        self.wait_for(|log| {
            let admin = address_after(log, "admin routes are on http://")?;
            let metrics = client::get(admin, "/metrics");
            let mut losses = metrics
                .lines()
                .filter(|line| line.contains("_dropped_total{"));
            assert!(losses.all(|line| line.ends_with(" 0")), "{metrics}");
            let sample = metrics.lines().find(|line| line.starts_with(name))?;
            sample.ends_with(&format!(" {value}")).then_some(())
        });
    }

    pub(crate) fn resident_megabytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        first_number(status.split_once("VmRSS:").unwrap().1) * 1024.0 / 1e6
    }

    /// The processor time of the threads that it and its descendants have now.
    pub(crate) fn cpu_seconds(&self) -> f64 {
        cpu_nanos(&self.child.id().to_string()) / 1e9
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.needs_signal && matches!(self.child.try_wait(), Ok(None)) {
            kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        }
        // This closes its input.
        self.child.wait().unwrap();
    }
}

fn cpu_nanos(process: &str) -> f64 {
    let of_thread = |thread: std::io::Result<DirEntry>| {
        let folder = thread.unwrap().path();
        // A thread may have ended since it was listed.
        let read = |name| std::fs::read_to_string(folder.join(name)).ok();
        let of_children: f64 = read("children")?.split_whitespace().map(cpu_nanos).sum();
        Some(first_number(&read("schedstat")?) + of_children)
    };
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap();
    threads.filter_map(of_thread).sum()
}

fn free_address() -> SocketAddr {
    (TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr())).unwrap()
}

fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn address_after(log: &str, lead: &str) -> Option<SocketAddr> {
    let (address, _) = log.split_once(lead)?.1.split_once([' ', '\n'])?;
    address.parse().ok()
}

fn first_number(text: &str) -> f64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}
