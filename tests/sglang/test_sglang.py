"""A real SGLang under `spanloom run`, beside the same server with the OpenTelemetry SDK."""

import json
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from servers import PATIENCE, answers, filed, free_port, required, running

HERE = Path(__file__).parent
PYTHON = required("SGLANG_PYTHON")
# Without these, it looks for an outside address and reports its usage.
ENV = dict.fromkeys(["SGLANG_HOST_IP", "HOST_IP", "MASTER_ADDR"], "127.0.0.1")
ENV |= dict.fromkeys(["DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1")
ENV |= {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENV |= {"GLOO_SOCKET_IFNAME": "lo"}
ENV |= {"PYTHONPATH": f"{required('SPANLOOM_PACKAGE')}:{HERE.parents[1]}/examples/diffusers"}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Count to ten."}], "max_tokens": 6}
CHAT |= {"ignore_eos": True}
IMAGE = {
    "prompt": "a cat",
    "size": "64x64",
    "num_inference_steps": 3,
    "response_format": "b64_json",
}


def text_server(port):
    command = [PYTHON, "-m", "sglang.launch_server", f"--model-path={required('SMOLLM2')}"]
    command += ["--served-model-name=m", "--device=cpu", "--host=127.0.0.1", f"--port={port}"]
    command += ["--attention-backend=torch_native", "--sampling-backend=pytorch"]
    command += ["--grammar-backend=none", "--dtype=float32", "--max-total-tokens=4096"]
    return [*command, "--context-length=1024", "--disable-overlap-schedule"]


def image_server(model, port, backend="diffusers"):
    command = [Path(PYTHON).with_name("sglang"), "serve", "--model-type=diffusion"]
    command += ["--model-path", model, f"--backend={backend}", "--host=127.0.0.1"]
    command += [f"--port={port}"]
    command += [f"--master-port={free_port()}", f"--scheduler-port={free_port()}"]
    return [*command, "--warmup-mode=off", "--dit-precision=fp32", f"--output-path={model}/out"]


@contextmanager
def serving(command, port, folder, launcher=(), endpoint="127.0.0.1:1"):
    """Yields a function that posts with the given trace id, and the server."""
    command = [*launcher, *command, "--enable-trace", f"--otlp-traces-endpoint={endpoint}"]
    with running(command, folder / f"{port}.log", ENV) as server:
        url = f"http://127.0.0.1:{port}"
        server.wait_for("it is healthy", lambda: answers(f"{url}/health"))

        def post(number, path, body):
            parent = {"traceparent": f"00-{number:032x}-{1:016x}-01"}
            return httpx.post(url + path, json=body, headers=parent, timeout=PATIENCE).status_code

        yield post, server


def launcher(folder, *flags):
    return [PYTHON, "-m", "spanloom", "run", f"--output=otlp-json={folder}/ours", *flags, "--"]


def by_trace(path):
    traces = {}
    for span in filed(path):
        traces.setdefault(int(span["traceId"], 16), []).append(span)
    return traces


def with_the_sdk(command, port, folder, requests, last):
    """The spans that the SDK sends to `collect`, whose plugins then give them our names."""
    collect = [required("SPANLOOM"), "collect", "--grpc=0", f"--output=otlp-json={folder}/sdk"]
    with running(collect, folder / "collect.log") as collector:
        endpoint = collector.logged(r" on http://(\S+)\n")
        with serving(command, port, folder, endpoint=endpoint) as (post, server):
            requests(post)
            server.wait_for("all have come", lambda: f"{last:032x}" in (folder / "sdk").read_text())
    return by_trace(folder / "sdk")


def names(spans):
    return Counter(span["name"] for span in spans)


def released_whole(server, path, number):
    """Its one line, which is there while the engine runs."""
    server.wait_for("it is released", lambda: f"{number:032x}" in path.read_text())
    [line] = [line for line in path.read_text().splitlines() if f"{number:032x}" in line]
    resources = [part["resource"]["attributes"] for part in json.loads(line)["resourceSpans"]]
    return {p["value"]["stringValue"] for r in resources for p in r if p["key"] == "service.name"}


def test_text_requests_have_the_sdks_spans_in_one_trace_each(tmp_path):
    def requests(post):
        chat = "/v1/chat/completions"
        assert post(1, chat, CHAT) == post(2, chat, CHAT | {"stream": True}) == 200
        assert post(3, chat, CHAT | {"n": 2}) == 200
        assert post(4, "/generate", {"text": "a " * 2000}) == 400
        assert post(5, chat, CHAT) == 200

    port, admin = free_port(), f"127.0.0.1:{free_port()}"
    flags = [f"--admin={admin}", f"--output=usage={tmp_path}/usage"]
    with serving(text_server(port), port, tmp_path, launcher(tmp_path, *flags)) as (post, server):
        requests(post)
        for number in (1, 2, 3, 5):
            assert released_whole(server, tmp_path / "ours", number) == {"sglang"}
        assert "gen_ai_server_time_to_first_token" in httpx.get(f"http://{admin}/metrics").text
    assert "spanloom" not in server.log().replace("spanloom-tools", "")
    ours, port = by_trace(tmp_path / "ours"), free_port()
    theirs = with_the_sdk(text_server(port), port, tmp_path, requests, last=5)

    for number in (1, 2, 5):
        assert names(ours[number]) == names(theirs[number])
    # The SDK loses the root of a refused request, and the scheduler may batch the choices.
    assert names(ours[4]) == names(theirs[4]) + Counter(["llm_request"])
    assert names(ours[3]).keys() == names(theirs[3]).keys()
    root, *spans = ours[1]
    [prefill] = [span for span in spans if span["name"] == "prefill_forward"]
    seconds = (int(prefill["endTimeUnixNano"]) - int(root["startTimeUnixNano"])) / 1e9
    assert root["attributes"]["gen_ai.latency.time_to_first_token"] == pytest.approx(seconds)
    lines = [json.loads(line) for line in (tmp_path / "usage").read_text().splitlines()]
    lines = [line for line in lines if int(line["trace_id"], 16) <= 5]
    assert sum(line.get("output_tokens", 0) for line in lines) == 30


def test_images_have_the_sdks_spans_and_every_stage_and_step(tmp_path):
    def requests(post):
        assert post(1, "/v1/images/generations", IMAGE) == 200
        assert post(2, "/v1/images/generations", IMAGE | {"size": "60x60"}) == 500

    model, port, admin = tmp_path / "model", free_port(), f"127.0.0.1:{free_port()}"
    subprocess.run([PYTHON, HERE / "tiny_model.py", "sd", model], env=ENV, check=True)
    run = launcher(tmp_path, f"--admin={admin}")
    with serving(image_server(model, port), port, tmp_path, run) as (post, server):
        requests(post)
        update = {"trace_level": ["TIMESTAMPS", "TENSORS"]}
        httpx.post(f"http://{admin}/v2/trace/setting", json=update).raise_for_status()
        post(3, "/v1/images/generations", IMAGE)
        assert released_whole(server, tmp_path / "ours", 3) == {"sglang-diffusion"}
        post(4, "/v1/images/generations", IMAGE)
        httpx.get(f"http://{admin}/set_trace_level?level=2").raise_for_status()
        released_whole(server, tmp_path / "ours", 4)
        post(5, "/v1/images/generations", IMAGE)
    ours, port = by_trace(tmp_path / "ours"), free_port()
    theirs = with_the_sdk(image_server(model, port), port, tmp_path, requests, last=2)

    added = names(ours[1]) - names(theirs[1])
    assert added["denoising_step"] == 3 and "denoising_step" not in names(ours[5])
    assert {"text_encoding", "denoising", "decoding"} <= added.keys() & names(ours[5]).keys()
    assert (names(theirs[1]) - names(ours[1])).keys() == {"generate_content"}
    found = ours[1][0]["attributes"]
    assert [found[f"diffusion.{key}"] for key in ("width", "requested_steps")] == ["64", "3"]
    assert found["diffusion.stage_time.denoising"] > found["diffusion.stage_time.gpu_forward"]
    assert ours[2][0]["status"]["code"] == 2
    assert ours[4][0]["attributes"]["diffusion.first_nan.stage"] == "decoding"


def test_a_native_pipelines_stages_and_steps_place_a_nan(tmp_path):
    # SGLang chooses a pipeline by the model's name.
    model, port = tmp_path / "stable-diffusion-3-medium-diffusers", free_port()
    subprocess.run([PYTHON, HERE / "tiny_model.py", "sd3", model], env=ENV, check=True)
    run = launcher(tmp_path, "--set=sampling.level=timestamps,tensors")
    run.insert(-1, f"--output=waterfall={tmp_path}/waterfall")
    command = [*image_server(model, port, "sglang"), "--text-encoder-precisions", *["fp32"] * 3]
    with serving(command, port, tmp_path, run) as (post, _):
        post(1, "/v1/images/generations", IMAGE)
    root, *spans = by_trace(tmp_path / "ours")[1]
    found = names(spans)
    assert {"input_validation", "text_encoding", "latent_preparation", "decoding"} <= found.keys()
    assert (found["denoising"], found["denoising_step"]) == (1, 3)
    keys = ("stage", "step", "tensor")
    verdict = [root["attributes"][f"diffusion.first_nan.{key}"] for key in keys]
    assert verdict == ["denoising", "0", "latents"]
