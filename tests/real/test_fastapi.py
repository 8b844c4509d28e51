"""The FastAPI example under forked workers, in front of llama.cpp, beside the proxy."""

import contextlib
import http.client
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from servers import MODEL, filed, free_port, proxy, required, running

EXAMPLE = Path(__file__).parents[2] / "examples/fastapi"
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Say hello."}], "temperature": 0}
# These differ from call to call, or only a proxy knows them.
VARYING = ("latency", "time_to", "response.id", "cache", "server.", "in_flight", "conversation.")
FLAKY_APP = """
import fastapi

app = fastapi.FastAPI()
app.post("/works")(lambda: "fine")
app.post("/fails")(lambda: 1 / 0)
"""


def client(address):
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key="dummy", max_retries=0)


def call(address, number):
    """Each kind of call, in a trace with the number for its id."""
    api = client(address)
    parent = {"extra_headers": {"traceparent": f"00-{number + 1:032x}-{1:016x}-01"}}
    with contextlib.suppress(openai.APIStatusError):
        match number % 4:
            case 0:
                api.chat.completions.create(**CHAT, max_tokens=3, **parent)
            case 1:
                list(api.chat.completions.create(**CHAT, max_tokens=3, stream=True, **parent))
            case 2:
                api.responses.create(
                    model=MODEL, input="Hi", max_output_tokens=3, temperature=0, **parent
                )
            case 3:
                api.chat.completions.create(model=MODEL, messages="none", **parent)


def essence(spans):
    def steady(span):
        attributes = span["attributes"].items()
        kept = {key: value for key, value in attributes if not any(part in key for part in VARYING)}
        return span["name"], span["kind"], span["parentSpanId"], span.get("status"), kept

    return {span["traceId"]: steady(span) for span in spans}


def test_forked_workers_give_the_proxys_spans_with_unique_ids(generator, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    command = [required("DIFFUSERS_PYTHON"), "-m", "gunicorn", "gateway:app", "--preload", "-w3"]
    command += ["-k", "uvicorn.workers.UvicornWorker", f"--bind={address}", f"--chdir={tmp_path}"]
    env = {"UPSTREAM": generator[0], "PYTHONPATH": f"{required('SPANLOOM_PACKAGE')}:{EXAMPLE}"}
    env["HOME"] = str(tmp_path)
    with running(command, tmp_path / "gateway.log", env) as gateway:
        gateway.wait_for("it is up", lambda: gateway.log().count("startup complete") == 3)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(call, [address] * 48, range(48)))
        gateway.process.terminate()
        gateway.process.wait(60)
    with proxy(generator[0], tmp_path, f"--output=otlp-json={tmp_path}/proxied") as (direct, _):
        for number in range(48):
            call(direct, number)

    files = [filed(path) for path in tmp_path.glob("spans.*.jsonl")]
    spans = [span for file in files for span in file]
    assert len(files) > 1 and filed(tmp_path / "spans.jsonl") == []
    assert len({span["spanId"] for span in spans}) == len(spans) == 48
    assert essence(spans) == essence(filed(tmp_path / "proxied"))


def test_a_request_after_uvicorns_500_is_served(tmp_path):
    (tmp_path / "flaky.py").write_text(FLAKY_APP)
    port = free_port()
    command = [required("DIFFUSERS_PYTHON"), "-m", "uvicorn", "flaky:app", f"--port={port}"]
    with (
        running([*command, f"--app-dir={tmp_path}"], tmp_path / "uvicorn.log") as server,
        proxy(server.logged(r"running on (\S+)"), tmp_path) as (address, _),
        contextlib.closing(http.client.HTTPConnection(address)) as connection,
    ):
        statuses = []
        for path in ["/fails", "/works"] * 200:
            connection.request("POST", path, "{}")
            response = connection.getresponse()
            response.read()
            statuses.append(response.status)
    assert statuses == [500, 200] * 200
