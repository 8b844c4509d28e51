"""The `spanloom` command. All but `run` is the native one."""

import argparse
import signal
import sys
from typing import NoReturn

from . import _launcher, _native

# They go to the host as they are.
FLAGS = {
    "config": ("FILE", "read settings from a TOML file"),
    "output": ("KIND=TARGET", "where traces go, as in otlp-grpc=http://localhost:4317"),
    "plugin": ("FILE", "load a plugin, after the built-in ones"),
    "set": ("KEY=VALUE", "change one setting, as in sampling.rate=100"),
    "admin": ("ADDR", "where to serve health checks, /metrics and the trace settings"),
}


def main() -> NoReturn:
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_command(["spanloom", *sys.argv[1:]]))


def run(arguments: list[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        "spanloom run",
        description="Start a command whose Python processes record their spans on one host."
        " An engine still needs its own flag for tracing.",
    )
    for flag, (value, about) in FLAGS.items():
        parser.add_argument(f"--{flag}", metavar=value, help=about, action="append", default=[])
    parser.add_argument("command", nargs="+", metavar="-- COMMAND")
    given = parser.parse_args(arguments)
    flags = [f"--{flag}={value}" for flag in FLAGS for value in getattr(given, flag)]
    _launcher.run(given.command, flags)
