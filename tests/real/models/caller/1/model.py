"""Makes three BLS calls: one that fails, one to an ensemble, and one outside the trace."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        given = pb.get_input_tensor_by_name(request, "IN")
        call("scale", pb.Tensor("IN", np.zeros(0, np.float32)), trace=request.trace())
        response = call("pipeline", given, trace=request.trace())
        call("log", given)
        return pb.InferenceResponse(response.output_tensors())


def call(model: str, tensor: Any, **options: Any) -> Any:
    request = pb.InferenceRequest(
        model_name=model, inputs=[tensor], requested_output_names=["OUT"], **options
    )
    return request.exec()
