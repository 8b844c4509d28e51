"""tritonclient, through the proxy, to a real Triton."""

import base64
import csv
import json
import queue
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from servers import PATIENCE, filed, proxy, required, wait_for
from triton_server import triton
from tritonclient.utils import InferenceServerException, shared_memory, triton_to_np_dtype

CLIENTS = {"http": tritonclient.http, "grpc": tritonclient.grpc}
INTEGERS = ["UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"]
FLOATS = [0.1, -0.0, 1 / 3, 6e-8, 65504, np.nan, -np.inf]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with triton(tmp_path_factory.mktemp("triton")) as started:
        yield started.addresses


@contextmanager
def through(server, protocol, folder, *flags):
    """Yields a client of the proxy, and the proxy."""
    config = [f"triton,file={folder}/trace.json", "rate=1", "level=TIMESTAMPS", "level=TENSORS"]
    flags = [*(f"--trace-config={flag}" for flag in config), *flags]
    flags.append(f"--output=otlp-json={folder}/spans")
    with (
        proxy(f"http://{server[protocol]}", folder, *flags) as (address, process),
        CLIENTS[protocol].InferenceServerClient(address) as client,
    ):
        yield client, process


def tensor(protocol, name, dtype, values, **options):
    made = CLIENTS[protocol].InferInput(name, list(values.shape), dtype)
    made.set_data_from_numpy(values, **options)
    return made


def floats(protocol, *values):
    return [tensor(protocol, "IN", "FP32", np.array(values, np.float32))]


def decoded(record):
    """A tensor record's data, read as Triton's own tools read it."""
    fields = next(csv.reader([record["data"]]))
    if record["dtype"] == "BYTES":
        read = base64.b64decode if record.get("encoding") == "base64" else str.encode
        return np.array([read(field) for field in fields], object)
    read = float if record["dtype"].startswith("FP") else int
    return np.array([read(field) for field in fields], triton_to_np_dtype(record["dtype"]))


def raw(values):
    return list(values) if values.dtype == object else values.tobytes()


def requests(folder):
    """For each id in the trace file, its header, its timestamps' names and its tensors."""
    found = {}
    for record in json.loads((folder / "trace.json").read_text()):
        request = found.setdefault(record["id"], {"stamps": [], "tensors": []})
        if "tensor" in record:
            request["tensors"].append(record["tensor"])
        elif "timestamps" in record:
            request["stamps"] += [stamp["name"] for stamp in record["timestamps"]]
        else:
            request.update(record)
    return list(found.values())


@pytest.mark.parametrize(
    ("protocol", "binary", "compression"),
    [
        ("http", True, None),
        ("http", False, None),
        ("http", True, "gzip"),
        ("grpc", True, None),
        ("grpc", True, "gzip"),
    ],
)
def test_tensors_of_every_type_are_captured_as_sent(
    server, tmp_path, protocol, binary, compression
):
    sent = {"BOOL": np.array([True, False])}
    for name in INTEGERS:
        limits = np.iinfo(triton_to_np_dtype(name))
        sent[name] = np.array([limits.min, 7, limits.max], limits.dtype)
    # JSON has no FP16, no NaN and no bytes that are not text.
    for name in ["FP16", "FP32", "FP64"] if binary else ["FP32", "FP64"]:
        sent[name] = np.array(FLOATS if binary else FLOATS[:5], triton_to_np_dtype(name))
    sent["BYTES"] = np.array([b'say "hi",', b"", b"\xff\x00" if binary else b"C:\\"], object)
    form = {"binary_data": binary} if protocol == "http" else {}
    inputs = [tensor(protocol, f"IN_{name}", name, values, **form) for name, values in sent.items()]
    outputs = [CLIENTS[protocol].InferRequestedOutput(f"OUT_{name}", **form) for name in sent]
    option = "request_compression_algorithm" if protocol == "http" else "compression_algorithm"
    options = {"outputs": outputs, "request_id": "r-1", option: compression}

    with CLIENTS[protocol].InferenceServerClient(server[protocol]) as client:
        direct = client.infer("echo", inputs, **options)
    with through(server, protocol, tmp_path) as (client, _):
        assert client.is_server_ready() and client.get_model_metadata("echo")
        proxied = client.infer("echo", inputs, **options)

    assert proxied.get_response() == direct.get_response()
    (request,) = requests(tmp_path)
    assert [request[key] for key in ("model_name", "model_version", "request_id")] == [
        "echo",
        1,
        "r-1",
    ]
    assert len(request["stamps"]) == 6 and not [s for s in request["stamps"] if "COMPUTE" in s]
    captured = {record["name"]: raw(decoded(record)) for record in request["tensors"]}
    assert captured == {
        f"{side}_{name}": raw(sent[name]) for side in ("IN", "OUT") for name in sent
    }
    for name in sent:
        assert raw(proxied.as_numpy(f"OUT_{name}")) == raw(direct.as_numpy(f"OUT_{name}"))


