//! The safe form of a capture, for cudarc's own slices.

use cudarc::driver::{CudaStream, CudaView, DevicePtr};

use super::driver::Context;
use super::{DeviceData, GpuCapture, why};
use crate::inference::{DataType, TensorRole};
use crate::record::inference::Described;
use crate::{SpanHandle, Timestamp};

/// A type that a tensor's elements can have. For FP16 and BF16 these are `half`'s.
pub trait Element: sealed::Typed {}

mod sealed {
    pub trait Typed {
        const TYPE: super::DataType;
    }
}

macro_rules! elements {
    ($($type:ty => $name:ident),*) => {$(
        impl Element for $type {}
        impl sealed::Typed for $type {
            const TYPE: DataType = DataType::$name;
        }
    )*};
}

elements!(
    bool => Bool, u8 => Uint8, u16 => Uint16, u32 => Uint32, u64 => Uint64, i8 => Int8, i16 => Int16,
    i32 => Int32, i64 => Int64, half::f16 => Fp16, half::bf16 => Bf16, f32 => Fp32, f64 => Fp64
);

impl GpuCapture {
    /// Like [`add_tensor`](Self::add_tensor), for a `CudaSlice`'s `as_view()` or a part of one.
    /// The slice may be overwritten or dropped as soon as this returns.
    pub fn add_slice<T: Element>(
        &self,
        span: &SpanHandle,
        role: TensorRole,
        name: &str,
        shape: &[i64],
        slice: &CudaView<'_, T>,
        stream: &CudaStream,
    ) {
        if !span.records_tensors() {
            return;
        }
        let tensor = Described {
            role,
            name,
            dtype: T::TYPE,
            shape,
            time: Timestamp::now(),
        };
        // cudarc's calls below replace the current context. This makes it one that is popped.
        let entered = self
            .shared
            .driver
            .as_ref()
            .or(Err(why::NO_DRIVER))
            .and_then(|driver| {
                let failed = |failure| self.shared.note(failure);
                let current = driver
                    .enter(Context(stream.context().cu_ctx()))
                    .map_err(failed)?;
                // cudarc's own events must not become part of a graph either.
                let capturing = driver
                    .is_capturing(super::Stream(stream.cu_stream()))
                    .map_err(failed)?;
                if capturing {
                    Err(why::GRAPH_CAPTURE)
                } else {
                    Ok(current)
                }
            });
        match entered {
            Ok(_current) => {
                let (pointer, _read_until_here) = slice.device_ptr(stream);
                // SAFETY: the stream is borrowed. The guard above makes later writes and the free
                // wait for this point of it, and the pool keeps the context.
                let data = unsafe {
                    DeviceData::new(
                        pointer,
                        slice.len() * size_of::<T>(),
                        stream.cu_stream().cast(),
                    )
                };
                self.capture(span, tensor, &data, Some(stream.context().clone()));
            }
            Err(why) => {
                if let Some(awaited) = span.await_tensor(tensor, why) {
                    self.shared.resolve(&awaited, Err(why));
                }
            }
        }
    }
}
