"""The bodies of the protocol's `infer`: some JSON, and then any binary tensors."""

from collections.abc import Awaitable
from typing import Any

import numpy as np

from rnnserve.api.codec.plans import Parts, Plans, Source, Sources, Type, plan_reply
from rnnserve.api.exchange import Exchange, Headers, Reply
from rnnserve.api.oip.layout import Layout, malformed, read_layout
from rnnserve.api.oip.tensors import read_work, reply_parts
from rnnserve.model.batch import Carry
from rnnserve.model.signature import STATE_PARTS
from rnnserve.model.tensors import Array
from rnnserve.serving.registry import Served
from rnnserve.serving.request import Answer, Request
from rnnserve.serving.service import INLINE_BYTES

HEADER_LENGTH = b"inference-header-content-length"

_INLINE_ROWS = 256  # each may cost some microseconds of Python, however few its bytes
_KEPT_LAYOUTS, _KEPT_JSON_BYTES = 256, 2048


class TensorCodec:
    """A client that sends binary tensors repeats its JSON, so that is its form."""

    def __init__(self, served: Served) -> None:
        self._signature, self._settings = served.signature, served.settings
        self._names = {"model_name": served.name, "model_version": served.version}
        self._layouts: dict[bytes, Layout] = {}  # also of forms that have no plan, such as padded ones
        self._plans = Plans()

    def read(self, exchange: Exchange) -> Request | Awaitable[Request]:
        start = json_length(exchange)
        text = exchange.body[:start] if start <= _KEPT_JSON_BYTES else b""
        return self._plans.read(text, exchange.body) or self._read(exchange, text, start)

    async def _read(self, exchange: Exchange, text: bytes, start: int) -> Request:
        service, body = exchange.service, exchange.body
        if start <= _KEPT_JSON_BYTES:
            layout = self._small_layout(text)
        else:
            whole = memoryview(body)[:start]
            layout = await service.read(exchange, body, True, read_layout, self._signature, self._settings, whole)
            exchange.hold(sum(array.nbytes for array in layout.arrays.values()))  # up to four times their text
        if layout.rows > _INLINE_ROWS or len(body) > INLINE_BYTES:
            return await service.off_loop(self._check, layout, body, start)
        request = self._check(layout, body, start)
        if text in self._layouts and self._plans.learn(text, body, request, lambda: _sources(layout, start)):
            self._plan_reply(request)
        return request

    def write(self, request: Request, answer: Answer) -> Reply:
        if planned := request.form.reply_plan:
            (plan, headers), carry = planned, answer.carry
            numbers = answer.outputs, answer.first_output, carry.states, carry.positions, answer.first_row
            return Reply(plan.write(*numbers), 200, headers)
        header, *blobs = self._reply(request, *answer.own(request.form))
        assert isinstance(header, bytes)
        if not blobs:
            return Reply(header)
        body: Any
        if request.form.options.reply_bytes <= INLINE_BYTES:
            body = b"".join([header, *blobs])  # type: ignore[list-item]
        else:  # NumPy copies without the GIL
            body = np.concatenate([np.frombuffer(part, np.uint8) for part in (header, *blobs)]).data
        return Reply(body, 200, _binary_headers(header))

    def _small_layout(self, text: bytes) -> Layout:
        layout = self._layouts.get(text)
        if layout is None:
            layout = read_layout(self._signature, self._settings, text)
            if not layout.arrays and layout.id is None and not layout.parameters.sequence_id:
                if len(self._layouts) >= _KEPT_LAYOUTS:
                    del self._layouts[next(iter(self._layouts))]
                self._layouts[text] = layout
        return layout

    def _check(self, layout: Layout, body: bytes, start: int) -> Request:
        batch, carry, size = read_work(self._signature, self._settings, layout, body, start)
        return Request.of(self._signature, batch, carry, layout.timeout_ms, size, layout)

    def _reply(self, request: Request, outputs: Array, carry: Carry) -> Parts:
        return reply_parts(self._signature, self._names, request.form.options, request.form, outputs, carry)

    def _plan_reply(self, request: Request) -> None:
        form, layout = request.form, request.form.options
        if layout.outputs and all(output.binary for output in layout.outputs):
            plan = plan_reply(form, lambda *answer: self._reply(request, *answer), binary=True)
            form.reply_plan = plan and (plan, _binary_headers(layout.reply_head[0]))


def json_length(exchange: Exchange) -> int:
    size, stated = len(exchange.body), exchange.headers.get(HEADER_LENGTH)
    if stated is None:
        return size
    if not (len(stated) < 20 and stated.isdigit() and 0 < (length := int(stated)) <= size):
        found = stated[:40].decode("latin-1")
        raise malformed(f"Inference-Header-Content-Length is {found!r}; expected from 1 to the body's {size} bytes")
    return length


def _binary_headers(header: bytes) -> Headers:
    return [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(header))]


def _sources(layout: Layout, start: int) -> Sources | None:
    if "lengths" in layout.blobs:  # which are part of a form
        return None
    found = {name: Source(start + blob.offset, Type[blob.dtype.name.upper()]) for name, blob in layout.blobs.items()}
    rows, position = range(layout.rows), found.get("position")
    positions = {row: position._replace(offset=position.offset + row * position.type.size) for row in rows if position}
    states = [(rows, part, found[f"initial_{part}"]) for part in STATE_PARTS if f"initial_{part}" in found]
    return Sources([found[name] for name in ("input", *layout.extra_inputs)], found.get("timespans"), positions, states)
