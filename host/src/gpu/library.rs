//! Finds the CUDA driver and its functions.
//!
//! The handles' types are cudarc's, and the functions are not. cudarc takes a result as an enum,
//! so a code from a newer driver is undefined behaviour. It also opens `libcuda.so` first, which is
//! the name of the toolkit's stub. That stub calls itself `libcuda.so.1`, so once it is loaded the
//! engine gets it in place of the driver.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUevent, CUstream};
use libloading::Library;

/// A `CUresult`.
pub(super) type Code = c_uint;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case, reason = "they are the driver's names")]
        pub(super) struct Functions {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> Code,)*
            /// Keeps the functions loaded.
            _library: Library,
        }

        impl Functions {
            fn of(library: Library) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: each has the signature that `cuda.h` gives it, with enums as integers.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .or(Err(concat!("the CUDA driver lacks ", stringify!($name))))?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventDestroy_v2(CUevent);
}

/// A driver that has been initialised must never be unloaded, so it is kept for good.
pub(super) fn load() -> Result<&'static Functions, String> {
    static LOADED: OnceLock<Functions> = OnceLock::new();
    if let Some(functions) = LOADED.get() {
        return Ok(functions);
    }
    let library = open().map_err(|error| {
        let cause = crate::support::text::causes(&error);
        format!("there is no CUDA driver to load ({cause})")
    })?;
    let functions = Functions::of(library)?;
    Ok(LOADED.get_or_init(|| functions))
}

/// The driver that the process already has, or else the system's.
#[cfg(unix)]
fn open() -> Result<Library, libloading::Error> {
    let open = |name: &str, flags| {
        // SAFETY: this runs the initialisers of the system's CUDA driver, as the engine would.
        unsafe { libloading::os::unix::Library::open(Some(name), libc::RTLD_LAZY | flags) }
    };
    open("libcuda.so.1", libc::RTLD_NOLOAD)
        .or_else(|_| open("libcuda.so", libc::RTLD_NOLOAD))
        .or_else(|_| open("libcuda.so.1", libc::RTLD_LOCAL))
        .map(Library::from)
}

#[cfg(not(unix))]
fn open() -> Result<Library, libloading::Error> {
    // SAFETY: this runs the initialisers of the system's CUDA driver, as the engine would.
    unsafe { Library::new("nvcuda.dll") }
}
