"""`Streams` on a real model and a real store, with no HTTP, and with time and interleaving in the test's hands."""

import asyncio
import time

import numpy as np

from rnnserve.model.request.prepare import prepare
from rnnserve.serving.limits import Caller, Tally
from rnnserve.serving.request import Request
from rnnserve.serving.settings import Settings
from rnnserve.serving.streams.memory import MemoryStore


class Rig:
    TTL_S = 10_000
    CAP = 3
    KEPT_STEPS = 3  # the outputs of a longer chunk are not kept

    def __init__(self, service, valkey, run):
        self.service, self.streams, self.valkey, self.run = service, service.streams, valkey, run
        self.served = service.registry.get("net")
        self._now = 0
        if valkey is None:
            self.streams.store = MemoryStore(
                Settings(stream_ttl_s=self.TTL_S, max_streams=self.CAP), Tally(), lambda: self._now
            )

    def wait(self, seconds):
        """Valkey's clock cannot be moved, so every time that it holds is moved back."""
        self._now += seconds
        if self.valkey is not None:
            client = self.valkey.client
            for member in client.zrange("rnnserve:streams", 0, -1):
                client.zincrby("rnnserve:streams", -1000 * seconds, member)
            for key in client.scan_iter():
                assert client.pttl(key) > 0, "a key would stay for ever"
                client.pexpire(key, client.pttl(key) - 1000 * seconds)

    def request(self, steps, timeout_ms=None):
        signature = self.served.signature
        return Request.of(signature, *prepare(signature, np.array(steps, np.float32), [len(steps)]), timeout_ms)

    def caller(self, caller=None):
        caller = caller or Caller(self.service.budget)
        caller.received_at = time.monotonic()
        return caller

    async def chunk(self, name, steps, position, caller=None):
        request = self.request(steps)
        request.positions = [position]
        outputs, carry = (await self.streams.advance(name, self.served, request, self.caller(caller))).own(request.form)
        return outputs, carry.positions[0]

    async def sequence(self, name, steps, start=False, end=False, timeout_ms=None, streams=None):
        request, advance = self.request(steps, timeout_ms), (streams or self.streams).advance_sequence
        return (await advance(name, self.served, request, self.caller(), start=start, end=end)).own(request.form)[0]

    def whole(self, steps):
        result = self.served.model.run([steps])
        return result.outputs[0], result.final_states[0]

    async def in_flight(self, request):
        """Starts `request`, and holds it between its batch and its write. Await the function returned to go on."""
        batcher, computed, released = self.served.batcher, asyncio.Event(), asyncio.Event()

        async def run_and_wait(*arguments):
            del batcher.submit
            outcome = await batcher.submit(*arguments)
            computed.set()
            await released.wait()
            return outcome

        batcher.submit = run_and_wait
        task = asyncio.create_task(request)
        await asyncio.wait_for(computed.wait(), 30)

        async def finish():
            released.set()
            return await task

        return finish
