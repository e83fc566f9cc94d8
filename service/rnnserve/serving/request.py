"""A request that has been checked, and where its answer is. Neither needs an array of its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnserve.model.batch import Batch, Carry
from rnnserve.model.generation.generation import Generation
from rnnserve.model.signature import Signature
from rnnserve.model.tensors import Array

Floats = Any  # the bytes of C-contiguous float32s, in anything that has a buffer

_FLOAT32 = np.dtype(np.float32)


class Form:
    """All of a request but its numbers. Requests may share one."""

    __slots__ = ("keep", "lengths", "options", "outputs", "reply_plan", "signature", "size", "steps", "timeout_ms")

    def __init__(
        self, signature: Signature, batch: Batch, timeout_ms: float | None = None, size: int = 0, options: Any = None
    ) -> None:
        self.signature, self.lengths, self.keep = signature, batch.lengths, batch.keep
        self.steps = len(batch.steps) + signature.overhead_steps * len(batch.lengths)
        self.outputs = sum(batch.keep)
        self.timeout_ms = timeout_ms
        self.size = size  # about how many bytes serving it takes
        self.options = options  # for its codec
        self.reply_plan: Any = None  # likewise; set when the form is first shared


class Request:
    """The fields of a `Batch` and a `Carry`."""

    __slots__ = ("accumulators", "form", "generation", "positions", "states", "steps", "timespans")

    def __init__(self, form: Form, steps: Floats, timespans: Floats, states: Floats, positions: list[int]) -> None:
        self.form = form
        self.steps = steps
        self.timespans = timespans
        self.states = states
        self.positions = positions
        self.accumulators: NDArray[np.float64] | None = None  # zeros, except in a later slice of a sequence
        self.generation: Generation | None = None

    @staticmethod
    def of(
        signature: Signature,
        batch: Batch,
        carry: Carry,
        timeout_ms: float | None = None,
        size: int = 0,
        options: Any = None,
    ) -> "Request":
        form = Form(signature, batch, timeout_ms, size, options)
        request = Request(form, batch.steps, batch.timespans, carry.states, carry.positions)
        request.accumulators = carry.accumulators
        return request

    def batch(self) -> Batch:
        form = self.form
        timespans = None if self.timespans is None else np.frombuffer(self.timespans, _FLOAT32)
        steps = np.frombuffer(self.steps, _FLOAT32).reshape(-1, form.signature.input_columns)
        return Batch(steps, form.lengths, form.keep, timespans)

    def carry(self) -> Carry:
        """A copy."""
        return _carry(self.form.signature, bytearray(self.states), list(self.positions))


class Answer:
    """A request's part of the arrays that its batch gave."""

    __slots__ = ("carry", "first_output", "first_row", "outputs")

    def __init__(self, outputs: Array, carry: Carry) -> None:
        self.outputs, self.carry, self.first_output, self.first_row = outputs, carry, 0, 0

    def own(self, form: Form) -> tuple[Array, Carry]:
        """Views."""
        outputs = self.outputs[self.first_output : self.first_output + form.outputs]
        return outputs, self.carry.rows(self.first_row, self.first_row + len(form.lengths))


def join(signature: Signature, requests: list[Request]) -> tuple[Batch, Carry]:
    """Copies, so that the requests can run again."""
    lengths: list[int] = []
    keep: list[int] = []
    positions: list[int] = []
    for request in requests:
        lengths += request.form.lengths
        keep += request.form.keep
        positions += request.positions
    values = b"".join([request.steps for request in requests])
    steps = np.frombuffer(values, _FLOAT32).reshape(sum(lengths), signature.input_columns)
    timespans = None
    if signature.accepts_timespans and any(request.timespans is not None for request in requests):
        timespans = np.frombuffer(b"".join(map(_timespans, requests)), _FLOAT32)
    states = bytearray().join([request.states for request in requests])
    carry = _carry(signature, states, positions)
    if carry.accumulators is not None:
        row = 0
        for request in requests:
            if request.accumulators is not None:
                carry.accumulators[row : row + len(request.positions)] = request.accumulators
            row += len(request.positions)
    return Batch(steps, lengths, keep, timespans), carry


def _timespans(request: Request) -> Floats:
    return np.ones(sum(request.form.lengths), _FLOAT32) if request.timespans is None else request.timespans


def _carry(signature: Signature, states: bytearray, positions: list[int]) -> Carry:
    count, size = len(positions), signature.accumulator_size
    rows = np.frombuffer(states, _FLOAT32).reshape(count, signature.state_size)  # which checks their size
    return Carry(rows, positions, np.zeros((count, size)) if size else None)
