"""Turns an output or a state that is not finite into an error that says where it is."""

from rnnserve._native import first_non_finite
from rnnserve.errors import InputError
from rnnserve.model.batch import Carry, Rows
from rnnserve.model.request.prepare import locate
from rnnserve.model.signature import Signature
from rnnserve.model.tensors import Array


def check_finite(signature: Signature, batch: Rows, outputs: Array, carry: Carry) -> None:
    index = first_non_finite(outputs)
    if index >= 0:
        row, column = divmod(index, signature.output_columns)
        sequence, kept = locate(batch.keep, row)
        port = next(port for port in signature.outputs if column < port.columns.stop)
        name = "the output" if port is signature.outputs[0] else f"the output {port.name!r}"
        step = None if port.time is None else port.length(batch.lengths[sequence]) - batch.keep[sequence] + kept
        raise _overflow(name if step is None else f"{name} at step {step}", sequence, step)
    index = first_non_finite(carry.states)
    if index >= 0:
        raise _overflow("the final state", index // signature.state_size, None)


def _overflow(what: str, sequence: int, step: int | None) -> InputError:
    return InputError(
        f"sequence {sequence} overflowed: {what} is not finite; check that the input is scaled as it was in training",
        code="non_finite_output",
        sequence=sequence,
        step=step,
    )
