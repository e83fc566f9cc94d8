"""A stream object never loses or doubles a step, whatever happens between it and the server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rnnserve
from tests.client.relay import CUT_REPLY, LOSE_REPLY, LOSE_REQUEST, STALL, run_relay
from tests.support.server import serve
from tests.support.valkey import run_valkey


def assert_equals_whole(model, steps, outputs, state, **options):
    expected = model.run([steps], **options)
    np.testing.assert_array_equal(np.concatenate(outputs), expected.outputs[0], strict=True)
    assert state == expected.final_states[0]


def test_chunks_with_timespans_equal_the_whole(client, local, rng):
    steps, timespans = rng.normal(size=(9, 1)), rng.uniform(0, 2, 9)
    with client.stream("co2-cfc") as stream:
        outputs = [stream.send(steps[a:b], timespans=timespans[a:b]) for a, b in [(0, 1), (1, 7), (7, 9)]]
        assert_equals_whole(local["co2-cfc"], steps, outputs, stream.state(), timespans=[timespans])
        assert stream.send([[1]], output_steps="last").shape == (1,)
        assert stream.send([[1]], output_steps="none") is None and stream.position == 11
    with pytest.raises(rnnserve.NotFoundError) as raised:
        stream.send([[1]])
    assert raised.value.code == "stream_not_found"


@pytest.mark.parametrize("name", ["sensor é #1?", ".."])
def test_a_named_stream_is_attached_moved_and_reset(client, local, name):
    tokens = np.array([3, 1, 4, 1, 5, 8])
    outputs = [client.stream("tokens", name).send(tokens[:2])]
    with pytest.raises(rnnserve.ConflictError) as raised:
        client.stream("tokens", name)
    assert (raised.value.code, raised.value.position) == ("stream_exists", 2)
    attached = client.attach("tokens", name)
    outputs.append(attached.send(tokens[2:3]))
    with client.stream("tokens", state=attached.state()) as moved:
        outputs.append(moved.send(tokens[3:].tolist()))
        assert_equals_whole(local["tokens"], tokens, outputs, moved.state())
    with client.stream("tokens", name, reset=True) as fresh:
        assert fresh.position == fresh.state().position == 0


def test_a_refused_chunk_changes_nothing(client, local, rng):
    steps = rng.normal(size=(4, 3))
    with client.stream("stack") as stream:
        outputs = [stream.send(steps[:2])]
        with pytest.raises(rnnserve.InputError, match="NaN") as raised:
            stream.send([[0, 0, 0], [0, np.nan, 0]])
        assert (raised.value.step, stream.position) == (1, 2)
        outputs.append(stream.send(steps[2:]))
        assert_equals_whole(local["stack"], steps, outputs, stream.state())


def test_lost_requests_and_replies_are_retried_once_each(connect, server, relay, local, rng):
    steps = rng.normal(size=(4, 3))
    relay.faults += [LOSE_REPLY, None, LOSE_REPLY, None, LOSE_REQUEST, None, CUT_REPLY, None, STALL, None]
    with connect(relay.url, timeout_s=1) as client, client.stream("stack") as stream:
        outputs = [stream.send(step[None]) for step in steps]
        assert not relay.faults
        assert_equals_whole(local["stack"], steps, outputs, stream.state())
        relay.faults += [LOSE_REPLY]
    assert server.http.get(f"/v1/models/stack/streams/{stream.id}").status_code == 404


def test_after_an_unknown_outcome_the_same_chunk_is_safe_and_another_is_refused(connect, relay, local, rng):
    steps = rng.normal(size=(3, 3))
    with connect(relay.url, retries=0) as client, client.stream("stack") as stream:
        relay.faults += [LOSE_REPLY]
        with pytest.raises(rnnserve.UnavailableError):
            stream.send(steps[:2])
        with pytest.raises(rnnserve.ConflictError) as raised:
            stream.send(steps[2:])
        assert (raised.value.code, raised.value.position, stream.position) == ("wrong_position", 2, 0)
        outputs = [stream.send(steps[:2]), stream.send(steps[2:])]
        assert_equals_whole(local["stack"], steps, outputs, stream.state())


def test_a_failure_to_close_does_not_hide_the_first_error(connect, relay):
    with connect(relay.url, retries=0) as client, pytest.raises(rnnserve.InputError), client.stream("gru") as stream:
        relay.faults += [None, LOSE_REQUEST]
        stream.send([[1]])


def test_equal_chunks_sent_at_once_all_count(server):
    with rnnserve.Client(server.url) as client, client.stream("gru") as stream, ThreadPoolExecutor(4) as pool:
        list(pool.map(stream.send, [[[1, 2, 3]]] * 12))
        assert stream.position == stream.state().position == 12

    async def send_all():
        async with rnnserve.AsyncClient(server.url) as client, await client.stream("gru") as stream:
            await asyncio.gather(*(stream.send([[1, 2, 3]]) for _ in range(12)))
            return stream.position, (await stream.state()).position

    assert asyncio.run(send_all()) == (12, 12)


def test_streams_outlive_a_killed_replica(zoo, local, rng):
    sequences = rng.normal(size=(4, 60, 3))
    sent = []

    def feed(steps):
        with client.stream("stack") as stream:
            outputs = []
            for chunk in np.split(steps, 20):
                outputs.append(stream.send(chunk))
                sent.append(stream.id)
                if len(sent) >= 20 and doomed.process.poll() is None:
                    doomed.process.kill()  # while other threads' chunks are on their way
            return outputs, stream.state()

    def choose():
        """As a balancer does, it notices the death late."""
        after_death.append(doomed.process.poll() is not None)
        return survivor if sum(after_death) > 8 or len(after_death) % 2 else doomed

    after_death = []
    with (
        run_valkey() as valkey,
        serve(zoo[0] / "stack", "--stream-store", valkey.url) as survivor,
        serve(zoo[0] / "stack", "--stream-store", valkey.url) as doomed,
        run_relay(choose) as relay,
        rnnserve.Client(relay.url) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        for steps, (outputs, state) in zip(sequences, pool.map(feed, sequences), strict=True):
            assert_equals_whole(local["stack"], steps, outputs, state)
    assert len(relay.arrivals) > 4 * 23  # so some were retries


def test_an_id_that_is_not_unicode_is_refused_rather_than_merged_with_others(client):
    with pytest.raises(rnnserve.InputError, match="Unicode"):
        client.stream("gru", "sensor-\udc80")
