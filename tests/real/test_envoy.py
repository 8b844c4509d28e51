"""`spanloom ext-proc` behind a real Envoy."""

import http.client
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import openai
import pytest
import tritonclient.grpc
from envoy_server import MODES, configuration, envoy, ext_proc, manager, port_of
from servers import (
    MODEL,
    PATIENCE,
    collected,
    counters,
    filed,
    free_port,
    proxy,
    rotel,
    wait_for,
)
from test_triton import floats
from triton_server import triton
from tritonclient.utils import InferenceServerException

ROOT = Path(__file__).parents[2]
FOLDERS = ("host/recordings", "tests/fixtures/ollama", "tests/fixtures/vllm")
FILES = [file for folder in FOLDERS for file in sorted((ROOT / folder).rglob("*.json"))]
RECORDINGS = [each for file in FILES if "request" in (each := json.loads(file.read_text()))]
CHAT, SECRET = "/v1/chat/completions", "sk-a1b2c3d4e5f6g7h8"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
EVENT = b'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n'
LAST = b'data: {"choices":[{"index":0,"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
FRAMING = ("host", "connection", "content-length", "transfer-encoding", "keep-alive")
RANDOM = (".hashes", ":client-id", "conversation.id")
CLOCKED = ("time", "latency", "gap", "duration", "in_flight")


class Upstream(BaseHTTPRequestHandler):
    """Replays the recording that a header names. Otherwise it streams, and waits before the end."""

    protocol_version = "HTTP/1.1"

    def respond(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        while "transfer-encoding" in self.headers:
            body += (chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
            if not chunk:
                break
        self.server.seen.append((self.headers, body))
        if number := self.headers.get("x-recording"):
            response = RECORDINGS[int(number)]["response"]
            self.begin(response["status"], response["headers"])
            for chunk in response["chunks"]:
                self.send(chunk["text"].encode())
        elif "x-refuse" in self.headers:
            self.begin(401, [("content-type", "application/json")])
            self.send(json.dumps({"error": {"message": self.headers["authorization"]}}).encode())
        else:
            self.begin(200, [("content-type", "text/event-stream")])
            self.send(EVENT)
            self.server.may_end.wait(PATIENCE)
            if "x-break" in self.headers:
                self.close_connection = True
                return
            self.send(EVENT * int(self.headers.get("x-events", 0)) + LAST)
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST = respond

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in FRAMING:
                self.send_header(name, value)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()

    def send(self, chunk):
        if chunk:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def handle(self):
        with suppress(ConnectionError):
            super().handle()


@pytest.fixture
def upstream():
    kind = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 1024})
    with kind(("127.0.0.1", 0), Upstream) as server:
        server.seen, server.may_end = [], threading.Event()
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.may_end.set()
        server.shutdown()


@contextmanager
def gateway(upstream, folder, mode, *flags, change=lambda config: None):
    """Yields Envoy's address, and the processor. Its spans are in `folder / "spans"`."""
    with ext_proc(folder, f"--output=otlp-json={folder}/spans", *flags) as (processor, server):
        change(config := configuration(upstream, processor, mode))
        with envoy(config, folder) as address:
            yield address, server
            wait_for("all to end", lambda: not counters(server)["traces_open"])
    assert "panic" not in server.log()


def post(address, body=b'{"model":"m","stream":true}', **headers):
    connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    connection.request("POST", CHAT, body, {k.replace("_", "-"): v for k, v in headers.items()})
    return connection.getresponse()


def comparable(folder):
    """Without what only Envoy knows, and without the values that a clock or chance gave."""

    def plain(span):
        attributes = span["attributes"].items()
        kept = {
            key: any(word in key for word in (*CLOCKED, *RANDOM)) or value
            for key, value in attributes
            if not key.startswith("envoy.")
        }
        return span["name"], span["status"], [event["name"] for event in span["events"]], kept

    spans = sorted(filed(folder / "spans"), key=lambda span: int(span["startTimeUnixNano"]))
    return [plain(span) for span in spans]


