"""Streams the results of BLS calls from a thread, after Triton has released the request."""

import threading
import time
from typing import Any

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            values = pb.get_input_tensor_by_name(request, "IN").as_numpy().copy()
            arguments = request.get_response_sender(), request.trace(), values
            threading.Thread(target=stream, args=arguments).start()


def stream(sender: Any, trace: Any, values: Any) -> None:
    for value in values.reshape(-1, 1):
        time.sleep(0.1)
        inputs = [pb.Tensor("IN", value)]
        call = pb.InferenceRequest(
            model_name="scale", inputs=inputs, requested_output_names=["OUT"], trace=trace
        )
        sender.send(pb.InferenceResponse(call.exec().output_tensors()))
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
