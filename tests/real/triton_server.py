"""A real Triton, from the nvidia-pytriton wheel, with the models beside this file."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from servers import SITE_PACKAGES, answers, free_port, running

HOME = SITE_PACKAGES / "pytriton/tritonserver"
MODELS = Path(__file__).parent / "models"


@contextmanager
def triton(folder: Path, *flags: str) -> Iterator[dict[str, str]]:
    """Yields the `host:port` of `http` and of `grpc`."""
    stub = HOME / "backends/python/triton_python_backend_stub"
    if not stub.exists():
        shutil.copy(HOME / "python_backend_stubs/3.11" / stub.name, stub)
    stub.chmod(0o755)
    ports = {"http": free_port(), "grpc": free_port()}
    command: list[str | Path] = [HOME / "bin/tritonserver", f"--model-repository={MODELS}"]
    command += [f"--backend-directory={HOME / 'backends'}", "--allow-metrics=false"]
    for protocol, port in ports.items():
        command += [f"--{protocol}-address=127.0.0.1", f"--{protocol}-port={port}"]
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    with running([*command, *flags], folder / "triton.log", env) as server:
        ready = f"http://127.0.0.1:{ports['http']}/v2/health/ready"
        server.wait_for("it is ready", lambda: answers(ready))
        yield {protocol: f"127.0.0.1:{port}" for protocol, port in ports.items()}


if __name__ == "__main__":
    # For the benchmark: FOLDER and Triton's flags. It runs until its input ends.
    with triton(Path(sys.argv[1]), *sys.argv[2:]) as listening:
        print(f"listening on http://{listening['http']}", file=sys.stderr, flush=True)
        sys.stdin.read()