def by_each_way(upstream, folder, modes, calls, *flags):
    """What `calls` gives and what is recorded, through the proxy and in each mode."""
    output = f"--output=otlp-json={folder}/spans"
    with proxy(f"http://{upstream}", folder, output, *flags) as (address, _):
        results = calls(address)
    expected = comparable(folder)
    for mode in modes:
        (own := folder / mode).mkdir()
        with gateway(upstream, own, mode, *flags) as (address, server):
            assert calls(address) == results, mode
            wait_for("the spans", lambda: len(filed(own / "spans")) == len(expected))  # noqa: B023
            assert counters(server)["ext_proc_untraced"] == 0
        for found, wanted in zip(comparable(own), expected, strict=True):
            yield mode, found, wanted


def test_every_recording_gives_the_facts_that_it_gives_through_the_proxy(upstream, tmp_path):
    def calls(address):
        connection, bodies = http.client.HTTPConnection(address, timeout=PATIENCE), []
        for number, asked in enumerate(recording["request"] for recording in RECORDINGS):
            headers = {k: v for k, v in asked["headers"] if k.lower() not in FRAMING}
            headers |= {"x-recording": str(number), "authorization": f"Bearer {SECRET}"}
            connection.request(asked["method"], asked["path"], asked["body"].encode(), headers)
            bodies += [connection.getresponse().read(), upstream.seen[-1][1]]
        return bodies

    flags = ["--set=outputs.otlp-json.facts=true", "--set=record.content=true"]
    # Behind Envoy a request cannot be changed.
    flags += ["--set=proxy.ask_for_usage=false"]
    compared = list(by_each_way(upstream.address, tmp_path, MODES, calls, *flags))
    assert len(compared) >= len(MODES) * len(RECORDINGS) > 100
    for mode, found, wanted in compared:
        assert found == wanted, mode
    for written in [*tmp_path.glob("*/spans"), *tmp_path.glob("*/ext-proc.log")]:
        assert SECRET not in written.read_text()


def test_the_openai_client_and_llama_give_the_proxys_spans_in_each_mode(generator, tmp_path):
    def calls(address):
        client = openai.OpenAI(base_url=f"http://{address}/v1", api_key=SECRET, max_retries=0)
        asked = {"model": MODEL, "messages": [{"role": "user", "content": "Name a river."}]}
        asked |= {"max_tokens": 8, "temperature": 0, "extra_body": {"cache_prompt": False}}
        whole = client.chat.completions.create(**asked)
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *_, last = client.chat.completions.create(**asked, **options)
        with pytest.raises(openai.APIStatusError):
            client.embeddings.create(model=MODEL, input="a river")
        usages = [
            (each.usage.prompt_tokens, each.usage.completion_tokens) for each in (whole, last)
        ]
        totals.append(usages)
        return whole.choices[0].message.content, usages

    totals, counted = [], []
    for mode, found, wanted in by_each_way(generator[0][len("http://") :], tmp_path, MODES, calls):
        attributes = found[3]
        for each in (attributes, wanted[3]):
            each.pop("gen_ai.response.id", None)
        assert found == wanted, mode
        if "gen_ai.usage.input_tokens" in attributes:
            kinds = ("input", "output")
            counted.append(tuple(int(attributes[f"gen_ai.usage.{kind}_tokens"]) for kind in kinds))
    assert counted == totals[0] * len(MODES)


@pytest.mark.parametrize("mode", MODES)
def test_the_engines_parent_is_our_span_where_the_mode_allows(upstream, tmp_path, mode):
    upstream.may_end.set()
    with gateway(upstream.address, tmp_path, mode) as (address, server):
        post(address, traceparent=f"00-{TRACE}-{PARENT}-01").read()
        post(address, traceparent=f"00-{TRACE}-{PARENT}-00").read()
        wait_for("the span", lambda: counters(server)["output_delivered"])
    (span,) = filed(tmp_path / "spans")
    assert (span["traceId"], span["parentSpanId"]) == (TRACE, PARENT)
    parent = PARENT if mode == "observability" else span["spanId"]
    sent = [headers.get_all("traceparent") for headers, _ in upstream.seen]
    assert sent == [[f"00-{TRACE}-{parent}-01"], [f"00-{TRACE}-{PARENT}-00"]]
    found = [
        span["attributes"][key] for key in ("envoy.cluster", "server.port", "envoy.request_id")
    ]
    assert found == ["model", str(upstream.server_port), upstream.seen[0][0]["x-request-id"]]


