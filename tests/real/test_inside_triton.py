"""The preloaded library, in a real Triton."""

import io
import json
import os
import queue
import re
import resource
import shutil
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from servers import (
    PATIENCE,
    SITE_PACKAGES,
    admin_address,
    counters,
    filed,
    free_port,
    required,
    rotel,
    wait_for,
)
from servers import collected as collected_by
from test_triton import CLIENTS, FLOATS, INTEGERS, floats, raw, tensor
from triton_server import ENV, HOME, MODELS, repository, triton
from tritonclient.utils import InferenceServerException, serialize_byte_tensor, triton_to_np_dtype

EXAMPLES = Path(__file__).parents[2] / "examples/triton"
PIPELINE = ("pipeline", "scale", "log")
SPANS = 'outputs.otlp-json.target = "spans"\n'
TENSORS = 'sampling.level = "timestamps,tensors"\noutputs.tensors.target = "tensors.tar"\n'
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def preloaded(folder, settings):
    (folder / "spanloom.toml").write_text(f"admin.listen = 0\n{settings}")
    return {"LD_PRELOAD": required("SPANLOOM_TRITON"), "SPANLOOM_CONFIG": f"{folder}/spanloom.toml"}


@contextmanager
def inside(folder, settings, *flags, models=PIPELINE, env=None):
    with triton(folder, *flags, models=models, env=preloaded(folder, settings) | (env or {})) as it:
        yield it
    assert "panic" not in it.log()


def connect(server, protocol):
    return CLIENTS[protocol].InferenceServerClient(server.addresses[protocol])


def reconfigured(folder, name, old, new):
    """A copy of a model in `folder`, with `new` in place of `old` in its configuration."""
    model = shutil.copytree(MODELS / name, folder / name)
    config = model / "config.pbtxt"
    config.write_text(config.read_text().replace(old, new))
    return model


def steps(folder):
    """The records of the tar, with each tensor's array under `data`."""
    with tarfile.open(folder / "tensors.tar") as archive:
        files = {name: archive.extractfile(name).read() for name in archive.getnames()}
    records = {name: json.loads(files[name]) for name in files if name.endswith("/request.json")}
    for name, record in records.items():
        for entry in record["inputs"] + record["outputs"]:
            entry["data"] = np.load(io.BytesIO(files[f"{Path(name).parent}/{entry['file']}"]))
    return list(records.values())


def replay(folder, server, protocol, *flags):
    command = [sys.executable, EXAMPLES / "replay.py", folder / "tensors.tar", *flags]
    command += ["--url", server.addresses[protocol], *["--grpc"] * (protocol == "grpc")]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def trees(spans):
    """By request id, each model's span as `name:error(children)`."""

    def draw(span):
        children = [s for s in spans if s.get("parentSpanId") == span["spanId"]]
        children.sort(key=lambda child: int(child["startTimeUnixNano"]))
        inner = " ".join(draw(c) for c in children if "triton.model_name" in c["attributes"])
        error = span["attributes"].get("error.type")
        assert bool(error) == (span["status"].get("code") == 2)
        return span["name"] + (f":{error}" if error else "") + (f"({inner})" if inner else "")

    roots = {span["spanId"]: span for span in spans if span["name"] == "InferRequest"}
    return {
        span["attributes"].get("triton.request_id"): draw(roots[span["parentSpanId"]])
        for span in spans
        if span.get("parentSpanId") in roots
    }


def stream(client, model, values, **options):
    """The responses of a decoupled model."""
    responses = queue.Queue()
    client.start_stream(lambda result, error: responses.put(error or result.as_numpy("OUT")))
    client.async_stream_infer(model, floats("grpc", *values), **options)
    found = [responses.get(timeout=PATIENCE).tobytes() for _ in values]
    client.stop_stream()
    return found


