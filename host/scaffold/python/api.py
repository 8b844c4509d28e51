"""Reads Acme's `POST /v1/ask`, of which `exchange.json` has an example."""

from dataclasses import dataclass

from spanloom_plugin import Api, Exchange, Reader, Reading, plugin


@plugin("NAME")
@dataclass
class Acme(Reader):
    def apis(self) -> list[Api]:
        meter = ["/meter/read", "/meter/wrote"]
        return [Api("acme", ["POST /v1/ask"], model="/engine", counts=meter, output=["/answer"])]

    def read(self, exchange: Exchange) -> Reading:
        reading = Reading({"llm.operation": "chat"})
        reading.facts["llm.request.model"] = exchange.request.get("engine")
        # A whole body is one event, so this reads streams too.
        for event in exchange.response:
            if event.json.get("answer"):
                reading.outputs.append(event)
            if meter := event.json.get("meter"):
                reading.facts["llm.usage.input_tokens"] = meter.get("read")
                reading.facts["llm.usage.output_tokens"] = meter.get("wrote")
        return reading
