"""The package's own API."""

import asyncio
import dataclasses
import json
import os
import pickle
import socket
import time
import urllib.request

import numpy as np
import pytest
import spanloom
from servers import answers, filed, wait_for

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def test_an_llm_request_becomes_a_genai_span(start):
    rig, now = start({"record.content": True}), time.time()
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    with rig.host.request("r", parent={"TraceParent": TRACEPARENT}, start_time=now - 2) as span:
        span.llm_request(
            model="m",
            max_tokens=np.int64(40),
            top_k=-1,
            seed=None,
            messages=["Hi"],
            tools=[{"name": "f"}],
        )
        span.llm_response(finish_reasons=["tool_calls"], messages=[{"tool_calls": [call]}])
        span.llm_usage(input_tokens=41, output_tokens=8)
        span.llm_timing(first_token=0.25, queue=-1)
        span.kv_transfer(now - 1, now - 0.5, 4096)
        span.prefill_server_selected("a:1")
    [span] = rig.spans()
    found = {key.removeprefix("gen_ai."): value for key, value in span["attributes"].items()}
    assert (span["name"], span["parentSpanId"]) == ("chat m", "b7ad6b7169203331")
    assert int(span["startTimeUnixNano"]) / 1e9 == pytest.approx(now - 2, abs=0.01)
    assert (found["request.max_tokens"], found["usage.input_tokens"]) == ("40", "41")
    assert found["latency.time_to_first_token"] == 0.25
    assert not {"request.top_k", "request.seed", "latency.time_in_queue"} & set(found)
    assert json.loads(found["input.messages"])[0]["parts"] == [{"type": "text", "content": "Hi"}]
    assert json.loads(found["output.messages"])[0]["parts"][0]["name"] == "f"
    assert json.loads(found["tool.definitions"]) == [{"type": "function", "name": "f"}]
    events = {event["name"] for event in span["events"]}
    assert events == {"kv_cache_transfer_start", "kv_cache_transfer_end", "ctx_server.selected"}


def test_each_kind_of_function_has_its_span_only_while_it_runs(rig):
    host = rig.host

    @host.traced("plain")
    def plain():
        return 1

    @host.traced("generator")
    def generator():
        try:
            yield (yield plain())
        except KeyError:
            yield "caught"

    @host.traced("stream")
    async def stream():
        yield plain()
        yield 2

    @host.traced("coroutine")
    async def coroutine():
        async for _ in stream():
            host.request("consumer").end()

    with host.request("root"):
        items = generator()
        assert (next(items), items.send(7)) == (1, 7)
        spanloom.current_span().child("between").end()
        assert items.throw(KeyError()) == "caught"
        items.close()
        asyncio.run(coroutine())
    assert not spanloom.current_span().is_recording
    assert rig.tree() == [
        ("root", None),
        ("generator", "root"),
        ("plain", "generator"),
        ("between", "root"),
        ("coroutine", "root"),
        ("stream", "coroutine"),
        ("plain", "stream"),
        ("consumer", "coroutine"),
        ("consumer", "coroutine"),
    ]


@pytest.mark.parametrize("content", [False, True])
def test_an_exception_is_recorded_once_and_raised_again(start, content):
    rig, error = start({"record.content": content}), ValueError("a prompt")
    for _ in range(2):
        with pytest.raises(ValueError), rig.host.request("outer") as span, span.child("inner"):
            raise error
        outer, inner = rig.spans()
        assert [span["attributes"]["error.type"] for span in (outer, inner)] == ["ValueError"] * 2
        assert (outer["status"]["code"], outer["events"], len(inner["events"])) == (2, [], 1)
    assert ("a prompt" in rig.file.read_text()) == content


def test_a_wrong_value_is_logged_once_and_costs_only_itself(rig, caplog):
    class Broken:
        def __getattr__(self, name):
            raise RuntimeError("broken")

    for _ in range(3):
        with rig.host.request(
            7, parent=1.5, kind="x", start_time="now", attributes={1: 2, "a": 1}
        ) as span:
            span.set_attributes({"b": Broken(), "c": 1 << 70, "d": [1, "x"], "e": "\ud800"})
            span.add_event("event", [1], timestamp=float("nan"))
            span.llm_usage(input_tokens="many", tokens=1)
            span.stage("stage", level=-1).end("never")
            span.add_link(Broken())
    spans = rig.spans()
    assert [span["name"] for span in spans] == ["unnamed", "stage"] * 3
    assert spans[0]["attributes"].keys() == {"a", "e"} and len(spans[0]["events"]) == 1
    assert len(caplog.messages) == len(set(caplog.messages)) >= 12
    assert any('no keyword "tokens"' in message for message in caplog.messages)


