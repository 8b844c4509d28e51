"""Waits as many seconds as its input says, or until it is cancelled. Its queue holds two."""

import time
from typing import Any

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        seconds = pb.get_input_tensor_by_name(request, "IN").as_numpy()
        print(f"{request.request_id()} has begun", flush=True)
        end = time.monotonic() + (seconds[0] if seconds.size else 0.5)
        while time.monotonic() < end:
            if request.is_cancelled():
                error = pb.TritonError("it was cancelled", pb.TritonError.CANCELLED)
                return pb.InferenceResponse(error=error)
            time.sleep(0.002)
        return pb.InferenceResponse([pb.Tensor("OUT", seconds)])