@pytest.mark.parametrize("mode", ["example", "observability"])
def test_it_joins_envoys_own_trace(upstream, tmp_path, mode):
    def trace(config):
        clusters = config["static_resources"]["clusters"]
        text = json.dumps(clusters[1]).replace('"spanloom"', '"collector"')
        clusters.append(json.loads(text))
        endpoint = clusters[2]["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"]
        endpoint["address"]["socket_address"]["port_value"] = port_of(urls["otlp-grpc"])
        provider = {"@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig"}
        provider["grpc_service"] = {"envoy_grpc": {"cluster_name": "collector"}}
        manager(config)["tracing"] = {"provider": {"name": "otel", "typed_config": provider}}

    upstream.may_end.set()
    with (
        rotel(tmp_path) as (urls, collector),
        gateway(upstream.address, tmp_path, mode, change=trace) as (address, _),
    ):
        post(address).read()
        theirs = collected(collector, 3 if mode == "example" else 2)
    (span,) = filed(tmp_path / "spans")
    assert {each["Trace ID"] for each in theirs} == {span["traceId"]}
    assert span["parentSpanId"] in {each["ID"] for each in theirs}
    assert span["traceId"] in upstream.seen[0][0]["traceparent"]


@pytest.mark.parametrize("mode", ["example", "FULL_DUPLEX_STREAMED"])
@pytest.mark.parametrize("trailers", ["SEND", "SKIP"])
def test_tritons_grpc_is_read_with_its_status(tmp_path, mode, trailers):
    def speak_http2(config):
        modes = manager(config)["http_filters"][-2]["typed_config"]["processing_mode"]
        # Full duplex needs trailers.
        modes["response_trailer_mode"] = "SEND" if "DUPLEX" in mode else trailers
        model, processor = config["static_resources"]["clusters"]
        model["typed_extension_protocol_options"] = processor["typed_extension_protocol_options"]

    with (
        triton(tmp_path, models=["scale"]) as started,
        gateway(started.addresses["grpc"], tmp_path, mode, change=speak_http2) as (address, server),
        tritonclient.grpc.InferenceServerClient(address) as client,
    ):
        assert client.infer("scale", floats("grpc", *range(500_000))).as_numpy("OUT")[-1] == 999_998
        with pytest.raises(InferenceServerException, match="nothing to scale"):
            client.infer("scale", floats("grpc"))
        wait_for("the spans", lambda: counters(server)["output_delivered"] == 2)
    spans = sorted(filed(tmp_path / "spans"), key=lambda span: int(span["startTimeUnixNano"]))
    found = [(span["name"], span["attributes"].get("error.type")) for span in spans]
    names = ["InferRequest", "scale"]
    assert found == [(name, error) for error in (None, "INTERNAL") for name in names]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, "never started"])
def test_with_the_example_no_fault_of_the_processor_fails_a_request(upstream, tmp_path, fault):
    with ExitStack() as stack:
        processor, server = f"127.0.0.1:{free_port()}", None
        if fault != "never started":
            output = f"--output=otlp-json={tmp_path}/spans"
            processor, server = stack.enter_context(ext_proc(tmp_path, output))
            stack.callback(server.process.send_signal, signal.SIGCONT)
        address = stack.enter_context(envoy(configuration(upstream.address, processor), tmp_path))
        # Two of them are more than any buffer on the way to the processor holds.
        counts = [700_000] * 2 + [100] * 198
        streams = [post(address, x_events=count) for count in counts]
        assert [stream.read(len(EVENT)) for stream in streams] == [EVENT] * 200
        if server:
            wait_for("it has them all", lambda: counters(server)["traces_open"] == 200)
            server.process.send_signal(fault)
        upstream.may_end.set()
        large = json.dumps({"model": "m", "prompt": "a" * 40_000_000}).encode()
        with ThreadPoolExecutor(8) as pool:
            later = pool.map(lambda body: post(address, body).read(), [large] + [b"{}"] * 40)
            assert all(s.read() == EVENT * n + LAST for s, n in zip(streams, counts, strict=True))
            assert list(later) == [EVENT + LAST] * 41
    assert sum(body == large for _, body in upstream.seen) == 1


