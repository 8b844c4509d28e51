"""The logarithm of the magnitude, which makes no NaN."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        values = pb.get_input_tensor_by_name(request, "IN").as_numpy()
        with np.errstate(all="ignore"):
            return pb.InferenceResponse([pb.Tensor("OUT", np.log(np.abs(values)))])
