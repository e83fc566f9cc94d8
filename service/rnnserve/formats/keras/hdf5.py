"""Reads HDF5 in another process: a damaged file can hang that library or crash it, and a server must outlive both."""

import atexit
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnserve.errors import LoadError

Tensor = NDArray[Any]

_IDLE_SECONDS = 3.0


@dataclass(frozen=True)
class Hdf5:
    """Keyed by path, with no leading slash; the root is ""."""

    tensors: dict[str, Tensor]
    attributes: dict[str, dict[str, list[str]]]


class _Worker:
    """One running `hdf5_worker.py`. It takes longer to start than to read a file, so it stays for the next one."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._owner = os.getpid()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",  # it forks, so it must have no threads
            "HDF5_PLUGIN_PRELOAD": "::",  # a file may not make the library load a filter
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("hdf5_worker.py"))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
            )

    def usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, data: bytes, limit: int) -> bytes:
        self._connection.send_bytes(str(limit).encode())
        self._connection.send_bytes(data)
        return self._connection.recv_bytes()

    def stop(self) -> None:
        self._connection.close()
        if self.usable():
            self._process.kill()
            self._process.wait()


class _SharedWorker:
    """Starts a worker when one is needed, and stops it once it is idle."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._worker: _Worker | None = None
        self._timer: threading.Timer | None = None

    def ask(self, data: bytes, limit: int) -> bytes:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            if self._worker is None or not self._worker.usable():
                self._worker = _Worker()
            try:
                reply = self._worker.ask(data, limit)
            except BaseException:  # also an interrupt: its late reply must not answer the next file
                self.stop()
                raise
            self._timer = threading.Timer(_IDLE_SECONDS, self.stop)
            self._timer.daemon = True
            self._timer.start()
            return reply

    def stop(self) -> None:
        with self._lock:
            if self._worker is not None:
                self._worker.stop()
                self._worker = None


_shared = _SharedWorker()
atexit.register(_shared.stop)


def read_hdf5(data: bytes, limit: int) -> Hdf5:
    """All that a Keras model needs from an HDF5 file, whose tensors may fill `limit` bytes at most."""
    import msgpack

    if find_spec("h5py") is None:
        raise LoadError("reading a Keras model needs h5py; install it with: pip install 'rnnserve[keras]'")
    try:
        reply = msgpack.unpackb(_shared.ask(data, limit))
    except (EOFError, OSError) as error:
        raise LoadError(
            f"the process that reads HDF5 ended early ({error!r}); check that there is free memory, "
            f"and that this works: {sys.executable} -c 'import h5py'"
        ) from None
    if "error" in reply:
        raise LoadError(reply["error"])
    tensors = {
        _path(name): np.frombuffer(values, dtype).reshape(shape)
        for name, (dtype, shape, values) in reply["tensors"].items()
    }
    return Hdf5(tensors, {_path(name): found for name, found in reply["attributes"].items()})


def _path(name: str) -> str:
    return name.replace("\\", "/")  # some versions of Keras join names with the separator of the machine they run on