@pytest.mark.parametrize("mode", ["example", "STREAMED"])
def test_a_models_own_sampling_holds_and_an_echoed_key_is_redacted(upstream, tmp_path, mode):
    flags = ["--set=sampling.models.private.level=off", "--set=record.content=true"]
    with gateway(upstream.address, tmp_path, mode, *flags) as (address, server):
        for model in ("private", "public"):
            body = json.dumps({"model": model}).encode()
            post(address, body, x_refuse="yes", authorization=f"Bearer {SECRET}").read()
        wait_for("the span", lambda: counters(server)["output_delivered"])
    (span,) = filed(tmp_path / "spans")
    assert span["name"] == "chat public" and "[redacted]" in json.dumps(span)
    assert SECRET not in json.dumps(span)


def test_losing_envoy_for_a_while_marks_no_request_as_failed(upstream, tmp_path):
    with gateway(upstream.address, tmp_path, "example") as (address, server):
        stream = post(address)
        assert stream.read(len(EVENT)) == EVENT
        wait_for("it has the request", lambda: counters(server)["traces_open"])
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        server.process.send_signal(signal.SIGCONT)
        wait_for("the span", lambda: counters(server)["output_delivered"])
        assert counters(server)['ext_proc_untraced{reason="disconnected"}'] == 1
        upstream.may_end.set()
        assert stream.read() == LAST
    (span,) = filed(tmp_path / "spans")
    assert (span["status"], span["attributes"]["spanloom.unfinished"]) == ({}, True)


def test_a_broken_stream_ends_at_its_last_message_and_blames_nobody(upstream, tmp_path):
    with gateway(upstream.address, tmp_path, "example") as (address, server):
        left, broken = post(address), post(address, x_break="yes")
        assert left.read(len(EVENT)) == broken.read(len(EVENT)) == EVENT
        time.sleep(0.5)
        before = time.time_ns()
        left.close()
        wait_for("the first span", lambda: counters(server)["output_delivered"])
        upstream.may_end.set()
    spans = filed(tmp_path / "spans")
    assert [span["attributes"]["error.type"] for span in spans] == ["interrupted"] * 2
    assert all(int(span["endTimeUnixNano"]) < before for span in spans)


def test_an_unreachable_upstream_is_named_as_the_proxy_names_it(tmp_path):
    with gateway(f"127.0.0.1:{free_port()}", tmp_path, "example") as (address, server):
        assert post(address).status == 503
        wait_for("the span", lambda: counters(server)["output_delivered"])
    (span,) = filed(tmp_path / "spans")
    assert span["attributes"]["error.type"] == "upstream_unreachable"


def filter_with(buffer_limit=64 << 20, **changes):
    def change(config):
        manager(config)["http_filters"][0]["typed_config"]["processing_mode"] |= changes
        listener = config["static_resources"]["listeners"][0]
        listener["per_connection_buffer_limit_bytes"] = buffer_limit

    return change


@pytest.mark.parametrize("mode", ["observability", "STREAMED"])
def test_an_earlier_filters_reply_is_no_fault_and_the_authority_names_the_provider(
    upstream, tmp_path, mode
):
    def refuse_some(config):
        fault = "type.googleapis.com/envoy.extensions.filters.http.fault.v3.HTTPFault"
        abort = {"http_status": 403, "percentage": {"numerator": 100}}
        typed = {"@type": fault, "abort": abort, "headers": [{"name": "x-deny"}]}
        manager(config)["http_filters"].insert(0, {"name": "guard", "typed_config": typed})

    upstream.may_end.set()
    with gateway(upstream.address, tmp_path, mode, change=refuse_some) as (address, server):
        assert post(address, x_deny="yes").status == 403
        assert post(address, host="API.OpenAI.com:443").read() == EVENT + LAST
        [span] = wait_for("its span", lambda: filed(tmp_path / "spans"))
        assert counters(server)["ext_proc_untraced"] == 0
    assert span["attributes"]["gen_ai.provider.name"] == "openai"


