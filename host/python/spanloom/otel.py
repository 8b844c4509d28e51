"""A provider for OpenTelemetry's API, so that existing instrumentation records on a host.

trace.set_tracer_provider(spanloom.otel.TracerProvider(host))
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import logging
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, Status, StatusCode
from opentelemetry.util.types import Attributes

from . import _native
from ._decorator import Inside
from ._host import Host

__all__ = ["TracerProvider"]

_KINDS = {kind: kind.name.lower() for kind in SpanKind}
# The first is much quicker to test for.
_MAPPINGS = (dict, Mapping)
# The real one is the host's.
_RESOURCE = SimpleNamespace(attributes=MappingProxyType({}), schema_url="")
# Of the events and links that a span keeps to be read back, as in the SDK. All are exported.
_MAX_READ_BACK = 128


class TracerProvider(trace.TracerProvider):
    """The host samples, and the resource is the host's. Its spans and ours form one tree.

    `host` may be a function that makes one, which is called when the first span starts.
    """

    resource = _RESOURCE

    def __init__(self, host: Host | Callable[[], Host]) -> None:
        self._host = host
        self._lock = threading.RLock()
        _native.keep_current_span_in(_CurrentSpan)
        Inside.get = context_api.get_current
        Inside.attach, Inside.detach = context_api.attach, context_api.detach

    @property
    def host(self) -> Host:
        if not isinstance(self._host, Host):
            with self._lock:
                if not isinstance(self._host, Host):
                    self._host = self._host()
        return self._host

    def get_tracer(
        self,
        instrumenting_module_name: str,
        instrumenting_library_version: str | None = None,
        schema_url: str | None = None,
        attributes: Attributes = None,
        **_: Any,
    ) -> trace.Tracer:
        return _tracer(self, instrumenting_module_name, instrumenting_library_version, schema_url)

    def add_span_processor(self, processor: object) -> None:
        """A program that takes this for the SDK's provider goes on, with a warning."""
        message = "%s gets no spans, since they go to Spanloom's outputs"
        logging.getLogger("spanloom").warning(message, type(processor).__name__)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return not isinstance(self._host, Host) or self._host.flush(timeout_millis / 1e3)

    def shutdown(self) -> None:
        if isinstance(self._host, Host):
            self._host.shutdown()


# Some engines ask for their tracer again for every span.
@functools.lru_cache(maxsize=1024)
def _tracer(provider: TracerProvider, *scope: str | None) -> _Tracer:
    return _Tracer(provider, scope)


class _Scope(NamedTuple):
    name: str | None = "spanloom"
    version: str | None = None
    schema_url: str | None = None


class _Event(NamedTuple):
    name: str
    attributes: Mapping[str, Any]
    timestamp: int


class _Tracer(trace.Tracer):
    def __init__(self, provider: TracerProvider, scope: tuple[str | None, ...]) -> None:
        self._provider = provider
        self._names = [str(part or "") for part in scope]
        self._scope = _Scope(*scope)

    @functools.cached_property
    def _start(self) -> Callable[..., _native.Span]:
        host = self._provider.host
        return functools.partial(host._start, host._scope(*self._names))

    def start_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Attributes = None,
        links: Sequence[trace.Link] | None = None,
        start_time: int | None = None,
        record_exception: bool = True,
        set_status_on_exception: bool = True,
        **_: Any,
    ) -> _Span:
        parent = _current() if context is None else trace.get_current_span(context)
        ours = _ours(parent)
        own = self._start(name, ours, _KINDS.get(kind, kind), start_time, attributes)
        span = _Span(own, record_exception, set_status_on_exception)
        span._name, span.kind = name, kind
        # Not the parent itself, or a chain of requests would keep all its attributes.
        span._parent = ours if isinstance(ours, _native.Span) else parent
        span.instrumentation_scope = self._scope
        span.start_time = start_time or time.time_ns()
        if isinstance(attributes, _MAPPINGS):
            span._attributes.update(attributes)
        for link in links or ():
            span.add_link(link.context, link.attributes)
        return span

    def start_as_current_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Attributes = None,
        links: Sequence[trace.Link] | None = None,
        start_time: int | None = None,
        record_exception: bool = True,
        set_status_on_exception: bool = True,
        end_on_exit: bool = True,
        **_: Any,
    ) -> Any:
        arguments = (name, context, kind, attributes, links, start_time)
        return _Block(self, (*arguments, record_exception, set_status_on_exception), end_on_exit)


