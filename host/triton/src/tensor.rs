//! Copies the tensors that Triton lends.

use std::ffi::c_char;
use std::ptr::{null, null_mut};

use spanloom::SpanHandle;
use spanloom::gpu::DeviceData;
use spanloom::inference::{DataType, TensorRole};

use crate::api::{self, Response, get};
use crate::request::LiveRequest;
use crate::server;

/// The GPU value of `TRITONSERVER_MemoryType`. Its other two values are host memory.
const GPU_MEMORY: u32 = 2;

/// A tensor apart from its data, as the API gives it.
#[derive(Default)]
pub(crate) struct Header {
    pub(crate) name: *const c_char,
    pub(crate) dtype: u32,
    pub(crate) shape: *const i64,
    pub(crate) dimensions: u64,
}

/// A tensor's data, or a piece of it.
#[derive(Default)]
pub(crate) struct Buffer {
    pub(crate) data: *const u8,
    pub(crate) bytes: usize,
    pub(crate) memory: u32,
    pub(crate) device: i64,
}

/// # Safety
///
/// All that `header` and `buffers` point to lives until this returns.
pub(crate) unsafe fn record(
    span: &SpanHandle,
    role: TensorRole,
    header: &Header,
    buffers: &[Buffer],
) {
    // SAFETY: see above. The type's name is static.
    let (name, dtype, shape) = unsafe {
        (
            api::text(header.name),
            api::text(api::data_type_name(header.dtype)),
            api::slice(header.shape, header.dimensions as usize),
        )
    };
    let Some(dtype) = DataType::from_name(&dtype) else {
        return;
    };
    if let [
        buffer @ Buffer {
            memory: GPU_MEMORY, ..
        },
    ] = buffers
        && let Some(running) = &*server::running()
    {
        // SAFETY: Triton's GPU memory is of the primary context, and is lent until the capture
        // returns.
        let data = unsafe { DeviceData::new(buffer.data.addr() as u64, buffer.bytes, null_mut()) };
        let data = data.on_device(buffer.device as u32);
        return (running.gpu).add_tensor_blocking(span, role, &name, dtype, shape, data);
    }
    let bytes = buffers.iter().map(|buffer| buffer.bytes).sum();
    span.add_tensor_in_pieces(role, &name, dtype, shape, bytes, |take| {
        let is_readable = buffers.iter().all(|buffer| buffer.memory != GPU_MEMORY);
        for buffer in buffers.iter().filter(|_| is_readable) {
            // SAFETY: see above.
            take(unsafe { api::slice(buffer.data, buffer.bytes) });
        }
        is_readable
    });
}

/// Records the inputs as a backend gets them.
pub(crate) fn record_inputs(span: &SpanHandle, request: &LiveRequest) {
    let request = request.handle();
    // SAFETY: the request is live, and owns its inputs.
    unsafe {
        let count = get(|count| api::request_input_count(request, count)).unwrap_or(0);
        let inputs =
            (0..count).filter_map(|index| get(|input| api::request_input(request, index, input)));
        for input in inputs {
            let (mut name, mut dtype, mut shape) = (null(), 0, null());
            let (mut dimensions, mut bytes, mut pieces) = (0, 0, 0);
            let error = api::input_properties(
                input,
                &mut name,
                &mut dtype,
                &mut shape,
                &mut dimensions,
                &mut bytes,
                &mut pieces,
            );
            let piece = |index| {
                let (mut buffer, mut bytes) = (Buffer::default(), 0);
                let Buffer {
                    data,
                    memory,
                    device,
                    ..
                } = &mut buffer;
                let error = api::input_buffer(input, index, data, &mut bytes, memory, device);
                buffer.bytes = bytes as usize;
                error.succeeded().then_some(buffer)
            };
            if error.succeeded() {
                let header = Header {
                    name,
                    dtype,
                    shape,
                    dimensions: dimensions.into(),
                };
                let buffers = Vec::from_iter((0..pieces).map_while(piece));
                record(span, TensorRole::BackendInput, &header, &buffers);
            }
        }
    }
}

/// # Safety
///
/// `response` is live, and its outputs have been written.
pub(crate) unsafe fn record_outputs(span: &SpanHandle, response: Response) {
    // SAFETY: see above.
    unsafe {
        for index in 0..get(|count| api::response_output_count(response, count)).unwrap_or(0) {
            let (mut header, mut buffer) = (Header::default(), Buffer::default());
            let Header {
                name,
                dtype,
                shape,
                dimensions,
            } = &mut header;
            let Buffer {
                data,
                bytes,
                memory,
                device,
            } = &mut buffer;
            let error = api::response_output(
                response,
                index,
                name,
                dtype,
                shape,
                dimensions,
                data,
                bytes,
                memory,
                device,
                &mut null_mut(),
            );
            if error.succeeded() {
                record(span, TensorRole::BackendOutput, &header, &[buffer]);
            }
        }
    }
}
