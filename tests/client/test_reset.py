"""After `reset`, a stream answers as a new one would."""

import shutil
import signal

import numpy as np
import pytest

import rnnserve
from tests.client.relay import LOSE_REPLY, LOSE_REQUEST
from tests.support.server import serve, wait_for
from tests.support.zoo import save_gru

STEPS = np.random.default_rng(0).normal(size=(4, 3))


def assert_starts(stream, model, state=None):
    expected = model.run([STEPS], initial_states=[state])
    assert np.isfinite(expected.outputs[0]).all()
    assert stream.position == expected.final_states[0].position - len(STEPS)
    np.testing.assert_array_equal(stream.send(STEPS), expected.outputs[0], strict=True)
    assert stream.state() == expected.final_states[0]


def test_each_episode_starts_from_the_initial_state_or_a_given_one(client, local):
    model = local["stack"]
    state = model.run([STEPS[:3]]).final_states[0]
    with client.stream("stack", state=state) as stream:
        for start in (None, None, state, state.to_dict(), None):
            stream.reset(start)
            assert_starts(stream, model, start)
        assert client.attach("stack", stream.id).position == 4
        stream.close()
        stream.reset()
        assert_starts(stream, model)


def test_a_refused_state_changes_nothing(client, local):
    with client.stream("stack") as stream:
        stream.send(STEPS)
        with pytest.raises(rnnserve.InputError):
            stream.reset({"hidden": [[1.0]]})
        assert_starts(stream, local["stack"], local["stack"].run([STEPS]).final_states[0])


@pytest.mark.parametrize("fault", [LOSE_REQUEST, LOSE_REPLY])
def test_an_unanswered_chunk_is_forgotten_and_an_unanswered_reset_is_repeated(connect, relay, local, fault):
    with connect(relay.url, retries=1) as client, client.stream("stack") as stream:
        stream.send(STEPS)
        relay.faults += [fault] * 5
        with pytest.raises(rnnserve.UnavailableError):
            stream.send(STEPS[:1])
        with pytest.raises(rnnserve.UnavailableError):
            stream.reset()
        stream.reset()
        assert not relay.faults
        assert_starts(stream, local["stack"])


def test_the_last_chunks_labels_and_extra_outputs_are_forgotten(connect, relay):
    reply = b'{"outputs": [[1]], "extra_outputs": {"value": [[2]]}, "labels": ["left"], "position": 1}'
    with connect(relay.url) as client, client.stream("stack") as stream:
        relay.faults += [(200, {}, reply)]
        stream.send(STEPS[:1])
        assert stream.labels and stream.extra_outputs
        stream.reset()
        assert (stream.labels, stream.extra_outputs) == (None, {})


def test_versions_and_reloads(connect, tmp_path):
    def publish(number, seed):
        save_gru(tmp_path / ".draft", seed=seed)
        shutil.rmtree(folder := tmp_path / "gru" / str(number), ignore_errors=True)
        return rnnserve.load((tmp_path / ".draft").rename(folder), "cpu")

    def reload(model):
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: client.info("gru")["fingerprint"] == model.fingerprint)

    (tmp_path / "gru").mkdir()
    first = publish(1, seed=1)
    with serve(tmp_path) as server, connect(server.url) as client:
        pinned, free = client.stream("gru", version=1), client.stream("gru")
        assert_starts(pinned, first)
        assert_starts(free, first)

        reload(second := publish(2, seed=2))
        pinned.reset()
        assert_starts(pinned, first)
        free.reset(state := free.state())
        assert_starts(free, first, state)
        free.reset()
        assert_starts(free, second)

        reload(replaced := publish(2, seed=3))
        with pytest.raises(rnnserve.ConflictError) as raised:
            free.send(STEPS)
        assert raised.value.code == "model_changed"
        free.reset()
        assert_starts(free, replaced)
