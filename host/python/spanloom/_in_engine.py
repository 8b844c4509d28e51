"""What `spanloom run` does in each Python process, once that imports an engine's tracing."""

import functools
import os
import sys
from typing import Any

from ._host import EngineClient

# The folder in which the one host is found.
VARIABLE = "SPANLOOM_RUN"


def set_provider(trace: Any) -> None:
    """The first provider wins, and vLLM and SGLang take their tracers from that.

    The provider that an engine then sets gives ours its resource, and with that its service's name.
    """
    if "spanloom.otel" in sys.modules:
        return  # The program is about to set one of its own.
    from .otel import TracerProvider

    folder = os.environ[VARIABLE]
    resource: dict[str, object] = {}
    ours = TracerProvider(lambda: EngineClient(folder, resource))
    trace.set_tracer_provider(ours)
    refuse = trace.set_tracer_provider

    @functools.wraps(refuse)
    def set_tracer_provider(tracer_provider: Any) -> None:
        if isinstance(tracer_provider, TracerProvider):
            refuse(tracer_provider)
        elif hasattr(tracer_provider, "add_span_processor"):
            tracer_provider.add_span_processor(_Flusher(ours))
        attributes = getattr(getattr(tracer_provider, "resource", None), "attributes", {})
        for key, value in attributes.items():
            if not key.startswith("telemetry.sdk.") and not str(value).startswith(
                "unknown_service"
            ):
                resource[key] = (
                    value if isinstance(value, str | int | float) else [*map(str, value)]
                )

    trace.set_tracer_provider = set_tracer_provider


class _Flusher:
    """A span processor for the engine's own provider, so that flushing that one flushes ours."""

    def __init__(self, provider: Any) -> None:
        self.force_flush = provider.force_flush

    def shutdown(self, *_: object, **__: object) -> None:
        self.force_flush(1000)

    def on_start(self, *_: object, **__: object) -> None:
        pass

    on_end = _on_ending = on_start


def replace_init_tracer(tracing: Any) -> None:
    """TensorRT-LLM would keep the tracer of a provider of its own."""
    from opentelemetry import trace

    def init_tracer(instrumenting_module_name: str, *_: object, **__: object) -> trace.Tracer:
        if not tracing.is_tracing_enabled():
            tracing.set_global_otlp_tracer(trace.get_tracer(instrumenting_module_name))
        tracer: trace.Tracer = tracing.global_otlp_tracer()
        return tracer

    tracing.init_tracer = init_tracer
