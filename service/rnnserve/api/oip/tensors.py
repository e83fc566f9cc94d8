"""Between the protocol's padded tensors and the batcher's packed rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnserve._native import first_non_finite
from rnnserve.api.codec.body import write_json
from rnnserve.api.codec.plans import Parts
from rnnserve.api.oip.layout import Layout, malformed
from rnnserve.errors import InputError
from rnnserve.model.batch import Batch, Carry, Rows
from rnnserve.model.request.prepare import NEEDS_EXTRA, JoinedVectors, Packed, prepare, read_state, why_position
from rnnserve.model.request.sequences import checked_steps, naming
from rnnserve.model.result import Labels, labels_of, output_of, split_outputs
from rnnserve.model.signature import Port, Signature
from rnnserve.model.state import State
from rnnserve.model.tensors import Array
from rnnserve.serving.limits import check_size
from rnnserve.serving.settings import Settings

Tensors = dict[str, NDArray[Any]]


def read_work(
    signature: Signature, settings: Settings, layout: Layout, body: bytes, start: int
) -> tuple[Batch, Carry, int]:
    """`start` is where the body's JSON ends. The last is about how many bytes serving the request will take."""
    tensors = _read_tensors(layout, body, start)
    padded = tensors["input"]
    lengths = _lengths(tensors["lengths"], layout.length) if "lengths" in tensors else [layout.length] * layout.rows
    size = check_size(settings, signature, lengths, layout.output_steps, 4) + layout.reply_bytes
    ragged = "lengths" in tensors and min(lengths) < layout.length
    size += layout.reply_bytes * ragged  # the padded output, beside the reply that copies it
    steps, extra = _packed(signature.inputs[0], padded, lengths, ragged)[0], {}
    for name, port in layout.extra_inputs.items():
        if name in tensors:
            with naming(port):
                extra[port.name] = _packed(port, tensors[name], lengths, ragged)

    if layout.parameters.fingerprint is not None and not signature.accepts(layout.parameters.fingerprint):
        read_state(signature, State(fingerprint=layout.parameters.fingerprint), np.empty(0, np.float32), 0)  # raises
    states = [State(position=at) for at in tensors["position"].tolist()] if "position" in tensors else None
    for state, values in zip(states or (), tensors.get("initial_extra", ()), strict=False):
        state.extra = JoinedVectors(values, signature.extra_sizes)
    timespans = _without_padding(tensors["timespans"], lengths) if "timespans" in tensors else None
    batch, carry = prepare(signature, steps, lengths, states, timespans, layout.output_steps, extra)
    if "initial_hidden" in tensors or "initial_cell" in tensors or "initial_extra" in tensors:
        _set_states(signature, tensors, carry.states)
    return batch, carry, size


def _packed(port: Port, padded: NDArray[Any], lengths: list[int], ragged: bool) -> Packed:
    if port.time is None:
        steps, lengths = padded, [1] * len(lengths)
    elif ragged:
        steps = np.concatenate(_without_padding(padded, lengths))
    else:
        steps = padded[0] if len(padded) == 1 else padded.reshape(-1, *padded.shape[2:])
    return checked_steps(steps, lengths, port.vocabulary_size), lengths


def reply_parts(
    signature: Signature, names: dict[str, str], layout: Layout, batch: Rows, outputs: Array, carry: Carry
) -> Parts:
    """The JSON, and then the binary tensors."""
    tensors, blobs = [], []
    values: NDArray[Any]
    for name, shape, binary, (datatype, _, port, _) in layout.outputs:
        if port is None:
            values = carry.states[:, signature.state_columns[name[len("final_") :]]]
        elif datatype == "INT64":
            values = np.array(list(map(port.length, batch.lengths)), np.int64)
        else:
            counts, values = output_of(port, batch, outputs)
            if len(shape) == 3 and len(values) < shape[0] * shape[1]:
                values = _pad(values, counts, shape)
        tensors.append(values.ravel())
        if binary:
            blobs.append(tensors[-1])
    labels = None
    if signature.names.labels:
        labels = labels_of(signature, split_outputs(signature, batch, outputs, layout.output_steps)[0])
    if layout.reply_head:
        return [layout.reply_head[0], *blobs]
    return [_reply_json(signature, names, layout, tensors, carry, labels), *blobs]


