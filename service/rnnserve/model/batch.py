"""What a backend takes: rows of steps with no padding, and what each row carries from one slice to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rnnserve.model.signature import Signature
from rnnserve.model.tensors import Array

Integers = NDArray[np.int64]


class Rows(Protocol):
    """What it takes to tell whose a batch's outputs are."""

    lengths: list[int]
    keep: list[int]


@dataclass(slots=True)
class Batch:
    """Arrays are C-contiguous, and already checked: finite, and tokens within the vocabulary."""

    # The rows end to end, with every input side by side: [N, input_columns]. A per-sequence input is repeated at
    # each step, and a token's column holds the bits of an int32.
    steps: Array
    lengths: list[int]  # [B], each at least 1
    keep: list[int]  # [B]: outputs are wanted for this many of the row's last output steps
    timespans: Array | None = None  # [N]; None is ones
    abandoned: bytearray | None = None  # one byte, which another thread sets once nobody wants the answer

    def kept_between(self, row: int, start: int, count: int) -> int:
        """The `keep` of a slice of a row."""
        length, keep = self.lengths[row], self.keep[row]
        return keep if count == length else max(0, min(count, keep - (length - start - count)))


@dataclass(slots=True)
class Carry:
    states: Array  # [B, state_size]
    positions: list[int]  # [B]: steps consumed
    accumulators: NDArray[np.float64] | None = None  # [B, accumulator_size]: what pooling has so far; zeros at first

    @staticmethod
    def first(signature: Signature, count: int) -> "Carry":
        initial, size = signature.initial_row, signature.accumulator_size
        states = initial.copy() if count == 1 else initial.repeat(count, 0)
        return Carry(states, [0] * count, np.zeros((count, size)) if size else None)

    @staticmethod
    def join(carries: Sequence["Carry"]) -> "Carry":
        accumulators = [carry.accumulators for carry in carries if carry.accumulators is not None]
        return Carry(
            np.concatenate([carry.states for carry in carries]),
            [position for carry in carries for position in carry.positions],
            np.concatenate(accumulators) if accumulators else None,
        )

    def rows(self, start: int, stop: int) -> "Carry":
        """Shares its arrays with this carry."""
        accumulators = None if self.accumulators is None else self.accumulators[start:stop]
        return Carry(self.states[start:stop], self.positions[start:stop], accumulators)


def random_steps(signature: Signature, count: int, rng: "np.random.Generator") -> Array:
    """[count, input_columns] of standard normal noise, and of tokens where the model takes those."""
    steps = rng.standard_normal((count, signature.input_columns), np.float32)
    for port in signature.inputs:
        if port.vocabulary_size:
            steps.view(np.int32)[:, port.columns] = rng.integers(0, port.vocabulary_size, (count, 1))
    return steps


def ranges(starts: Integers, lengths: Integers) -> Integers:
    """The indices of each span, end to end."""
    indices: Integers = np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
    return indices
