"""Marks LLM requests whose prompt is long."""

from dataclasses import dataclass

from spanloom_plugin import Enricher, Trace, plugin


@plugin("NAME", prefixes=["llm."])
@dataclass
class PromptSize(Enricher):
    # The fields are its settings: `--set plugins.NAME.config.long_from=1000`.
    long_from: int = 4096

    def enrich(self, trace: Trace) -> None:
        for span in trace.spans:
            tokens = span.facts.get("llm.usage.input_tokens")
            if tokens is not None:
                span.attributes["prompt.size"] = "long" if tokens >= self.long_from else "short"
