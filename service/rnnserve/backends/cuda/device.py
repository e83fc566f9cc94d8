"""One model's hold on a GPU: its stream, its memory and its kernels."""

import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnserve.errors import Error

Pointer = Any  # cupy.cuda.MemoryPointer: keeps its memory alive; adding a number moves it by that many bytes
Kernel = Any  # cupy.RawKernel. Numbers go to it as NumPy scalars: CuPy would pass a Python int as 64 bits

FLOAT = 4  # bytes
THREADS = 256  # a block, in the kernels that need no particular number
IDLE_BYTES = 1 << 30  # the most working memory that a model keeps between batches, on the GPU and pinned
MEMORY_FRACTION = 0.5  # of the GPU's memory: the most that one model's batch may take


def import_cupy() -> Any:
    """Importing CuPy makes its cache folder, and compiling writes there and to a temporary one. Both may be barred."""
    if "cupy" not in sys.modules and find_spec("cupy") is not None and not _can_write_cache():
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
        os.environ["CUPY_CACHE_DIR"] = os.sep  # exists, and is then never written
    return importlib.import_module("cupy")


def _can_write_cache() -> bool:
    try:
        folder = Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder), tempfile.TemporaryFile():
            return True
    except (OSError, RuntimeError):
        return False


def is_out_of_memory(error: BaseException) -> bool:
    """The pool raises a MemoryError. The runtime, the driver, cuBLAS and we each have a name of our own for it."""
    if isinstance(error, Error):
        return error.code == "overloaded"
    names = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or str(error).startswith(names)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def launch_flat(kernel: Kernel, threads: int, *arguments: object) -> None:
    """Launches at least `threads` threads."""
    kernel((ceil_div(threads, THREADS),), (THREADS,), arguments)


@dataclass(frozen=True)
class Limits:
    multiprocessors: int
    shared_bytes: int  # the most that a block can ask for
    cooperative: bool


class Device:
    """Use it from one thread at a time, inside `current()`. All work is queued on its one stream."""

    def __init__(self, index: int) -> None:
        self.cupy = import_cupy()
        self.index = index
        cuda = self.cupy.cuda
        with cuda.Device(index) as device:
            attributes = device.attributes
            self.stream = cuda.Stream(non_blocking=True)
            self._pool = cuda.MemoryPool()
            if not self._pool.get_limit():  # CUPY_GPU_MEMORY_LIMIT sets one
                self._pool.set_limit(fraction=MEMORY_FRACTION)
            self.memory_limit: int = self._pool.get_limit()
        self.limits = Limits(
            attributes["MultiProcessorCount"],
            attributes["MaxSharedMemoryPerBlockOptin"],
            bool(attributes["CooperativeLaunch"]),
        )
        self._pinned: NDArray[np.uint8] = np.empty(0, np.uint8)

    @contextmanager
    def current(self) -> Iterator[None]:
        """CuPy keeps the current device and stream for each thread."""
        with self.cupy.cuda.Device(self.index), self.stream:
            yield

    def compile(self, source: str, name: str, *, cooperative: bool = False) -> Kernel:
        """CuPy caches by source text, in memory and on disk."""
        return self.cupy.RawModule(code=source, enable_cooperative_groups=cooperative).get_function(name)

    def resident_blocks(self, kernel: Kernel, threads: int, shared_bytes: int) -> int:
        """How many blocks of `kernel` the GPU runs at once."""
        occupancy = self.cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        return int(occupancy(kernel.kernel.ptr, threads, shared_bytes)) * self.limits.multiprocessors

    def upload(self, array: NDArray[Any]) -> Pointer:
        """A lasting copy of `array`, outside the pool."""
        array, cuda = np.ascontiguousarray(array), self.cupy.cuda
        pointer = cuda.MemoryPointer(cuda.Memory(array.nbytes), 0)
        cuda.runtime.memcpyAsync(
            pointer.ptr, array.ctypes.data, array.nbytes, cuda.runtime.memcpyHostToDevice, self.stream.ptr
        )
        self.stream.synchronize()
        return pointer

    def allocate(self, floats: int) -> Pointer:
        """Working memory. It may be dropped while kernels still use it: only later work on this stream reuses it."""
        return self._pool.malloc(floats * FLOAT)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        """The start of the one pinned buffer, which every copy in and out reuses."""
        if size > len(self._pinned):
            cuda, capacity = self.cupy.cuda, size if size > IDLE_BYTES else 1 << (size - 1).bit_length()
            self._pinned = np.frombuffer(cuda.PinnedMemoryPointer(cuda.PinnedMemory(capacity), 0), np.uint8)
        return self._pinned[:size]

    def send(self, pointer: Pointer, host: NDArray[np.uint8]) -> None:
        """`host` is from `pinned`, and must be left alone until the stream has been waited for."""
        pointer.copy_from_host_async(host.ctypes.data, len(host), self.stream)

    def download(self, pointer: Pointer, size: int) -> NDArray[np.uint8]:
        """Waits for the stream. The result lasts until the pinned buffer is next used."""
        host = self.pinned(size)
        pointer.copy_to_host_async(host.ctypes.data, size, self.stream)
        self.stream.synchronize()
        return host

    def trim(self, keep_bytes: int = IDLE_BYTES) -> None:
        """Gives memory back if more than `keep_bytes` is held. The stream must be idle."""
        if self._pool.total_bytes() > keep_bytes:
            self._pool.free_all_blocks()
        if len(self._pinned) > keep_bytes:
            self._pinned = np.empty(0, np.uint8)

    def is_poisoned(self) -> bool:
        """Waits for the stream. After a fault in a kernel, every call fails for as long as the process lives."""
        try:
            with self.current():
                self.stream.synchronize()
        except RuntimeError:
            return True
        return False
