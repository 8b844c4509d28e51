"""GPU tensors and timers, through the test-only driver and a small DLPack producer."""

import ctypes
import io
import os
import subprocess
import sys
import tarfile
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import generate as example
import numpy as np
import pytest
import spanloom.diffusers
import torch
from servers import PATIENCE, wait_for

ROOT = Path(__file__).parents[2]
TENSORS = {"sampling.level": "timestamps,tensors", "gpu.pool_size": "1MiB"}
CUDA = 2
Pointer = ctypes.c_size_t


class Driver:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)
        self.library.fake_allocate.restype = Pointer
        self.library.fake_take_log.restype = ctypes.c_char_p
        self.contexts = [Pointer(), Pointer()]
        for device, context in enumerate(self.contexts):
            self.library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)

    def within(self, device, call, *arguments):
        """Like PyTorch's other threads, this one has no current context between calls."""
        self.library.cuCtxPushCurrent_v2(self.contexts[device])
        result = getattr(self.library, call)(*arguments)
        self.library.cuCtxPopCurrent_v2(ctypes.byref(Pointer()))
        return result

    def stream(self):
        made = Pointer()
        self.within(0, "cuStreamCreate", ctypes.byref(made), 1)
        return made.value

    def upload(self, values, stream, device=0):
        """An array over device memory, which has `values` once `stream` has got this far."""
        address = self.within(device, "fake_allocate", Pointer(values.nbytes), Pointer(0))
        memory = np.frombuffer((ctypes.c_char * values.nbytes).from_address(address), values.dtype)
        self.write(memory, values, stream, device)
        return memory.reshape(values.shape)

    def write(self, memory, values, stream, device=0):
        arguments = memory.ctypes.data, values.ctypes.data, values.nbytes, stream
        assert self.within(device, "cuMemcpyHtoDAsync_v2", *map(Pointer, arguments)) == 0

    def sleep(self, stream, millis):
        self.within(0, "fake_sleep", Pointer(stream), Pointer(millis))

    def run(self):
        self.library.fake_run_all()

    def calls_here(self):
        log = self.library.fake_take_log().decode()
        assert "VIOLATION" not in log
        return [line[5:] for line in log.splitlines() if line.startswith("here ")]


def on_gpu(capsule, device):
    """Makes a capsule of DLPack 0.x say that its memory is a GPU's."""
    pointer = ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = Pointer, [ctypes.py_object, ctypes.c_char_p]
    (ctypes.c_int32 * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = CUDA, device
    return capsule


class Producer:
    def __init__(self, memory, device=0):
        self.memory, self.device, self.asked = memory, device, []

    def __dlpack_device__(self):
        return CUDA, self.device

    def __dlpack__(self, *, stream):
        self.asked.append(stream)
        return on_gpu(self.memory.__dlpack__(), self.device)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("cuda"), ROOT / "tests/fake-cuda/src/lib.rs"
    flags = ["--edition=2024", "--crate-type=cdylib", "--crate-name=cuda", "-O"]
    flags.append("-Clink-arg=-Wl,-soname,libcuda.so.1")
    subprocess.run(["rustc", *flags, source, "--out-dir", folder], check=True)
    return Driver(folder / "libcuda.so")


@pytest.fixture
def driver(library):
    yield library
    library.library.fake_fail(b"", 0)
    library.run()
    library.calls_here()


@pytest.fixture
def rig(start, driver, tmp_path):
    rig = start({**TENSORS, "outputs.tensors.target": tmp_path / "tensors.tar"})
    rig.host.prepare_gpu()
    return rig


def events(rig):
    return [event["attributes"] for span in rig.spans() for event in span["events"]]


def arrays(folder):
    with tarfile.open(folder / "tensors.tar") as archive:
        files = [archive.extractfile(n).read() for n in archive.getnames() if n.endswith(".npy")]
    return [np.load(io.BytesIO(file)) for file in files]


def test_views_of_every_type_have_the_values_of_that_point_in_the_stream(rig, driver, tmp_path):
    stream, expected = driver.stream(), []
    views = [lambda a: a, lambda a: a.T, lambda a: a[::-1, 1::2], lambda a: a[1], lambda a: a[:0]]
    with rig.host.request("r") as span:
        for name in ("bool", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64"):
            values = np.arange(15).reshape(3, 5).astype(name)
            memory = driver.upload(values, stream)
            driver.calls_here()
            for view in views:
                span.tensor("t", Producer(view(memory)), stream=stream)
                expected.append(view(values))
            assert not [c for c in driver.calls_here() if "Synchronize" in c or "Alloc" in c]
            driver.write(memory, np.zeros_like(values), stream)
    driver.run()
    for event, found, wanted in zip(events(rig), arrays(tmp_path), expected, strict=True):
        assert found.dtype == wanted.dtype and np.array_equal(found, wanted)
        assert event.get("tensor.max") == (wanted.max() if wanted.size else None)


def test_the_memory_is_kept_until_the_device_has_read_it(rig, driver):
    producer = Producer(driver.upload(np.array([1, np.nan], np.float32), 0)[:])
    memory = weakref.ref(producer.memory)
    rig.host.request("r").tensor("t", producer)
    assert producer.asked == [1]
    del producer
    assert not rig.host.flush(0.05) and memory() is not None
    driver.run()
    assert [event["tensor.nan_count"] for event in events(rig)] == ["1"]
    assert memory() is None


@pytest.fixture
def current(driver, monkeypatch):
    """PyTorch's current stream, with its tensors passing for a GPU's. It counts `record_stream`."""
    current = SimpleNamespace(cuda_stream=driver.stream(), device_index=0, recorded=0)
    lend = torch.utils.dlpack.to_dlpack

    def record_stream(_, stream):
        stream.recorded += 1

    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", lambda tensor: on_gpu(lend(tensor), 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    return current


def test_memory_that_pytorch_has_borrowed_is_kept_until_it_is_read(rig, driver, current):
    memory = driver.upload(np.array([3, 5], np.float32), current.cuda_stream)[:]
    freed = weakref.finalize(memory, driver.library.fake_unmap, Pointer(memory.ctypes.data))
    rig.host.request("r").tensor("t", torch.from_dlpack(memory))
    del memory
    driver.run()
    # No further call of the package is needed for that.
    wait_for("it is freed", lambda: not freed.alive)
    driver.calls_here()
    assert [event["tensor.mean"] for event in events(rig)] == [4]


def test_memory_of_pytorchs_own_allocator_is_left_to_record_stream(rig, current):
    rig.host.request("r").tensor("t", torch.ones(2))
    assert current.recorded == 1


def test_pytorch_and_cupy_are_read_on_their_current_stream(rig, driver, current, monkeypatch):
    stream = current.cuda_stream
    cuda = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=stream))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Producer))
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)

    memory = driver.upload(np.array([[1, 2], [3, 4]], np.float32), stream)
    producer = Producer(memory)
    with rig.host.request("r") as span:
        span.tensor("torch", torch.from_numpy(memory).requires_grad_()[:, 1])
        span.tensor("cupy", producer)
    driver.within(0, "cuStreamSynchronize", Pointer(stream))
    assert [event["tensor.mean"] for event in events(rig)] == [3, 2.5]
    assert producer.asked == [-1]


