"""The official Python SDK and the Rust example, into the collector."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from servers import PATIENCE, filed, required, running


@contextmanager
def collector(folder, protocol):
    """Yields a function that runs a command which exports to it."""
    command = [required("SPANLOOM"), "collect", f"--{protocol}=0"]
    command += [f"--output=otlp-json={folder}/spans", f"--output=waterfall={folder}/waterfall"]
    with running(command, folder / "collect.log") as server:
        env = {
            **os.environ,
            "OTEL_EXPORTER_OTLP_ENDPOINT": server.logged(r" on (http://\S+)\n"),
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if protocol == "grpc" else "http/protobuf",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        }
        yield lambda *command: subprocess.run(command, env=env, check=True, timeout=PATIENCE)
    assert server.process.returncode == 0 and "WARN" not in server.log(), server.log()


def under(span, prefix):
    return {
        k.removeprefix(prefix): v for k, v in span["attributes"].items() if k.startswith(prefix)
    }


def assert_adds_up(request):
    parts = [*under(request, "diffusion.stage_time.").values()]
    parts.append(request["attributes"]["diffusion.unattributed_time"])
    whole = int(request["endTimeUnixNano"]) - int(request["startTimeUnixNano"])
    assert min(parts) >= 0 and sum(parts) == pytest.approx(whole / 1e9, abs=1e-9)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_each_engines_spans_are_brought_up_to_date(tmp_path, protocol):
    with collector(tmp_path, protocol) as run:
        run(required("DIFFUSERS_PYTHON"), Path(__file__).parent / "engine_spans.py", protocol)
    spans = filed(tmp_path / "spans")
    names = ["chat", "llm_request", "llm_request", "Scheduler"]
    names += [
        "prefill_forward",
        "generate_content",
        "Scheduler",
        "scheduler_dispatch",
        "gpu_forward",
    ]
    assert [span["name"] for span in spans] == names
    usage = {"usage.input_tokens": "41", "usage.output_tokens": "8"}
    assert under(spans[0], "gen_ai.") == usage | {
        "provider.name": "vllm",
        "operation.name": "chat",
        "request.id": "chatcmpl-1",
        "latency.time_in_model_decode": 0.5,
    }
    assert under(spans[1], "gen_ai.") == usage | {
        "provider.name": "tensorrt_llm",
        "request.choice.count": "2",
        "response.finish_reasons": {"values": [{"stringValue": "stop"}, {"stringValue": "length"}]},
    }
    assert under(spans[2], "gen_ai.") == usage | {
        "provider.name": "sglang",
        "usage.cache_read.input_tokens": "40",
        "request.model": "m",
        "response.model": "m",
    }
    assert list(under(spans[5], "diffusion.stage_time.")) == ["gpu_forward", "scheduler_dispatch"]
    assert_adds_up(spans[5])

    again = [required("SPANLOOM"), "convert", tmp_path / "spans", "--output=otlp-json=-"]
    assert (
        subprocess.run(again, check=True, capture_output=True).stdout
        == (tmp_path / "spans").read_bytes()
    )


@pytest.mark.parametrize("arguments", [[], ["--relay"]])
def test_two_processes_give_one_trace(tmp_path, arguments):
    with collector(tmp_path, "grpc") as run:
        run(Path(required("SPANLOOM_EXAMPLES")) / "two_processes", *arguments)
    spans = filed(tmp_path / "spans")
    names = {span["spanId"]: span["name"] for span in spans}
    assert len({span["traceId"] for span in spans}) == 1
    assert [(span["name"], names.get(span.get("parentSpanId"))) for span in spans] == [
        ("generate_content toy", None),
        ("input_validation", "generate_content toy"),
        ("scheduler_dispatch", "generate_content toy"),
        ("worker", "generate_content toy"),
        ("gpu_forward", "worker"),
        ("text_encoding", "gpu_forward"),
        ("denoising", "gpu_forward"),
        *[("denoising_step", "denoising")] * 4,
        ("decoding", "gpu_forward"),
    ]
    links = [(s["name"], names[link["spanId"]]) for s in spans for link in s.get("links", [])]
    assert links == [
        ("scheduler_dispatch", "input_validation"),
        ("gpu_forward", "scheduler_dispatch"),
    ]
    assert spans[2]["attributes"]["process.pid"] != spans[4]["attributes"]["process.pid"]
    assert_adds_up(spans[0])
