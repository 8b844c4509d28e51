"""The kinds of plugin, and the classes through which the host calls one."""

from __future__ import annotations

import json
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

from componentize_py_types import Err
from wit_world.imports import exchanges, host, logging

from ._exchange import Api, Exchange, Reading
from ._trace import Span, Trace

Class = TypeVar("Class", bound=type)

# The class of each exported interface, by its name.
EXPORTED: dict[str, type] = {}


class Enricher(ABC):
    @abstractmethod
    def enrich(self, trace: Trace) -> None:
        """Changes a trace. If it raises, none of its changes are kept."""


class Namer(ABC):
    @abstractmethod
    def name(self, span: Span) -> str | None:
        """The span's new name, or None to leave it."""


class Output:
    """Where a formatter writes. It can be the `file` of `print`."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: str | bytes) -> int:
        self._written.extend(data.encode() if isinstance(data, str) else data)
        return len(data)


class Formatter(ABC):
    # A file is the prefix, each trace with the separator between them, and the suffix.
    prefix = separator = suffix = ""

    @abstractmethod
    def format(self, trace: Trace, out: Output) -> None: ...

    def finish(self, out: Output) -> None:  # noqa: B027
        """The last call, when the output closes."""


class Reader(ABC):
    @abstractmethod
    def apis(self) -> Sequence[Api]: ...

    @abstractmethod
    def read(self, exchange: Exchange) -> Reading | None:
        """None if the exchange is not this API's."""


def log(message: str, level: Literal["debug", "info", "warn", "error"] = "info") -> None:
    """Writes to the host's log."""
    logging.log(logging.Level[level.upper()], message)


@contextmanager
def _call() -> Iterator[None]:
    """Makes an exception the call's error."""
    try:
        yield
    except Exception as error:
        own = [
            at
            for at in traceback.extract_tb(error.__traceback__)
            if "spanloom_plugin" not in at.filename
        ]
        place = f" (line {own[-1].lineno}, in {own[-1].name})" if own else ""
        raise Err(f"{type(error).__name__}: {error}{place}") from error


def plugin(
    name: str, *, version: str = "0.1.0", prefixes: Sequence[str] = ()
) -> Callable[[Class], Class]:
    """Exports a class as the plugin `name`. Its settings are its constructor's keywords.

    With `prefixes`, it is called only for the traces with a fact or an attribute whose key begins
    with one of them.
    """

    def export(own_class: Class) -> Class:
        own: Any = None

        class Plugin:
            def describe(self) -> object:
                return SimpleNamespace(name=name, version=version, prefixes=list(prefixes))

            def configure(self, text: str) -> None:
                nonlocal own
                with _call():
                    own = own_class(**json.loads(text))

        class Enrichment:
            def enrich(self, trace: host.Trace, edits: host.Edits) -> None:
                with _call():
                    own.enrich(Trace(trace, edits))

        class Naming:
            def name(self, trace: host.Trace) -> list[tuple[int, str]]:
                with _call():
                    names = enumerate(map(own.name, Trace(trace).spans))
                    return [(index, new) for index, new in names if new is not None]

        class Formatting:
            def frame(self) -> object:
                parts = ("prefix", "separator", "suffix")
                return SimpleNamespace(**{part: getattr(own, part).encode() for part in parts})

            def format(self, trace: host.Trace, output: host.Output) -> None:
                with _call():
                    own.format(Trace(trace), out := Output())
                    output.write(bytes(out._written))

            def finish(self, output: host.Output) -> None:
                with _call():
                    own.finish(out := Output())
                    output.write(bytes(out._written))

        class Reading:
            def apis(self) -> list[exchanges.Api]:
                return [api._to_wit() for api in own.apis()]

            def read(self, exchange: exchanges.Exchange) -> exchanges.Reading | None:
                with _call():
                    reading = own.read(Exchange(exchange))
                    return reading._to_wit() if reading else None

        hooks = (Plugin, Enrichment, Naming, Formatting, Reading)
        EXPORTED.update({hook.__name__: hook for hook in hooks})
        return own_class

    return export
