"""The program that runs the HDF5 library for `hdf5.py`. Each file is read in a fork with limited time and memory.

It is run as a script, and imports nothing of rnnserve. A request is two messages: the most bytes that the tensors
may fill, and the file. The reply is one msgpack map, with `tensors` and `attributes`, or with `error`.
"""

import contextlib
import io
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import h5py
import msgpack
import numpy as np

_ATTRIBUTES = ("model_config", "keras_version", "weight_names")
_TRAINING_ONLY = ("optimizer", "metrics")
_LONGEST_PATH = 1024
_SPARE_BYTES = 128 << 20
_DAMAGED = "the HDF5 data is damaged or cut short ({}); save or download it again"


class RefusalError(Exception):
    """The file is sound HDF5, but asks for something that is not allowed."""


def _read(data: bytes, limit: int) -> dict[str, Any]:
    tensors, attributes = {}, {}
    with h5py.File(io.BytesIO(data), "r") as file:
        attributes[""] = _attributes(file)
        for name in _names(file):
            item = file[name]
            if isinstance(item, h5py.Group):
                attributes[name] = _attributes(item)
            elif isinstance(item, h5py.Dataset):
                values = _values(name, item, limit)
                limit -= values.nbytes
                tensors[name] = [values.dtype.str, values.shape, values.tobytes()]
    return {"tensors": tensors, "attributes": attributes}


def _names(file: Any) -> list[str]:
    """Lists links without following any but the plain kind, and visits a group once even where links form a loop."""
    links: list[tuple[str, int]] = []
    file.id.links.visit(lambda name, link: links.append((name.decode(), link.type)), info=True)
    for name, kind in links:
        if len(name) > _LONGEST_PATH:
            raise RefusalError(f"an HDF5 path has {len(name)} characters, over the limit of {_LONGEST_PATH}")
        if kind != h5py.h5l.TYPE_HARD:
            raise RefusalError(f"{name!r} is a link to another place or file, and links are not followed")
    return [name for name, _ in links if not name.startswith(_TRAINING_ONLY)]


def _values(name: str, dataset: Any, limit: int) -> Any:
    storage = dataset.id.get_create_plist()
    if storage.get_layout() == h5py.h5d.VIRTUAL or storage.get_external_count():
        raise RefusalError(f"tensor {name!r} keeps its values in another file, which is not followed")
    if dataset.dtype.kind not in "fiub":
        return np.zeros(0, np.uint8)  # such as a vocabulary: refused later, in the name of its layer
    if dataset.nbytes > limit:
        raise RefusalError(f"tensor {name!r} claims {dataset.nbytes} bytes, more than a file of this size can hold")
    if dataset.nbytes and not dataset.id.get_storage_size():
        raise RefusalError(f"tensor {name!r} has a shape but no stored values")
    return np.asarray(dataset[()])


def _attributes(group: Any) -> dict[str, list[str]]:
    """Each as a list of strings. A long list is stored in pieces: weight_names0, weight_names1, and so on."""
    return {key: _strings(group.attrs[key]) for key in group.attrs if key.startswith(_ATTRIBUTES)}


def _strings(value: Any) -> list[str]:
    return [item.decode() if isinstance(item, bytes) else str(item) for item in np.asarray(value, object).flat]


def _limit_resources(stored_bytes: int, limit: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, 2 + stored_bytes / 4e6)  # processor time, so a busy machine does not trip it
    with contextlib.suppress(OSError, ValueError):  # not Linux, or already held to less
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        most = in_use + _SPARE_BYTES + 4 * limit
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def _cause(error: Exception) -> str:
    return "it has text that is not UTF-8" if isinstance(error, UnicodeError) else ascii(error)[:200]


def _failure(message: str) -> bytes:
    reply: bytes = msgpack.packb({"error": message})
    return reply


def _reply(data: bytes, limit: int) -> bytes:
    _limit_resources(len(data), limit)
    try:
        reply: bytes = msgpack.packb(_read(data, limit))
        return reply
    except RefusalError as error:
        return _failure(f"{error}; save the model again with Keras")
    except Exception as error:  # h5py maps the library's failures to most of the built-in exceptions
        return _failure(_DAMAGED.format(_cause(error)))


def _reply_from_fork(data: bytes, limit: int) -> bytes:
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            os.close(read_end)
            with os.fdopen(write_end, "wb") as pipe:
                pipe.write(_reply(data, limit))
            status = 0
        finally:
            os._exit(status)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        reply = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status != 0:
        cause = "reading it does not end" if status == -signal.SIGPROF else "it crashes the HDF5 library"
        return _failure(_DAMAGED.format(cause))
    return reply


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were inherited as ignored, waitpid would fail
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            limit = int(connection.recv_bytes())
            connection.send_bytes(_reply_from_fork(connection.recv_bytes(), limit))


if __name__ == "__main__":
    _serve(Connection(sys.stdin.fileno()))
