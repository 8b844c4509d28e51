//! The real functions, each found on its first use. Enums are integers.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use super::*;

macro_rules! functions {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        const SYMBOLS: &[&CStr] = &[$($symbol),*];

        $(
            /// # Safety
            ///
            /// As in Triton's header.
            #[allow(clippy::too_many_arguments, reason = "they are Triton's")]
            pub(crate) unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                static FOUND: OnceLock<Function> = OnceLock::new();
                // SAFETY: that is its signature, and the caller keeps its contract.
                unsafe {
                    let found = || std::mem::transmute::<*mut c_void, Function>(required($symbol));
                    FOUND.get_or_init(found)($($argument),*)
                }
            }
        )*
    };
}

/// Exports functions under Triton's names. Their callers keep the contracts of Triton's headers.
macro_rules! interpose {
    ($($(#[$meta:meta])* fn $symbol:ident($($argument:ident: $type:ty),* $(,)?) -> Error $body:block)*) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $symbol($($argument: $type),*) -> $crate::api::Error {
            // SAFETY: the arguments are live, and go to the function that they were meant for.
            unsafe { $body }
        }
    )*};
}

/// The first function that we need and this Triton lacks.
pub(crate) fn missing_function() -> Option<&'static CStr> {
    SYMBOLS
        .iter()
        .copied()
        .find(|symbol| find(symbol).is_none())
}

/// Finds a symbol, or aborts. If any symbol is missing tracing is off, so this fails only for a function
/// that the program itself called. The loader would have aborted in the same way without this library.
fn required(symbol: &CStr) -> *mut c_void {
    let Some(found) = find(symbol) else {
        eprintln!("spanloom: the program calls {symbol:?}, which no library of it has");
        std::process::abort();
    };
    found.as_ptr()
}

type Text = *const c_char;

