//! The real binary.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use super::{CACHE, eventually};

pub(crate) struct Process {
    child: Child,
    /// Its working folder, with its `stdout` and `stderr` in it.
    pub(crate) folder: tempfile::TempDir,
}

pub(crate) struct Ended {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// A field of a process's status, in KiB.
#[cfg(target_os = "linux")]
pub(crate) fn memory(process: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let rest = status.split_once(field).unwrap().1;
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// Runs the calling test again in a process of its own, where this returns `false`.
pub(crate) fn passed_alone() -> bool {
    const ALONE: &str = "SPANLOOM_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return false;
    }
    let mut alone = Command::new(std::env::current_exe().unwrap());
    alone.args(["--exact", std::thread::current().name().unwrap()]);
    let said = String::from_utf8(alone.env(ALONE, "1").output().unwrap().stdout).unwrap();
    assert!(said.contains("ok. 1 passed"), "{said}");
    true
}

pub(crate) fn command(arguments: &[&str], env: &[(&str, &str)]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_spanloom"));
    command
        .args(arguments)
        .env_clear()
        .env("XDG_CACHE_HOME", CACHE)
        .env(
            "XDG_STATE_HOME",
            std::path::Path::new(CACHE).join(format!("state/{}", fastrand::u64(..))),
        )
        .envs(env.iter().copied());
    command.stdin(Stdio::null());
    command
}

/// Runs a command that ends by itself.
pub(crate) fn run(arguments: &[&str], env: &[(&str, &str)]) -> Ended {
    Process::start(arguments, env).wait()
}

impl Process {
    pub(crate) fn start(arguments: &[&str], env: &[(&str, &str)]) -> Self {
        Self::with_pipes(arguments, env, [None, None])
    }

    /// A pipe that is given takes the place of the file for stdout or stderr.
    pub(crate) fn with_pipes(
        arguments: &[&str],
        env: &[(&str, &str)],
        [stdout, stderr]: [Option<Stdio>; 2],
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = |name| std::fs::File::create(folder.path().join(name)).unwrap();
        let mut command = command(arguments, env);
        command
            .current_dir(&folder)
            .stdout(stdout.unwrap_or(file("stdout").into()))
            .stderr(stderr.unwrap_or(file("stderr").into()));
        Self {
            child: command.spawn().unwrap(),
            folder,
        }
    }

    /// Starts a proxy on a free port.
    pub(crate) fn proxy(
        upstream: SocketAddr,
        arguments: &[&str],
        env: &[(&str, &str)],
    ) -> (Self, SocketAddr) {
        let upstream = format!("http://{upstream}");
        let mut process = Self::start(
            &[&["proxy", "--listen=0", "--upstream", &upstream], arguments].concat(),
            env,
        );
        let address = process.address_after("listening on http://");
        (process, address)
    }

    /// The address that follows `lead` in the log.
    pub(crate) fn address_after(&mut self, lead: &str) -> SocketAddr {
        self.wait_for_log(lead);
        let log = self.file("stderr");
        log.split_once(lead)
            .unwrap()
            .1
            .split([' ', '\n', ','])
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    pub(crate) fn wait_for_log(&mut self, text: &str) {
        eventually(text, || {
            let (ended, log) = (
                self.child.try_wait().unwrap().is_some(),
                self.file("stderr"),
            );
            let found = log
                .split_once(text)
                .is_some_and(|(_, rest)| rest.contains('\n'));
            assert!(found || !ended, "it ended without logging {text:?}:\n{log}");
            found
        });
    }

    pub(crate) fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn resident_kibibytes(&self) -> u64 {
        memory(self.child.id(), "VmRSS:")
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn peak_kibibytes(&self) -> u64 {
        memory(self.child.id(), "VmHWM:")
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn limit_file_size(&self, current: Option<u64>) {
        use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
        let limit = Rlimit {
            current,
            ..getrlimit(Resource::Fsize)
        };
        prlimit(Some(Pid::from_child(&self.child)), Resource::Fsize, limit).unwrap();
    }

    pub(crate) fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)
            .unwrap();
    }

    /// Asks it to stop, and checks that it exits with 0.
    #[track_caller]
    pub(crate) fn stop(&mut self) -> Ended {
        self.signal(rustix::process::Signal::TERM);
        let ended = self.wait();
        assert_eq!(ended.code, Some(0), "{}", ended.stderr);
        ended
    }

    pub(crate) fn wait(&mut self) -> Ended {
        eventually("the process ends", || {
            self.child.try_wait().unwrap().is_some()
        });
        Ended {
            code: self.child.wait().unwrap().code(),
            stdout: self.file("stdout"),
            stderr: self.file("stderr"),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}
