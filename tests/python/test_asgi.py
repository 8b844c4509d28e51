"""The middleware, in a real FastAPI application. `tests/real` has it under gunicorn."""

import asyncio
import contextlib
import contextvars
import json

import pytest
import spanloom.asgi
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

EVENT = b'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n'


def call(host, model, leaves=False, headers=()):
    """Returns what the client got. The stream goes on only once its first event is there."""
    app, sent, has_first = FastAPI(), [], asyncio.Event()
    app.add_middleware(spanloom.asgi.TraceMiddleware, host=host)

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        spanloom.current_span().child("route").end()
        if (await request.json())["model"] == "raises":
            raise LookupError()

        async def events():
            yield EVENT
            await has_first.wait()
            await asyncio.sleep(60 if leaves else 0)
            yield b"data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    body = json.dumps({"model": model}).encode()
    pieces = [
        {"type": "http.request", "body": body[:5], "more_body": True},
        {"type": "http.request", "body": body[5:]},
    ]

    async def receive():
        if pieces:
            return pieces.pop(0)
        await (has_first if leaves else asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)
        if message.get("body"):
            has_first.set()

    scope = {
        "type": "http",
        "method": "POST",
        "path": "/v1/chat/completions",
        "headers": list(headers),
        "query_string": b"",
    }
    with pytest.raises(LookupError) if model == "raises" else contextlib.nullcontext():
        asyncio.run(asyncio.wait_for(app(scope, receive, send), 30))
    return sent


def test_a_stream_passes_as_it_comes_and_the_client_gets_its_trace_id(start):
    rig = start({"http.trace_id_header": "x-trace-id"})
    head, *body = call(rig.host, "m")
    assert b"".join(message["body"] for message in body) == EVENT + b"data: [DONE]\n\n"
    request, route = rig.spans()
    assert (request["name"], request["attributes"]["gen_ai.response.chunks"]) == ("chat m", "1")
    assert route["parentSpanId"] == request["spanId"] and "error.type" not in request["attributes"]
    assert (b"x-trace-id", request["traceId"].encode()) in head["headers"]


@pytest.mark.parametrize(
    ("model", "leaves", "kind"), [("raises", False, "LookupError"), ("m", True, "cancelled")]
)
def test_a_failure_is_named(rig, model, leaves, kind):
    call(rig.host, model, leaves)
    request = rig.spans()[0]
    assert (request["attributes"]["error.type"], len(request["events"])) == (kind, 1)


def test_a_model_in_the_body_has_its_own_sampling(start):
    rig = start({"sampling.models.quiet.rate": 0})
    assert len(call(rig.host, "quiet")) == len(call(rig.host, "m"))
    assert rig.tree() == [("chat m", None), ("route", "chat m")]


def test_a_span_that_is_over_is_no_parent_of_a_later_request(start):
    rig = start({"sampling.rate": 2})
    with rig.host.request("not sampled"):
        stale = contextvars.copy_context()
    stale.run(call, rig.host, "m")
    assert rig.tree() == [("chat m", None), ("route", "chat m")]


def test_an_agents_turns_are_joined_as_in_the_proxy(rig):
    for _ in range(2):
        call(rig.host, "m", headers=[(b"x-session-id", b"s1")])
    turns = [span["attributes"] for span in rig.spans() if span["name"] == "chat m"]
    assert [(turn["gen_ai.conversation.id"], turn["conversation.turn"]) for turn in turns] == [
        ("s1", "1"),
        ("s1", "2"),
    ]
