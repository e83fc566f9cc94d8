"""What happens to every request between its connection and its route: access, decompression, errors, accounting."""

import logging
import re
import secrets
from collections.abc import Sequence
from itertools import count
from time import monotonic

from starlette.routing import BaseRoute

from rnnserve.api.access import PROBES, KeyCheck
from rnnserve.api.exchange import Exchange, Reply, body_too_large, error_reply, reportable
from rnnserve.api.inflate import decompress
from rnnserve.api.origins import OriginCheck
from rnnserve.api.route_table import KEPT_PATH_LETTERS, RouteTable
from rnnserve.errors import UnavailableError
from rnnserve.serving.service import Service

logger = logging.getLogger("rnnserve")

_CLIENT_ID = re.compile(rb"[\w.:=+/-]{1,128}")


class Gateway:
    def __init__(self, routes: Sequence[BaseRoute], service: Service, key: KeyCheck | None) -> None:
        self.service = service
        self.short_cut = False  # whether `serve` may leave FastAPI out
        self._key, self._origins = key, OriginCheck(service.settings, key is not None)
        self._ids = map((secrets.token_hex(4).encode() + b"-%d").__mod__, count(1))
        self._count_request, self._logs = service.metrics.count_request, service.settings.access_log
        self._routes = RouteTable(routes)

    def admit(self, exchange: Exchange, length: int, over_capacity: bool, on_loopback: bool = True) -> None:
        """Raises for a request that its headers alone rule out."""
        settings = self.service.settings
        if over_capacity and exchange.path not in PROBES and exchange.path != "/metrics":
            message = f"the server has its limit of {settings.max_connections} connections (max_connections)"
            raise UnavailableError(f"{message}; retry shortly", code="overloaded")
        self._origins.check(exchange.headers, on_loopback)
        if self._key:
            self._key.check(exchange.path, exchange.headers.get(b"authorization", b""))
        if length > settings.max_body_bytes:
            raise body_too_large(settings, f"{length}")

    def identify(self, exchange: Exchange) -> None:
        given = exchange.headers.get(b"x-request-id")
        exchange.id = given if given and _CLIENT_ID.fullmatch(given) else next(self._ids)

    async def answer(self, exchange: Exchange) -> Reply:
        """Never raises."""
        self.identify(exchange)
        try:
            if exchange.refusal is not None:
                raise exchange.refusal
            if b"content-encoding" in exchange.headers:
                await decompress(exchange)
            find = self._routes.find_known if len(exchange.path) <= KEPT_PATH_LETTERS else self._routes.find
            endpoint, arguments, exchange.version = find(exchange.method, exchange.path)
            reply = await endpoint(exchange, *arguments)
        except Exception as error:
            reply = error_reply(reportable(error, exchange, f"{exchange.method} {exchange.path!r}"))
        seconds = monotonic() - exchange.received_at
        if exchange.model or reply.code != "ok":  # probes and scrapes would drown the rest
            self._count_request(exchange.model, reply.code, seconds)
        if self._logs:
            _log(exchange, reply, seconds)
        return reply


def _log(exchange: Exchange, reply: Reply, seconds: float) -> None:
    facts = {
        "request_id": exchange.id.decode(),
        "method": exchange.method,
        "path": exchange.path[:300],
        "status": reply.status_code,
        "code": reply.code,
        "milliseconds": round(seconds * 1000, 3),
    }
    logger.info("%(method)s %(path)r %(status)d %(code)s %(milliseconds).3f ms", facts, extra=facts)
