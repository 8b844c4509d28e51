//! CUDA streams, as PyTorch and CuPy have them.

use std::ffi::c_void;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::arguments::Any;

#[derive(Clone, Copy)]
pub(crate) struct Stream {
    pub(crate) handle: usize,
    /// Without it, a default stream is that of the thread's current context.
    pub(crate) device: Option<u32>,
}

/// A library that keeps a current stream for each thread.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Framework {
    PyTorch,
    CuPy,
}

impl Stream {
    /// `CU_STREAM_LEGACY`, which is DLPack's default too.
    pub(crate) const LEGACY: usize = 1;

    /// From a framework's stream, or a `cudaStream_t` as an int.
    pub(crate) fn of(stream: &Any<'_>) -> PyResult<Self> {
        let py = stream.py();
        for (handle, device) in [
            (intern!(py, "cuda_stream"), intern!(py, "device_index")),
            (intern!(py, "ptr"), intern!(py, "device_id")),
        ] {
            if let Some(handle) = stream.getattr_opt(handle)? {
                return Ok(Self {
                    handle: handle.extract()?,
                    // CuPy's default streams have -1.
                    device: (stream.getattr_opt(device)?).and_then(|device| device.extract().ok()),
                });
            }
        }
        let handle = stream.extract().map_err(|_| {
            PyTypeError::new_err("a stream is PyTorch's, CuPy's, or a cudaStream_t as an int")
        })?;
        Ok(Self {
            handle,
            device: None,
        })
    }

    pub(crate) fn pointer(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }
}

impl Framework {
    pub(crate) fn of(tensor: &Any<'_>) -> PyResult<Option<Self>> {
        if tensor.hasattr(intern!(tensor.py(), "untyped_storage"))? {
            return Ok(Some(Self::PyTorch));
        }
        match imported(tensor.py(), "cupy")? {
            Some(cupy) if tensor.is_instance(&cupy.getattr("ndarray")?)? => Ok(Some(Self::CuPy)),
            _ => Ok(None),
        }
    }

    /// The one that the process works with. Asking initialises nothing.
    pub(crate) fn in_use(py: Python<'_>) -> PyResult<Option<Self>> {
        if let Some(cuda) = imported(py, "torch.cuda")?
            && cuda
                .call_method0(intern!(py, "is_initialized"))?
                .is_truthy()?
        {
            return Ok(Some(Self::PyTorch));
        }
        // This fails until something has initialised CUDA.
        let has_context = |cuda: &Any<'_>| {
            cuda.getattr("driver")?
                .call_method0("ctxGetCurrent")?
                .is_truthy()
        };
        let cuda = imported(py, "cupy.cuda")?;
        Ok(cuda
            .is_some_and(|cuda| has_context(&cuda).unwrap_or(false))
            .then_some(Self::CuPy))
    }

    /// Of `device`, or else of the current one.
    pub(crate) fn current_stream(self, py: Python<'_>, device: Option<u32>) -> PyResult<Any<'_>> {
        let (name, function) = match self {
            Self::PyTorch => ("torch.cuda", intern!(py, "current_stream")),
            Self::CuPy => ("cupy.cuda", intern!(py, "get_current_stream")),
        };
        let module = module(py, name)?;
        match device {
            Some(device) => module.call_method1(function, (device,)),
            None => module.call_method0(function),
        }
    }
}

/// One that the program has imported.
pub(crate) fn module<'py>(py: Python<'py>, name: &str) -> PyResult<Any<'py>> {
    modules(py)?.as_any().get_item(name)
}

fn imported<'py>(py: Python<'py>, module: &str) -> PyResult<Option<Any<'py>>> {
    Ok(modules(py)?
        .get_item(module)?
        .filter(|module| !module.is_none()))
}

fn modules(py: Python<'_>) -> PyResult<&Bound<'_, PyDict>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    MODULES.import(py, "sys", "modules")
}
