"""Chooses the products that the CPU makes in 16-bit fixed point, and rounds their weights.

kernels/cpu/fixed_point.cpp rounds the other operand, with one scale for each vector. That would lose the small columns
of a vector whose columns differ greatly in size, as raw inputs may. So a product stays in float32 unless its input
comes from embeddings, or from the states of cells whose activations are bounded.
"""

from collections.abc import Iterator
from math import isqrt
from typing import NamedTuple

import numpy as np

from rnnserve.compiler import operations as ops
from rnnserve.compiler.operations import Buffer, Operation, Program
from rnnserve.compiler.routine import VectorStage
from rnnserve.compiler.stages import Stage
from rnnserve.model.primitives import Dot
from rnnserve.model.tensors import Array

_INT16_MAX, _INT32_MAX = 2**15 - 1, 2**31 - 1
# With fewer, rounding the values and scaling the sums cost about what the product saves.
MIN_INPUTS, MIN_OUTPUTS = 48, 96
_BOUNDED = {"sigmoid", "hard_sigmoid", "tanh", "scaled_tanh", "softsign"}


class FixedPoint(NamedTuple):
    """Of a weight [..., inputs]."""

    pairs: Array  # [..., inputs / 2]: each holds the bits of two int16s
    scales: Array  # [...]: from a sum to the product, for a vector whose largest magnitude is 1
    top: int  # what a vector's largest magnitude is scaled to


def to_fixed_point(weight: Array) -> FixedPoint:
    inputs = weight.shape[-1]
    top = min(_INT16_MAX, isqrt(4 * _INT32_MAX // inputs))  # which leaves the weights about as many bits as the values
    sizes = np.abs(weight)
    # A sum is at most top * the sum of its weights' magnitudes, and rounding adds under 1 to each of those.
    steps = np.maximum(sizes.max(-1) / np.float64(_INT16_MAX), sizes.sum(-1, np.float64) / (_INT32_MAX // top - inputs))
    rounded = np.zeros((*weight.shape[:-1], inputs + inputs % 2), np.int16)
    rounded[..., :inputs] = np.rint(weight / np.where(steps > 0, steps, 1)[..., None])
    return FixedPoint(rounded.view(np.float32), (steps / top).astype(np.float32), top)


def fixed_point_weights(program: Program) -> set[tuple[Operation, int]]:
    """Each operation with the id of a weight of its own."""
    return {
        (op, id(weight))
        for op, weight in _safe_products(program)
        if weight.shape[-1] >= MIN_INPUTS and weight.size >= MIN_OUTPUTS * weight.shape[-1]
    }


def _safe_products(program: Program) -> Iterator[tuple[Operation, Array]]:
    unscaled: set[Buffer] = set()  # computed from raw inputs, and not brought to one size since
    for op in program.operations:
        reads = [op.source] if isinstance(op, ops.FusedScan) else set(op.buffers) - set(op.targets)
        is_raw = any(each in unscaled or each.slot in (ops.STEPS, ops.TIMESPANS) for each in reads)
        match op:
            case ops.Gather():
                is_raw = False
            case ops.FusedScan(cell=cell):
                if not is_raw:
                    yield from ((op, stage.input_weight) for stage in cell.stages if stage.input_weight is not None)
                starts_raw = any(each.slot == ops.STATES for each in unscaled)
                is_raw = starts_raw or (is_raw and not all(map(_is_bounded, cell.stages)))
                if not is_raw:
                    yield from ((op, stage.weight) for stage in cell.stages)
            case ops.Run() if not is_raw:
                terms = [stage.term for stage in op.routine.stages if isinstance(stage, VectorStage)]
                yield from ((op, term.weight) for term in terms if isinstance(term, Dot))
            case ops.Matmul() if not is_raw:
                yield op, op.weight
        if is_raw:
            unscaled.update(op.targets)


def _is_bounded(stage: Stage) -> bool:
    return {stage.options.gate.name, stage.options.candidate.name, stage.options.output.name} <= _BOUNDED