class _Block:
    """A context manager that starts a span and makes it current, or a decorator that does."""

    __slots__ = ("arguments", "ends", "span", "token", "tracer")

    def __init__(self, tracer: _Tracer, arguments: tuple[Any, ...], ends: bool) -> None:
        self.tracer, self.arguments, self.ends = tracer, arguments, ends

    def __enter__(self) -> _Span:
        self.span = self.tracer.start_span(*self.arguments)
        self.token = context_api.attach(trace.set_span_in_context(self.span))
        return self.span

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        _leave(self.span, self.token)
        if error is not None:
            self.span.note(error)
        if self.ends:
            self.span.end()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with _Block(self.tracer, self.arguments, self.ends):
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with _Block(self.tracer, self.arguments, self.ends):
                return await function(*args, **kwargs)

        is_async = inspect.iscoroutinefunction(function)
        return functools.wraps(function)(coroutine if is_async else plain)


_NOTHING = contextvars.Context().run(_native.current_span)


class _Span(trace.Span):
    """It keeps what is written on it, since instrumentations read the SDK's spans back."""

    _context: trace.SpanContext | None = None
    _name = ""
    _parent: trace.Span | _native.Span = trace.INVALID_SPAN
    # Set if its block was left in another context: the span that was current before it.
    _left_for: trace.Span | None = None
    kind = SpanKind.INTERNAL
    status = Status()
    start_time: int | None = None
    end_time: int | None = None
    events: tuple[_Event, ...] = ()
    links: tuple[trace.Link, ...] = ()
    instrumentation_scope = _Scope()
    resource = _RESOURCE

    def __init__(self, own: _native.Span, records: bool = True, sets_status: bool = True) -> None:
        # Once it has ended, it can still be a parent, and records nothing more.
        self.own = self._open = own
        self._records, self._sets_status = records, sets_status
        self._attributes: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def attributes(self) -> Mapping[str, Any]:
        return MappingProxyType(self._attributes)

    @property
    def context(self) -> trace.SpanContext:
        return self.get_span_context()

    @property
    def parent(self) -> trace.SpanContext | None:
        parent = _Span(self._parent) if isinstance(self._parent, _native.Span) else self._parent
        context = parent.get_span_context()
        return context if context.is_valid else None

    def get_span_context(self) -> trace.SpanContext:
        if self._context is None:
            headers = self.own.headers()
            if not headers:
                return trace.INVALID_SPAN_CONTEXT
            _, trace_id, span_id, flags = headers["traceparent"].split("-")
            state = headers.get("tracestate")
            self._context = trace.SpanContext(
                int(trace_id, 16),
                int(span_id, 16),
                is_remote=False,
                trace_flags=trace.TraceFlags(int(flags, 16)),
                trace_state=trace.TraceState.from_header([state]) if state else None,
            )
        return self._context

    def is_recording(self) -> bool:
        return self._open.is_recording

    def set_attribute(self, key: str, value: Any) -> None:
        self._open.set_attribute(key, value)
        if self.end_time is None and isinstance(key, str):
            self._attributes[key] = value

    def set_attributes(self, attributes: Any) -> None:
        self._open.set_attributes(attributes)
        if self.end_time is None and isinstance(attributes, _MAPPINGS):
            self._attributes.update(attributes)

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        self._open.add_event(name, attributes, timestamp)
        if self.end_time is None and len(self.events) < _MAX_READ_BACK:
            self.events += (_Event(name, attributes or {}, timestamp or time.time_ns()),)

    def add_link(self, context: trace.SpanContext, attributes: Any = None) -> None:
        if self._open.is_recording and (headers := _headers(context)):
            self._open.add_link(headers, attributes)
            if len(self.links) < _MAX_READ_BACK:
                self.links += (trace.Link(context, attributes),)

    def update_name(self, name: str) -> None:
        self._open.set_name(name)
        self._name = name

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if isinstance(status, Status):
            description, status = status.description, status.status_code
        is_final = self.status.status_code is StatusCode.OK or self.end_time is not None
        if status in (StatusCode.OK, StatusCode.ERROR) and not is_final:
            is_error = status is StatusCode.ERROR
            self._open._set_status(is_error, description)
            self.status = Status(status, description if is_error else None)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        if not self._open.is_recording or not isinstance(exception, BaseException):
            return
        kind = type(exception)
        module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
        described = {
            "exception.type": module + kind.__qualname__,
            "exception.message": _message(exception),
            "exception.stacktrace": "".join(traceback.format_exception(exception)),
            "exception.escaped": str(escaped),
        }
        self.add_event("exception", {**described, **(attributes or {})}, timestamp)

    def end(self, end_time: int | None = None) -> None:
        self._open.end(end_time)
        self._open = _NOTHING
        self.end_time = self.end_time or end_time or time.time_ns()

    def note(self, error: BaseException) -> None:
        """An exception has left its block. As in the SDK, a cancellation or an exit is no error."""
        if isinstance(error, Exception):
            if self._records:
                self.record_exception(error)
            if self._sets_status:
                self.set_status(StatusCode.ERROR, f"{type(error).__name__}: {_message(error)}")

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self.note(error)
        self.end()