@pytest.mark.parametrize("protocol", CLIENTS)
def test_only_the_bad_request_is_kept_and_its_replay_gives_the_nan_again(tmp_path, protocol):
    settings = SPANS + TENSORS + "sampling.rate = 0\nsampling.keep.non_finite = true"
    # Six digits would make it 0.
    bad = np.array([0.12345669, -1e-45, 3], np.float32)
    with inside(tmp_path, settings) as server, connect(server, protocol) as client:
        for number in range(200):
            values = bad if number == 77 else np.array([number + 1], np.float32)
            inputs = [tensor(protocol, "IN", "FP32", values)]
            client.infer("pipeline", inputs, request_id=f"r{number}", parameters={"tenant": "a"})
        wait_for("the trace", lambda: counters(server)["output_delivered"] == 2)
        measured = "triton_queue_duration_seconds_count"
        wait_for("every request's two steps", lambda: counters(server)[measured] == 2 * 200)

        pipeline, scale, log = steps(tmp_path)
        assert [step["model"] for step in (pipeline, scale, log)] == ["pipeline", "scale", "log"]
        assert (log["version"], log["request_id"]) == (1, "r77")
        assert (log["parent_step"], log["parameters"]["tenant"]) == (pipeline["step"], "a")
        assert pipeline["inputs"][0]["data"].tobytes() == bad.tobytes()
        assert log["inputs"][0]["data"].tobytes() == (bad * 2).tobytes()
        assert log["inputs"][0]["exact"] and log["outputs"][0]["non_finite_count"] == 1
        (root,) = [span for span in filed(tmp_path / "spans") if span["name"] == "InferRequest"]
        assert root["attributes"]["triton.first_non_finite.model"] == "log"

        status, said = replay(tmp_path, server, protocol)
        assert status == 0 and "-log on version 1" in said, said
        assert "OUT is the same; NaN or infinite: 1 now, 1 captured" in said
        status, said = replay(tmp_path, server, protocol, "--version=2")
        assert status == 1, said
        assert "OUT differs in 1 of 3 elements; NaN or infinite: 0 now, 1 captured" in said


@pytest.mark.parametrize("protocol", CLIENTS)
def test_every_type_a_sequence_and_late_responses_are_captured_exactly(tmp_path, protocol):
    sent = {"BOOL": np.array([True, False]), "BYTES": np.array([b"\xff\x00", b""], object)}
    sent |= {name: np.array([0, 7, 127], triton_to_np_dtype(name)) for name in INTEGERS}
    sent |= {name: np.array(FLOATS, triton_to_np_dtype(name)) for name in ("FP16", "FP32", "FP64")}
    with (
        inside(tmp_path, TENSORS, models=["echo", "sequence", "later", "scale"]) as server,
        connect(server, protocol) as client,
        connect(server, "grpc") as streaming,
    ):
        client.infer("echo", [tensor(protocol, f"IN_{k}", k, v) for k, v in sent.items()])
        inputs = [tensor(protocol, "IN", "FP32", np.array([[0.1]], np.float32))]
        client.infer("sequence", inputs, sequence_id=41, sequence_start=True, sequence_end=True)
        stream(streaming, "later", [1, 2, 3])
        wait_for("the traces", lambda: counters(server)["output_delivered"] == 3)
        echo, sequence, later, *calls = sorted(steps(tmp_path), key=lambda step: step["time"])
        for step in ("-echo", "-sequence"):
            status, said = replay(tmp_path, server, protocol, f"--step={step}")
            assert status == 0 and "is the same" in said, said

    stored = {name: raw(values) for name, values in sent.items()}
    stored["BYTES"] = serialize_byte_tensor(sent["BYTES"]).item()
    for side in ("inputs", "outputs"):
        assert {entry["dtype"]: entry["data"].tobytes() for entry in echo[side]} == stored
    assert (sequence["sequence_id"], sequence["parameters"]["sequence_start"]) == (41, True)
    given = {entry["name"]: entry["data"].tolist() for entry in sequence["inputs"]}
    assert given == {"IN": [[np.float32(0.1)]], "START": [[1]]}
    assert [entry["data"].tolist() for entry in later["outputs"]] == [[2], [4], [6]]
    assert [(call["model"], call["parent_step"]) for call in calls] == [("scale", "0-later")] * 3


