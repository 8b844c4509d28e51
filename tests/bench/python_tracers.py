"""What a request costs in Python, on each tracer in turn. `.ci/python-bench` runs it."""

import gzip
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

ROUNDS, BURSTS, BURST = 5, 60, 100
# Longer than any tracer's export of a burst, so that none drops a span.
PAUSE = 0.04
LAST_SPAN = "decode"
REQUEST: dict[str, Any] = {"model": "smollm2", "max_tokens": 40, "temperature": 0.5, "top_p": 0.9}
USAGE = {"input_tokens": 41, "output_tokens": 8}
ATTRIBUTES: dict[str, Any] = {
    "gen_ai.operation.name": "chat",
    "gen_ai.response.id": "chatcmpl-1",
    **{f"gen_ai.request.{key}": value for key, value in REQUEST.items()},
    **{f"gen_ai.usage.{key}": value for key, value in USAGE.items()},
}
EVENTS = [[f"event {span} {n}" for n in range(count)] for span, count in enumerate((3, 4, 4))]
DDTRACE_OFF = [
    "INSTRUMENTATION_TELEMETRY",
    "REMOTE_CONFIGURATION",
    "CRASHTRACKING",
    "TRACE_STATS_COMPUTATION",
]

# What records one request, and what waits until all have been sent.
Tracer = tuple[Callable[[], None], Callable[[], object]]


def ours(url: str) -> Tracer:
    import spanloom

    host = spanloom.Host(outputs={"otlp-http": url})

    def request() -> None:
        with host.request("request") as root:
            root.llm_request("chat", **REQUEST)
            for name in EVENTS[0]:
                root.add_event(name)
            for child, events in zip(("prefill", LAST_SPAN), EVENTS[1:], strict=True):
                with root.child(child) as span:
                    for name in events:
                        span.add_event(name)
            root.llm_response(id="chatcmpl-1")
            root.llm_usage(**USAGE)

    return request, host.flush


def through_the_api(provider: Any) -> Tracer:
    tracer = provider.get_tracer("bench")

    def request() -> None:
        with tracer.start_as_current_span("request", attributes=ATTRIBUTES) as root:
            for name in EVENTS[0]:
                root.add_event(name)
            for child, events in zip(("prefill", LAST_SPAN), EVENTS[1:], strict=True):
                with tracer.start_as_current_span(child) as span:
                    for name in events:
                        span.add_event(name)

    return request, provider.force_flush


def ours_otel(url: str) -> Tracer:
    import spanloom.otel

    return through_the_api(spanloom.otel.TracerProvider(spanloom.Host(outputs={"otlp-http": url})))


def ours_run(_url: str) -> Tracer:
    """In a process under `spanloom run`, which has set the provider."""
    from opentelemetry import trace

    return through_the_api(trace.get_tracer_provider())


def sdk(url: str) -> Tracer:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces"), 32_768))
    return through_the_api(provider)


def ddtrace(url: str) -> Tracer:
    os.environ.update({f"DD_{name}_ENABLED": "false" for name in DDTRACE_OFF})
    os.environ.update(DD_TRACE_AGENT_URL=url, DD_TRACE_API_VERSION="v0.4")
    from ddtrace.trace import tracer

    def request() -> None:
        with tracer.trace("request") as root:
            root.set_tags(ATTRIBUTES)
            for name in EVENTS[0]:
                root._add_event(name)
            for child, events in zip(("prefill", LAST_SPAN), EVENTS[1:], strict=True):
                with tracer.trace(child, resource="") as span:
                    for name in events:
                        span._add_event(name)

    return request, tracer.flush


TRACERS = {tracer.__name__: tracer for tracer in (ours, ours_otel, ours_run, sdk, ddtrace)}


def resident_mb() -> float:
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(name: str, url: str) -> dict[str, float]:
    memory, began = resident_mb(), time.perf_counter()
    request, flush = TRACERS[name](url)
    request()
    start = {"start_ms": (time.perf_counter() - began) * 1e3, "start_mb": resident_mb() - memory}
    flush()
    bursts, process = [], time.process_time()
    for _ in range(BURSTS):
        began = time.thread_time()
        for _ in range(BURST):
            request()
        bursts.append(time.thread_time() - began)
        time.sleep(PAUSE)
    flush()
    whole = (time.process_time() - process) / BURSTS
    return {
        "thread_us": statistics.median(bursts) / BURST * 1e6,
        "process_us": whole / BURST * 1e6,
        "end_mb": resident_mb() - memory,
        **start,
    }


class Receiver(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    requests = 0

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.headers.get("content-encoding") == "gzip":
            body = gzip.decompress(body)
        Receiver.requests += body.count(EVENTS[2][3].encode())
        reply = b"" if "protobuf" in self.headers.get("content-type", "") else b"{}"
        self.send_response(200)
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_PUT = do_POST

    def log_message(self, *_: Any) -> None:
        pass


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in TRACERS}
    for name in list(TRACERS) * ROUNDS:
        Receiver.requests = 0
        url = f"http://127.0.0.1:{server.server_port}"
        command = [sys.executable, __file__, name, url]
        if name == "ours_run":
            command[:0] = [
                sys.executable,
                "-m",
                "spanloom",
                "run",
                f"--output=otlp-http={url}",
                "--",
            ]
        runs[name].append(json.loads(subprocess.check_output(command)))
        if Receiver.requests != BURSTS * BURST + 1:
            sys.exit(f"{name} delivered {Receiver.requests} requests of {BURSTS * BURST + 1}")
    medians = {
        name: {key: statistics.median(run[key] for run in own) for key in own[0]}
        for name, own in runs.items()
    }
    for name, found in medians.items():
        print(name, *(f"{key} {value:.1f}" for key, value in found.items()))
        for key in ("thread", "process"):
            print(
                f"ratio {name}_{key}_vs_sdk {found[f'{key}_us'] / medians['sdk'][f'{key}_us']:.3f}"
            )


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
