"""Remembers what was done with a request, so that the next of the same form needs no Python.

A form is all of a body but its numbers. Each is checked once, by the same code as any request. What is left is to
copy numbers and see that they are in range. If one is not, the request takes the long way, which says what is wrong.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnserve._native import ReplyPlan, RequestPlan, write_json
from rnnserve.model.batch import Carry
from rnnserve.model.request.prepare import last_start
from rnnserve.model.tensors import Array
from rnnserve.serving.request import Form, Request
from rnnserve.serving.service import INLINE_BYTES

_MAX_FORMS = 512
# A plan's size follows its inputs, outputs and state vectors, over all its sequences: about 200 bytes for each.
_MAX_VECTORS, _MAX_VECTORS_IN_ALL = 256, 8192
_LARGEST = float(np.finfo(np.float32).max)
_STEPS, _TIMESPANS, _STATES, _POSITIONS = range(4)  # as in kernels/json/plans.h, like Type and _Copy


class Type(IntEnum):
    FLOAT32, FLOAT64, INT32, INT64 = range(4)

    @property
    def size(self) -> int:
        return 4 if self in (Type.FLOAT32, Type.INT32) else 8


class Source(NamedTuple):
    """Some numbers in a request's data, end to end."""

    offset: int  # in bytes
    type: Type = Type.FLOAT32


class Sources(NamedTuple):
    inputs: Sequence[Source]  # for each of the model's
    timespans: Source | None
    positions: dict[int, Source]  # by sequence
    states: Sequence[tuple[range, str, Source]] = ()  # one part of the states of some sequences


class _Copy(NamedTuple):
    from_type: Type
    start: int
    from_stride: int
    target: int
    to_type: Type
    to: int
    to_stride: int
    rows: int
    width: int
    low: float = -_LARGEST
    high: float = _LARGEST


class Plans:
    def __init__(self) -> None:
        self._known: dict[bytes, tuple[Form, RequestPlan] | None] = {}  # None has been seen once
        self._vectors = 0

    def read(self, key: bytes, data: bytes) -> Request | None:
        """`key` stands for the form."""
        if (known := self._known.get(key)) and (numbers := known[1].fill(data)):
            return Request(known[0], *numbers)
        return None

    def learn(self, key: bytes, data: bytes, request: Request, sources: Callable[[], Sources | None]) -> bool:
        """From a request that was accepted. A plan costs several requests, so it is made when a form comes again."""
        if len(self._known) > _MAX_FORMS or self._vectors > _MAX_VECTORS_IN_ALL:
            self._known, self._vectors = {}, 0
        if key not in self._known:
            self._known[key] = None
            return False
        form, signature = request.form, request.form.signature
        vectors = len(signature.inputs) + len(signature.outputs) + sum(map(len, signature.state_spans.values()))
        vectors *= len(form.lengths)
        if not key or form.size > INLINE_BYTES or vectors > _MAX_VECTORS:
            return False
        if (found := sources()) is None:
            return False
        checked = [b"" if each is None else bytes(each) for each in (request.steps, request.timespans, request.states)]
        sizes = [*map(len, checked), Type.INT64.size * len(form.lengths)]
        plan = RequestPlan(len(data), sizes, list(_copies(request, found)), signature.initial_state)
        if plan.fill(data) != (checked[0], checked[1] or None, checked[2], request.positions):
            return False  # as with a position too long to be a counter
        self._known[key] = form, plan
        self._vectors += vectors
        return True


def _copies(request: Request, sources: Sources) -> Iterator[_Copy]:
    signature, lengths = request.form.signature, request.form.lengths
    step_bytes, state_bytes, total = 4 * signature.input_columns, 4 * signature.state_size, sum(lengths)
    for port, (start, kind) in zip(signature.inputs, sources.inputs, strict=True):
        stride, to = kind.size * port.size, 4 * port.columns.start
        copy = _Copy(kind, start, stride, _STEPS, Type.FLOAT32, to, step_bytes, total, port.size)
        if port.vocabulary_size:
            copy = copy._replace(to_type=Type.INT32, low=0, high=port.vocabulary_size - 1)
        if port.time is not None:
            yield copy
            continue
        for length in lengths:  # the sequence's one entry, at each of its steps
            yield copy._replace(start=start, from_stride=0, to=to, rows=length)
            start, to = start + stride, to + length * step_bytes
    if sources.timespans:
        yield _Copy(Type.FLOAT32, sources.timespans.offset, 0, _TIMESPANS, Type.FLOAT32, 0, 0, 1, total, low=0)
    for rows, part, (start, kind) in sources.states:
        if columns := signature.state_columns.get(part):
            width, to = columns.stop - columns.start, rows.start * state_bytes + 4 * columns.start
            yield _Copy(kind, start, 4 * width, _STATES, Type.FLOAT32, to, state_bytes, len(rows), width)
    for row, (start, kind) in sources.positions.items():
        # Only a position above 0 shows that the model, and the rest of this state, allow one.
        high = last_start(signature, lengths[row]) if request.positions[row] else 0
        yield _Copy(kind, start, 0, _POSITIONS, Type.INT64, Type.INT64.size * row, 0, 1, 1, 0, high)


Parts = list[bytes | NDArray[Any]]


def plan_reply(form: Form, parts_of: Callable[[Array, Carry], Parts], binary: bool) -> ReplyPlan | None:
    """From the reply to a made-up answer. None unless it is only fixed text and runs of that answer's own memory."""
    signature, count = form.signature, len(form.lengths)
    if signature.names.labels:
        return None
    outputs = np.zeros((form.outputs, signature.output_columns), np.float32)
    states, positions = np.zeros((count, signature.state_size), np.float32), np.zeros(count, np.int64)
    each_position: list[Any] = [positions[row, ...] for row in range(count)]  # views with no axes
    sources: list[NDArray[Any]] = [outputs, states, positions]
    fields, text = [], b""
    for part in parts_of(outputs, Carry(states, each_position)):
        if isinstance(part, bytes):
            text += part
            continue
        source = next((number for number, each in enumerate(sources) if np.may_share_memory(part, each)), None)
        if source is None or not part.flags.c_contiguous:
            return None
        fields.append(
            (text, source, (part.ctypes.data - sources[source].ctypes.data) // part.itemsize, part.shape, binary)
        )
        text = b""
    return ReplyPlan([*fields, (text, len(sources), 0, (), binary)])


def json_parts(value: object) -> Parts:
    """The text that `write_json` would give, cut at each array, with the arrays between."""
    arrays: Parts = []

    def marked(item: object) -> object:
        if isinstance(item, dict):
            return {key: marked(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return list(map(marked, item))
        if isinstance(item, np.ndarray):
            arrays.append(item)
            return b"\0"  # which no JSON has
        return item

    *texts, last = write_json(marked(value)).split(b"\0")
    return [*(part for pair in zip(texts, arrays, strict=True) for part in pair), last]
