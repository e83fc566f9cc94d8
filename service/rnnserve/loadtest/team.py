"""The processes that make the load. This one only directs them, so that drawing progress delays no request."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection as Pipe
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any

from rnnserve.errors import Error, InputError
from rnnserve.loadtest.figures import Figures, summarise
from rnnserve.loadtest.generator import generate_load
from rnnserve.loadtest.tally import Load, Tally
from rnnserve.loadtest.target import Target, mean_batch_size
from rnnserve.loadtest.workload import Workload

Progress = Callable[[Load, float, Tally], None]  # the second is the seconds since the warm-up ended

_POLL_SECONDS = 0.1
_SPARE_SECONDS = 30  # beyond every timeout, before a process counts as stuck


class Team:
    def __init__(self, target: Target, pipes: list[Pipe]) -> None:
        self._target, self._pipes = target, pipes
        self.interrupted = False

    def prepare(self, workload: Workload) -> None:
        """Raises if the server refuses a trial request in a way that no retry would change."""
        self._tell((self._target, workload))
        deadline = monotonic() + self._target.timeout + _SPARE_SECONDS * len(self._pipes)
        waiting = list(self._pipes)
        while waiting and not self.interrupted:
            for pipe, failure in self._receive(waiting, deadline):
                waiting.remove(pipe)
                if failure and failure.status and failure.status < 500 and failure.status not in (408, 429):
                    raise InputError(f"the server refuses a trial request ({failure.code}): {failure.message}")

    def measure(self, load: Load, progress: Progress) -> Figures | None:
        """None if it was interrupted before the warm-up ended."""
        if self.interrupted:
            return None
        target, tally, running = self._target, Tally(), list(self._pipes)
        batches = [] if load.warmup else [target.count_batches()]
        start = monotonic()
        begin, end = start + load.warmup, start + load.warmup + load.duration
        deadline = end + target.timeout + _SPARE_SECONDS
        stopping = False
        self._tell((load, start))
        while running or (len(batches) < 2 and not self.interrupted):
            now = monotonic()
            if self.interrupted and not stopping:
                stopping = True
                self._tell(None)
            for pipe, report in self._receive(running, deadline):
                if report is None:
                    running.remove(pipe)
                else:
                    tally.add(report)
            if len(batches) < 2 and now >= (begin, end)[len(batches)]:
                batches.append(target.count_batches())
            progress(load, now - begin, tally)
        seconds = tally.seconds if stopping else load.duration
        if not seconds:
            return None
        batches += [target.count_batches() for _ in range(2 - len(batches))]
        return summarise(load, seconds, tally, mean_batch_size(*batches))

    def _tell(self, message: object) -> None:
        with _expecting_life():
            for pipe in self._pipes:
                pipe.send(message)

    def _receive(self, pipes: list[Pipe], deadline: float) -> list[tuple[Pipe, Any]]:
        ready = wait(pipes, _POLL_SECONDS)
        if not ready and monotonic() > deadline:
            raise Error("a load process has stopped answering")
        with _expecting_life():
            return [(pipe, pipe.recv()) for pipe in pipes if pipe in ready]


@contextmanager
def start_team(target: Target, processes: int) -> Iterator[Team]:
    """Meanwhile, SIGINT and SIGTERM only set the team's `interrupted`; a second signal is not held back."""
    context = multiprocessing.get_context("spawn")
    pipes: list[Pipe] = []
    team = Team(target, pipes)

    def interrupt(*_: object) -> None:
        if team.interrupted:
            raise KeyboardInterrupt
        team.interrupted = True

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group; the children inherit this
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        for index in range(processes):
            ours, theirs = context.Pipe()
            process = context.Process(target=generate_load, args=(theirs, index, processes))
            process.start()
            stack.callback(_end, process, ours)
            theirs.close()
            pipes.append(ours)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, interrupt)
        yield team


def _end(process: BaseProcess, pipe: Pipe) -> None:
    process.kill()
    process.join()
    pipe.close()


@contextmanager
def _expecting_life() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise Error("a load process has died; if it ran out of memory, ask for fewer connections") from None
