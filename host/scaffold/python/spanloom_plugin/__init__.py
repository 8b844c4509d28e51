"""Spanloom's plugin interface, in Python's own types.

A plugin is a data class, whose fields are its settings. It derives from `Enricher`, `Namer`,
`Formatter` or `Reader`, and `@plugin` exports it.
"""

from ._exchange import Api, Event, Exchange, Reading
from ._hooks import Enricher, Formatter, Namer, Output, Reader, log, plugin
from ._trace import Span, SpanEvent, Table, Tensor, TensorStats, Trace, Value

__all__ = [
    "Api",
    "Enricher",
    "Event",
    "Exchange",
    "Formatter",
    "Namer",
    "Output",
    "Reader",
    "Reading",
    "Span",
    "SpanEvent",
    "Table",
    "Tensor",
    "TensorStats",
    "Trace",
    "Value",
    "log",
    "plugin",
]
