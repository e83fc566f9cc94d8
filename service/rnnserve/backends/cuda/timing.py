"""Times the kernels that passed their checks, and keeps the results beside CuPy's compiled kernels."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar

import numpy as np

from rnnserve.backends.contract import Speed
from rnnserve.backends.cuda.backend import CudaBackend
from rnnserve.backends.cuda.choices import ROWS, Cost, Projection
from rnnserve.backends.cuda.device import Device, cache_folder
from rnnserve.backends.cuda.source import sources_digest
from rnnserve.backends.cuda.work import Work
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.signature import Signature

T = TypeVar("T")
Trying = Callable[[str], AbstractContextManager[None]]

SHAPES = ((1, 1), (1, 32), (32, 1), (32, 32))  # of the requests on which a GPU is compared with the CPU
_ROUNDS = 3
_MOST_STEPS, _LONGEST = 16384, 65  # of a timed batch, and of one of its rows
_HOPELESS = 4  # a variant this many times slower than the best is not tried on larger batches
_PRODUCT_STEPS = (256, 1024, 4096, 16384)


def remembered(gpu: Device, key: object, measure: Callable[[], T]) -> T:
    """`measure` gives what JSON can hold. `key` says what it is about; the GPU and the kernels' text are added."""
    name = sha256(repr((key, gpu.description, sources_digest())).encode()).hexdigest()[:32]
    path = cache_folder() / f"rnnserve-{name}.json"
    with suppress(OSError, ValueError):
        found: T = json.loads(path.read_bytes())
        return found
    result, draft = measure(), path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        if not os.environ.get("CUPY_CACHE_IN_MEMORY"):
            draft.write_text(json.dumps(result))
            draft.replace(path)
    return result


def seconds(gpu: Device, action: Callable[[], object]) -> float:
    """The best of a few. The GPU's clock also counts the time that it waits for the host."""
    cuda, times = gpu.cupy.cuda, []
    for _ in range(_ROUNDS):
        start, end = cuda.Event(), cuda.Event(block=True)
        start.record(gpu.stream)
        action()
        end.record(gpu.stream)
        end.synchronize()
        times.append(float(cuda.get_elapsed_time(start, end)) / 1000)
    return max(min(times), 1e-9)


def zeros(signature: Signature, rows: int, steps: int) -> Batch:
    """As near to that length as the model allows, with each row's last output."""
    steps = signature.nearest_length(steps)
    return Batch(np.zeros((rows * steps, signature.input_columns), np.float32), [steps] * rows, [1] * rows)


def time_variants(backends: dict[str, CudaBackend], trying: Trying) -> dict[str, Cost]:
    """Each backend runs one scan, on one variant, inside `trying(its name)`."""
    costs: dict[str, list[tuple[float, float]]] = {name: [] for name in backends}
    running, most = dict(backends), min(_MOST_STEPS, *(each.max_steps for each in backends.values()))
    for rows in (rows for rows in ROWS if rows == 1 or 2 * rows <= most):
        steps = max(2, min(_LONGEST, most // rows))
        one, many = (_time_all(running, rows, length, trying) for length in (1, steps))
        for name in list(running):
            costs[name].append((one[name], max(0, many[name] - one[name]) / (steps - 1)))
            # Those for large batches look hopeless on small ones.
            if rows >= 128 and min(one[name] / min(one.values()), many[name] / min(many.values())) > _HOPELESS:
                del running[name]
    return dict(costs)


def _time_all(backends: dict[str, CudaBackend], rows: int, steps: int, trying: Trying) -> dict[str, float]:
    any_one = next(iter(backends.values()))
    work = _ready(any_one, zeros(any_one.program.signature, rows, steps))
    times = {}
    for name, backend in backends.items():
        with trying(name):
            times[name] = seconds(backend.gpu, partial(backend.queue, work))
    work.fetch()
    if work.wait().timed_out:  # after which the kernels wait for nothing, and so look fast
        raise RuntimeError(f"a wait inside a kernel ran out, with {rows} sequences")
    return times


def _ready(backend: CudaBackend, batch: Batch) -> Work:
    gpu = backend.gpu
    work = Work(backend.program, batch, gpu.channel, gpu.allocate)
    work.fill(batch, Carry.first(backend.program.signature, len(batch.lengths)))
    work.send()
    gpu.channel.wait()
    return work


def time_split(backend: CudaBackend, projection: Projection) -> int | None:
    """The fewest steps from which the projection is faster on tensor cores, if it ever is."""
    fewest = None
    for steps in reversed([each for each in _PRODUCT_STEPS if each <= backend.max_steps]):
        work, times = _ready(backend, zeros(backend.program.signature, 1, steps)), []
        for work.exact in (False, True):
            times.append(seconds(backend.gpu, partial(projection, work, work.callers[0], steps)))
        if times[0] >= times[1]:
            break
        fewest = steps
    return fewest


def time_model(backend: CudaBackend) -> list[Any]:
    """The fields of a `Speed`, from whole calls."""
    signature = backend.program.signature

    def call(rows: int, steps: int) -> tuple[int, float]:
        steps = min(steps, backend.max_steps)
        length = len(zeros(signature, 1, steps).steps)
        batch = zeros(signature, max(1, min(rows, backend.max_steps // length)), steps)
        carry = partial(Carry.first, signature, len(batch.lengths))
        return len(batch.steps), seconds(backend.gpu, lambda: backend.advance(batch, carry()))

    (full_steps, full), (row_steps, row) = call(max(32, backend.full_rows), 32), call(1, 256)
    requests: Sequence[float] = [call(*shape)[1] for shape in SHAPES]
    return list(Speed(full_steps / full, row_steps / row, requests))