@pytest.mark.parametrize("protocol", CLIENTS)
def test_an_ensemble_and_failing_requests(server, tmp_path, protocol):
    def results(client):
        found = [client.infer("pipeline", floats(protocol, 0.5, -1)).as_numpy("OUT").tobytes()]
        for model in ("scale", "missing"):
            with pytest.raises(InferenceServerException) as refusal:
                client.infer(model, floats(protocol))
            found.append((refusal.value.status(), refusal.value.message()))
        return found

    with CLIENTS[protocol].InferenceServerClient(server[protocol]) as client:
        direct = results(client)
    with through(server, protocol, tmp_path) as (client, _):
        assert results(client) == direct

    spans = filed(tmp_path / "spans")
    names = ["InferRequest", "pipeline", "InferRequest", "scale", "InferRequest", "missing"]
    assert [span["name"] for span in spans] == names
    assert [span["status"].get("code") for span in spans] == [None, None, 2, 2, 2, 2]
    assert spans[0]["attributes"]["triton.first_non_finite.model"] == "pipeline"
    output = spans[1]["events"][-1]["attributes"]
    assert (output["tensor.name"], output["tensor.nan_count"], output["tensor.max"]) == (
        "OUT",
        "1",
        0,
    )
    assert "nothing to scale" not in (tmp_path / "spans").read_text()


@pytest.mark.parametrize("says_when_done", [True, False])
def test_each_request_of_a_stream_has_its_own_trace(server, tmp_path, says_when_done):
    asked = [
        ("repeat", "a", [1, 2, 3]),
        ("scale", "b", [4]),
        ("scale", "c", []),
        ("repeat", "d", [5]),
    ]

    def results(client):
        answers, found = queue.Queue(), []
        client.start_stream(lambda result, error: answers.put(error or result))
        for model, id, values in asked:
            options = {"request_id": id, "enable_empty_final_response": says_when_done}
            client.async_stream_infer(model, floats("grpc", *values), **options)
            # One request at a time: Triton can abort when two models answer on a stream at once.
            count = len(values) + says_when_done if model == "repeat" else 1
            found += [answers.get(timeout=PATIENCE) for _ in range(count)]
        client.stop_stream()
        return sorted(str(a if isinstance(a, Exception) else a.get_response()) for a in found)

    with tritonclient.grpc.InferenceServerClient(server["grpc"]) as client:
        direct = results(client)
    with through(server, "grpc", tmp_path) as (client, _):
        assert results(client) == direct

    data = {r["request_id"]: [t["data"] for t in r["tensors"]] for r in requests(tmp_path)}
    assert data == {"a": ["1,2,3", "1", "2", "3"], "b": ["4", "8"], "c": [""], "d": ["5", "5"]}
    failed = [s for s in filed(tmp_path / "spans") if s["status"] and s["name"] != "InferRequest"]
    assert [span["attributes"]["triton.request_id"] for span in failed] == ["c"]


