//! Borrows a tensor through DLPack. The structs are those of `dlpack.h`.

#![allow(unsafe_code, reason = "DLPack is a C interface")]

use std::ffi::c_void;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use spanloom::inference::DataType;

use crate::arguments::Any;
use crate::stream::{self, Framework, Stream};

/// `kDLCPU`, and `kDLCUDAHost` for pinned memory.
const HOST_DEVICES: [i32; 2] = [1, 3];
/// `kDLCUDA` and `kDLCUDAManaged`.
const CUDA_DEVICES: [i32; 2] = [2, 13];
/// As the `stream` of `__dlpack__`, this asks the producer not to order anything.
const NO_STREAM: i64 = -1;
/// A broadcast view can be of any size. Beyond this, its statistics count each stored element once.
const MAX_BROADCAST_BYTES: usize = 256 << 20;

#[repr(C)]
struct DlTensor {
    data: *const u8,
    device: [i32; 2],
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: DlTensor,
}

/// A tensor in the memory of the host or of a GPU.
pub(crate) struct View<'py> {
    pub(crate) dtype: DataType,
    pub(crate) shape: Vec<i64>,
    element_bytes: usize,
    /// In elements. There are none if it is row-major.
    pub(crate) strides: Option<Vec<i64>>,
    start: *const u8,
    /// For one on a GPU, where it can be read in order.
    pub(crate) stream: Option<Stream>,
    /// PyTorch's tensor, and that stream as it was given or found.
    of_pytorch: Option<(Any<'py>, Any<'py>)>,
    /// It is not consumed, so its own destructor gives the tensor back.
    pub(crate) capsule: Bound<'py, PyCapsule>,
}

/// The memory from a tensor's lowest element to its highest.
pub(crate) struct Extent {
    pub(crate) address: usize,
    pub(crate) bytes: usize,
    /// How many elements come before the tensor's first.
    pub(crate) offset: usize,
}

/// PyTorch's `__dlpack__` is slow, and refuses a tensor that is not on the current device.
fn lend_from_pytorch<'py>(tensor: &Any<'py>) -> PyResult<Any<'py>> {
    let module = stream::module(tensor.py(), "torch.utils.dlpack")?;
    module.call_method1(intern!(tensor.py(), "to_dlpack"), (tensor,))
}

/// A producer makes a GPU's tensor ready on `stream`.
fn lend<'py>(tensor: &Any<'py>, stream: i64) -> PyResult<Any<'py>> {
    let py = tensor.py();
    let (device, _): (i32, Any<'_>) = tensor
        .call_method0(intern!(py, "__dlpack_device__"))?
        .extract()?;
    let options = PyDict::new(py);
    if CUDA_DEVICES.contains(&device) {
        options.set_item("stream", stream)?;
    } else if !HOST_DEVICES.contains(&device) {
        return Err(other_device());
    }
    let (lend, newest) = (tensor.getattr(intern!(py, "__dlpack__"))?, options.copy()?);
    newest.set_item("max_version", (1, 0))?;
    (lend.call((), Some(&newest))).or_else(|_| lend.call((), Some(&options)))
}

fn other_device() -> PyErr {
    PyValueError::new_err("it is neither in host memory nor on a CUDA device")
}

