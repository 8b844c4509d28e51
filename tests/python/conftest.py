"""A host that writes to a file, and programs that run in a process of their own."""

import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import spanloom
from servers import PATIENCE, filed

Span = dict[str, Any]


class Rig:
    def __init__(self, file: Path, settings: dict[str, object], **more: Any) -> None:
        self.file, self.read = file, 0
        self.host = spanloom.Host(outputs={"otlp-json": file}, settings=settings, **more)

    def spans(self) -> list[Span]:
        """Those since the last call."""
        assert self.host.flush(PATIENCE)
        spans: list[Span] = filed(self.file)[self.read :]
        self.read += len(spans)
        return spans

    def tree(self) -> list[tuple[str, str | None]]:
        """Each span's name, with its parent's."""
        spans = self.spans()
        names = {span["spanId"]: span["name"] for span in spans}
        return [(span["name"], names.get(span.get("parentSpanId"))) for span in spans]


@pytest.fixture
def start(tmp_path: Path) -> Iterator[Callable[..., Rig]]:
    rigs: list[Rig] = []

    def start(settings: dict[str, object] | None = None, **more: Any) -> Rig:
        rigs.append(Rig(tmp_path / f"spans{len(rigs)}", settings or {}, **more))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.host.shutdown()


@pytest.fixture
def rig(start: Callable[..., Rig]) -> Rig:
    return start()


@pytest.fixture
def run(tmp_path: Path) -> Callable[..., "subprocess.CompletedProcess[str]"]:
    def run(program: str, *before: str, status: int = 0) -> "subprocess.CompletedProcess[str]":
        (tmp_path / "program.py").write_text(textwrap.dedent(program))
        command = [*before, sys.executable, "program.py"]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(autouse=True)
def own_state(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> None:
    """One test's journal and backlogs must not reach another, or the user's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