class _OwnSpan(_Span):
    """A span of Spanloom's own API, which becomes foreign when an instrumentation writes on it."""

    def set_attribute(self, key: str, value: Any) -> None:
        self._open._mark_foreign()
        super().set_attribute(key, value)

    def set_attributes(self, attributes: Any) -> None:
        self._open._mark_foreign()
        super().set_attributes(attributes)

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        if attributes:
            self._open._mark_foreign()
        super().add_event(name, attributes, timestamp)

    def add_link(self, context: trace.SpanContext, attributes: Any = None) -> None:
        if attributes:
            self._open._mark_foreign()
        super().add_link(context, attributes)


class _CurrentSpan:
    """OpenTelemetry's context, with the methods of a context variable that holds our spans."""

    @staticmethod
    def get(_default: None) -> object:
        return _ours(_current())

    @staticmethod
    def set(own: _native.Span) -> tuple[_Span, object]:
        span = _OwnSpan(own)
        return span, context_api.attach(trace.set_span_in_context(span))

    @staticmethod
    def reset(token: tuple[_Span, object]) -> None:
        _leave(*token)


def _current() -> trace.Span:
    span = trace.get_current_span()
    while (outer := getattr(span, "_left_for", None)) is not None:
        span = outer
    return span


def _leave(span: _Span, token: Any) -> None:
    """Makes the span before this one current again.

    That cannot be done from another context, as when a task closes another's generator. The span
    then stays in its own context, and stands there for the one before it.
    """
    if not isinstance(token, contextvars.Token):
        context_api.detach(token)
        return
    try:
        token.var.reset(token)
    except ValueError:
        before = token.old_value
        span._left_for = trace.get_current_span(
            before if isinstance(before, Context) else Context()
        )


def _ours(span: trace.Span) -> _native.Span | dict[str, str] | None:
    """A span of ours, or the headers that name another."""
    if type(span) is _Span or type(span) is _OwnSpan:
        return span.own
    return None if span is trace.INVALID_SPAN else _headers(span.get_span_context())


def _headers(context: trace.SpanContext) -> dict[str, str] | None:
    if not isinstance(context, trace.SpanContext) or not context.is_valid:
        return None
    ids = f"{context.trace_id:032x}-{context.span_id:016x}"
    state = context.trace_state.to_header() if context.trace_state else ""
    return {"traceparent": f"00-{ids}-{context.trace_flags:02x}", "tracestate": state}


def _message(exception: BaseException) -> str:
    try:
        return str(exception)
    except Exception:
        return ""
