"""The report of a host's recent traces."""

from __future__ import annotations

import html
import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """One HTML page that needs no network. As a cell's value, a notebook shows it inline."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page. Only its owner can read a new file, since it may hold content."""
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(self.html)

    def _repr_html_(self) -> str:
        # The sandbox keeps the page and the notebook out of each other.
        return (
            '<iframe title="Spanloom report" sandbox="allow-scripts" '
            f'style="width:100%;height:720px;border:0" srcdoc="{html.escape(self.html)}"></iframe>'
        )
