"""The servers that several suites share."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from servers import Server, llama


@pytest.fixture(scope="session")
def generator(tmp_path_factory: pytest.TempPathFactory) -> Iterator[tuple[str, Server]]:
    folder: Path = tmp_path_factory.mktemp("generator")
    with llama(folder) as started:
        yield started


@pytest.fixture(autouse=True)
def own_state(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> None:
    """One test's journal and backlogs must not reach another, or the user's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
