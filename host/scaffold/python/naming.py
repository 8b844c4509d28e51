"""Puts a service's name before the names of LLM spans."""

from dataclasses import dataclass

from spanloom_plugin import Namer, Span, plugin


@plugin("NAME", prefixes=["llm."])
@dataclass
class ServiceFirst(Namer):
    # The fields are its settings: `--set plugins.NAME.config.service=support`.
    service: str = "llm"

    def name(self, span: Span) -> str | None:
        return f"{self.service}: {span.name}" if "llm.operation" in span.facts else None