impl<'py> View<'py> {
    pub(crate) fn of(tensor: &Any<'py>, stream: Option<&Any<'py>>) -> PyResult<Self> {
        let framework = Framework::of(tensor)?;
        let (py, is_torch) = (tensor.py(), framework == Some(Framework::PyTorch));
        // The capsule must not hold a graph of gradients, and would lack a lazy negation's sign.
        let tensor = &match is_torch {
            true => tensor
                .call_method0(intern!(py, "detach"))?
                .call_method0(intern!(py, "resolve_neg"))?,
            false => tensor.clone(),
        };
        let mut stream_object = stream.cloned();
        let given = stream.map(Stream::of).transpose()?;
        let agreed = given.map_or(Stream::LEGACY, |given| given.handle);
        let capsule = match framework {
            Some(Framework::PyTorch) => lend_from_pytorch(tensor),
            Some(Framework::CuPy) => lend(tensor, NO_STREAM),
            // DLPack has no stream 0.
            None => lend(tensor, agreed.max(Stream::LEGACY) as i64),
        };
        let capsule = capsule?.cast_into::<PyCapsule>()?;
        // SAFETY: a capsule of either name holds that struct for as long as it lives. The older one
        // begins with its tensor.
        let raw = unsafe {
            match capsule.pointer_checked(Some(c"dltensor_versioned")) {
                Ok(pointer) => match pointer.cast::<Versioned>().as_ref() {
                    Versioned {
                        version: [1, _],
                        tensor,
                        ..
                    } => tensor,
                    _ => return Err(PyValueError::new_err("its DLPack version is unknown")),
                },
                Err(_) => capsule
                    .pointer_checked(Some(c"dltensor"))?
                    .cast::<DlTensor>()
                    .as_ref(),
            }
        };
        let dimensions = usize::try_from(raw.dimensions)?;
        let numbers = |from: *const i64| {
            // SAFETY: each has a number for every dimension, unless it is null.
            let read = || unsafe { std::slice::from_raw_parts(from, dimensions) }.to_vec();
            (!from.is_null()).then(read)
        };
        let stream = match raw.device {
            [kind, _] if HOST_DEVICES.contains(&kind) => None,
            [kind, device] if CUDA_DEVICES.contains(&kind) => {
                let device = Some(u32::try_from(device)?);
                let handle = match framework.filter(|_| given.is_none()) {
                    Some(framework) => {
                        Stream::of(stream_object.insert(framework.current_stream(py, device)?))?
                            .handle
                    }
                    None => agreed,
                };
                // A default stream of another device must not pass for this one's.
                let device = given.and_then(|given| given.device).or(device);
                Some(Stream { handle, device })
            }
            _ => return Err(other_device()),
        };
        let view = Self {
            dtype: raw
                .dtype()
                .ok_or_else(|| PyValueError::new_err("Spanloom has no such type"))?,
            shape: numbers(raw.shape).unwrap_or_default(),
            element_bytes: usize::from(raw.bits / 8),
            // CuPy divides a negative stride in bytes as if it had no sign.
            strides: numbers(raw.strides).map(|strides| {
                let bytes = i64::from(raw.bits / 8).max(1);
                (strides
                    .iter()
                    .map(|stride| stride.wrapping_mul(bytes) / bytes))
                .collect()
            }),
            start: raw.data.wrapping_add(raw.byte_offset as usize),
            stream,
            of_pytorch: (stream_object.filter(|_| is_torch)).map(|stream| (tensor.clone(), stream)),
            capsule,
        };
        if view.bytes() > 0
            && (raw.data.is_null() || (is_torch && !view.lies_in_storage_of(tensor)?))
        {
            return Err(PyValueError::new_err("it has no data"));
        }
        view.extent()?;
        Ok(view)
    }

    /// Asks PyTorch's allocator not to reuse the memory before the stream has got this far. Unlike
    /// keeping the tensor, that costs no memory on the stream that allocated it.
    ///
    /// It fails for memory that PyTorch has only borrowed, from DLPack or CUDA IPC, where
    /// `record_stream` would succeed and do nothing. Such a storage is never resizable.
    pub(crate) fn defer_reuse(&self) -> bool {
        let Some((tensor, stream)) = &self.of_pytorch else {
            return false;
        };
        let py = tensor.py();
        let is_allocators = tensor
            .call_method0(intern!(py, "untyped_storage"))
            .and_then(|storage| storage.call_method0(intern!(py, "resizable"))?.is_truthy());
        is_allocators.unwrap_or(false)
            && (tensor.call_method1(intern!(py, "record_stream"), (stream,))).is_ok()
    }

