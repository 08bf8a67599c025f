"""Runs inside Triton: a first token after 200 ms, and nine more 25 ms apart. The prompt `fail` fails halfway."""

import time
from typing import Any

import numpy
import triton_python_backend_utils as triton

FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender, start = request.get_response_sender(), time.monotonic()
            fails = triton.get_input_tensor_by_name(request, "text_input").as_numpy()[0] == b"fail"
            for step in range(5 if fails else 10):
                time.sleep(max(0, start + 0.2 + 0.025 * step - time.monotonic()))
                text = triton.Tensor("text_output", numpy.array([" word"], dtype=object))
                sender.send(triton.InferenceResponse([text]))
            sender.send(triton.InferenceResponse(error=triton.TritonError("it broke")) if fails else None, FINAL)
