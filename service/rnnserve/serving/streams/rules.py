"""What holds for a stream's next chunk, wherever its state is kept."""

import asyncio

import numpy as np

from rnnserve.errors import ConflictError, InputError
from rnnserve.model.batch import Carry
from rnnserve.model.request.prepare import check_positions, read_state
from rnnserve.model.signature import Signature
from rnnserve.model.state import State
from rnnserve.serving.limits import Caller
from rnnserve.serving.registry import Served
from rnnserve.serving.request import Answer, Request
from rnnserve.serving.settings import MIB, Settings
from rnnserve.serving.streams.entry import Entry, Kept, chunk_digest

_OUTPUTS = Kept.OUTPUTS  # an enum's members are slow to look up


def check_streamable(signature: Signature) -> None:
    if not signature.streamable:
        why = signature.why_not_streamable
        raise InputError(f"the model {why}, so it cannot be streamed; send whole sequences", code="not_streamable")


def first_entry(signature: Signature, state: State | None) -> Entry:
    check_streamable(signature)
    values = signature.initial_state.copy()
    position = 0 if state is None else read_state(signature, state, values)
    return Entry.opened(signature, values.tobytes(), position)


def check_weights(signature: Signature, entry: Entry) -> None:
    if not signature.accepts(entry.shape.fingerprint):
        raise ConflictError(
            f"the stream's state was made by other weights (fingerprint {entry.shape.fingerprint!r}; the model's is "
            f"{signature.fingerprint!r}); start again, or set its state without the fingerprint to carry it over",
            position=entry.position,
        )


def start_from(entry: Entry, request: Request, position: int | None) -> None:
    """Gives a chunk the entry's state. `position` is where the client believes the stream is."""
    signature = request.form.signature
    if entry.shape.fingerprint != signature.fingerprint:
        check_weights(signature, entry)
    if position is not None and position != entry.position:
        raise wrong_position(f"this chunk is for position {position}", entry)
    request.states, request.positions = entry.state, [entry.position]
    if signature.max_position is not None:
        check_positions(signature.max_position, request.positions, request.form.lengths)


async def digest_of(request: Request, position: int) -> bytes:
    if request.form.size <= MIB:
        return chunk_digest(request, position)
    return await asyncio.to_thread(chunk_digest, request, position)


def advanced(entry: Entry, digest: bytes, request: Request, answer: Answer, settings: Settings) -> Entry:
    carry, row, first = answer.carry, answer.first_row, answer.first_output
    outputs = answer.outputs[first : first + request.form.outputs]
    if outputs.nbytes <= settings.max_stream_reply_bytes:
        kept, values = _OUTPUTS, outputs.tobytes()
    else:
        kept, values = Kept.EARLIER_STATE, entry.state
    return Entry(entry.opening, carry.positions[row], entry.shape, carry.states[row].tobytes(), digest, kept, values)


async def repeat(served: Served, entry: Entry, request: Request, caller: Caller) -> Answer:
    """The answer to the entry's last chunk, which is `request`. Outputs that were kept outlive a change of weights."""
    form, width = request.form, served.signature.output_columns
    if entry.kept == Kept.OUTPUTS and len(entry.kept_values) == 4 * form.outputs * width:
        outputs, state = (np.frombuffer(each, np.float32) for each in (entry.kept_values, entry.state))
        return Answer(outputs.reshape(-1, width), Carry(state[None], [entry.position]))
    check_weights(served.signature, entry)
    request.states, request.positions = entry.kept_values, [entry.position - form.lengths[0]]
    return await served.batcher.submit(request, caller)


def wrong_position(problem: str, entry: Entry) -> ConflictError:
    message = f"{problem}, and was not applied: the stream is at position {entry.position}"
    return ConflictError(message, code="wrong_position", position=entry.position)
