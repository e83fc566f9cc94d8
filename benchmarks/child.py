"""Calls a function in a fresh process, which may be a peer environment's Python."""

import os
import pickle
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

Answer = TypeVar("Answer")

ROOT = Path(__file__).resolve().parent.parent
# For every process that a benchmark starts: no telemetry, and no library thread pools.
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def call_in_child(
    function: Callable[..., Answer],
    *arguments: object,
    python: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> Answer:
    """The child sees its own packages first and then ours, so it runs the very build of rnnserve that we do."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((function, arguments)))
        command = [str(python or sys.executable), "-m", __name__, str(exchange), *site.getsitepackages()]
        status = subprocess.run(command, cwd=ROOT, env={**os.environ, **QUIET, **(variables or {})}).returncode
        if status:
            raise RuntimeError(f"{function.__module__}.{function.__name__} ended with status {status}; see above")
        answer: Answer = pickle.loads(exchange.read_bytes())
        return answer


def _answer(exchange: Path, site_folders: list[str]) -> None:
    for folder in site_folders:
        site.addsitedir(folder)
    function, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(function(*arguments)))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]), sys.argv[2:])