    /// PyTorch also lends a view whose storage is fake, or has been freed as FSDP does it.
    fn lies_in_storage_of(&self, tensor: &Any<'_>) -> PyResult<bool> {
        let storage = tensor.call_method0(intern!(tensor.py(), "untyped_storage"))?;
        let start: usize = storage
            .call_method0(intern!(tensor.py(), "data_ptr"))?
            .extract()?;
        let size: usize = storage
            .call_method0(intern!(tensor.py(), "nbytes"))?
            .extract()?;
        let Extent { address, bytes, .. } = self.extent()?;
        Ok(start != 0 && address >= start && address - start + bytes <= size)
    }

    pub(crate) fn extent(&self) -> PyResult<Extent> {
        let Some(strides) = self.strides.as_ref().filter(|_| self.bytes() > 0) else {
            return Ok(Extent {
                address: self.start.addr(),
                bytes: self.bytes(),
                offset: 0,
            });
        };
        let (mut below, mut above) = (0_i128, 0_i128);
        for (&size, &stride) in self.shape.iter().zip(strides) {
            let reach = i128::from(size - 1) * i128::from(stride);
            below = below.saturating_sub(reach.min(0));
            above = above.saturating_add(reach.max(0));
        }
        let in_bytes =
            |elements: i128| usize::try_from(elements.saturating_mul(self.element_bytes as i128));
        Ok(Extent {
            address: self.start.addr().wrapping_sub(in_bytes(below)?),
            bytes: in_bytes(below.saturating_add(above).saturating_add(1))?,
            offset: below.try_into()?,
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        (self.shape.iter()).fold(self.element_bytes, |bytes, &size| {
            bytes.saturating_mul(size.max(0) as usize)
        })
    }

    /// Gives `take` its elements, if they are in host memory: `in_order`, which is row-major, or else
    /// as they lie there, which is faster.
    pub(crate) fn gather(&self, in_order: bool, take: &mut dyn FnMut(&[u8])) {
        if self.bytes() == 0 || self.stream.is_some() {
            return;
        }
        let Some(strides) = &self.strides else {
            // SAFETY: the producer vouches for these bytes.
            return unsafe { read_runs(self.start, &[], self.bytes(), take) };
        };
        let byte_strides = strides
            .iter()
            .map(|stride| stride * self.element_bytes as i64);
        let mut axes = Vec::from_iter(self.shape.iter().copied().zip(byte_strides));
        if !in_order {
            axes.retain(|&(_, stride)| stride != 0 || self.bytes() <= MAX_BROADCAST_BYTES);
            axes.sort_by_key(|&(_, stride)| (stride != 0, -stride.abs()));
        }
        // The innermost dimensions that lie together are one run.
        let mut run = self.element_bytes as i64;
        while let Some((size, _)) = axes.pop_if(|&mut (size, stride)| size == 1 || stride == run) {
            run *= size;
        }
        // SAFETY: the producer vouches for every element that the shape and the strides reach.
        unsafe { read_runs(self.start, &axes, run as usize, take) };
    }
}

/// # Safety
///
/// `run_bytes` can be read at each address that the sizes and byte strides of `axes` reach.
unsafe fn read_runs(
    start: *const u8,
    axes: &[(i64, i64)],
    run_bytes: usize,
    take: &mut dyn FnMut(&[u8]),
) {
    // SAFETY: see above.
    unsafe {
        match axes {
            [] => take(std::slice::from_raw_parts(start, run_bytes)),
            [(size, stride), inner @ ..] => {
                for index in 0..*size {
                    read_runs(
                        start.wrapping_offset((index * stride) as isize),
                        inner,
                        run_bytes,
                        take,
                    );
                }
            }
        }
    }
}

impl DlTensor {
    fn dtype(&self) -> Option<DataType> {
        let family = match (self.type_code, self.lanes) {
            (0, 1) => "INT",
            (1, 1) => "UINT",
            (2, 1) => "FP",
            (4, 1) => "BF",
            (6, 1) if self.bits == 8 => return Some(DataType::Bool),
            _ => return None,
        };
        DataType::from_name(&format!("{family}{}", self.bits))
    }
}
