"""The path of every request for inference: read, hold, run and write. Routes differ in their codec."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from rnnserve.errors import InputError
from rnnserve.serving.generating import generate
from rnnserve.serving.limits import Caller
from rnnserve.serving.registry import Served
from rnnserve.serving.request import Answer, Request
from rnnserve.serving.service import INLINE_BYTES, Service

Asker = TypeVar("Asker", bound=Caller)
Asker_contra = TypeVar("Asker_contra", bound=Caller, contravariant=True)
Reply = TypeVar("Reply")
Reply_co = TypeVar("Reply_co", covariant=True)


class Codec(Protocol[Asker_contra, Reply_co]):
    def read(self, caller: Asker_contra, /) -> Request | Awaitable[Request]:
        """Checked against the model and the limits. A large one is read on a thread."""

    def write(self, request: Request, answer: Answer, /) -> Reply_co:
        """May run on any thread."""


def run_alone(served: Served, request: Request, caller: Caller) -> Awaitable[Answer]:
    """From the request's own states."""
    if request.generation is None:
        return served.batcher.submit(request, caller)
    return generate(served.batcher, request, caller)


async def infer(
    service: Service,
    served: Served,
    codec: Codec[Asker, Reply],
    caller: Asker,
    run: Callable[[Served, Request, Asker], Awaitable[Answer]] = run_alone,
    check_weights: Callable[[Served, Asker], Awaitable[None]] | None = None,
) -> Reply:
    """A stream gives the last two. What is held of the budget is the caller's to release."""
    try:
        request = codec.read(caller)
        if not isinstance(request, Request):
            request = await request
    except InputError as error:
        if check_weights and error.step is not None:  # the steps may have been right for the stream's old weights
            await check_weights(served, caller)
        raise
    size = request.form.size
    caller.hold(size)
    answer = await run(served, request, caller)
    if size <= INLINE_BYTES:
        return codec.write(request, answer)
    return await service.off_loop(codec.write, request, answer)
