"""Load that costs little enough to share two cores with the server: ready-made bytes on bare sockets.

Replies are kept, each distinct one once, and compared with the reference when the clock has stopped.
"""

import asyncio
import json
from collections import Counter
from itertools import count
from time import monotonic
from typing import NamedTuple

import httptools
import numpy as np

from tests.support.chains import assert_close
from tests.support.raw_http import post

TOLERANCE = 2e-5
_PATIENCE_SECONDS = 90  # beyond the server's default deadline


class Reply(NamedTuple):
    request: int
    status: int  # 0 if the connection failed
    body: bytes
    has_retry_after: bool = False

    @property
    def code(self):
        return json.loads(self.body).get("code", "ok") if self.status else self.body.decode()


def infer_request(model, sequences, **fields):
    body = {"sequences": [sequence.tolist() for sequence in sequences], **fields}
    return post(f"/v1/models/{model}/infer", json.dumps(body).encode())


def random_steps(rng, length, width):
    return rng.normal(size=(length, width)).round(3)


def is_right(body, expected):
    """`expected` is the reference's Result."""
    reply = json.loads(body)
    try:
        for actual, wanted in zip(reply["outputs"], expected.outputs, strict=True):
            assert_close(actual, wanted, TOLERANCE)
        for actual, wanted in zip(reply["final_states"], expected.final_states, strict=True):
            assert_close(np.concatenate(actual["hidden"]), np.concatenate(wanted.hidden), TOLERANCE)
            assert (actual["position"], actual["fingerprint"]) == (wanted.position, wanted.fingerprint)
    except AssertionError:
        return False
    return True


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self._parser, self._answer = transport, httptools.HttpResponseParser(self), None

    def ask(self, request):
        self._parts, self._has_retry_after = [], False
        self._answer = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._answer

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_header(self, name, _):
        self._has_retry_after |= name.lower() == b"retry-after"

    def on_body(self, body):
        self._parts.append(body)

    def on_message_complete(self):
        self._answer.set_result((self._parser.get_status_code(), b"".join(self._parts), self._has_retry_after))
        if not self._parser.should_keep_alive():
            self.transport.close()

    def connection_lost(self, _):
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionResetError())


class Traffic:
    """Sends `requests` in turn."""

    def __init__(self, server, requests):
        self._port, self._requests = server.port, requests
        self._numbers, self._idle = count(), []
        self.replies = Counter()
        self.successes = []  # (when it was due, when it was answered)
        self.lateness = []  # open loop: from due to sent
        self.stopped = False

    async def closed_loop(self, concurrency, seconds=float("inf"), pause=0):
        async def keep_sending():
            while not self.stopped and monotonic() < self.start + seconds:
                await self._send(monotonic())
                await asyncio.sleep(pause)

        self.start = monotonic()
        await asyncio.gather(*(keep_sending() for _ in range(concurrency)))
        return self._finish()

    async def open_loop(self, rate, seconds):
        self.start = monotonic()
        async with asyncio.TaskGroup() as tasks:
            for number in range(round(rate * seconds)):
                due = self.start + number / rate
                await asyncio.sleep(due - monotonic())
                self.lateness.append(monotonic() - due)
                tasks.create_task(self._send(due))
        return self._finish()

    def throughput(self, begin, end):
        return sum(begin <= answered - self.start < end for _, answered in self.successes) / (end - begin)

    def latency_ms(self, rank):
        return 1000 * np.percentile([answered - due for due, answered in self.successes] or [np.nan], rank)

    def count(self, condition):
        return sum(times for reply, times in self.replies.items() if condition(reply))

    def outcomes(self):
        totals = Counter()
        for reply, times in self.replies.items():
            totals[f"{reply.status} {reply.code}"] += times
        return ", ".join(f"{times} x {outcome}" for outcome, times in totals.most_common())

    async def _send(self, due):
        index = next(self._numbers) % len(self._requests)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                connection = await self._connection()
                reply = Reply(index, *await connection.ask(self._requests[index]))
            self._idle.append(connection)
        except OSError as error:
            reply = Reply(index, 0, type(error).__name__.encode())
        self.replies[reply] += 1
        if reply.status == 200:
            self.successes.append((due, monotonic()))

    async def _connection(self):
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        return (await asyncio.get_running_loop().create_connection(_Connection, "127.0.0.1", self._port))[1]

    def _finish(self):
        for connection in self._idle:
            connection.transport.close()
        return self
