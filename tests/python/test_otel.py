"""OpenTelemetry's API on a host, beside the SDK."""

import json

import httpx
import pytest
import spanloom.otel
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from servers import filed

REMOTE = trace.SpanContext(0xABC, 0xDEF, True, trace.TraceFlags(1), trace.TraceState([("k", "v")]))


def use_the_whole_api(provider):
    tracer = provider.get_tracer("library", "1.0")

    @tracer.start_as_current_span("decorated")
    def fails():
        raise KeyError("key")

    context = trace.set_span_in_context(trace.NonRecordingSpan(REMOTE))
    link = trace.Link(REMOTE, {"why": "batch"})
    with tracer.start_as_current_span(
        "root", context, trace.SpanKind.CONSUMER, {"a": (1, 2)}, [link]
    ) as root:
        root.update_name("renamed")
        root.add_event("event", {"b": 0.5})
        root.set_status(trace.StatusCode.OK)
        root.set_status(trace.StatusCode.ERROR, "too late")
        with pytest.raises(KeyError):
            fails()
        ended = tracer.start_span("ended")
        ended.end()
        ended.set_attribute("late", True)
        assert not ended.is_recording() and root.get_span_context().trace_state["k"] == "v"
    tracer.start_span("after", trace.set_span_in_context(root)).end()


def test_the_api_gives_what_it_gives_on_the_sdk(rig):
    use_the_whole_api(spanloom.otel.TracerProvider(rig.host))
    provider, exporter = sdk.TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    use_the_whole_api(provider)

    ours = {span["name"]: span for span in rig.spans()}
    [scope] = encode_spans(exporter.get_finished_spans()).resource_spans[0].scope_spans
    names = {span.span_id: span.name for span in scope.spans}
    assert ours.keys() == set(names.values())
    for theirs in scope.spans:
        span, parent = ours[theirs.name], names.get(theirs.parent_span_id)
        assert span["parentSpanId"] == (ours[parent]["spanId"] if parent else f"{0xDEF:016x}")
        assert (span["traceId"], span["kind"], span["traceState"]) == (
            theirs.trace_id.hex(),
            theirs.kind,
            theirs.trace_state,
        )
        status = span.get("status", {})
        assert (status.get("code", 0), status.get("message", "")) == (
            theirs.status.code,
            theirs.status.message,
        )
        for own, expected in zip([span, *span["events"]], [theirs, *theirs.events], strict=True):
            assert (own["name"], [*own["attributes"]]) == (
                expected.name,
                [a.key for a in expected.attributes],
            )
    assert ours["renamed"]["links"][0]["attributes"][0]["key"] == "why"
    first = json.loads(rig.file.read_text().splitlines()[0])["resourceSpans"][0]["scopeSpans"][0]
    assert (first["scope"]["name"], first["scope"]["version"]) == ("library", "1.0")


def test_a_real_instrumentation_and_our_spans_form_one_tree(start):
    rig = start(admin=0)
    provider, client = spanloom.otel.TracerProvider(rig.host), httpx.Client()
    HTTPXClientInstrumentor().instrument_client(client, tracer_provider=provider)
    with (
        rig.host.request("ours"),
        provider.get_tracer("t").start_as_current_span("theirs"),
        spanloom.current_span().stage("stage"),
    ):
        sent = client.get(f"http://{rig.host.admin_address}/healthz").request.headers
    assert rig.tree() == [("ours", None), ("theirs", "ours"), ("stage", "theirs"), ("GET", "stage")]
    assert filed(rig.file)[3]["spanId"] in sent["traceparent"]


def test_an_output_without_content_gets_no_exception_text(start):
    rig = start({"outputs.otlp-json.content": False})
    with (
        pytest.raises(ValueError),
        spanloom.otel.TracerProvider(rig.host).get_tracer("t").start_span("s"),
    ):
        raise ValueError("a prompt")
    assert rig.spans()[0]["status"]["code"] == 2 and "a prompt" not in rig.file.read_text()


def test_a_span_reads_back_as_the_sdks_does(rig):
    def read_back(provider):
        tracer = provider.get_tracer("library", "1.0")
        with tracer.start_as_current_span("outer") as outer:
            span = tracer.start_span("first", None, trace.SpanKind.CLIENT, {"a": 1}, start_time=5)
            unset = span.status.status_code, span.end_time
            span.update_name("second")
            span.set_attributes({"b": "x"})
            span.add_event("event", {"c": 2}, 6)
            span.add_link(REMOTE)
            span.set_status(trace.StatusCode.ERROR, "bad")
            span.end(7)
            span.set_attribute("late", True)
        assert (span.context, span.parent) == (span.get_span_context(), outer.context)
        return [
            *(unset, span.name, span.kind, dict(span.attributes), outer.parent),
            *(span.status.status_code, span.status.description, span.start_time, span.end_time),
            [(event.name, dict(event.attributes), event.timestamp) for event in span.events],
            [link.context for link in span.links],
            span.instrumentation_scope.version,
        ]

    assert read_back(spanloom.otel.TracerProvider(rig.host)) == read_back(sdk.TracerProvider())


@pytest.mark.parametrize("api", ["own", "own beside a provider", "otel"])
def test_a_block_that_is_left_in_another_context_is_no_parent_of_the_next(run, tmp_path, api):
    program = f"""
        import asyncio, spanloom, spanloom.otel
        host = spanloom.Host(outputs={{"otlp-json": "spans"}})
        start = host.request
        if {api!r} != "own":
            tracer = spanloom.otel.TracerProvider(host).get_tracer("library")
            start = tracer.start_as_current_span if {api!r} == "otel" else start

        async def tokens():
            with start("stream"):
                yield

        async def serve(name):
            stream = tokens()
            await anext(stream)
            await asyncio.create_task(stream.aclose())
            with start(name):
                pass

        asyncio.run(serve("next request"))
        with start("outer"):
            asyncio.run(serve("sibling"))
    """
    assert run(program).stderr == ""
    spans = {span["name"]: span for span in filed(tmp_path / "spans")}
    assert not spans["next request"].get("parentSpanId")
    assert spans["sibling"]["parentSpanId"] == spans["outer"]["spanId"]
