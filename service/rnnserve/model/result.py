"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass

from rnnserve._native import first_non_finite
from rnnserve.errors import InputError
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.chain import Chain
from rnnserve.model.request import locate
from rnnserve.model.state import State
from rnnserve.model.tensors import Array


@dataclass(frozen=True, eq=False, slots=True)
class Result:
    """One entry for each sequence. An output is [T, O]; [O] for "last" or a pooled model; None for "none"."""

    outputs: Sequence[Array | None]
    final_states: Sequence[State]


def check_finite(chain: Chain, batch: Batch, outputs: Array, carry: Carry) -> None:
    index = first_non_finite(outputs)
    if index >= 0:
        sequence, kept = locate(batch.keep, index // chain.output_size)
        step = None if chain.pooled else batch.lengths[sequence] - batch.keep[sequence] + kept
        raise _overflow("the output" if step is None else f"the output at step {step}", sequence, step)
    index = first_non_finite(carry.states)
    if index >= 0:
        raise _overflow("the final state", index // chain.state_size, None)


def _overflow(what: str, sequence: int, step: int | None) -> InputError:
    return InputError(
        f"sequence {sequence} overflowed: {what} is not finite; check that the input is scaled as it was in training",
        code="non_finite_output",
        sequence=sequence,
        step=step,
    )


def split_outputs(chain: Chain, lengths: list[int], outputs: Array, output_steps: str) -> Sequence[Array | None]:
    if output_steps == "none":
        return [None] * len(lengths)
    if output_steps == "last" or chain.pooled:
        return list(outputs)
    if len(lengths) == 1:
        return [outputs]
    parts, start = [], 0
    for length in lengths:
        parts.append(outputs[start : start + length])
        start += length
    return parts


def final_states(chain: Chain, carry: Carry) -> list[State]:
    """The vectors are views of the carry."""
    return [to_state(chain, carry.states[row], position) for row, position in enumerate(carry.positions)]


def to_state(chain: Chain, values: Array, position: int) -> State:
    vectors = [values[span] for span in chain.state_spans]
    count = len(chain.hidden_sizes)
    return State(vectors[:count], vectors[count:] or None, position, chain.fingerprint)
