//! The `libcuda` of `tests/fake-cuda`: building it, and its controls.

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use parking_lot::{Mutex, MutexGuard};

use crate::support::repository;

/// Compiles a `libcuda.so` that calls itself `soname`, and returns its folder.
pub(super) fn library(source: &Path, folder: &str, soname: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(folder);
    std::fs::create_dir_all(&folder).unwrap();
    let mut rustc = Command::new(std::env::var("RUSTC").unwrap_or("rustc".into()));
    rustc.args([
        "-O",
        "--edition=2024",
        "--crate-type=cdylib",
        "--crate-name=cuda",
        &format!("-Clink-arg=-Wl,-soname,{soname}"),
    ]);
    assert!(
        rustc
            .arg(source)
            .arg("--out-dir")
            .arg(&folder)
            .status()
            .unwrap()
            .success()
    );
    folder
}

/// A folder that has the library of `compiled` under the one name that an installed driver has.
pub(super) fn installed(compiled: &Path) -> PathBuf {
    let folder = compiled.join("installed");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::copy(compiled.join("libcuda.so"), folder.join("libcuda.so.1")).unwrap();
    folder
}

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = repository("tests/fake-cuda/src/lib.rs");
    library(&source, "fake-cuda", "libcuda.so")
});
pub(super) static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| installed(&FOLDER));

/// Once it is loaded, a search for `libcuda.so` finds it, also on a machine that has a real one.
static LIBRARY: LazyLock<Mutex<libloading::Library>> = LazyLock::new(|| {
    // SAFETY: the fake has no initialisers.
    Mutex::new(unsafe { libloading::Library::new(FOLDER.join("libcuda.so")) }.unwrap())
});

/// The fake has one state, so tests take turns.
pub(super) struct Fake(MutexGuard<'static, libloading::Library>);

impl Fake {
    pub(super) fn take_turn() -> Self {
        let fake = Self(LIBRARY.lock());
        fake.fail("", 0);
        fake.leaks();
        fake
    }

    fn call<A, B, R>(&self, name: &str, first: A, second: B) -> R {
        type Control<A, B, R> = unsafe extern "C" fn(A, B) -> R;
        // SAFETY: each use below has the signature of that function, which ignores spare arguments.
        unsafe { self.0.get::<Control<A, B, R>>(name).unwrap()(first, second) }
    }

    pub(super) fn run_all(&self) {
        self.call("fake_run_all", 0, 0)
    }

    pub(super) fn fail(&self, call: &str, code: i32) {
        self.call("fake_fail", CString::new(call).unwrap().as_ptr(), code)
    }

    pub(super) fn sleep(&self, stream: CUstream, millis: u64) {
        assert_eq!(self.call::<_, _, i32>("fake_sleep", stream, millis), 0);
    }

    pub(super) fn make_green(&self, stream: &CudaStream) {
        assert_eq!(
            self.call::<_, _, i32>("fake_make_green", stream.cu_stream(), 0),
            0
        );
    }

    /// A kernel that reads one byte before or after it fails the test.
    pub(super) fn allocate(&self, bytes: usize, misalignment: usize) -> u64 {
        self.call("fake_allocate", bytes, misalignment)
    }

    pub(super) fn unmap(&self, address: u64) {
        self.call("fake_unmap", address, 0)
    }

    pub(super) fn pinned_bytes(&self) -> u64 {
        self.call("fake_pinned_bytes", 0, 0)
    }

    /// How many handles other threads have made and not released, since the last call.
    pub(super) fn leaks(&self) -> usize {
        self.call("fake_take_leaks", 0, 0)
    }

    /// Every thread's calls since the last look, after checking that nobody misused the driver.
    pub(super) fn calls(&self) -> Vec<&'static str> {
        let log: *const c_char = self.call("fake_take_log", 0, 0);
        // SAFETY: the fake returns a string that it never frees.
        let log = unsafe { CStr::from_ptr(log) }.to_str().unwrap().trim();
        assert_eq!(log.lines().find(|line| line.contains("VIOLATION")), None);
        log.lines().collect()
    }

    /// Those of this thread.
    pub(super) fn calls_here(&self) -> Vec<&'static str> {
        let calls = self.calls().into_iter();
        calls
            .filter_map(|line| line.strip_prefix("here "))
            .collect()
    }
}