@pytest.mark.parametrize("protocol", CLIENTS)
def test_a_nan_in_bf16_keeps_its_request_and_is_replayed(tmp_path, protocol):
    model = reconfigured(tmp_path, "identity", "FP32", "BF16")
    # 1.5, the smallest subnormal, and a NaN with a payload.
    bits = np.array([0x3FC0, 0x0001, 0x7FC1], np.uint16)
    settings = TENSORS + "sampling.rate = 0\nsampling.keep.non_finite = true"
    with inside(tmp_path, settings, models=[model]) as server, connect(server, protocol) as client:
        for sent in (bits[:2], bits):
            values = sent.view(triton_to_np_dtype("BF16"))
            client.infer("identity", [tensor(protocol, "IN", "BF16", values)])
        wait_for("the trace", lambda: counters(server)["output_delivered"])
        (step,) = steps(tmp_path)
        status, said = replay(tmp_path, server, protocol, "--step=-identity")
    for entry in step["inputs"] + step["outputs"]:
        assert (entry["dtype"], entry["stored_as"]) == ("BF16", "bits")
        assert (entry["data"].tolist(), entry["non_finite_count"]) == (bits.tolist(), 1)
    assert status == 0 and "OUT is the same; NaN or infinite: 1 now, 1 captured" in said, said


def timelines(files):
    """Of Triton's JSON: each request's model, version, id, parent and times."""
    found = {}
    for record in (record for file in files for record in json.loads(file.read_text())):
        request = found.setdefault(record["id"], {"times": []})
        for stamp in record.pop("timestamps", []):
            if not stamp["name"].startswith(("HTTP_", "GRPC_", "INFER_RESPONSE")):
                request["times"].append((stamp["ns"], stamp["name"]))
        request.update({} if "tensor" in record else record)
    return {id: request | {"times": sorted(request["times"])} for id, request in found.items()}


def test_with_both_tracers_on_the_trees_and_times_are_equal_and_so_are_the_responses(tmp_path):
    models = [*PIPELINE, "caller", "repeat", "identity"]

    def responses(server):
        found = []
        for protocol in CLIENTS:
            with connect(server, protocol) as client:
                for model in ("pipeline", "caller", "identity"):
                    result = client.infer(model, floats(protocol, 0.5, -1), request_id=protocol)
                    found += [result.as_numpy("OUT").tobytes(), result.get_response()]
                if protocol == "grpc":
                    found += stream(client, "repeat", [1, 2, 3], request_id="streamed")
        return found

    with triton(tmp_path, models=models) as server:
        plain = responses(server)
    # Triton can crash as it exits, and then it writes no plain file.
    theirs = [f"triton,file={tmp_path}/own", "rate=1", "level=TIMESTAMPS", "triton,log-frequency=1"]
    settings = SPANS + TENSORS + 'outputs.triton.target = "ours"'
    with inside(tmp_path, settings, *(f"--trace-config={f}" for f in theirs), models=models) as it:
        assert responses(it) == plain
        last = tmp_path / "own.6"
        wait_for("its files", lambda: last.exists() and last.read_text().endswith("]"))

    own, ours = timelines(tmp_path.glob("own.*")), timelines([tmp_path / "ours"])
    assert len(own) == 2 * (3 + 5 + 1) + 1 and ours == own
    assert not [file for file in tmp_path.glob("own.*") if "tensor" in file.read_text()]
    assert len([span for span in filed(tmp_path / "spans") if span["name"] == "COPY"]) == 2


@pytest.mark.parametrize("protocol", CLIENTS)
def test_the_failing_step_and_its_request_get_the_status(tmp_path, protocol):
    models = [*PIPELINE, "caller", "slow", "queued", "forked"]
    # Triton itself never finishes a request whose branch has failed, and would wait 30 s for it.
    flag = "--exit-timeout-secs=1"
    with (
        inside(tmp_path, SPANS, flag, models=models) as server,
        connect(server, protocol) as client,
    ):

        def refused(model, id, inputs, **options):
            with pytest.raises(InferenceServerException):
                client.infer(model, inputs, request_id=id, **options)

        refused("pipeline", "step", floats(protocol))
        refused("scale", "shape", [tensor(protocol, "IN", "FP32", np.ones((2, 2), np.float32))])
        refused("forked", "branch", floats(protocol))
        wait_for("the other branch", lambda: counters(server)["output_accepted"] == 3)
        client.infer("caller", floats(protocol, 1), request_id="recovered")

        with connect(server, "grpc") as other:

            def wait(id):
                return other.async_infer("slow", floats("grpc", 600), lambda **_: 0, request_id=id)

            waiting = [wait("running")]
            server.logged("(running has begun)")
            waiting += [wait(f"waiting-{number}") for number in range(8)]
            wait_for("a full queue", lambda: counters(server)["output_accepted"] == 10)
            refused("slow", "full", floats(protocol, 0))
            refused("queued", "full step", floats(protocol, 0))
            for call in waiting:
                call.cancel()
            wait_for("their ends", lambda: counters(server)["traces_open"] == 0)

    found = trees(filed(tmp_path / "spans"))
    assert {id: tree for id, tree in found.items() if not id.startswith("waiting")} == {
        "step": "InferRequest:INTERNAL(pipeline:INTERNAL(scale:INTERNAL))",
        "shape": "InferRequest:INVALID_ARGUMENT(scale:INVALID_ARGUMENT)",
        "branch": "InferRequest:INTERNAL(forked:INTERNAL(slow scale:INTERNAL))",
        "recovered": "InferRequest(caller(scale:INTERNAL pipeline(scale log)))",
        "running": "InferRequest:CANCELLED(slow:CANCELLED)",
        "full": "InferRequest:UNAVAILABLE(slow:UNAVAILABLE)",
        "full step": "InferRequest:UNAVAILABLE(queued:UNAVAILABLE(scale slow:UNAVAILABLE))",
    }
    assert "nothing to scale" not in (tmp_path / "spans").read_text()