def test_a_host_prepares_the_devices_that_pytorch_already_uses(start, driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    rig = start(TENSORS)
    producer = Producer(driver.upload(np.array([7], np.int32), 0, device=1), device=1)
    rig.host.request("r").tensor("t", producer)
    driver.run()
    assert [event["tensor.max"] for event in events(rig)] == [7]


def test_a_default_stream_is_that_of_the_tensors_device(rig, driver):
    producer = Producer(driver.upload(np.array([7], np.int32), 0, device=1), device=1)
    rig.host.request("r").tensor("t", producer)
    rig.host.prepare_gpu(1)
    rig.host.request("r").tensor("t", producer)
    rig.host.request("r").tensor("t", producer, stream=driver.stream())
    driver.run()
    found = {event.get("tensor.problem") or event["tensor.max"] for event in events(rig)}
    assert found == {"not_prepared", 7, "wrong_device"}
    with pytest.raises(spanloom.Error, match="GPU 9"):
        rig.host.prepare_gpu(9)


@pytest.mark.parametrize("code", [999, 31337])
def test_each_failing_call_marks_the_tensor_or_loses_nothing(rig, driver, code):
    stream = driver.stream()
    producer = Producer(driver.upload(np.array([5], np.float32), stream))
    driver.calls_here()
    rig.host.request("r").tensor("t", producer, stream=stream)
    calls = driver.calls_here()
    driver.run()
    assert "cuLaunchKernel" in calls and len(events(rig)) == 1
    for call in [*calls, "cuEventQuery"]:
        if call != "cuCtxPopCurrent_v2":
            driver.library.fake_fail(call.encode(), code)
            rig.host.request("r").tensor("t", producer, stream=stream)
            driver.run()
            (event,) = events(rig)
            assert event.get("tensor.problem") == "driver_error" or event["tensor.max"] == 5


def test_an_unsampled_request_makes_no_call_and_a_bad_stream_no_error(start, driver):
    producer = Producer(driver.upload(np.ones(1), 0))
    driver.calls_here()
    with start({**TENSORS, "sampling.rate": 0}).host.request("r") as span, span.device_timer(0):
        span.tensor("t", producer)
    rig = start(TENSORS)
    with rig.host.request("r") as span, span.device_timer("fast"), span.device_timer():
        span.tensor("t", producer, stream="fast")
    assert driver.calls_here() == producer.asked == []
    assert [event["tensor.problem"] for event in events(rig)] == ["unreadable"]


def test_a_forked_child_starts_its_own_capture(rig, driver, tmp_path):
    time.sleep(0.1)
    if (child := os.fork()) == 0:
        rig.host.prepare_gpu()
        rig.host.request("r").tensor("t", Producer(driver.upload(np.ones(1), 0)))
        driver.run()
        os._exit(0 if rig.host.shutdown(PATIENCE) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert '"tensor.max"' in (tmp_path / f"spans0.{child}").read_text()


def test_diffusers_times_its_stages_on_the_device_and_never_waits(rig, driver, monkeypatch):
    stream = SimpleNamespace(cuda_stream=driver.stream(), device_index=0)
    monkeypatch.setattr(spanloom.diffusers, "_stream", lambda pipeline: stream)
    pipeline = spanloom.diffusers.instrument(example.tiny_pipeline(), rig.host)
    pipeline.unet.register_forward_hook(lambda *_: driver.sleep(stream.cuda_stream, 5000))
    example.generate(pipeline, torch.randn(1, 8, example.EMBEDDING))
    assert not [call for call in driver.calls_here() if "Synchronize" in call]
    driver.run()
    request, *stages = rig.spans()
    assert request["attributes"]["diffusion.clock"] == "device"
    times = [(s["name"], s["attributes"]["spanloom.device_time"]) for s in stages]
    assert [round(time) for name, time in times if "denoising" in name] == [20, 5, 5, 5, 5]


def test_the_hardware_check_says_that_it_needs_a_gpu():
    done = subprocess.run([sys.executable, ROOT / "examples/gpu_check.py"], capture_output=True)
    assert done.returncode == 1 and b"needs a GPU" in done.stderr
