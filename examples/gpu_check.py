"""Checks Spanloom against PyTorch on a real GPU, and measures what it costs.

    python gpu_check.py

It needs only the wheel and PyTorch, and 5 GiB of device memory. It exits with 1 if there is no GPU
or a result is wrong. A missed target of speed is printed, and is no failure.
"""

import io
import json
import math
import statistics
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import spanloom
import torch

Json = dict[str, Any]

DEVICE = "cuda"
GIB = 1 << 30
ROUNDS = 51
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
OTHERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

failures: list[str] = []


class Recorded:
    """What a host wrote. Spans are listed by their names, which their tensors share."""

    def __init__(self) -> None:
        self.attributes: dict[str, list[Json]] = {}
        self.data: dict[str, bytes] = {}

    def read(self, folder: Path) -> None:
        for line in (folder / "spans").read_text().splitlines():
            for resource in json.loads(line)["resourceSpans"]:
                for span in (span for scope in resource["scopeSpans"] for span in scope["spans"]):
                    owners = [span, *span.get("events", [])]
                    pairs = [pair for owner in owners for pair in owner.get("attributes", [])]
                    found = {pair["key"]: next(iter(pair["value"].values())) for pair in pairs}
                    self.attributes.setdefault(span["name"], []).append(found)
        with tarfile.open(folder / "tensors.tar") as archive:
            for member in archive:
                if member.name.endswith(".npy"):
                    npy = (archive.extractfile(member) or io.BytesIO()).read()
                    name = Path(member.name).stem.split("-", 2)[2]
                    self.data[name] = npy[10 + int.from_bytes(npy[8:10], "little") :]


@contextmanager
def recording(statistics_only: bool = False) -> Iterator[tuple[spanloom.Host, Recorded]]:
    recorded = Recorded()
    settings = {"sampling.level": "timestamps,tensors", "gpu.pool_size": "256MiB"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with spanloom.Host(
            outputs={"otlp-json": folder / "spans", "tensors": folder / "tensors.tar"},
            settings={**settings, "gpu.statistics_only": statistics_only},
        ) as host:
            host.prepare_gpu(torch.cuda.current_device())
            yield host, recorded
        recorded.read(folder)


def report(what: str, problems: list[str]) -> None:
    print(f"{'WRONG' if problems else 'right'}  {what}", *problems[:10], sep="\n       ")
    failures.extend(problems)


def compare(recorded: Recorded, expected: dict[str, torch.Tensor]) -> list[str]:
    problems = []
    for name, tensor in expected.items():
        found, numbers = recorded.attributes[name][0], tensor.double()
        finite = numbers[numbers.isfinite()]
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
        if recorded.data.get(name) != bytes(flat.view(torch.uint8).tolist()):
            problems.append(f"{name}: other data ({found.get('tensor.problem')})")
        for key, wanted, tolerance in [
            ("nan_count", numbers.isnan().sum().item(), 0),
            ("infinity_count", numbers.isinf().sum().item(), 0),
            ("min", finite.min().item(), 0),
            ("max", finite.max().item(), 0),
            ("mean", finite.mean().item(), 4e-6 * finite.abs().max().item()),
        ]:
            value = float(found.get(f"tensor.{key}", 0 if "count" in key else math.nan))
            if not abs(value - wanted) <= tolerance:
                problems.append(f"{name}: {key} is {value}, and PyTorch's is {wanted}")
    return problems


def sample(dtype: torch.dtype) -> torch.Tensor:
    low, high = {torch.bool: (0, 2), torch.uint8: (0, 256)}.get(dtype, (-100, 100))
    values = torch.rand(37, 129, 5) * (high - low) + low
    tensor = (values if dtype.is_floating_point else values.floor().clamp(max=high - 1)).to(dtype)
    if dtype.is_floating_point:
        tensor[3, 4, 0], tensor[5, 6, 2] = math.nan, -math.inf
    return tensor


def keep_busy() -> None:
    """Queues some milliseconds of work, so that the device is behind what follows."""
    square = torch.ones(4096, 4096, device=DEVICE)
    for _ in range(4):
        square @ square


def check_values() -> None:
    views: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "whole": lambda t: t,
        "transposed": lambda t: t.transpose(0, 2),
        "sliced": lambda t: t[1::2, ::3],
        "misaligned": lambda t: t.flatten()[1:],
        "expanded": lambda t: t[:, :1].expand(-1, 3, -1),
    }
    expected, side = {}, torch.cuda.Stream()
    with recording() as (host, recorded):
        for dtype in FLOATS + OTHERS:
            for number, (kind, view) in enumerate(views.items()):
                name, source = f"{str(dtype).removeprefix('torch.')}_{kind}", sample(dtype)
                expected[name], given = view(source), number % 2 == 1
                with torch.cuda.stream(side):
                    uploaded = source.to(DEVICE)
                    keep_busy()
                    tensor = uploaded.clone()
                    if not given:
                        host.request(name).tensor(name, view(tensor))
                if given:
                    host.request(name).tensor(name, view(tensor), stream=side)
                with torch.cuda.stream(side):
                    tensor.zero_()
    report(
        "every type and view, on a side stream, overwritten at once", compare(recorded, expected)
    )


