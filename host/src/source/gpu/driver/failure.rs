//! A driver call that failed.

use std::fmt;

use cudarc::driver::sys::CUresult;

use super::library::Code;

/// The codes that messages give by name as well. The driver's own `cuGetErrorName` fails where it
/// is needed most, in the stub.
const NAMED: [CUresult; 15] = [
    CUresult::CUDA_ERROR_INVALID_VALUE,
    CUresult::CUDA_ERROR_OUT_OF_MEMORY,
    CUresult::CUDA_ERROR_NOT_INITIALIZED,
    CUresult::CUDA_ERROR_DEINITIALIZED,
    CUresult::CUDA_ERROR_STUB_LIBRARY,
    CUresult::CUDA_ERROR_NO_DEVICE,
    CUresult::CUDA_ERROR_INVALID_DEVICE,
    CUresult::CUDA_ERROR_INVALID_CONTEXT,
    CUresult::CUDA_ERROR_INVALID_PTX,
    CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
    CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    CUresult::CUDA_ERROR_INVALID_HANDLE,
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
    CUresult::CUDA_ERROR_UNKNOWN,
];

#[derive(Clone, Copy)]
pub(in crate::source::gpu) struct Failure {
    pub(super) function: &'static str,
    /// Absent if the driver lacks the function.
    pub(super) code: Option<Code>,
}

impl Failure {
    pub(super) fn check(function: &'static str, code: Option<Code>) -> Result<(), Self> {
        match code {
            Some(0) => Ok(()),
            _ => Err(Self { function, code }),
        }
    }

    pub(super) fn is(self, result: CUresult) -> bool {
        self.code == Some(result as Code)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let function = self.function;
        match (self.code, NAMED.into_iter().find(|&known| self.is(known))) {
            (_, Some(name)) => write!(f, "{function} failed with {name:?}"),
            (Some(code), None) => write!(f, "{function} failed with error {code}"),
            (None, None) => write!(f, "the CUDA driver lacks {function}"),
        }
    }
}
