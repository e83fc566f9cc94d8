"""One connection to the server, and in stream mode the stream that goes with it."""

import asyncio
import secrets
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

import httpx

from rnnserve.loadtest.target import Target, explain, read_failure
from rnnserve.loadtest.workload import Body, Workload

_CLOSING_SECONDS = 3.0


class Failure(NamedTuple):
    code: str
    message: str
    status: int | None = None


class Connection:
    """Has an httpx transport to itself: a shared pool walks all its connections several times for each request."""

    def __init__(self, target: Target, workload: Workload) -> None:
        self._target, self._workload = target, workload
        self._transport = httpx.AsyncHTTPTransport(verify=target.tls, limits=httpx.Limits(keepalive_expiry=None))
        route = f"streams/loadtest-{secrets.token_hex(8)}" if workload.stream else "infer"
        self._url = httpx.URL(f"{target.model_url}/{route}")
        self._headers = httpx.Headers(target.headers)
        self._position: int | None = None  # None unless the stream is open, at a known place
        self._has_stream = False

    async def send(self, body: Body, due: float) -> Failure | None:
        """Gives up one timeout after `due`, a time.monotonic()."""
        try:
            async with asyncio.timeout(due + self._target.timeout - monotonic()):
                return await (self._send_chunk(body) if self._workload.stream else self._ask("POST", body.content))
        except TimeoutError:
            return Failure("timeout", f"no reply within {self._target.timeout:g} s (--timeout)")
        except (httpx.HTTPError, OSError) as error:
            return Failure("connection", explain(error))

    async def close(self) -> None:
        if self._has_stream:
            with suppress(httpx.HTTPError, OSError):  # a stream that is left behind expires
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await self._ask("DELETE", b"")
        await self._transport.aclose()

    async def _send_chunk(self, body: Body) -> Failure | None:
        position, self._position = self._position, None  # unknown, should no reply come
        limit = self._workload.max_position
        if position is None or (limit is not None and position + body.steps > limit):
            self._has_stream, position = True, 0
            if failure := await self._ask("PUT", b'{"reset":true}'):
                return failure
        failure = await self._ask("POST", b'{"position":%d,%s' % (position, body.content[1:]))
        if failure is None:
            self._position = position + body.steps
        elif failure.code in ("overloaded", "deadline_exceeded"):
            self._position = position
        return failure

    async def _ask(self, method: str, content: bytes) -> Failure | None:
        request = httpx.Request(method, self._url, headers=self._headers, content=content)
        response = await self._transport.handle_async_request(request)
        try:
            await response.aread()
        finally:
            await response.aclose()
        return None if response.is_success else Failure(*read_failure(response), response.status_code)


async def try_once(target: Target, workload: Workload) -> Failure | None:
    """Sends the longest body."""
    connection = Connection(target, workload)
    try:
        return await connection.send(max(workload.bodies, key=lambda body: body.steps), monotonic())
    finally:
        await connection.close()
