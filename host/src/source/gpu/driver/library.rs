//! Finds the CUDA driver and its functions.
//!
//! The handle types come from cudarc, but the functions are loaded here, for two reasons. cudarc reads a
//! result as an enum, so a code from a newer driver is undefined behaviour. It also opens `libcuda.so`
//! first, which is the toolkit's stub. The stub's soname is `libcuda.so.1`, so once it is loaded the engine
//! gets it instead of the driver.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmodule, CUstream,
};
use libloading::Library;

/// A `CUresult`.
pub(super) type Code = c_uint;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// An older driver may lack some.
        #[allow(non_snake_case, reason = "they are the driver's names")]
        pub(super) struct Functions {
            $(pub(super) $name: Option<unsafe extern "C" fn($($argument),*) -> Code>,)*
            /// Keeps the functions loaded.
            _library: Library,
        }

        impl Functions {
            fn of(library: Library) -> Self {
                Self {
                    // SAFETY: each has the signature that `cuda.h` gives it, with enums as integers.
                    $($name: unsafe { library.get(stringify!($name)) }.ok().map(|found| *found),)*
                    _library: library,
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
    cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);

    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamGetCtx_v2(CUstream, *mut CUcontext, *mut *mut c_void);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamSynchronize(CUstream);
    cuStreamDestroy_v2(CUstream);

    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
    cuEventDestroy_v2(CUevent);

    cuPointerGetAttributes(c_uint, *const c_uint, *const *mut c_void, CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemFree_v2(CUdeviceptr);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);

    cuModuleLoadData(*mut CUmodule, *const c_char);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleUnload(CUmodule);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *const *const c_void, *const *const c_void
    );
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
    Ok(LOADED.get_or_init(|| Functions::of(library)))
}

/// The driver that the process already has, or else the system's.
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
