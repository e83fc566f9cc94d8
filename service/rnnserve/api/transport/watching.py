"""Looks after the requests that an ASGI server has open. One timer serves them all, since each costs several µs."""

import asyncio
from time import monotonic

from starlette.types import Receive

from rnnserve.api.exchange import Exchange

_WATCH_SECONDS = 0.02  # a request that takes longer is worth a task that looks out for its caller


class Watch:
    """It cancels a task whose body is too slow to arrive, and finds out when a caller has gone."""

    def __init__(self, transfer_seconds: float) -> None:
        self._transfer_seconds = transfer_seconds
        self.reading: dict[asyncio.Task[object] | None, float] = {}  # since when. One that it cancels is taken out
        self.waiting: dict[Exchange, Receive] = {}  # until it has a watcher
        self.watchers: dict[Exchange, asyncio.Task[None]] = {}
        self.loop: asyncio.AbstractEventLoop | None = None  # that its timer is on

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        loop.call_later(_WATCH_SECONDS, self._look, loop)

    def _look(self, loop: asyncio.AbstractEventLoop) -> None:
        now = monotonic()
        for task, since in list(self.reading.items()):
            if now - since < self._transfer_seconds:
                break
            del self.reading[task]
            if task is not None:
                task.cancel()
        for exchange in [each for each in self.waiting if now - each.received_at >= _WATCH_SECONDS]:
            self.watchers[exchange] = loop.create_task(_watch(exchange, self.waiting.pop(exchange)))
        if self.reading or self.waiting:
            self.start(loop)
        else:
            self.loop = None


async def _watch(exchange: Exchange, receive: Receive) -> None:
    """It asks once: middleware that has read the body may repeat it for ever, without waiting."""
    exchange.gone = (await receive())["type"] == "http.disconnect"