def _reply_json(
    signature: Signature,
    names: dict[str, str],
    layout: Layout,
    tensors: list[Array],
    carry: Carry,
    labels: Labels | None,
) -> bytes:
    entries = []
    for (name, shape, binary, spec), values in zip(layout.outputs, tensors, strict=True):
        entry: dict[str, Any] = {"name": name, "datatype": spec.datatype, "shape": shape}
        own: dict[str, Any] = {"binary_data_size": values.nbytes} if binary else {}
        if spec.port and spec.datatype == "FP32" and name != "output":
            own["extra_output"] = spec.port.name
        if spec.lengths:
            own["lengths"] = spec.lengths
        if not binary:
            entry["data"] = values if spec.datatype == "FP32" else values.tolist()
        entries.append(entry | {"parameters": own} if own else entry)
    parameters: dict[str, str | int] = {
        "fingerprint": signature.fingerprint,
        "hidden_sizes": " ".join(map(str, signature.hidden_sizes)),
        "cell_sizes": " ".join(map(str, signature.cell_sizes)),
    }
    if len(signature.outputs) > 1:
        parameters["extra_outputs"] = write_json([port.name for port in signature.outputs[1:]]).decode()
    if signature.extra_sizes:
        parameters["extra_sizes"] = " ".join(map(str, signature.extra_sizes))
    if labels:
        parameters["labels"] = write_json(labels).decode()
    if layout.parameters.sequence_id:
        parameters["position"] = carry.positions[0]
    fields = {**names, "parameters": parameters, "outputs": entries}
    text = write_json(fields if layout.id is None else fields | {"id": layout.id})
    if not (layout.parameters.sequence_id or labels) and all(output.binary for output in layout.outputs):
        layout.reply_head[:] = [text]
    return text


def _read_tensors(layout: Layout, body: bytes, start: int) -> Tensors:
    """Binary tensors are views of the body, unless they are misaligned."""
    if len(body) - start != layout.blob_bytes:
        raise malformed(
            f"{len(body) - start} bytes follow the JSON, but the inputs' binary_data_size add up to "
            f"{layout.blob_bytes}; check the header Inference-Header-Content-Length"
        )
    tensors = dict(layout.arrays)
    for name, (shape, dtype, offset) in layout.blobs.items():
        view: NDArray[Any] = np.ndarray(shape, dtype, body, start + offset)
        tensors[name] = view.copy() if (start + offset) % dtype.itemsize else view
    return tensors


def _without_padding(tensor: NDArray[Any], lengths: list[int]) -> list[NDArray[Any]]:
    return [row[:length] for row, length in zip(tensor, lengths, strict=True)]


def _lengths(tensor: NDArray[Any], padded_length: int) -> list[int]:
    lengths: list[int] = tensor.tolist()
    if min(lengths) < 1 or max(lengths) > padded_length:
        index = next(index for index, length in enumerate(lengths) if not 1 <= length <= padded_length)
        message = f"sequence {index} has length {lengths[index]}; expected from 1 to the input's {padded_length} steps"
        raise InputError(message, sequence=index)
    return lengths


def _set_states(signature: Signature, tensors: Tensors, states: Array) -> None:
    if signature.needs_position and "position" not in tensors:
        raise InputError(f"an initial state needs the input `position`, for {why_position(signature)}", sequence=0)
    if signature.extra_sizes and "initial_hidden" in tensors and "initial_extra" not in tensors:
        raise InputError(f"there is no input `initial_extra`; {NEEDS_EXTRA}", sequence=0)
    for part, columns in signature.state_columns.items():
        if (values := tensors.get(f"initial_{part}")) is not None:
            states[:, columns] = values
            if (index := first_non_finite(values)) >= 0:
                sequence = index // values.shape[1]
                raise InputError(f"initial_{part} of sequence {sequence} has NaN or infinity", sequence=sequence)


def _pad(outputs: Array, lengths: list[int], shape: tuple[int, ...]) -> Array:
    padded, start = np.zeros(shape, np.float32), 0
    for row, length in enumerate(lengths):
        padded[row, :length] = outputs[start : start + length]
        start += length
    return padded
