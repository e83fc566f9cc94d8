"""One process's share of the load."""

import asyncio
import gc
import resource
import selectors
from contextlib import suppress
from itertools import cycle
from math import ceil
from multiprocessing.connection import Connection as Pipe
from time import monotonic

from rnnserve.loadtest.connection import Connection, Failure, try_once
from rnnserve.loadtest.tally import Load, Tally
from rnnserve.loadtest.target import Target
from rnnserve.loadtest.workload import Workload

_REPORT_SECONDS = 0.2
_RECONNECT_SECONDS = 0.05  # so that a closed loop does not spin on a server that is down


def generate_load(pipe: Pipe, index: int, processes: int) -> None:
    """Receives a target and a workload, then (load, start) for each run, or None to stop one early.

    Sends how a trial request failed, or None; then each run's tallies, and None after them. Ends when the pipe closes.
    """
    with suppress(ValueError, OSError):  # the usual soft limit is 1,024 files, or 256
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else min(hard, 1 << 20)), hard))
    selector = _WaitingSelector()
    with (
        suppress(EOFError, ConnectionError),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        target, workload = pipe.recv()
        pipe.send(runner.run(try_once(target, workload)))  # this also has httpx finish its imports
        gc.freeze()
        while True:
            if order := pipe.recv():
                load, start = order
                runner.run(_Run(target, workload, load, start, index, processes, selector).report_to(pipe))
                pipe.send(None)


class _WaitingSelector(selectors.DefaultSelector):
    """Adds up the time that the event loop has nothing to do. CPU time would miss a wait for a free core."""

    window = (0.0, 0.0)
    waited = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if ready := super().select(0):
            return ready
        if timeout == 0:
            return []
        before = monotonic()
        ready = super().select(timeout)
        self.waited += max(0.0, min(monotonic(), self.window[1]) - max(before, self.window[0]))
        return ready


class _Run:
    def __init__(
        self,
        target: Target,
        workload: Workload,
        load: Load,
        start: float,
        index: int,
        processes: int,
        selector: _WaitingSelector,
    ) -> None:
        self._target, self._workload, self._load = target, workload, load
        self._index, self._processes, self._selector = index, processes, selector
        self._start, self._begin, self._end = start, start + load.warmup, start + load.warmup + load.duration
        selector.window, selector.waited = (self._begin, self._end), 0.0
        first = index * len(workload.bodies) // processes
        self._bodies = cycle(workload.bodies[first:] + workload.bodies[:first])
        self._most_connections = len(range(index, load.connections, processes))
        self._connections: list[Connection] = []
        self._tally = Tally()

    async def report_to(self, pipe: Pipe) -> None:
        rate = self._load.rate
        sending = asyncio.create_task(self._closed_loop() if rate is None else self._open_loop(rate))
        try:
            while not sending.done():
                await asyncio.wait([sending], timeout=_REPORT_SECONDS)
                if (seconds := min(monotonic(), self._end) - self._begin) > 0:
                    self._tally.seconds = seconds
                    self._tally.busy[self._index] = 1 - self._selector.waited / seconds
                pipe.send(self._tally)
                self._tally = Tally()
                if pipe.poll():
                    break
        finally:
            sending.cancel()
            with suppress(asyncio.CancelledError):
                await sending
            await asyncio.gather(*(connection.close() for connection in self._connections))

    async def _closed_loop(self) -> None:
        async def keep_sending(connection: Connection) -> None:
            while (now := monotonic()) < self._end:
                failure = await self._send(connection, now)
                if failure and failure.code == "connection":
                    await asyncio.sleep(_RECONNECT_SECONDS)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._most_connections):
                tasks.create_task(keep_sending(self._connect()))

    async def _open_loop(self, rate: float) -> None:
        """Requests are evenly spaced, and the processes take turns."""
        idle: asyncio.LifoQueue[Connection] = asyncio.LifoQueue()

        def due_at(number: int) -> float:
            due = self._start + (number * self._processes + self._index) / rate
            return due if number < first_measured else max(due, self._begin)  # however it was rounded

        def due_before(moment: float) -> int:
            return max(0, ceil(((moment - self._start) * rate - self._index) / self._processes - 1e-6))

        async def send(connection: Connection, due: float) -> None:
            await self._send(connection, due)
            idle.put_nowait(connection)

        number, first_measured, total = 0, due_before(self._begin), due_before(self._end)
        async with asyncio.TaskGroup() as tasks:
            while number < total:
                if (early := due_at(number) - monotonic()) > 0:
                    await asyncio.sleep(early)
                if idle.empty() and len(self._connections) < self._most_connections:
                    idle.put_nowait(self._connect())
                self._tally.held_back += idle.empty() and number >= first_measured
                connection = await idle.get()
                # What has used half its time would only time out, and keep later requests from their turn.
                first_fresh = min(total, due_before(monotonic() - self._target.timeout / 2))
                if (missed := first_fresh - max(number, first_measured)) > 0:
                    self._tally.fail("not_sent", "still waiting to be sent after half of --timeout", missed)
                number = max(number, first_fresh)
                if number < total:
                    tasks.create_task(send(connection, due_at(number)))
                number += 1

    def _connect(self) -> Connection:
        self._connections.append(Connection(self._target, self._workload))
        return self._connections[-1]

    async def _send(self, connection: Connection, due: float) -> Failure | None:
        body = next(self._bodies)
        failure = await connection.send(body, due)
        now, tally = monotonic(), self._tally
        if failure is None:
            if self._begin <= now < self._end:
                tally.replies += 1
                tally.steps += body.steps
            if due >= self._begin:
                tally.latencies.append(now - due)
        elif now >= self._begin:  # also one from the warm-up, or a server that hangs then would show no error
            tally.fail(failure.code, failure.message)
        return failure
