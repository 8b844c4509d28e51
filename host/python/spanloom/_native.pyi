import os
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, final

__version__: str
CURRENT_SPAN: ContextVar[Span | None]

_Value = str | bool | int | float | bytes | Sequence[str] | Sequence[int] | Sequence[float] | None
_Attributes = Mapping[str, _Value] | None
# Nanoseconds since the epoch as an int, or seconds as a float.
_Time = int | float
_Kind = Literal["internal", "server", "client", "producer", "consumer"]
_Operation = Literal[
    "chat", "completion", "embeddings", "generate_content", "rerank", "transcription", "speech"
]
_Headers = list[tuple[bytes, bytes]]
_Path = str | os.PathLike[str]
_Host = TypeVar("_Host", bound=Host)

class Error(Exception):
    """A setting, a plugin or an output is wrong, or the system refused something."""

@final
class SpanContext:
    """What names a span to another process. It can be pickled."""

    def __new__(cls, traceparent: str, tracestate: str | None = None) -> SpanContext: ...
    @staticmethod
    def from_headers(headers: Mapping[str, str] | Mapping[bytes, bytes]) -> SpanContext | None:
        """The context in `traceparent` and `tracestate`, in any letter case, if there is one."""
    def to_headers(self) -> dict[str, str]:
        """Those two headers, which can also be sent as JSON."""
    @property
    def trace_id(self) -> str: ...
    @property
    def span_id(self) -> str: ...
    @property
    def is_sampled(self) -> bool: ...

@final
class Span:
    """In a `with` block it is the current span, and it ends with the block.

    No method blocks. A wrong value is left out and logged once, and `None` records nothing.
    """

    def __enter__(self) -> Span: ...
    def __exit__(self, kind: object, exception: object, traceback: object, /) -> None: ...
    def end(self, end_time: _Time | None = None) -> None: ...
    def child(
        self,
        name: str,
        *,
        kind: _Kind = "internal",
        start_time: _Time | None = None,
        attributes: _Attributes = None,
    ) -> Span: ...
    def stage(
        self,
        name: str,
        *,
        module: str = "request",
        level: int = 1,
        start_time: _Time | None = None,
        attributes: _Attributes = None,
    ) -> Span:
        """A child that `sampling.detail` and `sampling.modules` can leave out."""
    @property
    def is_recording(self) -> bool:
        """Ask before doing work only to record its result."""
    @property
    def records_content(self) -> bool: ...
    @property
    def records_tensors(self) -> bool: ...
    @property
    def context(self) -> SpanContext | None:
        """There is none only if tracing is off and the request brought none."""
    def handoff(self) -> SpanContext | None:
        """Like `context`, with the trace's detail level and its last stage, for a worker."""
    def headers(self) -> dict[str, str]:
        """What to add to a request to another server."""
    def set_name(self, name: str) -> None: ...
    def set_attribute(self, key: str, value: _Value) -> None: ...
    def set_attributes(self, attributes: _Attributes) -> None: ...
    def set_fact(self, key: str, value: _Value, *, content: bool = False) -> None:
        """Sets what plugins can read and is not exported. Content needs `record.content`."""
    def add_event(
        self, name: str, attributes: _Attributes = None, timestamp: _Time | None = None
    ) -> None: ...
    def add_link(self, to: _Parent, attributes: _Attributes = None) -> None: ...
    def record_error(self, kind: str, message: str) -> None:
        """Marks it as failed. `kind` is one of few values, and `message` is exported."""
    def record_exception(self, exception: BaseException) -> None:
        """Marks it as failed. The exception's text is content."""
    def llm_request(
        self,
        operation: _Operation = "chat",
        *,
        model: str | None = None,
        id: str | None = None,
        provider: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: float | None = None,
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        seed: int | None = None,
        choices: int | None = None,
        stream: bool | None = None,
        output_type: str | None = None,
        encodings: Iterable[str] | None = None,
        stop: Iterable[str] | None = None,
        system: str | None = None,
        tools: object = None,
        messages: Iterable[object] | None = None,
    ) -> None:
        """Marks it as a request to a language model. Messages are texts, or have OpenAI's form."""
    def llm_response(
        self,
        *,
        id: str | None = None,
        model: str | None = None,
        finish_reasons: Iterable[str | None] | None = None,
        dimensions: int | None = None,
        messages: Iterable[object] | None = None,
    ) -> None: ...
    def llm_usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        reasoning_tokens: int | None = None,
    ) -> None:
        """The input includes the cached tokens, and the output the reasoning."""
    def llm_timing(
        self,
        *,
        first_token: float | None = None,
        first_chunk: float | None = None,
        queue: float | None = None,
        prefill: float | None = None,
        decode: float | None = None,
        kv_transfer: float | None = None,
    ) -> None:
        """In seconds. A negative time is unknown."""
    def kv_transfer(self, start_time: _Time, end_time: _Time, size: int | None = None) -> None: ...
    def prefill_server_selected(self, address: str) -> None: ...
    def decode_server_selected(self, address: str) -> None: ...
    def image_request(
        self,
        *,
        model: str | None = None,
        width: int | None = None,
        height: int | None = None,
        count: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int | None = None,
        prompt: str | None = None,
    ) -> None: ...
    def inference(
        self, model: str, *, version: int | None = None, request_id: str | None = None
    ) -> None:
        """Marks it as one model's handling of a request, as Triton has them."""
    def tensor(
        self,
        name: str,
        tensor: object,
        *,
        role: Literal["output", "input", "backend_input"] = "output",
        stream: object = None,
    ) -> None:
        """Copies a tensor. Unless tensors are recorded, it is not touched.

        One on a GPU is read, without waiting, at this point of its framework's current stream, or
        of `stream`: a stream of PyTorch or CuPy, or a `cudaStream_t` as an int.
        """
    def device_timer(self, stream: object = None) -> DeviceTimer:
        """Gives the span the time that a GPU takes for the work queued until the timer ends.

        The stream is by default the current one of PyTorch, or else of CuPy. If neither uses CUDA,
        it does nothing.
        """
    def _leave(self) -> None: ...
    @property
    def _may_be_traced(self) -> bool: ...
    def _statistics(self, name: str, tensor: object, role: str) -> None: ...
    def _mark_foreign(self) -> None: ...
    def _set_status(self, is_error: bool, message: str | None) -> None: ...

