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
        raise _overflow(signature, name if step is None else f"{name} at step {step}", sequence, step)
    index = first_non_finite(carry.states)
    if index >= 0:
        raise _overflow(signature, "the final state", index // signature.state_size, None)


def stated_refusal(signature: Signature, sequence: int, where: str = "", step: int | None = None) -> InputError | None:
    """The error for an output that is not finite, if the manifest says when the model gives one on purpose."""
    if not signature.nan_when:
        return None
    problem = f"sequence {sequence} has no finite output{where}. The model gives NaN when {signature.nan_when}"
    return InputError(problem, code="non_finite_output", sequence=sequence, step=step)


def _overflow(signature: Signature, what: str, sequence: int, step: int | None) -> InputError:
    return stated_refusal(signature, sequence, step=step) or InputError(
        f"sequence {sequence} overflowed: {what} is not finite; check that the input is scaled as it was in training",
        code="non_finite_output",
        sequence=sequence,
        step=step,
    )
