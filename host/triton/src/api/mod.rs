//! Triton's C API, as `tritonserver.h` and `tritonbackend.h` declare it.

#[macro_use]
mod functions;
mod lookup;

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};

pub(crate) use self::functions::*;
pub(crate) use self::lookup::find;

macro_rules! handles {
    ($($name:ident)*) => {$(
        /// A pointer to one of Triton's objects. We never read through it.
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub(crate) struct $name(usize);

        impl $name {
            #[allow(dead_code, reason = "some kinds are never null")]
            pub(crate) fn is_null(self) -> bool {
                self.0 == 0
            }
        }
    )*};
}

handles!(Allocator ErrorRef Factory Input Options Request Response Server Trace);

/// The result of a call: null, or an error that is ours to free or to pass on. Only Triton makes
/// these, and they cannot be copied, so each is freed at most once.
#[must_use]
#[repr(transparent)]
pub(crate) struct Error(ErrorRef);

/// The `userp` of a callback.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct UserData(pub(crate) *mut c_void);

// SAFETY: it is only handed back to its owner, whose callbacks Triton calls on any thread.
unsafe impl Send for UserData {}
// SAFETY: as above.
unsafe impl Sync for UserData {}

pub(crate) type ActivityFn = unsafe extern "C-unwind" fn(Trace, u32, u64, UserData);
pub(crate) type TensorFn = unsafe extern "C-unwind" fn(
    Trace,
    u32,
    *const c_char,
    u32,
    *const u8,
    usize,
    *const i64,
    u64,
    u32,
    i64,
    UserData,
);
pub(crate) type ReleaseFn = unsafe extern "C-unwind" fn(Trace, UserData);
pub(crate) type ResponseFn = unsafe extern "C-unwind" fn(Response, u32, UserData);

pub(crate) const LEVEL_TIMESTAMPS: u32 = 4;
pub(crate) const LEVEL_TENSORS: u32 = 8;
pub(crate) const RESPONSE_FINAL: u32 = 1;

impl Error {
    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Borrows the error. The result is valid while `self` is alive.
    pub(crate) fn as_ref(&self) -> ErrorRef {
        self.0
    }

    /// Says whether the call that returned it succeeded, and frees it if not.
    pub(crate) fn succeeded(self) -> bool {
        let succeeded = self.is_null();
        if !succeeded {
            // SAFETY: this is the only owner of the error.
            unsafe { error_delete(self) };
        }
        succeeded
    }
}

/// What a function of the API writes to its last argument, unless it fails.
pub(crate) fn get<T: Default>(call: impl FnOnce(*mut T) -> Error) -> Option<T> {
    let mut result = T::default();
    call(&raw mut result).succeeded().then_some(result)
}

/// # Safety
///
/// `pointer` is null, or a C string that lives for `'a`.
pub(crate) unsafe fn text<'a>(pointer: *const c_char) -> Cow<'a, str> {
    match pointer.is_null() {
        true => Cow::default(),
        // SAFETY: see above.
        false => unsafe { CStr::from_ptr(pointer) }.to_string_lossy(),
    }
}

/// # Safety
///
/// `pointer` is null, or has `count` elements that live for `'a`.
pub(crate) unsafe fn slice<'a, T>(pointer: *const T, count: usize) -> &'a [T] {
    match pointer.is_null() {
        true => &[],
        // SAFETY: see above.
        false => unsafe { std::slice::from_raw_parts(pointer, count) },
    }
}
