"""Holds a graph that was converted to layers to what onnxruntime makes of the same file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnserve.backends.cpu import CpuBackend
from rnnserve.backends.onnxruntime.calls import advance
from rnnserve.backends.onnxruntime.process import trial
from rnnserve.backends.onnxruntime.roles import Roles, Tensor
from rnnserve.backends.onnxruntime.session import Arrays, Limits, Session
from rnnserve.errors import Error, InputError, LoadError
from rnnserve.formats.onnx import OnnxSource
from rnnserve.formats.onnx.file import OnnxFile
from rnnserve.formats.onnx.outputs import ONLY_STATES
from rnnserve.formats.onnx.values import Value
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.graph import Graph
from rnnserve.model.result import output_of
from rnnserve.model.signature import Signature
from rnnserve.model.tensors import Array
from rnnserve.model.tolerance import Tolerance, compare

_ROWS, _STEPS = 2, 9
_MAX_WORK = 2e10  # multiply-adds, where the file fixes a large batch or length
_TOLERANCE = Tolerance(of_largest=1e-3)
_HALF_TOLERANCE = Tolerance(of_largest=3e-2)  # onnxruntime rounds a float16 graph's values, and we do not


def difference(source: OnnxSource, limits: Limits) -> str | None:
    """None if they agree, or if onnxruntime cannot run the file."""
    built, ends = source.converted
    try:
        file = source.file
    except LoadError:  # for something that the layers do not read
        return None
    if ONLY_STATES in built.assumptions or not all(each.dtype for each in file.inputs.values()):
        return None
    assert built.graph is not None
    signature = built.graph.signature
    sizes = {mark.is_time: mark for marks in ends[signature.inputs[0].name].marks for mark in marks}
    steps = signature.nearest_length(max(_STEPS, 2 * signature.nearest_length(1)))
    rows, steps = (
        1 if (mark := sizes.get(is_time)) is None else usual if mark.dynamic else mark.size
        for is_time, usual in ((False, _ROWS), (True, steps))
    )
    if rows * steps * signature.work_per_step > _MAX_WORK:
        return None
    values, batch = _random_inputs(file, signature, rows, steps)
    try:
        feeds = {}
        for name, (dtype, declared) in file.inputs.items():
            if name in values:
                feeds[name] = _tensor(name, str(dtype), ends[name]).pack(values[name])
            else:  # a state, the lengths, or one that nothing reads
                full = _tensor(name, "", ends[name]).sized(rows, steps) if name in ends else declared or ()
                sized = [size if isinstance(size, int) else rows for size in full]
                feeds[name] = np.full(sized, steps if "int" in str(dtype) else 0, dtype)
        results = trial(limits, _run, file.content, limits, [port.name for port in signature.outputs], feeds)
    except Error:
        return None

    outputs = CpuBackend(built.graph, 1).advance(batch, Carry.first(signature, rows))
    for port, result in zip(signature.outputs, results, strict=True):
        ours = output_of(port, batch, outputs)[1].reshape(rows, -1, port.size)
        try:
            theirs = _tensor(port.name, "", ends[port.name]).unpack(result, rows, ours.shape[1])
        except InputError:
            return f"output {port.name!r} has the shape {list(result.shape)}, and theirs has {list(ours.shape)}"
        if differs := _differs(file, f"output {port.name!r}", ours, theirs):
            return differs
    return None


def cell_difference(file: OnnxFile, roles: Roles, graph: Graph, limits: Limits) -> str | None:
    """Of a graph of one step, which onnxruntime runs step by step, with its state fed back."""
    signature = graph.signature
    batch, carry = _random_inputs(file, signature, _ROWS, _STEPS)[1], Carry.first(signature, _ROWS)
    try:
        outputs, states = trial(limits, _advance, file.content, limits, roles, batch)
    except Error as error:
        return f"onnxruntime fails on a small input: {error}"
    ours = CpuBackend(graph, 1).advance(batch, carry)
    pairs = {f"output {port.name!r}": (ours[:, port.columns], outputs[:, port.columns]) for port in signature.outputs}
    for (state, _), span in zip(roles.states, signature.state_spans["extra"], strict=True):
        pairs[f"state {state.name!r}"] = carry.states[:, span], states[:, span]
    return next(filter(None, (_differs(file, name, *pair) for name, pair in pairs.items())), None)


def _random_inputs(file: OnnxFile, signature: Signature, rows: int, steps: int) -> tuple[Arrays, Batch]:
    """By name, each [rows, steps or 1, size]; and as a batch."""
    rng, values = np.random.default_rng(0), dict[str, NDArray[Any]]()
    columns = np.empty((rows, steps, signature.input_columns), np.float32)
    for port in signature.inputs:
        shape = rows, steps if port.time else 1, port.size
        if port.vocabulary_size:
            values[port.name] = rng.integers(0, port.vocabulary_size, shape, np.int32)
        elif not str(file.inputs[port.name].dtype).startswith("float"):  # such as a mask
            values[port.name] = (rng.random(shape) < 0.8).astype(np.float32)
        else:
            values[port.name] = rng.integers(-64, 65, shape).astype(np.float32) / 64  # exact in float16 too
        columns[:, :, port.columns] = values[port.name].view(np.float32)
    return values, Batch(columns.reshape(rows * steps, -1), [steps] * rows, signature.output_rows([steps] * rows))


def _differs(file: OnnxFile, what: str, ours: Array, theirs: NDArray[Any]) -> str | None:
    finite = np.isfinite(theirs)
    worst = compare(ours[finite], theirs[finite], _HALF_TOLERANCE if file.has_halves else _TOLERANCE)
    return None if worst.matches else f"{what} differs by {worst.error:.2g}"


def _tensor(name: str, dtype: str, value: Value) -> Tensor:
    """An axis that runs over both the batch and time becomes two."""
    axes = [(mark, size) for marks, size in zip(value.marks, value.data.shape, strict=True) for mark in marks or [None]]
    places = {mark.is_time: axis for axis, (mark, _) in enumerate(axes) if mark}
    return Tensor(name, dtype, tuple(size for _, size in axes), places.get(False), places.get(True))


def _run(content: bytes, limits: Limits, names: list[str], feeds: Arrays) -> list[Any]:
    return Session(content, limits).run(names, feeds)


def _advance(content: bytes, limits: Limits, roles: Roles, batch: Batch) -> tuple[Array, Array]:
    carry = Carry.first(roles.signature, len(batch.lengths))
    return advance(Session(content, limits), roles, batch, carry), carry.states
