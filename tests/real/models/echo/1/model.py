"""Returns each input as the output of its type."""

from typing import Any

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        outputs = [
            pb.Tensor("OUT" + t.name().removeprefix("IN"), t.as_numpy()) for t in request.inputs()
        ]
        return pb.InferenceResponse(outputs)
