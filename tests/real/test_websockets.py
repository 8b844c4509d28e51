"""The openai client's WebSockets, through the proxy, to a server that stands in for OpenAI."""

import base64
import json
import threading
import time
from contextlib import contextmanager

import openai
import pytest
from servers import filed, proxy
from websockets.sync.client import connect
from websockets.sync.server import serve

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
AUDIO = base64.b64encode(b"canary" * 8000).decode()


@contextmanager
def traced(handler, folder, *flags, compression="deflate"):
    """Yields the proxy's address. The files `spans` and `usage` are complete afterwards."""
    outputs = [f"--output=otlp-json={folder}/spans", f"--output=usage={folder}/usage"]
    with serve(handler, "127.0.0.1", 0, compression=compression, max_size=None) as server:
        threading.Thread(target=server.serve_forever).start()
        upstream = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        with proxy(upstream, folder, *outputs, *flags) as (address, _):
            yield address


def client(address, **more):
    return openai.OpenAI(websocket_base_url=f"ws://{address}/v1", api_key="sk-secret-key", **more)


def calls(folder):
    spans = [span for span in filed(folder / "spans") if span["name"] != "GET"]
    return sorted(spans, key=lambda span: span["startTimeUnixNano"])


def events(request, number, tokens=3):
    """Those of one response of the Responses API."""
    response = {"id": f"resp_{number}", "object": "response", "model": request["model"] + "-2026"}
    usage = {"input_tokens": 10 * number, "output_tokens": tokens}
    call = {"type": "function_call", "call_id": f"call_{number:012}", "name": "shell"}
    lane = {"stream_id": request["stream_id"]} if "stream_id" in request else {}
    for event in [
        {"type": "response.created", "response": {**response, "status": "in_progress"}},
        *[{"type": "response.output_text.delta", "delta": "word "}] * tokens,
        {
            "type": "response.completed",
            "response": {**response, "status": "completed", "usage": usage, "output": [call]},
        },
    ]:
        yield json.dumps(event | lane)


def responses(socket):
    for number, message in enumerate(socket, 1):
        request = json.loads(message)
        if request["model"] == "unknown":
            error = {"type": "invalid_request_error", "code": "model_not_found", "message": "no"}
            socket.send(json.dumps({"type": "error", "status": 400, "error": error}))
            continue
        for event in events(request, number):
            socket.send(event)


def until(connection, *kinds):
    return next(event for event in iter(connection.recv, None) if event.type in kinds)


@pytest.mark.parametrize("compression", ["deflate", None])
def test_each_response_is_a_turn_with_its_usage_and_its_tools(tmp_path, compression):
    headers = {"session-id": "s1", "traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"}
    result = {"type": "function_call_output", "call_id": "call_000000000001", "output": "canary"}
    with (
        traced(responses, tmp_path, compression=compression) as address,
        client(address).responses.connect(extra_headers=headers) as connection,
    ):
        connection.response.create(model="gpt", input="canary " * 50_000, temperature=0.5)
        until(connection, "response.completed")
        connection.response.create(model="gpt", input=[result], previous_response_id="resp_1")
        until(connection, "response.completed")
        connection.response.create(model="unknown", input="Hi")
        until(connection, "error")

    first, tool, second, failed = calls(tmp_path)
    assert [first["name"], tool["name"]] == ["chat gpt", "execute_tool shell"]
    for span, number in [(first, 1), (second, 2)]:
        attributes = span["attributes"]
        assert attributes["gen_ai.usage.input_tokens"] == str(10 * number)
        assert attributes["gen_ai.response.id"] == f"resp_{number}"
        assert attributes["gen_ai.conversation.id"] == "s1"
        assert attributes["conversation.turn"] == str(number)
        assert attributes["network.protocol.name"] == "websocket"
        assert attributes["gen_ai.response.time_to_first_chunk"] > 0
        assert (span["traceId"], span["parentSpanId"]) == (TRACE_ID, "b7ad6b7169203331")
    assert first["attributes"]["gen_ai.request.temperature"] == 0.5
    assert failed["attributes"]["error.type"] == "model_not_found"
    assert "canary" not in (tmp_path / "spans").read_text()


def test_interleaved_responses_are_counted_apart_although_none_is_sampled(tmp_path):
    def interleave(socket):
        requests = [json.loads(socket.recv()) for _ in range(3)]
        a, b, queued = (events(request, n) for n, request in enumerate(requests, 1))
        for event in [*(event for pair in zip(b, a, strict=True) for event in pair), *queued]:
            socket.send(event)

    with (
        traced(interleave, tmp_path, "--set=sampling.ratio=0") as address,
        client(address).responses.connect() as connection,
    ):
        for model, lane in [("one", "a"), ("two", "b"), ("three", "a")]:
            connection.send({"type": "response.create", "model": model, "stream_id": lane})
        for _ in range(3):
            until(connection, "response.completed")

    lines = map(json.loads, (tmp_path / "usage").read_text().splitlines())
    tokens = {line["model"]: line["input_tokens"] for line in lines}
    assert tokens == {"one": 10, "two": 20, "three": 30}
    assert filed(tmp_path / "spans") == []


