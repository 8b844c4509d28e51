"""Writes one line for each span."""

from dataclasses import dataclass

from spanloom_plugin import Formatter, Output, Trace, plugin


@plugin("NAME")
@dataclass
class Lines(Formatter):
    # The fields are its settings: `--set plugins.NAME.config.min_seconds=0.5`.
    min_seconds: float = 0.0

    def format(self, trace: Trace, out: Output) -> None:
        for span in trace.spans:
            if span.seconds >= self.min_seconds:
                # Clients choose some of a span's name, and `!r` makes it safe for a terminal.
                print(f"{span.seconds:.3f} s {span.name!r}", file=out)
