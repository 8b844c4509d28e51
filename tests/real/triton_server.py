"""A real Triton, from the nvidia-pytriton wheel, with the models beside this file."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from servers import SITE_PACKAGES, Server, answers, free_port, running

HOME = SITE_PACKAGES / "pytriton/tritonserver"
MODELS = Path(__file__).parent / "models"
USUAL_MODELS = ("echo", "log", "pipeline", "repeat", "scale")
ENV = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    "PYTHONDONTWRITEBYTECODE": "1",
}


@dataclass
class Triton(Server):
    addresses: dict[str, str]
    """The `host:port` of `http` and of `grpc`."""


def repository(folder: Path, models: Sequence[str | Path]) -> Path:
    """A model repository in `folder`. A model's `backend.c` is compiled."""
    stub = HOME / "backends/python/triton_python_backend_stub"
    if not stub.exists():
        shutil.copy(HOME / "python_backend_stubs/3.11" / stub.name, stub)
    stub.chmod(0o755)
    for source in (MODELS / model for model in models):
        copy = shutil.copytree(source, folder / "models" / source.name, dirs_exist_ok=True)
        (copy / "1").mkdir(exist_ok=True)
        if (copy / "backend.c").exists():
            library = f"-o1/libtriton_{source.name}.so"
            subprocess.run(["cc", "-shared", "-fPIC", library, "backend.c"], cwd=copy, check=True)
    return folder / "models"


@contextmanager
def triton(
    folder: Path,
    *flags: str,
    models: Sequence[str | Path] = USUAL_MODELS,
    env: Mapping[str, str] | None = None,
) -> Iterator[Triton]:
    ports = {"http": free_port(), "grpc": free_port()}
    command = [str(HOME / "bin/tritonserver"), f"--model-repository={repository(folder, models)}"]
    command += [f"--backend-directory={HOME / 'backends'}", "--allow-metrics=false"]
    for protocol, port in ports.items():
        command += [f"--{protocol}-address=127.0.0.1", f"--{protocol}-port={port}"]
    with running([*command, *flags], folder / "triton.log", {**ENV, **(env or {})}) as server:
        ready = f"http://127.0.0.1:{ports['http']}/v2/health/ready"
        server.wait_for("it is ready", lambda: answers(ready))
        addresses = {protocol: f"127.0.0.1:{port}" for protocol, port in ports.items()}
        yield Triton(server.process, server.log_file, addresses)


if __name__ == "__main__":
    # For the benchmark: FOLDER, a model, and Triton's flags. It runs until its input ends.
    with triton(Path(sys.argv[1]), *sys.argv[3:], models=[sys.argv[2]]) as started:
        if admin := re.search(r"admin routes are on http:[/\d.:]+", started.log()):
            print(admin[0], file=sys.stderr)
        print(f"listening on http://{started.addresses['http']}", file=sys.stderr, flush=True)
        sys.stdin.read()
