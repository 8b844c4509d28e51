"""A trace, its spans and their tables. They are valid only during the call that gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from wit_world.imports import host, types
from wit_world.imports.types import TensorStats as TensorStats

Value = str | bool | int | float | bytes | Sequence[str] | Sequence[int] | Sequence[float]

_Case = Callable[[Any], types.Value]
# A bool is an int too, so it comes first.
_CASES: list[tuple[type, _Case, _Case]] = [
    (str, types.Value_Text, types.Value_Texts),
    (bool, types.Value_Boolean, types.Value_Booleans),
    (int, types.Value_Int, types.Value_Ints),
    (float, types.Value_Double, types.Value_Doubles),
]


def to_wit(value: Value) -> types.Value:
    if isinstance(value, bytes):
        return types.Value_Bytes(value)
    for kind, one, many in _CASES:
        if isinstance(value, kind):
            return one(value)
        allowed = (int, float) if kind is float else kind
        if isinstance(value, list | tuple) and all(isinstance(item, allowed) for item in value):
            return many([kind(item) for item in value])
    raise TypeError(
        f"a value is a text, a number, a bool, bytes or a list of one type, not {value!r}"
    )


class Trace:
    """The spans of one request. A parent comes before its children."""

    def __init__(self, raw: host.Trace, edits: host.Edits | None = None) -> None:
        self._raw, self._own_edits = raw, edits

    @property
    def id(self) -> str:
        parts = self._raw.id()
        return f"{parts.high:016x}{parts.low:016x}"

    @property
    def partial(self) -> str | None:
        """Why it is incomplete, if it is."""
        return self._raw.partial()

    @property
    def root(self) -> Span:
        return Span(self, 0)

    @property
    def spans(self) -> list[Span]:
        return [Span(self, index) for index in range(self._raw.span_count())]

    def discard(self) -> None:
        """Keeps it from the outputs."""
        self._edits.discard_trace()

    @property
    def _edits(self) -> host.Edits:
        if self._own_edits is None:
            raise TypeError("only an Enricher can change a trace")
        return self._own_edits


class Span:
    """Times are nanoseconds since 1970."""

    def __init__(self, trace: Trace, index: int) -> None:
        self.trace, self._raw, self._index = trace, trace._raw, index

    @cached_property
    def _info(self) -> types.SpanInfo:
        return self._raw.span(self._index)

    @property
    def id(self) -> str:
        return f"{self._info.id:016x}"

    @property
    def parent(self) -> Span | None:
        """Absent also if the parent is not in this trace."""
        return None if self._info.parent is None else Span(self.trace, self._info.parent)

    @property
    def name(self) -> str:
        return self._raw.span_name(self._index)

    @name.setter
    def name(self, name: str) -> None:
        self.trace._edits.set_name(self._index, name)

    @property
    def kind(self) -> str:
        """`internal`, `server`, `client`, `producer` or `consumer`."""
        return self._info.kind.name.lower()

    @property
    def start(self) -> int:
        return self._info.start + self._raw.wall_offset()

    @property
    def end(self) -> int:
        return self._info.end + self._raw.wall_offset()

    @property
    def seconds(self) -> float:
        return (self._info.end - self._info.start) / 1e9

    @property
    def failed(self) -> bool:
        return self._raw.span(self._index).status is types.StatusCode.ERROR

    @property
    def status_message(self) -> str:
        return self._raw.status_message(self._index)

    @property
    def attributes(self) -> Table:
        """These are exported."""
        return Table(self.trace, types.Place_Attributes(self._index))

    @property
    def facts(self) -> Table:
        """What the host saw, such as `llm.usage.input_tokens`. These are not exported."""
        return Table(self.trace, types.Place_Facts(self._index))

    @property
    def resource(self) -> Table:
        return Table(self.trace, types.Place_Resource(self._index))

    @property
    def events(self) -> list[SpanEvent]:
        return [
            SpanEvent(
                event.name,
                event.time + self._raw.wall_offset(),
                Table(self.trace, types.Place_Event((self._index, number))),
            )
            for number, event in enumerate(self._raw.events(self._index))
        ]

    @property
    def tensors(self) -> list[Tensor]:
        tensors = enumerate(self._raw.tensors(self._index))
        return [Tensor(self, number, tensor) for number, tensor in tensors]

    def fail(self, message: str) -> None:
        self.trace._edits.set_status(self._index, types.StatusCode.ERROR, message)

    def add_event(self, name: str, time: int) -> Table:
        """Returns the new event's attributes."""
        number = self.trace._edits.add_event(self._index, name, time - self._raw.wall_offset())
        return Table(self.trace, types.Place_Event((self._index, number)))

    def add_child(self, name: str, start: int, end: int) -> Span:
        offset = self._raw.wall_offset()
        index = self.trace._edits.add_span(self._index, name, start - offset, end - offset)
        return Span(self.trace, index)


class Table(MutableMapping[str, Any]):
    """Attributes or facts, as a dictionary. What the plugin has no grant for is not in it."""

    def __init__(self, trace: Trace, place: types.Place) -> None:
        self._trace, self._place = trace, place

    def __getitem__(self, key: str) -> Any:
        value = self._trace._raw.get(self._place, key)
        if value is None:
            raise KeyError(key)
        return value.value

    def __setitem__(self, key: str, value: Value) -> None:
        self._trace._edits.set(self._place, [types.Entry(key, to_wit(value), False)])

    def __delitem__(self, key: str) -> None:
        """It also removes an entry that is hidden, and does nothing if there is none."""
        self._trace._edits.remove(self._place, key)

    def __iter__(self) -> Iterator[str]:
        return (entry.key for entry in self._trace._raw.entries(self._place, ""))

    def __len__(self) -> int:
        return len(self._trace._raw.entries(self._place, ""))

    def set_content(self, key: str, value: Value) -> None:
        """For a value that is made of a prompt, which outputs without content must not get."""
        self._trace._edits.set(self._place, [types.Entry(key, to_wit(value), True)])


@dataclass
class SpanEvent:
    name: str
    time: int
    attributes: Table


class Tensor:
    def __init__(self, span: Span, number: int, raw: types.Tensor) -> None:
        self._span, self._number, self._size = span, number, raw.size
        self.name, self.role, self.dtype, self.shape = raw.name, raw.role, raw.dtype, raw.shape
        self.problem = raw.problem

    @property
    def stats(self) -> TensorStats | None:
        """Absent for `BYTES`, and unless the plugin has `content = true`."""
        return self._span._raw.tensor_stats(self._span._index, self._number)

    def read(self) -> bytes:
        """Little-endian and row-major. It is empty unless the plugin has `content = true`."""
        return self._span._raw.read_tensor(self._span._index, self._number, 0, self._size)
