//! Finds the real Triton functions that this library shadows.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;

/// The definition that would have been called without this library.
pub(crate) fn find(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the names are C strings. With `RTLD_NOLOAD` no code runs.
    unsafe {
        NonNull::new(libc::dlsym(libc::RTLD_NEXT, name.as_ptr())).or_else(|| {
            // A Python module that links Triton is loaded with `RTLD_LOCAL`. Its calls reach us, and
            // `RTLD_NEXT` does not reach its libraries.
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
            let library = NonNull::new(libc::dlopen(loaded_triton()?.as_ptr(), flags))?;
            NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()))
        })
    }
}

/// The path of `libtritonserver`, whose name has a hash in a wheel.
fn loaded_triton() -> Option<CString> {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader lends a name, and `found` is the variable below.
        let (path, found) = unsafe {
            (
                CStr::from_ptr((*info).dlpi_name),
                &mut *found.cast::<Option<CString>>(),
            )
        };
        let file = path.to_bytes().rsplit(|&byte| byte == b'/').next();
        if file.is_some_and(|file| file.starts_with(b"libtritonserver")) {
            *found = Some(path.into());
        }
        found.is_some().into()
    }
    let mut found = None::<CString>;
    // SAFETY: `visit` takes that variable.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
