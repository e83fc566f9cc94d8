"""Runs a coroutine with no task: it starts at once, and goes on in the very call that ends its wait.

A task and a future for each request would cost more than a small model does. The coroutine may await futures too, but
it has no task to cancel, so it cannot use `asyncio.timeout`.
"""

import logging
from asyncio import CancelledError, Future, get_running_loop
from collections.abc import Coroutine, Generator
from functools import partial
from typing import Any

logger = logging.getLogger("rnnserve")


Waiter = Coroutine[Any, Any, None]


def resume(coroutine: Waiter, _: object = None) -> None:
    """Starts it, too. What it awaits is a future, or else takes it as its `waiter` and resumes it later."""
    try:
        awaited = coroutine.send(None)
    except (StopIteration, CancelledError):  # the second, as the loop cancels its tasks and ends
        return
    except Exception:  # whoever ended its wait has others to resume
        logger.exception("a connection failed")
        return
    if awaited is None:  # asyncio.sleep(0)
        get_running_loop().call_soon(resume, coroutine)
    elif isinstance(awaited, Future):
        awaited._asyncio_future_blocking = False  # as a task does, or nothing else could await it
        awaited.add_done_callback(partial(resume, coroutine))
    else:
        awaited.waiter = coroutine


class Wakeup:
    """What one such coroutine awaits, until `wake` is called."""

    waiter: Waiter | None = None

    def __await__(self) -> Generator["Wakeup", None, None]:
        yield self

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter is not None:
            resume(waiter)
