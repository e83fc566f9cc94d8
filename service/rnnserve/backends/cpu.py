"""The CPU backend: hands a program to the C++ engine in kernels/cpu."""

import math
import os
from contextlib import suppress
from functools import cache
from operator import add
from pathlib import Path

import numpy as np

from rnnserve._native import Engine, available_variants
from rnnserve.backends.contract import Speed
from rnnserve.backends.fixed_point import FixedPoint, fixed_point_weights, to_fixed_point
from rnnserve.compiler.lowering import lower
from rnnserve.compiler.operations import Operation
from rnnserve.errors import LoadError
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.graph import Graph
from rnnserve.model.tensors import Array

__all__ = ["CpuBackend", "available_variants", "usable_cores"]

_CGROUP = Path("/sys/fs/cgroup")


@cache
def _core_time() -> float:
    """The cores' worth of time that this process may use, within a container's CPU quota."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, and v1
        with suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in files).split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def usable_cores() -> int:
    return math.ceil(_core_time())


class CpuBackend:
    device = "cpu"
    failure: str | None = None
    speed: Speed | None = None

    def __init__(
        self, graph: Graph, threads: int | None = None, variant: str | None = None, int16: bool = False
    ) -> None:
        program = lower(graph)
        chosen = fixed_point_weights(program) if int16 else set()
        self.int16_products = len(chosen)

        def in_fixed_point(op: Operation, weight: Array) -> FixedPoint | None:
            return to_fixed_point(weight) if (op, id(weight)) in chosen else None

        available = available_variants()
        self.kernels = variant or os.environ.get("RNNSERVE_CPU_KERNELS") or available[0]
        if self.kernels not in available:
            raise LoadError(f"RNNSERVE_CPU_KERNELS is {self.kernels!r}, but this CPU runs only {', '.join(available)}")
        self._columns = program.signature.output_columns
        # An output with fewer steps than another leaves some of its rows unwritten.
        self._allocate = np.zeros if len(program.signature.outputs) > 1 else np.empty
        # Threads that share a step spin between steps, so each needs a whole core.
        threads, whole_cores = min(threads or usable_cores(), 1024), int(_core_time())
        self._engine = Engine(self.kernels, threads, whole_cores, program, in_fixed_point)

    def advance(self, batch: Batch, carry: Carry) -> Array:
        outputs = self._allocate((sum(batch.keep), self._columns), np.float32)
        self._engine.advance(
            batch.steps,
            batch.lengths,
            batch.keep,
            batch.timespans,
            carry.states,
            carry.positions,
            carry.accumulators,
            outputs,
            batch.abandoned,
        )
        carry.positions[:] = map(add, carry.positions, batch.lengths)
        return outputs
