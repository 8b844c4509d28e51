"""A real Envoy with the example's configuration, or with one filter in another mode."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from servers import SITE_PACKAGES, Server, free_port, required, running

EXAMPLE = Path(__file__).parents[2] / "examples/envoy/envoy.yaml"
REPLYING_MODES = ("STREAMED", "BUFFERED", "FULL_DUPLEX_STREAMED")
MODES = ("example", "observability", *REPLYING_MODES)


def port_of(address: str) -> int:
    return int(address.rsplit(":", 1)[1])


def configuration(upstream: str, processor: str, mode: str = "example") -> Any:
    text = EXAMPLE.read_text()
    ports = {10000: free_port(), 8080: port_of(upstream), 4401: port_of(processor)}
    for given, port in ports.items():
        text = text.replace(f"port_value: {given}}}", f"port_value: {port}}}")
    config = yaml.safe_load(text)
    filters = manager(config)["http_filters"]
    if mode != "example":
        del filters[0]
    if mode in REPLYING_MODES:
        only = filters[0]["typed_config"]
        only |= {"observability_mode": False, "message_timeout": "30s"}
        only["processing_mode"] |= {"request_body_mode": mode, "response_body_mode": mode}
        only["processing_mode"]["request_trailer_mode"] = "SEND"
    return config


def manager(config: Any) -> Any:
    """Its HTTP connection manager."""
    return config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0][
        "typed_config"
    ]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def envoy(config: Any, folder: Path) -> Iterator[str]:
    """Yields its `host:port`."""
    (folder / "envoy.json").write_text(json.dumps(config))
    command = [str(SITE_PACKAGES / "envoy/_bin/envoy"), f"--config-path {folder}/envoy.json"]
    with running(
        [*command, "--disable-hot-restart", "--concurrency 1"], folder / "envoy.log"
    ) as it:
        listener = config["static_resources"]["listeners"][0]
        port = listener["address"]["socket_address"]["port_value"]
        it.wait_for("it listens", lambda: is_listening(port))
        yield f"127.0.0.1:{port}"


@contextmanager
def ext_proc(folder: Path, *flags: str) -> Iterator[tuple[str, Server]]:
    """Yields its `host:port`. Its outputs are complete once the block is left."""
    command = [required("SPANLOOM"), "ext-proc", "--listen=0", "--admin=0", *flags]
    with running(command, folder / "ext-proc.log") as server:
        yield server.logged(r"listening on https?://(\S+) "), server
