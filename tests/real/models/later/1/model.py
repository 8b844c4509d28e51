"""Streams its input back from a thread, after Triton has released the request, as an LLM does."""

import threading
import time
from typing import Any

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            values = pb.get_input_tensor_by_name(request, "IN").as_numpy().copy()
            threading.Thread(target=stream, args=(request.get_response_sender(), values)).start()


def stream(sender: Any, values: Any) -> None:
    for value in values.reshape(-1, 1):
        time.sleep(0.1)
        sender.send(pb.InferenceResponse([pb.Tensor("OUT", value)]))
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