def test_realtime_is_timed_from_the_end_of_speech_and_keeps_no_audio(tmp_path):
    def realtime(socket):
        def send(kind, **more):
            socket.send(json.dumps({"type": kind, **more}))

        send("session.created", session={"model": "gpt-realtime"})
        for number, status in enumerate(["completed", "cancelled"]):
            assert json.loads(socket.recv())["audio"] == AUDIO
            send("input_audio_buffer.speech_stopped")
            time.sleep(0.2)
            response = {"id": f"resp_{number}", "conversation_id": "conv_1"}
            send("response.created", response=response)
            send("error", error={"type": "invalid_request_error", "message": "unrelated"})
            for _ in range(3):
                send("response.output_audio.delta", response_id=response["id"], delta=AUDIO)
            spoken = {"type": "output_audio", "transcript": "Hello there", "audio": AUDIO}
            response |= {
                "status": status,
                "status_details": {"reason": "turn_detected"} if status == "cancelled" else None,
                "output": [{"type": "message", "role": "assistant", "content": [spoken]}],
                "usage": {
                    "input_tokens": 100,
                    "output_tokens": 50,
                    "input_token_details": {"audio_tokens": 80, "cached_tokens": 0},
                    "output_token_details": {"audio_tokens": 40},
                },
            }
            send("response.done", response=response)

    with (
        traced(realtime, tmp_path, "--set=record.content=true") as address,
        client(address).realtime.connect(model="gpt-realtime") as connection,
    ):
        for _ in range(2):
            connection.input_audio_buffer.append(audio=AUDIO)
            assert until(connection, "response.output_audio.delta").delta == AUDIO
            until(connection, "response.done")

    spans = calls(tmp_path)
    assert [span["name"] for span in spans] == ["realtime_inference gpt-realtime"] * 2
    for attributes in (span["attributes"] for span in spans):
        assert attributes["gen_ai.response.time_to_first_chunk"] > 0.1
        assert attributes["gen_ai.conversation.id"] == "conv_1"
        assert "Hello there" in attributes["gen_ai.output.messages"]
        assert "error.type" not in attributes
    assert AUDIO[:40] not in (tmp_path / "spans").read_text()
    line = json.loads((tmp_path / "usage").read_text().splitlines()[0])
    assert (line["input_tokens"], line["audio_input_tokens"], line["audio_output_tokens"]) == (
        100,
        80,
        40,
    )


def test_a_frame_that_cannot_be_read_ends_only_the_reading(tmp_path):
    def bomb(socket):
        first, *rest = events(json.loads(socket.recv()), 1)
        for message in [first, "0" * 20_000_000, *rest]:
            socket.send(message)

    with (
        traced(bomb, tmp_path) as address,
        connect(f"ws://{address}/v1/responses", max_size=None, proxy=None) as socket,
    ):
        socket.send(json.dumps({"type": "response.create", "model": "gpt"}))
        received = list(socket)

    assert received[1] == "0" * 20_000_000 and "response.completed" in received[-1]
    (span,) = calls(tmp_path)
    assert span["attributes"]["spanloom.response_body"] == "incomplete"
    assert "a WebSocket cannot be read (too_large)" in (tmp_path / "proxy.log").read_text()


@pytest.mark.parametrize(
    ("leaver", "error"), [("client", "cancelled"), ("server", "incomplete_response")]
)
def test_a_response_that_is_cut_off_says_who_left(tmp_path, leaver, error):
    def stall(socket):
        socket.send(next(events(json.loads(socket.recv()), 1)))
        if leaver == "client":
            list(socket)

    with (
        traced(stall, tmp_path) as address,
        connect(f"ws://{address}/v1/responses", proxy=None) as socket,
    ):
        socket.send(json.dumps({"type": "response.create", "model": "gpt"}))
        socket.recv()
        if leaver == "server":
            list(socket)

    assert [span["attributes"]["error.type"] for span in calls(tmp_path)] == [error]


def test_an_error_about_another_message_costs_a_running_response_nothing(tmp_path):
    def refuse(socket):
        first, *rest = events(json.loads(socket.recv()), 1)
        socket.send(first)
        for _ in range(2):
            socket.recv()
            socket.send(json.dumps({"type": "error", "status": 400, "error": {"code": "refused"}}))
        for event in rest:
            socket.send(event)

    with (
        traced(refuse, tmp_path) as address,
        connect(f"ws://{address}/v1/responses", proxy=None) as socket,
    ):
        for kind, model in [
            ("response.create", "one"),
            ("nonsense", ""),
            ("response.create", "two"),
        ]:
            socket.send(json.dumps({"type": kind, "model": model}))
            socket.recv()
        list(socket)

    keys = ["gen_ai.request.model", "gen_ai.usage.input_tokens", "error.type"]
    found = [[span["attributes"].get(key) for key in keys] for span in calls(tmp_path)]
    assert found == [["one", "10", None], ["two", None, "refused"]]
