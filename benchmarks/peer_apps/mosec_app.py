"""mosec batching onto onnxruntime, with the bodies of rnnserve's `infer` route, through orjson."""

import os
from typing import Any

import mosec
import numpy as np
import orjson

from benchmarks.runtimes import onnxruntime_session

MAX_BATCH = int(os.environ["MAX_BATCH"])


class Recurrent(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._session = onnxruntime_session(os.environ["MODEL"])

    def deserialize(self, data: bytes) -> Any:
        body = orjson.loads(data)
        return np.array(body["sequences"][0], np.float32), np.array(body["initial_states"][0]["hidden"], np.float32)

    def forward(self, data: Any) -> Any:
        if MAX_BATCH == 1:  # mosec then passes one request, not a list
            steps, state = data
            return self._run(steps[:, None], state[None])[0]
        sequences, states = zip(*data, strict=True)
        return self._run(np.stack(sequences, axis=1), np.stack(states, axis=1))

    def serialize(self, data: Any) -> bytes:
        return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)

    def _run(self, x: Any, initial: Any) -> list[dict[str, Any]]:
        *y, final = self._session.run(None, {"X": x, "H0": initial})
        outputs = np.ascontiguousarray(y[0].transpose(2, 1, 0, 3)) if y else None  # [B, 1, T, H]
        return [
            {"outputs": None if outputs is None else outputs[row], "final_states": [{"hidden": [state]}]}
            for row, state in enumerate(final[0])
        ]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Recurrent, max_batch_size=MAX_BATCH, route=os.environ["ROUTE"])
    server.run()
