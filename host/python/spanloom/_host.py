"""The host: its settings from Python's values, and its end with the process."""

from __future__ import annotations

import atexit
import json
import multiprocessing.util
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from . import _log, _native
from ._decorator import wrap
from ._report import Report

Function = TypeVar("Function", bound=Callable[..., Any])
Kind = Literal["internal", "server", "client", "producer", "consumer"]
PathLike = str | os.PathLike[str]

_running: set[Host] = set()


class Host(_native.Host):
    """Sampling, plugins and outputs, on threads that never need the GIL.

    It runs until `shutdown`, the end of a `with` block, or the end of the process.

    Args:
        config: A settings file.
        outputs: Each output's kind and target, such as `{"otlp-grpc": "http://collector:4317"}`.
        settings: Settings by their dotted keys. They replace those of the file.
        plugins: The files of plugins to load after the built-in ones.
        trace_config: Triton's `--trace-config` flags.
        admin: The setting `admin.listen`. With a listener, metrics are on by default.

    Raises:
        Error: A setting, a plugin or an output is wrong. The message names it. A file or a port
            that is not available is only logged, and tried again.
    """

    _exit_timeout = 5.0

    def __new__(
        cls,
        config: PathLike | None = None,
        *,
        outputs: Mapping[str, PathLike] | Iterable[tuple[str, PathLike]] = (),
        settings: Mapping[str, object] | None = None,
        plugins: Iterable[PathLike] = (),
        trace_config: Iterable[str] = (),
        admin: str | int | None = None,
    ) -> Host:
        _log.start()
        defaults = {
            "process.multiprocess": "true",
            # `faulthandler` would take a plugin's trap for a crash.
            "process.signal_traps": "false",
            "recent.enabled": "true",
        }
        given = dict(settings or {})
        if admin is not None:
            given["admin.listen"] = admin
        targets = outputs.items() if isinstance(outputs, Mapping) else outputs
        try:
            host = super().__new__(
                cls,
                list(defaults.items()),
                config and os.path.abspath(config),
                list(trace_config),
                [os.path.abspath(path) for path in plugins],
                [(kind, _absolute(target)) for kind, target in targets],
                [(key, _setting(value)) for key, value in given.items()],
                None,
            )
        finally:
            _log.drain()
        host._shut_down_with_process()
        return host

    def _shut_down_with_process(self) -> None:
        _running.add(self)
        self._flush_at_sigterm()
        self._shut_down_with_worker()
        multiprocessing.util.register_after_fork(self, Host._shut_down_with_worker)

    def _shut_down_with_worker(self) -> None:
        """A process of `multiprocessing` runs these finalizers, and may not run `atexit`."""
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, self._shut_down_after_threads, exitpriority=-100)

    def _shut_down_after_threads(self) -> None:
        """A worker waits for its threads only after its finalizers."""
        others = [
            thread
            for thread in threading.enumerate()
            if not thread.daemon and thread is not threading.current_thread() and thread.is_alive()
        ]

        def shut_down() -> None:
            for thread in others:
                thread.join()
            self.shutdown(self._exit_timeout)

        if others:
            threading.Thread(target=shut_down, name="spanloom-exit").start()
        else:
            shut_down()

    def traced(
        self, name: str | None = None, *, kind: Kind = "internal"
    ) -> Callable[[Function], Function]:
        """Decorates a plain, async or generator function, so that each call has a span.

        The span is a child of the current one, or else begins a request. A generator's span runs
        from its first step to its last, and is current only while the generator itself runs.
        """
        if callable(name):
            raise TypeError("write @host.traced(), with its parentheses")

        def decorate(function: Function) -> Function:
            own_name = name or function.__qualname__
            return wrap(function, lambda: self.request(own_name, kind=kind))

        return decorate

    def flush(self, timeout: float = 30.0) -> bool:
        """Waits until every complete trace has left, and says whether that happened in time."""
        try:
            return self._flush(timeout)
        finally:
            _log.drain()

    def report(self) -> Report:
        """The recent traces as a page, with every request that has ended by now."""
        # An output that is stalled must not hold up a notebook.
        self.flush(timeout=5.0)
        return Report(self._report())

    def shutdown(self, timeout: float = 30.0) -> bool:
        """Stops recording and closes the outputs. Says whether every trace left in time."""
        _running.discard(self)
        try:
            return self._shutdown(timeout)
        finally:
            _log.drain()

    def __enter__(self) -> Host:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


class EngineClient(Host):
    """Under `spanloom run`: it samples and records, and hands its spans to that command's host."""

    # It only writes to a socket.
    _exit_timeout = 2.0

    def __new__(cls, folder: str, resource: Mapping[str, object]) -> EngineClient:
        _log.start()
        table = "\n".join(f"{_toml(key)} = {_toml(value)}" for key, value in resource.items())
        try:
            host = _native.Host.__new__(cls, [], None, [], [], [], [], (folder, table))
        finally:
            _log.drain()
        host._shut_down_with_process()
        return host


@atexit.register
def _shut_down_all() -> None:
    for host in list(_running):
        host.shutdown(host._exit_timeout)


def _watch_in_child() -> None:
    if _running:
        _native.flush_at_sigterm()


os.register_at_fork(after_in_child=_watch_in_child)


def _absolute(target: PathLike) -> str:
    """An output's target, for a worker that changes its folder."""
    text = os.fspath(target)
    return text if text in ("", "-") or "://" in text else os.path.abspath(text)


def _setting(value: object) -> str:
    """As `--set` takes it."""
    return os.fspath(value) if isinstance(value, str | os.PathLike) else _toml(value)


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        members = (f"{_toml(str(key))} = {_toml(item)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=os.fspath)
