"""A real vLLM: behind the proxy, with the spans of both in `collect`, and under `spanloom run`."""

import json
import time
from pathlib import Path

import openai
from huggingface_hub import snapshot_download
from servers import answers, filed, free_port, proxy, required, running

# Without these, vLLM looks for an outside address and reports its usage.
ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONPATH": f"{Path(__file__).parent}:{required('SPANLOOM_PACKAGE')}",
}
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
CHAT = {"model": "m", "messages": [{"role": "user", "content": "What is 2 plus 2?"}]}
FOUR = {"max_tokens": 4, "extra_body": {"ignore_eos": True}}


def vllm(port, collector, folder, *launcher):
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=FILES)
    command = [
        *launcher,
        required("VLLM"),
        "serve",
        model,
        "--served-model-name=m",
        "--host=127.0.0.1",
    ]
    command += [f"--port={port}", "--worker-cls=cpu_worker.Worker", "--enforce-eager"]
    command += ["--dtype=float32", "--max-model-len=1024", "--block-size=32"]
    command += ["--enable-prompt-tokens-details", f"--otlp-traces-endpoint={collector}"]
    return running(command, folder / "vllm.log", ENV)


def with_a_long_and_a_short_prompt(api):
    """Returns the usage of a call whose first prompt ends 20 s or more before its second."""
    prompts = ["1, 2, 3, 4, 5, 6,", "a a a a a a a a a a"]
    began = time.monotonic()
    api.completions.create(model="m", prompt=prompts[1], **FOUR | {"max_tokens": 40})
    tokens = min(1000, int(40 * 50 / (time.monotonic() - began)))
    asked = {"model": "m", "prompt": prompts, "max_tokens": tokens, "stop": [" 7, 8"]}
    asked["extra_body"] = {"ignore_eos": True}
    chunks = api.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    timed = [(time.monotonic(), chunk) for chunk in chunks]
    ends = [at for at, chunk in timed if chunk.choices and chunk.choices[0].finish_reason]
    assert ends[1] - ends[0] > 20
    return timed[-1][1].usage


def test_every_request_and_token_counts_once(tmp_path):
    port = free_port()
    collect = [required("SPANLOOM"), "collect", "--grpc=0"]
    collect += [f"--output={kind}={tmp_path}/{kind}" for kind in ("otlp-json", "usage", "summary")]
    with running(collect, tmp_path / "collect.log") as collector:
        endpoint = collector.logged(r" on http://(\S+)\n")
        with vllm(port, endpoint, tmp_path) as engine:
            upstream = f"http://127.0.0.1:{port}"
            engine.wait_for("it is healthy", lambda: answers(f"{upstream}/health"))
            with proxy(upstream, tmp_path, f"--output=otlp-grpc=http://{endpoint}") as (address, _):
                api = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none")
                direct = openai.OpenAI(base_url=f"{upstream}/v1", api_key="none")
                prompt = api.chat.completions.create(**CHAT, **FOUR).usage.prompt_tokens
                api.chat.completions.create(**CHAT, **FOUR, n=2)
                list(api.chat.completions.create(**CHAT, **FOUR, n=2, stream=True))
                direct.chat.completions.create(**CHAT, **FOUR, n=2)
                batch = {"model": "m", "messages": [CHAT["messages"]] * 2, "max_tokens": 4}
                api.post("/chat/completions/batch", body=batch | FOUR["extra_body"], cast_to=object)
                last = with_a_long_and_a_short_prompt(api)
            log = tmp_path / "usage"
            collector.wait_for("all are logged", lambda: log.read_text().count("\n") >= 8)

    lines = sorted(map(json.loads, log.read_text().splitlines()), key=lambda line: line["time"])
    found = [(line["input_tokens"], line["output_tokens"], "repeat" in line) for line in lines]
    chats = [(prompt, 4, False), (prompt, 8, False), (prompt, 8, False)]
    chats += [(prompt, 4, False), (0, 4, True), (2 * prompt, 8, False)]
    assert found[:6] == chats
    assert found[7:] == [(last.prompt_tokens, last.completion_tokens, False)]
    assert {line["provider"] for line in lines} == {"vllm"}
    spans = [span["attributes"] for span in filed(tmp_path / "otlp-json")]
    total = sum(int(span.get("gen_ai.usage.input_tokens", 0)) for span in spans)
    rows = [row.split() for row in (tmp_path / "summary").read_text().split("\n\n")[1].splitlines()]
    # vLLM has spans of its start-up too.
    rows = [row for row in rows if row[1] in ("chat", "text_completion")]
    assert total == sum(line["input_tokens"] for line in lines) == sum(int(r[-2]) for r in rows)
    assert sum(int(row[-8]) for row in rows) == 7


def test_an_unchanged_vllm_records_on_one_host(tmp_path):
    port, python = free_port(), Path(required("VLLM")).with_name("python")
    launcher = [python, "-m", "spanloom", "run", "--set=plugins.genai.config.model=m"]
    launcher += [
        f"--output=usage={tmp_path}/usage.jsonl",
        f"--output=otlp-json={tmp_path}/spans",
        "--",
    ]
    with vllm(port, f"127.0.0.1:{free_port()}", tmp_path, *launcher) as engine:
        engine.wait_for("it is healthy", lambda: answers(f"http://127.0.0.1:{port}/health"))
        api = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        parent = {"traceparent": f"00-{1:032x}-{2:016x}-01"}
        usages = [api.chat.completions.create(**CHAT, **FOUR, extra_headers=parent).usage]
        usages.append(api.chat.completions.create(**CHAT, **FOUR, n=2).usage)

    lines = list(map(json.loads, (tmp_path / "usage.jsonl").read_text().splitlines()))
    assert sum(line["input_tokens"] for line in lines) == sum(
        usage.prompt_tokens for usage in usages
    )
    assert sum(line["output_tokens"] for line in lines) == 12
    spans = filed(tmp_path / "spans")
    [first] = [span for span in spans if span["traceId"] == f"{1:032x}"]
    assert (first["name"], first["parentSpanId"]) == ("chat m", f"{2:016x}")
