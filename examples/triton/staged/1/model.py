"""A Python model whose stages nest under its step in Triton's trace."""

import json
from typing import Any

import spanloom
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        # It exports to OTEL_EXPORTER_OTLP_ENDPOINT. At rate 0 it records what Triton has sampled.
        self.host = spanloom.Host(settings={"sampling.rate": 0})

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.respond(request) for request in requests]

    def respond(self, request: Any) -> Any:
        parent = json.loads(request.trace().get_context() or "{}")
        with self.host.request("normalize", parent=parent, kind="internal") as span:
            values = pb.get_input_tensor_by_name(request, "IN").as_numpy()
            with span.stage("center"):
                values = values - values.mean()
            with span.stage("scale"):
                values = values / values.std()
        return pb.InferenceResponse([pb.Tensor("OUT", values)])

    def finalize(self) -> None:
        self.host.shutdown()