@pytest.mark.parametrize("protocol", CLIENTS)
def test_tensors_in_shared_memory_are_marked_as_unseen(server, tmp_path, protocol):
    name = f"spanloom_{tmp_path.name}"
    region = shared_memory.create_shared_memory_region(name, f"/{name}", 16)
    try:
        shared_memory.set_shared_memory_region(region, [np.array([1, 2], np.float32)])
        given = CLIENTS[protocol].InferInput("IN", [2], "FP32")
        given.set_shared_memory(name, 8)
        wanted = CLIENTS[protocol].InferRequestedOutput("OUT")
        wanted.set_shared_memory(name, 8, 8)
        with through(server, protocol, tmp_path) as (client, _):
            client.register_system_shared_memory(name, f"/{name}", 16)
            client.infer("scale", [given], outputs=[wanted])
            client.unregister_system_shared_memory(name)
        assert list(shared_memory.get_contents_as_numpy(region, np.float32, [4])) == [1, 2, 2, 4]
    finally:
        shared_memory.destroy_shared_memory_region(region)
    found = [
        (t["name"], t["shape"], t["data"], t["problem"]) for t in requests(tmp_path)[0]["tensors"]
    ]
    assert found == [("IN", "2", "", "shared_memory"), ("OUT", "2", "", "shared_memory")]


@pytest.mark.parametrize("protocol", CLIENTS)
def test_the_settings_client_changes_what_is_traced(server, tmp_path, protocol):
    with through(server, protocol, tmp_path, "--admin=0") as (client, process):
        address = process.logged(r"admin routes are on http://(\S+)\n")
        with CLIENTS[protocol].InferenceServerClient(address) as admin:
            admin.update_trace_settings(settings={"trace_level": ["OFF"]})
            admin.update_trace_settings("scale", {"trace_level": ["TIMESTAMPS"], "trace_rate": "2"})
            with pytest.raises(InferenceServerException, match="cannot be changed"):
                admin.update_trace_settings("scale", {"trace_rate": "1", "trace_file": "x"})
            for number in range(4):
                for model in ("scale", "log"):
                    client.infer(model, floats(protocol, *[1] * 100_000), request_id=str(number))
            admin.update_trace_settings("scale", {"trace_rate": None})
            settings = admin.get_trace_settings("scale")
    rate = (
        settings["trace_rate"] if protocol == "http" else settings.settings["trace_rate"].value[0]
    )
    assert rate == "1"
    found = [(r["model_name"], r["request_id"], r["tensors"]) for r in requests(tmp_path)]
    assert found == [("scale", "1", []), ("scale", "3", [])]


@pytest.mark.parametrize("protocol", CLIENTS)
def test_a_settings_call_that_passes_to_triton_gets_a_warning(server, tmp_path, protocol):
    with through(server, protocol, tmp_path) as (client, process):
        assert client.get_trace_settings()
    assert "send it to the admin listener" in process.log()


def test_tritons_own_file_names_the_step_that_made_a_nan(tmp_path):
    config = [f"triton,file={tmp_path}/own.json", "rate=1", "level=TIMESTAMPS", "level=TENSORS"]
    # Triton can crash as it exits, and then it writes no plain file.
    config.append("triton,log-frequency=1")
    written = tmp_path / "own.json.0"
    with (
        triton(tmp_path, *(f"--trace-config={flag}" for flag in config)) as started,
        tritonclient.http.InferenceServerClient(started.addresses["http"]) as client,
    ):
        client.infer("pipeline", floats("http", 0.5, -1))
        wait_for("the file", lambda: written.exists() and written.read_text().endswith("]"))
    command = [required("SPANLOOM"), "convert", tmp_path / "own.json", "--output=waterfall=-"]
    waterfall = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "first NaN or infinity: output OUT of log" in waterfall


def test_keep_alive_does_not_cost_a_quiet_stream_its_connection(server, tmp_path):
    # gRPC's server ends a connection at the third ping that it thinks too early.
    results = queue.Queue()
    with through(server, "grpc", tmp_path, "--set=proxy.keep_alive_interval=100ms") as (client, _):
        client.start_stream(lambda result, error: results.put(error))
        for _ in range(3):
            client.async_stream_infer("scale", floats("grpc", 1.0))
            assert results.get(timeout=PATIENCE) is None
            time.sleep(2)
        client.stop_stream()
    assert results.empty()