functions! {
    api_version = c"TRITONSERVER_ApiVersion"(major: *mut u32, minor: *mut u32) -> Error;
    log_message = c"TRITONSERVER_LogMessage"(level: u32, file: Text, line: c_int, message: Text) -> Error;
    error_new = c"TRITONSERVER_ErrorNew"(code: u32, message: Text) -> Error;
    error_delete = c"TRITONSERVER_ErrorDelete"(error: Error) -> ();
    error_code = c"TRITONSERVER_ErrorCode"(error: ErrorRef) -> u32;
    error_message = c"TRITONSERVER_ErrorMessage"(error: ErrorRef) -> Text;

    server_new = c"TRITONSERVER_ServerNew"(server: *mut Server, options: Options) -> Error;
    server_stop = c"TRITONSERVER_ServerStop"(server: Server) -> Error;
    server_delete = c"TRITONSERVER_ServerDelete"(server: Server) -> Error;
    infer_async = c"TRITONSERVER_ServerInferAsync"(server: Server, request: Request, trace: Trace) -> Error;

    request_new = c"TRITONSERVER_InferenceRequestNew"(
        request: *mut Request, server: Server, model: Text, version: i64
    ) -> Error;
    request_delete = c"TRITONSERVER_InferenceRequestDelete"(request: Request) -> Error;
    request_set_response_callback = c"TRITONSERVER_InferenceRequestSetResponseCallback"(
        request: Request, allocator: Allocator, allocator_data: UserData, function: Option<ResponseFn>, data: UserData
    ) -> Error;
    request_id = c"TRITONSERVER_InferenceRequestId"(request: Request, id: *mut Text) -> Error;
    request_flags = c"TRITONSERVER_InferenceRequestFlags"(request: Request, flags: *mut u32) -> Error;
    request_sequence_number = c"TRITONSERVER_InferenceRequestCorrelationId"(request: Request, id: *mut u64) -> Error;
    request_sequence_name = c"TRITONSERVER_InferenceRequestCorrelationIdString"(request: Request, id: *mut Text) -> Error;
    request_priority = c"TRITONSERVER_InferenceRequestPriorityUInt64"(request: Request, priority: *mut u64) -> Error;
    request_timeout = c"TRITONSERVER_InferenceRequestTimeoutMicroseconds"(request: Request, micros: *mut u64) -> Error;
    request_trace = c"TRITONBACKEND_RequestTrace"(request: Request, trace: *mut Trace) -> Error;
    request_parameter_count = c"TRITONBACKEND_RequestParameterCount"(request: Request, count: *mut u32) -> Error;
    request_parameter = c"TRITONBACKEND_RequestParameter"(
        request: Request, index: u32, name: *mut Text, kind: *mut u32, value: *mut *const c_void
    ) -> Error;
    request_input_count = c"TRITONBACKEND_RequestInputCount"(request: Request, count: *mut u32) -> Error;
    request_input = c"TRITONBACKEND_RequestInputByIndex"(request: Request, index: u32, input: *mut Input) -> Error;
    input_properties = c"TRITONBACKEND_InputProperties"(
        input: Input, name: *mut Text, dtype: *mut u32, shape: *mut *const i64, dimensions: *mut u32,
        bytes: *mut u64, buffers: *mut u32
    ) -> Error;
    input_buffer = c"TRITONBACKEND_InputBuffer"(
        input: Input, index: u32, data: *mut *const u8, bytes: *mut u64, memory: *mut u32, device: *mut i64
    ) -> Error;

    response_new = c"TRITONBACKEND_ResponseNew"(response: *mut Response, request: Request) -> Error;
    response_from_factory = c"TRITONBACKEND_ResponseNewFromFactory"(response: *mut Response, factory: Factory) -> Error;
    response_send = c"TRITONBACKEND_ResponseSend"(response: Response, flags: u32, error: ErrorRef) -> Error;
    response_delete = c"TRITONBACKEND_ResponseDelete"(response: Response) -> Error;
    factory_new = c"TRITONBACKEND_ResponseFactoryNew"(factory: *mut Factory, request: Request) -> Error;
    factory_delete = c"TRITONBACKEND_ResponseFactoryDelete"(factory: Factory) -> Error;
    inference_response_delete = c"TRITONSERVER_InferenceResponseDelete"(response: Response) -> Error;
    response_error = c"TRITONSERVER_InferenceResponseError"(response: Response) -> Error;
    response_model = c"TRITONSERVER_InferenceResponseModel"(response: Response, model: *mut Text, version: *mut i64) -> Error;
    response_output_count = c"TRITONSERVER_InferenceResponseOutputCount"(response: Response, count: *mut u32) -> Error;
    response_output = c"TRITONSERVER_InferenceResponseOutput"(
        response: Response, index: u32, name: *mut Text, dtype: *mut u32, shape: *mut *const i64,
        dimensions: *mut u64, data: *mut *const u8, bytes: *mut usize, memory: *mut u32, device: *mut i64,
        allocator_data: *mut *mut c_void
    ) -> Error;

    trace_new = c"TRITONSERVER_InferenceTraceNew"(
        trace: *mut Trace, level: u32, parent: u64, activity: Option<ActivityFn>, release: Option<ReleaseFn>, data: UserData
    ) -> Error;
    trace_tensor_new = c"TRITONSERVER_InferenceTraceTensorNew"(
        trace: *mut Trace, level: u32, parent: u64, activity: Option<ActivityFn>, tensor: Option<TensorFn>,
        release: Option<ReleaseFn>, data: UserData
    ) -> Error;
    trace_delete = c"TRITONSERVER_InferenceTraceDelete"(trace: Trace) -> Error;
    trace_id = c"TRITONSERVER_InferenceTraceId"(trace: Trace, id: *mut u64) -> Error;
    trace_parent_id = c"TRITONSERVER_InferenceTraceParentId"(trace: Trace, id: *mut u64) -> Error;
    trace_model = c"TRITONSERVER_InferenceTraceModelName"(trace: Trace, model: *mut Text) -> Error;
    trace_version = c"TRITONSERVER_InferenceTraceModelVersion"(trace: Trace, version: *mut i64) -> Error;
    trace_request_id = c"TRITONSERVER_InferenceTraceRequestId"(trace: Trace, id: *mut Text) -> Error;
    trace_context = c"TRITONSERVER_InferenceTraceContext"(trace: Trace, context: *mut Text) -> Error;
    trace_set_context = c"TRITONSERVER_InferenceTraceSetContext"(trace: Trace, context: Text) -> Error;
    activity_name = c"TRITONSERVER_InferenceTraceActivityString"(activity: u32) -> Text;
    data_type_name = c"TRITONSERVER_DataTypeString"(dtype: u32) -> Text;
}