def test_buffered_fails_a_response_over_envoys_buffer_as_the_manual_says(upstream, tmp_path):
    upstream.may_end.set()
    with gateway(upstream.address, tmp_path, "BUFFERED") as (address, _):
        assert post(address, x_events=2_000_000 // len(EVENT)).status == 500


@pytest.mark.parametrize(
    ("mode", "change", "reason"),
    [
        ("STREAMED", filter_with(request_header_mode="SKIP"), "out_of_order"),
        ("BUFFERED", filter_with(), "too_large"),
        ("BUFFERED", filter_with(), "full"),
        ("example", lambda config: manager(config)["http_filters"].pop(1), "unclaimed"),
    ],
)
def test_what_cannot_be_followed_goes_on_and_is_counted(upstream, tmp_path, mode, change, reason):
    upstream.may_end.set()
    body = b" " * 3_000_000 + b"{}"
    # Only the first fault is counted, so no case may meet a limit besides its own.
    limits = {"too_large": "max_body_size", "full": "max_buffered_size"}
    flags = [f"--set=http.{limits[reason]}=1MiB"] if reason in limits else []
    with gateway(upstream.address, tmp_path, mode, *flags, change=change) as (address, server):
        assert post(address, body).read() == EVENT + LAST and upstream.seen[0][1] == body
        wait_for(reason, lambda: counters(server)[f'ext_proc_untraced{{reason="{reason}"}}'] == 1)
    assert not [span for span in filed(tmp_path / "spans") if span["status"]]


@pytest.mark.parametrize("mode", MODES[1:3] + MODES[4:])
def test_a_large_body_is_read_and_an_endless_stream_meets_its_limit(upstream, tmp_path, mode):
    flags = ["--set=http.max_body_size=1MiB", "--set=record.max_trace_age=2s"]
    body = json.dumps({"model": "m", "input": [1] * 2_000_000}).encode()
    # A small buffer makes Envoy send the body in chunks that are under the limit for a message.
    change = filter_with(buffer_limit=64 << 10)
    with gateway(upstream.address, tmp_path, mode, *flags, change=change) as (address, server):
        stream = post(address, body)
        wait_for("the span", lambda: counters(server)["output_delivered"])
        upstream.may_end.set()
        assert stream.read() == EVENT + LAST and upstream.seen[0][1] == body
    (span,) = filed(tmp_path / "spans")
    attributes = span["attributes"]
    assert (attributes["spanloom.partial"], attributes["gen_ai.request.model"]) == ("age", "m")
    assert "spanloom.request_body" not in attributes


@pytest.mark.parametrize("mode", ["observability", "STREAMED"])
def test_a_filter_that_sends_no_bodies_gives_spans_without_errors(upstream, tmp_path, mode):
    upstream.may_end.set()
    change = filter_with(request_body_mode="NONE", response_body_mode="NONE")
    with gateway(upstream.address, tmp_path, mode, change=change) as (address, _):
        post(address).read()
    (span,) = filed(tmp_path / "spans")
    assert (span["status"], span["attributes"]["spanloom.unfinished"]) == ({}, True)


@pytest.mark.parametrize("full_duplex", ["true", "false"])
def test_a_gateway_that_names_no_mode_gets_bodies_back_only_by_the_setting(tmp_path, full_duplex):
    def field(number, *parts):
        return bytes([number << 3 | 2, len(b"".join(parts))]) + b"".join(parts)

    # Envoy always names its mode, so these messages are written here.
    head = {b":method": b"POST", b":path": CHAT.encode()}
    headers = [field(1, field(1, name), field(3, value)) for name, value in head.items()]
    chunk = field(1, b'{"model":"m"}') + b"\x10\x01"
    messages = [field(2, field(1, *headers)), field(4, chunk)]
    with (
        ext_proc(tmp_path, f"--set=ext_proc.full_duplex={full_duplex}") as (address, server),
        grpc.insecure_channel(address) as channel,
    ):
        process = channel.stream_stream("/envoy.service.ext_proc.v3.ExternalProcessor/Process")
        _, reply = process(iter(messages), timeout=PATIENCE)
        assert counters(server)["traces_sampled"] == 1
    mutation = [field(3, field(3, chunk))] if full_duplex == "true" else []
    assert reply == field(3, field(1, *mutation))
