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
