"""Real servers on loopback, and the spans that come out of them."""

import http.server
import json
import os
import re
import signal
import socket
import subprocess
import sysconfig
import threading
import time
import urllib.parse
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Span = dict[str, Any]

MODEL = "smollm2-135m-instruct"
PATIENCE = 300
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


def required(variable: str) -> str:
    if variable not in os.environ:
        raise RuntimeError(f"{variable} is not set; run this suite with its script in .ci")
    return os.environ[variable]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for(what: str, find: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"never happened: {what}")
        time.sleep(0.05)
    return found


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log_file: Path

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def wait_for(self, what: str, find: Callable[[], T | None]) -> T:
        def while_alive() -> T | None:
            if self.process.poll() is not None:
                raise RuntimeError(f"it ended before {what}:\n{self.log()}")
            return find()

        return wait_for(what, while_alive)

    def logged(self, pattern: str) -> str:
        """The first group of `pattern`, once the log has it."""
        return self.wait_for(pattern, lambda: re.search(pattern, self.log()))[1]


@contextmanager
def running(
    command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with log.open("wb") as out:
        process = subprocess.Popen(
            command, stdout=out, stderr=out, env={**inherited, **(env or {})}
        )
    try:
        yield Server(process, log)
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(40)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextmanager
def proxy(upstream: str, folder: Path, *flags: str) -> Iterator[tuple[str, Server]]:
    """Yields the proxy's `host:port`. Its outputs are complete once the block is left."""
    command = [required("SPANLOOM"), "proxy", "--listen=0", f"--upstream={upstream}", *flags]
    with running(command, folder / "proxy.log") as server:
        yield server.logged(r"listening on http://(\S+) "), server
    if server.process.returncode != 0:
        raise RuntimeError(f"the proxy exited with {server.process.returncode}:\n{server.log()}")


@contextmanager
def mock(handler: type[http.server.BaseHTTPRequestHandler]) -> Iterator[str]:
    """Stands in for a cloud. Yields its URL."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def llama(folder: Path, *flags: str) -> Iterator[tuple[str, Server]]:
    """A real llama.cpp server. Yields its URL."""
    port = free_port()
    command = [required("LLAMA_SERVER"), "-m", required("LLAMA_MODEL"), "--alias", MODEL]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--no-ui", "-t", "1"]
    command += ["-c", "4096", "-np", "2", "--cache-ram", "0", *flags]
    with running(command, folder / "llama.log") as server:
        url = f"http://127.0.0.1:{port}"
        server.wait_for("it is healthy", lambda: answers(f"{url}/health"))
        yield url, server


@contextmanager
def ollama(folder: Path) -> Iterator[str]:
    """A real Ollama that has the model. Yields its URL."""
    address = f"127.0.0.1:{free_port()}"
    env = {"HOME": str(folder), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_MODELS": str(folder / "models"), "OLLAMA_CONTEXT_LENGTH": "1024"}
    (folder / "Modelfile").write_text(f"FROM {required('LLAMA_MODEL')}\nPARAMETER num_thread 1\n")
    with running([required("OLLAMA"), "serve"], folder / "ollama.log", env) as server:
        server.wait_for("it answers", lambda: answers(f"http://{address}/api/version"))
        create = [required("OLLAMA"), "create", MODEL]
        subprocess.run(create, cwd=folder, env=os.environ | env, check=True, capture_output=True)
        yield f"http://{address}"


@contextmanager
def nginx(upstream: str, folder: Path) -> Iterator[str]:
    """A real nginx with TLS and HTTP/2. Yields its URL.

    It leaves `certificate.pem` in `folder`, and a line for each request in `access.log`.
    """
    make = [required("OPENSSL"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=n"]
    make += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    make += ["-keyout", "key.pem", "-out", "certificate.pem"]
    subprocess.run(make, cwd=folder, check=True, capture_output=True)
    address = f"127.0.0.1:{free_port()}"
    config = Path(__file__).with_name("nginx.conf").read_text()
    config = config.replace("LISTEN", address).replace("UPSTREAM", upstream)
    (folder / "nginx.conf").write_text(config)
    command = [required("NGINX"), "-e", "stderr", "-p", str(folder), "-c", "nginx.conf"]
    with running(command, folder / "nginx.log") as server:
        server.wait_for("it listens", (folder / "nginx.pid").exists)
        yield f"https://{address}"


@contextmanager
def rotel(folder: Path, signal_name: str = "traces") -> Iterator[tuple[dict[str, str], Server]]:
    """A real OTLP collector. Yields its URL for each kind of output."""
    addresses = {kind: f"127.0.0.1:{free_port()}" for kind in ("otlp-grpc", "otlp-http")}
    command: list[str | Path] = [SITE_PACKAGES / "rotel/rotel-agent", "start"]
    command += [f"--{kind}-endpoint={address}" for kind, address in addresses.items()]
    command += [
        "--exporter=blackhole",
        f"--debug-log={signal_name}",
        "--debug-log-verbosity=detailed",
    ]
    with running(command, folder / "rotel.log") as server:
        server.logged("(Starting Rotel)")
        yield {kind: f"http://{address}" for kind, address in addresses.items()}, server


@contextmanager
def prometheus(target: str, folder: Path) -> Iterator[Callable[[str], list[tuple[Span, float]]]]:
    """A real Prometheus that scrapes `target`. Yields a function that runs an instant query."""
    job = {
        "job_name": "spanloom",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [target]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    command = [f"{required('PROMETHEUS_BIN')}/prometheus", f"--web.listen-address={address}"]
    command += [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"]

    def query(text: str) -> list[tuple[Span, float]]:
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': text})}"
        with urllib.request.urlopen(url) as response:
            rows = json.load(response)["data"]["result"]
        return [(row["metric"], float(row["value"][1])) for row in rows]

    with running(command, folder / "prometheus.log") as server:
        server.wait_for("it is ready", lambda: answers(f"http://{address}/-/ready"))
        server.wait_for("it has scraped", lambda: query("up == 1"))
        yield query


def admin_address(server: Server) -> str:
    return server.logged(r"admin routes are on http://([\d.:]+)")


def counters(server: Server) -> dict[str, float]:
    """A host's metrics, each under its name and labels, and summed under its name alone."""
    with urllib.request.urlopen(f"http://{admin_address(server)}/metrics") as response:
        samples = re.findall(r"^(\w+)(\{.*\})? (\S+)$", response.read().decode(), re.M)
    found: dict[str, float] = defaultdict(float)
    for name, labels, value in samples:
        name = name.removeprefix("spanloom_").removesuffix("_total")
        for key in {name, name + labels}:
            found[key] += float(value)
    return found


def collected(collector: Server, count: int) -> list[Span]:
    """Each span in Rotel's log, as its fields and attributes in the log's own words."""

    def read() -> list[Span] | None:
        blocks = re.split(r"^Span #\d+$", collector.log(), flags=re.M)[1:]
        field = r"^ +(?:-> )?([\w. ]+?) *: (.*)$"
        # An event's fields come after the span's, and some have the same names.
        spans = [dict(reversed(re.findall(field, block, flags=re.M))) for block in blocks]
        return spans if len(spans) >= count and collector.log().endswith("\n") else None

    return collector.wait_for(f"{count} spans arrive", read)


def filed(path: Path) -> list[Span]:
    """The spans of an `otlp-json` file, with attributes as plain dictionaries."""

    def flatten(owner: Span) -> Span:
        pairs = owner.get("attributes", [])
        return {**owner, "attributes": {p["key"]: next(iter(p["value"].values())) for p in pairs}}

    return [
        {**flatten(span), "events": [flatten(event) for event in span.get("events", [])]}
        for line in path.read_text().splitlines()
        for resource in json.loads(line)["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]
