"""A model for Triton's Python backend, which joins each dynamic batch into one onnxruntime call."""

import os
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from benchmarks.runtimes import onnxruntime_session


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self._session = onnxruntime_session(os.environ["MODEL"])

    def execute(self, requests: list[Any]) -> list[Any]:
        """Each request is one sequence."""
        x = np.stack([_input(request, "input")[0] for request in requests], axis=1)
        initial = np.stack([_input(request, "initial_hidden") for request in requests], axis=1)
        *y, final = self._session.run(None, {"X": x, "H0": initial})
        tensors = {"final_hidden": final.swapaxes(0, 1)}
        if y:
            tensors["output"] = np.ascontiguousarray(y[0].transpose(2, 1, 0, 3))  # [B, 1, T, H]
        return [
            triton.InferenceResponse([triton.Tensor(name, values[row]) for name, values in tensors.items()])
            for row in range(len(requests))
        ]


def _input(request: Any, name: str) -> Any:
    return triton.get_input_tensor_by_name(request, name).as_numpy()
