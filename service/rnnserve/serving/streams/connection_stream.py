"""A stream that one connection holds, and no store."""

from rnnserve.model.batch import Carry
from rnnserve.model.signature import Signature
from rnnserve.model.state import State
from rnnserve.serving.limits import Caller
from rnnserve.serving.registry import Served
from rnnserve.serving.request import Answer, Request
from rnnserve.serving.settings import Settings
from rnnserve.serving.streams import rules
from rnnserve.serving.streams.entry import NO_DIGEST, Entry


class ConnectionStream:
    """Takes one request at a time."""

    def __init__(self, signature: Signature, settings: Settings) -> None:
        self._settings = settings
        self.entry = rules.first_entry(signature, None)

    def set_state(self, signature: Signature, state: State) -> None:
        self.entry = rules.first_entry(signature, state)

    async def advance(
        self, served: Served, request: Request, caller: Caller, position: int | None, state: State | None
    ) -> Answer:
        """Runs from `state` if there is one. If the chunk fails, the state is not set either."""
        entry = self.entry if state is None else rules.first_entry(served.signature, state)
        digest = NO_DIGEST if position is None else await rules.digest_of(request, position)
        if position is not None and digest == entry.digest:
            return await rules.repeat(served, entry, request, caller)
        rules.start_from(entry, request, position)
        answer = await served.batcher.submit(request, caller)
        self.entry = rules.advanced(entry, digest, request, answer, self._settings)
        return answer

    def start(self, request: Request, position: int | None, state: State | None) -> None:
        """For work that `finish` then records. It cannot be repeated as a chunk can."""
        entry = self.entry if state is None else rules.first_entry(request.form.signature, state)
        rules.start_from(entry, request, position)

    def finish(self, signature: Signature, carry: Carry) -> None:
        self.entry = Entry.opened(signature, carry.states[0].tobytes(), carry.positions[0])