_Parent = Span | SpanContext | str | Mapping[str, str] | Mapping[bytes, bytes]

@final
class DeviceTimer:
    """It ends with its `with` block, or with `end()`. Neither end waits for the GPU."""

    def __enter__(self) -> DeviceTimer: ...
    def __exit__(self, kind: object, exception: object, traceback: object, /) -> None: ...
    def end(self) -> None: ...

@final
class Scope: ...

@final
class Exchange:
    def awaits_body(self) -> bool: ...
    def start(self) -> tuple[Span, _Headers]: ...
    def request_data(self, chunk: bytes, has_more: bool) -> None: ...
    def response_head(self, status: int, headers: _Headers) -> _Headers: ...
    def response_data(self, chunk: bytes, has_more: bool) -> None: ...
    def fail(self) -> None: ...
    def close(self) -> None: ...

class Host:
    detail: int
    """Stages of a higher level are left out of the requests that start from now on."""

    def __new__(
        cls: type[_Host],
        defaults: list[tuple[str, str]],
        config: _Path | None,
        trace_config: list[str],
        plugins: list[_Path],
        outputs: list[tuple[str, str]],
        settings: list[tuple[str, str]],
        engine: tuple[str, str] | None,
    ) -> _Host: ...
    def request(
        self,
        name: str,
        *,
        parent: _Parent | None = None,
        model: str | None = None,
        kind: _Kind = "server",
        start_time: _Time | None = None,
        attributes: _Attributes = None,
        new_trace: bool = False,
    ) -> Span:
        """Starts a span under `parent`, or else under the current span unless `new_trace` is set.

        `parent` may be the request's headers. `model` chooses that model's sampling settings.
        """
    def prepare_gpu(self, device: int = 0) -> None:
        """Allocates a GPU's pinned memory and loads its kernels, or raises `Error`.

        Otherwise the first tensor or timer on that GPU starts this, and gets nothing.
        """
    def reload(self) -> list[str]:
        """Reads the plugins and the sampling again. Returns the keys that need a restart."""
    def stats(self) -> dict[str, Any]: ...
    def _report(self) -> str: ...
    def prometheus_metrics(self) -> str: ...
    @property
    def admin_address(self) -> str | None: ...
    def trace_settings(self, model: str | None = None) -> dict[str, Any]: ...
    def update_trace_settings(
        self,
        model: str | None = None,
        *,
        level: str | None = ...,
        rate: int | None = ...,
        count: int | None = ...,
        log_frequency: int | None = ...,
    ) -> dict[str, Any]:
        """Changes sampling, for one model or for all. `None` clears a model's own."""
    def _start(
        self,
        scope: Scope,
        name: str,
        parent: object,
        kind: str,
        start_time: int | None,
        attributes: object,
    ) -> Span: ...
    def _scope(self, name: str, version: str, schema_url: str) -> Scope: ...
    def _exchange(
        self, method: str, target: bytes, version: str, headers: _Headers
    ) -> Exchange | None: ...
    def _flush_at_sigterm(self) -> None: ...
    def _flush(self, timeout: float) -> bool: ...
    def _shutdown(self, timeout: float) -> bool: ...

def current_span() -> Span:
    """The span of the innermost `with` block, or else one that records nothing."""

def label_thread(label: str, /, **ranks: int | None) -> None:
    """Labels the stages that start on this thread from now on, with ranks such as `tp=0`."""

def flush_at_sigterm() -> None: ...
def keep_current_span_in(variable: object) -> None: ...
def log_to(descriptor: int, inode: int) -> None: ...
def run_command(arguments: list[str]) -> int: ...
