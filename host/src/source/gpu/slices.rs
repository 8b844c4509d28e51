//! The safe forms of a capture and a timer, for cudarc's own slices and streams.

use std::sync::Arc;

use cudarc::driver::{CudaStream, CudaView, DevicePtr, DeviceSlice};

use super::driver::{Context, Current, Stream};
use super::timer::TimedStream;
use super::{DeviceData, DeviceTimer, GpuCapture, capture, why};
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
        // Without cudarc's own events, nothing orders the slice's drop after another stream's work.
        let home = slice.stream();
        let is_unordered = home.cu_stream() != stream.cu_stream()
            && !home.context().is_managing_stream_synchronization();
        let freed_on = is_unordered.then(|| Stream(home.cu_stream()));
        match self.enter_for_cudarc(stream, freed_on) {
            Ok(_current) => {
                let (pointer, _read_until_here) = slice.device_ptr(stream);
                let bytes = slice.len() * size_of::<T>();
                // SAFETY: the stream is borrowed. The guard above, or else `freed_on`, makes later
                // writes and the free wait for this point of it. The context is kept.
                let mut data =
                    unsafe { DeviceData::new(pointer, bytes, stream.cu_stream().cast()) };
                data.freed_on = freed_on;
                capture::start(
                    &self.shared,
                    span,
                    tensor,
                    data,
                    Some(stream.context().clone()),
                );
            }
            Err(problem) => {
                if let Some(awaited) = span.await_tensor(tensor, problem) {
                    capture::miss(&self.shared, &awaited, problem);
                }
            }
        }
    }

    /// Like [`time`](Self::time), for a stream of cudarc's.
    pub fn time_stream(&self, span: &SpanHandle, stream: &Arc<CudaStream>) -> DeviceTimer {
        DeviceTimer::start(&self.shared, span, || {
            Ok(TimedStream {
                stream: Stream(stream.cu_stream()),
                context: Some(Context(stream.context().cu_ctx())),
                context_owner: Some(stream.context().clone()),
                _stream_owner: Some(stream.clone()),
            })
        })
    }

    /// Pushes the stream's context, so that the caller's context is restored after cudarc's calls replace
    /// the current one.
    fn enter_for_cudarc(
        &self,
        stream: &CudaStream,
        freed_on: Option<Stream>,
    ) -> Result<Current, &'static str> {
        let driver = self.shared.driver().or(Err(why::NO_DRIVER))?;
        let failed = |failure| self.shared.note(failure);
        let current = (driver.enter(Context(stream.context().cu_ctx()))).map_err(failed)?;
        // cudarc's own events must not become part of a graph either.
        for stream in [Some(Stream(stream.cu_stream())), freed_on]
            .into_iter()
            .flatten()
        {
            if driver.is_capturing(stream).map_err(failed)? {
                return Err(why::GRAPH_CAPTURE);
            }
        }
        Ok(current)
    }
}
