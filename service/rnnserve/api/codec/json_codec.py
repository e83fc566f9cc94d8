"""What the JSON bodies that run a model share. A subclass says what its body and its reply hold."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from typing import Any, Generic

from rnnserve.api.codec.body import ArrayField, BodyReader, Envelope, Numbers, write_json
from rnnserve.api.codec.plans import Plans, Sources, json_parts, plan_reply
from rnnserve.api.exchange import Exchange, Reply
from rnnserve.model.batch import Carry
from rnnserve.model.tensors import Array
from rnnserve.serving.registry import Served
from rnnserve.serving.request import Answer, Request
from rnnserve.serving.service import INLINE_BYTES


class JsonCodec(ABC, Generic[Envelope]):
    def __init__(self, served: Served, schema: type[Envelope], fields: Sequence[ArrayField], sequences: int) -> None:
        self._signature, self._settings, self._version = served.signature, served.settings, served.named_version
        self._reader = BodyReader(schema, fields, sequences)
        self._plans = Plans()

    def read(self, exchange: Exchange) -> Request | Awaitable[Request]:
        body, exchange.body = exchange.body, b""
        if len(body) <= INLINE_BYTES:
            return self._parse(body)
        return exchange.service.read(exchange, body, self._signature.takes_tokens, self._parse, body)

    def write(self, request: Request, answer: Answer) -> Reply:
        if (plan := request.form.reply_plan) is None:
            return Reply(write_json(self._reply(request, *answer.own(request.form))))
        carry = answer.carry
        return Reply(plan.write(answer.outputs, answer.first_output, carry.states, carry.positions, answer.first_row))

    def _parse(self, body: bytes) -> Request:
        key, data, text, layout = self._reader.split(body)
        if request := self._plans.read(key, data):
            return request
        envelope, arrays, counters = self._reader.validate(data, text, layout)
        checked = self._check(envelope, arrays)
        if self._plans.learn(key, data, checked, lambda: self._sources(envelope, arrays, checked.positions, counters)):
            form = checked.form
            form.reply_plan = plan_reply(form, lambda *answer: json_parts(self._reply(checked, *answer)), binary=False)
        return checked

    @abstractmethod
    def _check(self, envelope: Envelope, arrays: list[Numbers]) -> Request:
        """Its form's options are kept for later requests, so they must be small, and hold no numbers of this one."""

    @abstractmethod
    def _sources(
        self, envelope: Envelope, arrays: list[Numbers], positions: list[int], counters: int
    ) -> Sources | None:
        """None if more than the request's numbers may differ in the next of its form."""

    @abstractmethod
    def _reply(self, request: Request, outputs: Array, carry: Carry) -> dict[str, Any]: ...
