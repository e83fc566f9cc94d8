"""The batcher over the real CPU backend, which a gate can hold so that the order of events is certain."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnserve.backends.contract import Speed
from rnnserve.backends.cpu import CpuBackend
from rnnserve.errors import Error
from rnnserve.formats.builder import chain
from rnnserve.model.batch import Carry
from rnnserve.serving import batcher as batcher_module
from rnnserve.serving.batcher import Batcher
from rnnserve.serving.limits import ByteBudget, Caller, sized_for
from rnnserve.serving.metrics import Metrics
from rnnserve.serving.request import Request
from rnnserve.serving.settings import Settings
from tests.support.chains import BOTH, CHAINS, linear, random_work, recurrent

BATCH_STEPS = 96  # the least that a batcher allows


class Rig:
    def __init__(self, chain_layers=None, executor=None, log=None, **limits):
        self.rng = np.random.default_rng(0)
        self.graph = chain(chain_layers or CHAINS["stack"](self.rng))
        self.cpu = CpuBackend(self.graph, 1)
        self.device, self.kernels, self.speed = "cpu", "rig", limits.pop("speed", None)
        self.gate, self.entered = threading.Event(), threading.Event()
        self.gate.set()
        self.batches = [] if log is None else log
        self.fault = None
        options = Settings(batch_work=1, **limits)
        self.budget = ByteBudget(options)
        self.batcher = Batcher(
            "m", self.graph.signature, self, options, 1, executor or ThreadPoolExecutor(1), Metrics()
        )

    def advance(self, batch, carry):
        self.batches.append(list(batch.lengths))
        self.entered.set()
        assert self.gate.wait(30)
        if self.fault:
            raise self.fault
        return self.cpu.advance(batch, carry)

    def send(self, *lengths, caller=None, work=None, **options):
        request = Request.of(self.graph.signature, *(work or random_work(self.rng, self.graph, lengths)), **options)
        caller = caller or Caller(self.budget)
        caller.received_at = time.monotonic()

        async def run():
            return (await self.batcher.submit(request, caller)).own(request.form)

        return asyncio.ensure_future(run())

    async def hold(self, *lengths):
        """Starts a request, and returns once it is stuck inside the backend."""
        self.gate.clear()
        request = self.send(*lengths)
        assert await asyncio.to_thread(self.entered.wait, 30)
        return request

    async def release(self, *requests):
        await asyncio.sleep(0)
        self.gate.set()
        return await asyncio.gather(*requests, return_exceptions=True)


@pytest.fixture
def never_inline(monkeypatch):
    monkeypatch.setattr(batcher_module, "_INLINE_WORK", 0)
    monkeypatch.setattr(batcher_module, "_INLINE_WORK_ON_ONE_CORE", 0)


def scenario(test):
    def run(never_inline):
        asyncio.run(test())

    return run


def codes(outcomes):
    return [outcome.code if isinstance(outcome, Error) else "ok" for outcome in outcomes]


@scenario
async def test_an_idle_model_runs_at_once_and_what_arrives_meanwhile_shares_a_batch_unpadded():
    rig = Rig()
    first = await rig.hold(2)
    assert codes(await rig.release(first, rig.send(1), rig.send(7, 3), rig.send(12))) == ["ok"] * 4
    assert rig.batches == [[2], [1, 7, 3, 12]]


@settings(max_examples=40)
@given(
    st.sampled_from(["stack", "tokens", "norms", "pool_mean", "pool_max", "pool_final_hidden", "bidirectional"]),
    st.lists(st.lists(st.sampled_from([1, 2, 11, 13, 97, 400]), min_size=1, max_size=30), min_size=1, max_size=5),
    st.sampled_from(["all", "last", "none"]),
)
def test_joining_and_slicing_change_no_bit(name, requests, output_steps):
    rig = Rig(CHAINS[name](np.random.default_rng(1)))
    keep = (lambda _: None) if output_steps == "all" else lambda lengths: [int(output_steps == "last")] * len(lengths)
    works = [random_work(rig.rng, rig.graph, lengths, keep(lengths)) for lengths in requests]

    async def run_together():
        return await asyncio.gather(*(rig.send(work=(batch, Carry.join([carry]))) for batch, carry in works))

    for (batch, carry), (outputs, final) in zip(works, asyncio.run(run_together()), strict=True):
        expected = rig.cpu.advance(batch, carry)
        assert np.isfinite(expected).all()
        assert np.array_equal(outputs, expected) and np.array_equal(final.states, carry.states)
        assert final.positions == carry.positions
    if not rig.graph.signature.runs_whole:
        assert max(map(sum, rig.batches)) <= 2 * BATCH_STEPS


@scenario
async def test_an_overflow_fails_alone():
    rig = Rig([linear(np.random.default_rng(0), 1, 40)] + [linear(np.random.default_rng(0), 40, 40)] * 2)
    first = await rig.hold(1)
    batch, carry = random_work(rig.rng, rig.graph, [2, 3])
    batch.steps[3] = np.inf
    outcomes = await rig.release(first, rig.send(4), rig.send(work=(batch, carry)), rig.send(1))
    assert rig.batches[1] == [4, 2, 3, 1]
    assert codes(outcomes) == ["ok", "ok", "non_finite_output", "ok"]
    assert (outcomes[2].sequence, outcomes[2].step) == (1, 1)


@scenario
async def test_one_step_waits_for_one_slice_of_fifty_thousand():
    rig = Rig()
    await rig.release(await rig.hold(50_000), rig.send(1))
    assert rig.batches[:3] == [[BATCH_STEPS], [1], [BATCH_STEPS]]


@scenario
async def test_short_requests_cannot_starve_a_long_one():
    rig = Rig()
    await rig.release(await rig.hold(3 * BATCH_STEPS), *(rig.send(12) for _ in range(80)))
    assert [len(lengths) for lengths in rig.batches[:6]] == [1, 8, 1, 8, 1, 8]


@scenario
async def test_a_busy_model_takes_turns_with_another_on_one_thread():
    executor, log = ThreadPoolExecutor(1), []
    busy, quiet = Rig(executor=executor, log=log), Rig(executor=executor, log=log)
    long, short = await busy.hold(5000), quiet.send(1)
    await asyncio.sleep(0.01)
    await busy.release(long, short)
    assert log[:3] == [[BATCH_STEPS], [1], [BATCH_STEPS]]


@pytest.mark.parametrize(("limit", "value"), [("max_queued_requests", 8), ("max_queued_work", 1)])
def test_a_full_queue_refuses_at_once_and_recovers(never_inline, limit, value):
    async def run():
        rig = Rig(**{limit: value})
        accepted = [await rig.hold(1), *(rig.send(1) for _ in range(value - 1))]
        with pytest.raises(Error, match=limit) as refusal:
            await rig.send(1)
        assert refusal.value.code == "overloaded"
        assert codes(await rig.release(*accepted)) == ["ok"] * value
        await rig.send(1)

    asyncio.run(run())


@scenario
async def test_late_and_abandoned_work_is_answered_at_once_and_never_run():
    rig = Rig()
    first, caller = await rig.hold(1), Caller(rig.budget)
    late, abandoned, wanted = rig.send(2, timeout_ms=1), rig.send(3, caller=caller), rig.send(4)
    caller.gone = True
    assert codes(await asyncio.gather(late, abandoned, return_exceptions=True)) == ["deadline_exceeded", "disconnected"]
    assert codes(await rig.release(first, wanted)) == ["ok", "ok"]
    assert rig.batches == [[1], [4]]


@scenario
async def test_a_long_request_stops_between_slices_once_its_caller_has_gone():
    rig = Rig()
    (await rig.hold(5000)).cancel()
    await rig.release(rig.send(1))
    assert rig.batches == [[BATCH_STEPS], [1]]
    assert rig.batcher.queued == 0


@scenario
async def test_running_out_of_memory_fails_that_batch_only():
    rig = Rig()
    rig.fault = MemoryError()
    assert codes(await rig.release(rig.send(500))) == ["overloaded"]
    rig.fault = None
    assert codes(await rig.release(rig.send(500))) == ["ok"]


@pytest.mark.parametrize("why", ["deadline", "gone"])
def test_a_whole_sequence_that_nobody_waits_for_is_stopped(never_inline, why):
    async def scenario():
        rig = Rig([recurrent(np.random.default_rng(0), "lstm", 8, 512, BOTH)])
        work, caller = random_work(rig.rng, rig.graph, [20_000], [1]), Caller(rig.budget)
        carries, advance = [], rig.cpu.advance
        rig.cpu.advance = lambda batch, carry: (carries.append((carry, carry.states.copy())), advance(batch, carry))[1]
        request = rig.send(work=work, caller=caller, timeout_ms=100 if why == "deadline" else None)
        assert await asyncio.to_thread(rig.entered.wait, 30)
        caller.gone = why == "gone"
        with pytest.raises(Error):
            await request
        short, carry = random_work(rig.rng, rig.graph, [3])
        expected = advance(short, Carry.join([carry]))
        assert np.array_equal((await rig.send(work=(short, carry)))[0], expected)
        (abandoned, before), _ = carries
        assert np.array_equal(abandoned.states[0, 512:1024], before[0, 512:1024])  # the reverse pass never ended

    asyncio.run(scenario())


@scenario
async def test_a_slice_on_a_gpu_bounds_the_steps_of_one_sequence():
    rig = Rig(speed=Speed(1e9, 500, []))
    assert codes(await rig.release(rig.send(23))) == ["ok"]
    assert rig.batches == [[5]] * 4 + [[3]]


def test_default_limits_follow_a_gpus_speed_and_stated_ones_stay(rng):
    signature = chain(CHAINS["stack"](rng)).signature
    speed = Speed(100 * 3e10 / signature.work_per_step, 1e6, [])  # as fast as a hundred cores
    sized, usual = sized_for(Settings(max_request_work=5e9), signature, speed), Settings()
    assert sized.max_request_work == 5e9
    assert sized.max_queued_work == pytest.approx(100 * usual.max_queued_work)
    assert 32 * sized.batch_work == pytest.approx(100 * usual.batch_work)
    assert sized_for(usual, signature, None) == usual


def test_batches_that_run_on_the_event_loop_still_refuse_early_and_drop_what_has_expired(monkeypatch):
    monkeypatch.setattr(batcher_module, "usable_cores", lambda: 1)

    async def run():
        rig = Rig(executor=object())  # which nothing can be run on
        rig.cpu.advance = lambda *work, advance=rig.cpu.advance: (time.sleep(0.01), advance(*work))[1]
        ahead = [rig.send(12) for _ in range(800)]  # a second's work
        late = rig.send(12, timeout_ms=200)
        await ahead[200]
        with pytest.raises(Error, match="the queue ahead would take"):
            await rig.send(12, timeout_ms=20)
        with pytest.raises(Error, match="not finished within"):
            await late
        assert not ahead[-20].done()
        await asyncio.gather(*ahead)

    asyncio.run(run())


@scenario
async def test_a_failed_request_is_freed_with_no_collection():
    rig = Rig([linear(np.random.default_rng(0), 1, 4)])
    batch, carry = random_work(rig.rng, rig.graph, [3])
    batch.steps[1], steps = np.inf, weakref.ref(batch.steps)
    caller, request = Caller(rig.budget), Request.of(rig.graph.signature, batch, carry)
    caller.received_at = time.monotonic()
    gc.disable()
    try:
        with suppress(Error):
            await rig.batcher.submit(request, caller)
        del batch, request
        await asyncio.sleep(0.05)  # for the thread to let go of it
        assert steps() is None
    finally:
        gc.enable()