def test_a_wrong_setting_is_raised_with_its_name(tmp_path):
    for arguments, name in [
        ({"settings": {"sampling.rat": 1}}, "sampling.rat"),
        ({"settings": {"sampling.modules": {"a": [1]}}}, "sampling.modules"),
        ({"outputs": {"otlp-jsn": "-"}}, "otlp-json"),
        ({"config": tmp_path / "absent.toml"}, "absent.toml"),
    ]:
        with pytest.raises(spanloom.Error, match=name):
            spanloom.Host(**arguments)


def test_a_context_survives_pickle_and_json(rig):
    with rig.host.request("a") as span:
        span.stage("first").end()
        context = span.handoff()
    assert pickle.loads(pickle.dumps(context)) == context
    assert (
        spanloom.SpanContext.from_headers(json.loads(json.dumps(context.to_headers()))) == context
    )
    with rig.host.request("b", parent=context) as later:
        later.stage("second").end()
    span.child("late").end()
    a, first, b, second, late = rig.spans()
    assert b["parentSpanId"] == late["parentSpanId"] == a["spanId"] == context.span_id
    assert second["links"][0]["spanId"] == first["spanId"]


def test_settings_change_while_it_runs_and_the_admin_listener_serves(start):
    rig = start({"sampling.modules": ["request"]}, admin=0)
    assert rig.host.update_trace_settings("m", rate=1000)["rate"] == 1000
    rig.host.detail = 1
    for model in ("m", "n"):
        with rig.host.request(model, model=model) as span:
            span.llm_request(model=model)
            span.stage("fine", level=2).end()
            span.stage("other", module="other").end()
    assert rig.tree() == [("chat n", None)]
    stats = rig.host.stats()
    assert (stats["not_sampled"], stats["outputs"]["otlp-json"]["delivered"]) == (1, 1)
    with urllib.request.urlopen(f"http://{rig.host.admin_address}/metrics") as response:
        assert b'gen_ai_request_model="m"' in response.read()


def test_a_taken_admin_port_costs_only_the_listener_until_it_is_free(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        rig = start(admin=taken.getsockname()[1])
        rig.host.request("traced").end()
        assert rig.tree() == [("traced", None)]
    wait_for("it listens", lambda: answers(f"http://{rig.host.admin_address}/healthz"))


def test_a_file_that_cannot_be_opened_costs_only_its_output_until_it_can(tmp_path):
    later, fifo = tmp_path / "later/spans", tmp_path / "fifo"
    with spanloom.Host(outputs={"otlp-json": later}) as host:
        host.request("dropped").end()
        assert host.flush()
        later.parent.mkdir()
        host.request("written").end()
    assert [span["name"] for span in filed(later)] == ["written"]
    assert host.stats()["outputs"]["otlp-json"]["dropped"] == {"write_failed": 1}

    os.mkfifo(fifo)
    with spanloom.Host(outputs={"otlp-json": fifo}) as host:
        host.request("piped").end()
        with fifo.open() as reader:
            assert "piped" in reader.readline()


def test_a_generator_keeps_its_own_current_span_and_its_own_exception(rig):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    @rig.host.traced("generator")
    def generator():
        with rig.host.request("decode") as span, span:
            yield
            spanloom.current_span().child("step").end()
        raise Frozen()

    with pytest.raises(Frozen):
        list(generator())
    assert rig.tree() == [("generator", None), ("decode", "generator"), ("step", "decode")]
    assert spanloom.current_span().context is None


def test_the_loop_closes_an_unfinished_async_generator_quietly(rig, caplog):
    @rig.host.traced("stream")
    async def stream():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)

    async def begin():
        items = stream()
        return items, await anext(items)

    assert asyncio.run(begin())[1] == 1
    assert rig.tree() == [("stream", None)] and caplog.messages == []


def test_an_interrupt_inside_a_recording_call_is_still_raised(rig):
    class Interrupted:
        def items(self):
            raise SystemExit(3)

    with pytest.raises(SystemExit, match="3"), rig.host.request("r") as span:
        span.set_attributes(Interrupted())
        time.sleep(0.01)