def test_a_step_that_times_out_in_its_queue_gets_the_status(tmp_path):
    policy = "default_timeout_microseconds: 600000000 allow_timeout_override: true"
    model = reconfigured(tmp_path, "slow", "max_queue_size: 2", policy)
    with (
        inside(tmp_path, SPANS, models=["scale", model, "queued"]) as server,
        connect(server, "grpc") as client,
    ):
        # Triton takes some requests out of the queue early, and those no longer time out.
        for number in range(4):
            id = f"ahead-{number}"
            client.async_infer("slow", floats("grpc", 1), lambda **_: 0, request_id=id)
        wait_for("a queue", lambda: counters(server)["traces_sampled"] == 4)
        with pytest.raises(InferenceServerException, match="timeout"):
            client.infer("queued", floats("grpc", 0), request_id="late", timeout=1000)
        wait_for("their ends", lambda: counters(server)["traces_open"] == 0)
    assert trees(filed(tmp_path / "spans")) == {
        "late": "InferRequest:UNAVAILABLE(queued:UNAVAILABLE(scale slow:UNAVAILABLE))",
        **{f"ahead-{number}": "InferRequest(slow)" for number in range(4)},
    }


@pytest.mark.parametrize("protocol", CLIENTS)
def test_a_python_models_stages_nest_under_its_step_in_the_callers_trace(tmp_path, protocol):
    with rotel(tmp_path) as (urls, collector):
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": urls["otlp-http"]}
        forward = f"--{protocol}-header-forward-pattern=traceparent|tracestate"
        # The stub of the wheel ignores PYTHONPATH, and finds what is beside the model.
        models = [shutil.copytree(EXAMPLES / "staged", tmp_path / "staged")]
        shutil.copytree(required("SPANLOOM_PACKAGE"), models[0] / "1", dirs_exist_ok=True)
        with (
            inside(tmp_path, "sampling.rate = 0", forward, models=models, env=env) as server,
            connect(server, protocol) as client,
        ):
            client.infer("staged", floats(protocol, 1, 2))
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
            client.infer("staged", floats(protocol, 1, 2), headers=headers)
        spans = collected_by(collector, 6)
    names = {span["ID"]: span["Name"] for span in spans} | {PARENT: "the caller"}
    assert {span["Trace ID"] for span in spans} == {TRACE}
    assert {span["Name"]: names[span["Parent ID"]] for span in spans} == {
        "InferRequest": "the caller",
        "staged": "InferRequest",
        "compute": "staged",
        "normalize": "staged",
        "center": "normalize",
        "scale": "normalize",
    }


def test_the_settings_api_changes_what_is_traced(tmp_path):
    with (
        inside(tmp_path, SPANS + 'sampling.level = "off"') as server,
        connect(server, "http") as client,
    ):
        client.infer("scale", floats("http", 1), request_id="before")
        with CLIENTS["http"].InferenceServerClient(admin_address(server)) as admin:
            admin.update_trace_settings("scale", {"trace_level": ["TIMESTAMPS", "TENSORS"]})
        for model in ("scale", "log"):
            client.infer(model, floats("http", 1), request_id="after")
    spans = filed(tmp_path / "spans")
    assert trees(spans) == {"after": "InferRequest(scale)"}
    assert len([e for span in spans for e in span["events"] if e["name"] == "tensor"]) == 2


