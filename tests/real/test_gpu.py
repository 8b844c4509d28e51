"""The GPU example, where there is no GPU: on NVIDIA's own stub driver, and on the tests' fake."""

import os
import subprocess
from pathlib import Path

from servers import PATIENCE, required

ROOT = Path(__file__).parents[2]


def example(libraries):
    program = Path(required("SPANLOOM_EXAMPLES")) / "gpu_capture"
    env = {**os.environ, "LD_LIBRARY_PATH": str(libraries)}
    return subprocess.run(program, env=env, capture_output=True, text=True, timeout=PATIENCE)


def test_the_toolkits_stub_is_not_loaded():
    ended = example(required("CUDA_STUBS"))
    assert "there is no CUDA driver" in ended.stderr, ended.stderr


def test_the_gpu_example_says_that_a_stub_driver_is_no_gpu(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(Path(required("CUDA_STUBS")) / "libcuda.so")
    ended = example(tmp_path)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "needs a GPU" in ended.stderr and "CUDA_ERROR_STUB_LIBRARY" in ended.stderr


def test_the_gpu_example_checks_its_values(tmp_path):
    source = ROOT / "tests/fake-cuda/src/lib.rs"
    flags = ["--edition=2024", "--crate-type=cdylib", "--crate-name=cuda", "-O"]
    subprocess.run(["rustc", *flags, source, "--out-dir", tmp_path], check=True)
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so")
    ended = example(tmp_path)
    assert ended.returncode == 0 and "captured FP32 values are right" in ended.stdout, ended.stderr
