"""Looks after the requests that an ASGI server has open. One timer serves them all, since each costs several µs."""

import asyncio
from contextvars import Context
from time import monotonic

from starlette.types import Receive

from rnnserve.api.exchange import Exchange

_WATCH_SECONDS = 0.02  # a request that takes longer is worth a task that looks out for its caller


class Watch:
    """It cancels a task whose body is too slow to arrive, and finds out when a caller has gone."""

    def __init__(self, transfer_seconds: float) -> None:
        self._transfer_seconds = transfer_seconds
        self.reading: dict[asyncio.Task[object] | None, float] = {}  # when each began; it leaves once cancelled
        self.waiting: dict[Exchange, tuple[Receive, Context]] = {}  # those that have no watcher yet
        self.watchers: dict[Exchange, asyncio.Task[None]] = {}
        self.loop: asyncio.AbstractEventLoop | None = None  # that its timer is on

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        loop.call_later(_WATCH_SECONDS, self._look, loop, context=Context())  # no part of any one request

    def _look(self, loop: asyncio.AbstractEventLoop) -> None:
        now = monotonic()
        for task, since in list(self.reading.items()):
            if now - since < self._transfer_seconds:
                break
            del self.reading[task]
            if task is not None:
                task.cancel()
        for exchange in [each for each in self.waiting if now - each.received_at >= _WATCH_SECONDS]:
            receive, context = self.waiting.pop(exchange)
            self.watchers[exchange] = loop.create_task(_watch(exchange, receive), context=context)
        if self.reading or self.waiting:
            self.start(loop)
        else:
            self.loop = None


async def _watch(exchange: Exchange, receive: Receive) -> None:
    """It asks once: middleware that has read the body may repeat it for ever, without waiting."""
    exchange.gone = (await receive())["type"] == "http.disconnect"
