"""Doubles its input, and refuses an empty one."""

from typing import Any

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        values = pb.get_input_tensor_by_name(request, "IN").as_numpy()
        if values.size == 0:
            return pb.InferenceResponse(error=pb.TritonError("there is nothing to scale"))
        return pb.InferenceResponse([pb.Tensor("OUT", values * 2)])
