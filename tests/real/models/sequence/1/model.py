"""The sum of a sequence's inputs so far."""

from typing import Any

import triton_python_backend_utils as pb


class TritonPythonModel:
    total: Any = 0

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        if pb.get_input_tensor_by_name(request, "START").as_numpy().item():
            self.total = 0
        self.total = self.total + pb.get_input_tensor_by_name(request, "IN").as_numpy()
        return pb.InferenceResponse([pb.Tensor("OUT", self.total)])