def check_freed_memory() -> None:
    expected, side = {}, torch.cuda.Stream()
    with recording() as (host, recorded):
        for number in range(20):
            name = f"freed_{number}"
            expected[name] = sample(torch.float32)
            tensor = expected[name].to(DEVICE)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                keep_busy()
                host.request(name).tensor(name, tensor)
            # The allocator would give this memory to the default stream, which does not wait.
            del tensor
            torch.zeros(expected[name].shape, device=DEVICE)
    report("memory that is freed at once", compare(recorded, expected))


def check_graph_capture() -> None:
    source, graph, side = sample(torch.float32), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    tensor, counter = source.to(DEVICE), torch.zeros(1, device=DEVICE)
    with recording() as (host, recorded):
        beside = threading.Thread(
            target=lambda: host.request("beside").tensor("beside", tensor, stream=side)
        )
        with torch.cuda.graph(graph):
            counter += 1
            host.request("within").tensor("within", counter)
            beside.start()
            beside.join()
            # Spanloom's thread looks at its events meanwhile.
            time.sleep(0.1)
        graph.replay()
    problems = compare(recorded, {"beside": source})
    if recorded.attributes["within"][0].get("tensor.problem") != "graph_capture":
        problems.append("a capturing stream was not left alone")
    if counter.item() != 1:
        problems.append("the graph did not replay once")
    report("beside another thread's graph capture", problems)


def device_seconds(work: Callable[[], object]) -> float:
    """By PyTorch's events. The device is kept busy, so that queueing the work takes no part."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    keep_busy()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def check_device_times() -> None:
    def timed() -> None:
        with host.request("timed") as span, span.device_timer():
            keep_busy()

    with recording() as (host, recorded):
        theirs = statistics.median(device_seconds(timed) for _ in range(9))
    spans = recorded.attributes["timed"]
    ours = statistics.median(float(span.get("spanloom.device_time", 0)) for span in spans)
    is_close = abs(ours - theirs) <= 0.02 * theirs + 50e-6
    report("device times", [] if is_close else [f"{ours} s, and PyTorch's is {theirs} s"])


def calling_micros(host: spanloom.Host, call: Callable[[spanloom.Span], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        with host.request("measured") as span:
            began = time.perf_counter()
            call(span)
            times.append((time.perf_counter() - began) * 1e6)
        host.flush()
    return statistics.median(times)


def measure_caller(host: spanloom.Host, size: int) -> None:
    tensor = torch.rand(size // 4, device=DEVICE)
    ours = calling_micros(host, lambda span: span.tensor("t", tensor))
    copy = calling_micros(host, lambda _: tensor.cpu())
    check = calling_micros(host, lambda _: torch.isfinite(tensor).all().item())
    print(f"{size >> 10:>9} KiB {ours:>11.1f} {copy:>12.1f} {check:>12.1f}")


def measure() -> None:
    print("\nThe calling thread, in microseconds. The target is 20 at any size.")
    print(f"{'FP32':>13} {'span.tensor':>11} {'tensor.cpu()':>12} {'isfinite.all':>12}")
    with recording() as (host, _):
        for size in (4 << 10, 1 << 20, GIB):
            measure_caller(host, size)

    tensor = torch.rand(GIB // 4, device=DEVICE)
    other = torch.empty_like(tensor)
    with recording(statistics_only=True) as (host, recorded), host.request("kernel") as span:
        kernel = min(device_seconds(lambda: span.tensor("t", tensor)) for _ in range(9))
    copy = min(device_seconds(lambda: other.copy_(tensor)) for _ in range(9))
    theirs = min(device_seconds(lambda: torch.isfinite(tensor).all()) for _ in range(9))
    print(
        f"\nThe kernel reads 1 GiB in {kernel * 1e6:.0f} us; isfinite.all in {theirs * 1e6:.0f}."
        f"\nThat is {copy / 2 / kernel:.0%} of the {2 * GIB / copy / 1e9:.0f} GB/s at which a copy"
        " reads and writes. The target is 80%.\n"
    )
    is_right = recorded.attributes["kernel"][0].get("tensor.max") == tensor.max().item()
    report("statistics of 1 GiB", [] if is_right else ["its max is not PyTorch's"])


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this check needs a GPU, and a PyTorch that is built for CUDA")
    torch.manual_seed(1)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    check_values()
    check_freed_memory()
    check_graph_capture()
    check_device_times()
    measure()
    sys.exit(1 if failures else 0)