def resident_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024


@pytest.mark.parametrize("collector_is_up", [True, False])
def test_twenty_thousand_requests_reconcile_and_leave_memory_flat(tmp_path, collector_is_up):
    def send(server, protocol, count):
        wrong = [tensor(protocol, "IN", "FP32", np.ones((2, 2), np.float32))]
        calls = [("identity", floats(protocol, *range(64)))] * 14 + [("identity", wrong)] * 2
        calls += [("pipeline", floats(protocol, 1)), ("pipeline", floats(protocol))]
        calls += [("slow", floats(protocol, 0)), ("slow", floats(protocol, 0.02))]
        with connect(server, protocol) as client:
            for number in range(count):
                model, inputs = calls[number % len(calls)]
                if protocol == "grpc" and number % len(calls) == 19:
                    call = client.async_infer(model, inputs, lambda **_: 0)
                    time.sleep(0.005)
                    call.cancel()
                    continue
                with suppress(InferenceServerException):
                    client.infer(model, inputs)

    def load(server, count):
        with ThreadPoolExecutor(20) as pool:
            list(pool.map(lambda protocol: send(server, protocol, count // 20), [*CLIENTS] * 10))
        wait_for("all to end", lambda: not any(map(counters(server).get, waiting)))
        return resident_megabytes(server)

    with rotel(tmp_path, "metrics") as (urls, _):
        target = urls["otlp-grpc"] if collector_is_up else f"http://127.0.0.1:{free_port()}"
        waiting = ["traces_open", "traces_queued", *["output_pending"] * collector_is_up]
        settings = 'sampling.level = "timestamps,tensors"\nqueue.max_traces = 512\n'
        settings += f'outputs.otlp-grpc = {{ target = "{target}", max_queue_traces = 512 }}'
        with inside(tmp_path, settings, models=[*PIPELINE, "identity", "slow"]) as server:
            warm = load(server, 4_000)
            growth = load(server, 20_000) - warm
            found = counters(server)

    # A call that is cancelled may never reach Triton.
    assert 24_000 - 600 <= found["traces_sampled"] <= 24_000
    assert found["traces_sampled"] == found["output_accepted"] + found["traces_dropped"]
    settled = ("output_delivered", "output_pending", "output_dropped")
    assert found["output_accepted"] == sum(found[name] for name in settled)
    assert (found["output_delivered"] > 0) == collector_is_up
    assert found["traces_partial"] == found["late_spans"] == found["panics"] == 0
    # A leak of 500 bytes a request would be more.
    assert growth < 10


def start(folder, env):
    command = [HOME / "bin/tritonserver", f"--model-repository={repository(folder, ['identity'])}"]
    command += ["--allow-grpc=false", "--allow-metrics=false", "--http-address=127.0.0.1"]
    env = os.environ | ENV | env
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)


def test_a_file_size_limit_costs_only_the_output(tmp_path):
    with (
        inside(tmp_path, SPANS, models=["identity"]) as server,
        connect(server, "http") as client,
    ):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (64 << 10, 64 << 10))
        for _ in range(200):
            assert client.infer("identity", floats("http", 7)).as_numpy("OUT") == [7]
        server.logged("(File too large)")
    assert server.process.returncode == 0
    assert 0 < len(filed(tmp_path / "spans")) < 600


def test_an_archive_that_cannot_be_written_costs_only_itself_until_it_can(tmp_path):
    settings = SPANS + TENSORS.replace('"tensors', '"volume/tensors')
    with (
        inside(tmp_path, settings, models=["identity"]) as server,
        connect(server, "http") as client,
    ):
        client.infer("identity", floats("http", 1), request_id="before")
        server.logged("(traces are dropped)")
        (tmp_path / "volume").mkdir()
        client.infer("identity", floats("http", 2), request_id="after")
    assert trees(filed(tmp_path / "spans")).keys() == {"before", "after"}
    assert [step["inputs"][0]["data"] for step in steps(tmp_path / "volume")] == [[2]]


def test_a_second_server_with_the_same_environment_starts_and_traces(tmp_path):
    admin = f"127.0.0.1:{free_port()}"
    env = preloaded(tmp_path, "")
    (tmp_path / "spanloom.toml").write_text(f'admin.listen = "{admin}"\n{SPANS}')
    with ExitStack() as second_rank:
        with triton(tmp_path / "0", models=["identity"], env=env):
            second = second_rank.enter_context(triton(tmp_path / "1", models=["identity"], env=env))
            with connect(second, "http") as client:
                client.infer("identity", floats("http", 7), request_id="second")
        assert admin_address(second) == admin
    assert trees(filed(tmp_path / f"spans.{second.process.pid}")).keys() == {"second"}


def test_bad_settings_stop_the_start(tmp_path):
    done = start(tmp_path, preloaded(tmp_path, "sampling.rat = 1"))
    assert done.returncode == 1
    assert re.search(r"spanloom: .*sampling.rat\b.*sampling.rate", done.stderr), done.stderr


def test_a_process_without_a_server_is_left_alone(tmp_path):
    env = os.environ | preloaded(tmp_path, SPANS + "not even TOML")
    command = ["sh", "-c", "ls /proc/$$/task | wc -l; exit 3"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "1\n", "")
    assert not (tmp_path / "spans").exists()


def test_an_unknown_api_version_turns_it_off(tmp_path):
    source = "void *TRITONSERVER_ApiVersion(int *a, int *b) { *a = 2; *b = 0; return 0; }"
    compile = ["cc", "-shared", "-fPIC", "-xc", "-", f"-o{tmp_path}/next.so"]
    subprocess.run(compile, input=source, text=True, check=True)
    env = {"LD_PRELOAD": f"{required('SPANLOOM_TRITON')} {tmp_path}/next.so"}
    with (
        inside(tmp_path, SPANS, models=["identity"], env=env) as server,
        connect(server, "http") as client,
    ):
        assert client.infer("identity", floats("http", 7)).as_numpy("OUT") == [7]
    assert "Spanloom is off, since Triton's API is version 2.0" in server.log()
    assert not (tmp_path / "spans").exists()


@pytest.mark.parametrize("is_linked", [True, False])
def test_a_program_that_links_triton_is_traced(tmp_path, is_linked):
    (library,) = (SITE_PACKAGES / "nvidia_pytriton.libs").glob("libtritonserver-*.so")
    ours = Path(required("SPANLOOM_TRITON"))
    build = ["cc", EXAMPLES / "embedded.c", f"-o{tmp_path}/embedded", *[ours] * is_linked, library]
    # The wheel's libraries find each other only through the program's RPATH.
    paths = f"-Wl,--disable-new-dtags,-rpath={library.parent}:{ours.parent}"
    subprocess.run([*build, paths], check=True)
    env = os.environ | ENV | preloaded(tmp_path, SPANS)
    if is_linked:
        del env["LD_PRELOAD"]
    command = [tmp_path / "embedded", repository(tmp_path, PIPELINE), HOME / "backends", "pipeline"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr[-2000:]
    assert list(trees(filed(tmp_path / "spans")).values()) == ["InferRequest(pipeline(scale log))"]


def test_requests_that_are_not_recorded_count_as_in_flight(tmp_path):
    settings = SPANS + "sampling.rate = 3\nmetrics.enabled = false\n"
    with inside(tmp_path, settings, models=["slow"]) as server, ThreadPoolExecutor(3) as pool:

        def in_flight():
            return counters(server)['requests_in_flight{model="slow"}']

        def ask(seconds):
            return connect(server, "grpc").infer("slow", floats("grpc", seconds))

        # Triton refuses this one before it queues it.
        with pytest.raises(InferenceServerException):
            connect(server, "grpc").infer(
                "slow", [tensor("grpc", "IN", "FP32", np.ones((1, 1), "f4"))]
            )
        asked = [pool.submit(ask, 3)]
        wait_for("the first is in flight", lambda: in_flight() == 1)
        asked.append(pool.submit(ask, 0))
        assert [call.result().as_numpy("OUT")[0] for call in asked] == [3, 0]
        wait_for("none is in flight", lambda: in_flight() == 0)
    (root,) = [span for span in filed(tmp_path / "spans") if span["name"] == "InferRequest"]
    assert root["attributes"]["request.others_in_flight"] == "1"
