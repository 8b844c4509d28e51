"""Spanloom's host, with its plugins, in your own process.

host = spanloom.Host(outputs={"waterfall": "-"})
with host.request("generate") as span:
    span.llm_request("chat", model="smollm2")
    span.llm_usage(input_tokens=41, output_tokens=8)
"""

from ._host import Host
from ._native import DeviceTimer, Error, Span, SpanContext, __version__, current_span, label_thread
from ._report import Report

__all__ = [
    "DeviceTimer",
    "Error",
    "Host",
    "Report",
    "Span",
    "SpanContext",
    "__version__",
    "current_span",
    "label_thread",
]
