"""Seeded random histories, against a stream that is only a list of the steps it has taken."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest

from rnnserve.errors import Error
from tests.serving.streams.rig import Rig
from tests.support.streams import OVERFLOWING, random_steps

NAMES = ["a", "b", "a b", "\r\n*é"]


@dataclass
class Simple:
    steps: list = field(default_factory=list)
    last_chunk: list | None = None
    idle_s: int = 0


class History:
    def __init__(self, rig):
        self.rig = rig
        self.open_streams = {}
        self.seen = set()

    def refused(self, request, code, position=None):
        with pytest.raises(Error) as caught:
            self.rig.run(request)
        assert (caught.value.code, caught.value.position) == (code, position)
        self.seen.add(code)

    def use(self, name):
        stream = self.open_streams.get(name)
        if stream is not None:
            stream.idle_s = 0
        return stream

    def is_full_for(self, name):
        return name not in self.open_streams and len(self.open_streams) == Rig.CAP

    def assert_last_outputs(self, outputs, stream):
        assert np.array_equal(outputs, self.rig.whole(stream.steps)[0][-len(stream.last_chunk) :])

    def open(self, name, reset, source):
        """Afresh, or from the state that `source` exports."""
        rig, old = self.rig, self.use(name)
        steps, state = [], None
        if source in self.open_streams:
            steps, state = self.open_streams[source].steps, rig.run(rig.streams.export("net", source))
        request = rig.streams.open(rig.served, name, state, reset)
        if self.is_full_for(name):
            self.refused(request, "too_many_streams")
        elif old and old.steps and not reset and (old.last_chunk or old.steps != steps):
            self.refused(request, "stream_exists", len(old.steps))
        else:
            assert rig.run(request) == len(steps)
            self.open_streams[name] = Simple(list(steps))
            self.seen.add("resumed" if steps else "reset" if old and old.steps else "opened")

    def chunk(self, name, steps, offset):
        stream = self.use(name)
        position = max(0, len(stream.steps) + offset) if stream else 0
        request = self.rig.chunk(name, steps, position)
        if stream is None:
            return self.refused(request, "stream_not_found")
        if position == len(stream.steps):
            stream.steps, stream.last_chunk = stream.steps + steps, steps
        elif (steps, position + len(steps)) != (stream.last_chunk, len(stream.steps)):
            return self.refused(request, "wrong_position", len(stream.steps))
        outputs, position = self.rig.run(request)
        assert position == len(stream.steps)
        return self.assert_last_outputs(outputs, stream)

    def repeat(self, name):
        stream = self.open_streams.get(name)
        if stream and stream.last_chunk:
            self.chunk(name, stream.last_chunk, -len(stream.last_chunk))
            self.seen.add("repeat kept" if len(stream.last_chunk) <= Rig.KEPT_STEPS else "repeat computed")

    def overflow(self, name):
        if stream := self.use(name):
            self.refused(self.rig.chunk(name, OVERFLOWING, len(stream.steps)), "non_finite_output")

    def sequence(self, name, steps, start, end):
        old, request = self.use(name), self.rig.sequence(name, steps, start, end)
        if old is None and not start:
            self.refused(request, "stream_not_found")
        elif self.is_full_for(name) and not end:
            self.refused(request, "too_many_streams")
        else:
            stream = self.open_streams[name] = Simple(steps if start else old.steps + steps, steps)
            self.assert_last_outputs(self.rig.run(request), stream)
            if end:
                del self.open_streams[name]

    def delete(self, name):
        request = self.rig.streams.delete("net", name)
        if self.open_streams.pop(name, None):
            self.rig.run(request)
            self.seen.add("deleted")
        else:
            self.refused(request, "stream_not_found")

    def wait(self):
        seconds = 4 * Rig.TTL_S // 10
        self.rig.wait(seconds)
        for name, stream in list(self.open_streams.items()):
            stream.idle_s += seconds
            if stream.idle_s > Rig.TTL_S:
                del self.open_streams[name]
                self.seen.add("expired")

    def count(self):
        self.rig.run(self.rig.streams.store.sweep())
        assert self.rig.streams.store.count == len(self.open_streams)

    def exports_agree(self):
        for name in NAMES:
            request, stream = self.rig.streams.export("net", name), self.open_streams.get(name)
            if stream is None:
                self.refused(request, "stream_not_found")
            elif stream.steps:
                assert self.rig.run(request) == self.rig.whole(stream.steps)[1]
            else:
                state = self.rig.run(request)
                assert state.position == 0 and not np.any([state.hidden[0], state.hidden[1], state.cell[0]])


@pytest.mark.parametrize("seed", range(2))
def test_any_history_matches_the_simple_stream(rig, seed):
    history, pick = History(rig), random.Random(seed).choice
    # Few, so that the same steps come again at other positions.
    chunks = [random_steps(np.random.default_rng(count), count) for count in (1, 2, Rig.KEPT_STEPS, Rig.KEPT_STEPS + 1)]
    seldom = [False, False, True]
    moves = [
        *[lambda name: history.open(name, pick(seldom), pick([None, None, *NAMES]))] * 3,
        *[lambda name: history.chunk(name, pick(chunks), 0)] * 4,
        *[history.repeat] * 3,
        *[lambda _: history.wait()] * 2,
        lambda name: history.chunk(name, pick(chunks), pick([-4, -3, -2, -1, 1])),
        lambda name: history.sequence(name, pick(chunks), pick(seldom), pick(seldom)),
        lambda _: history.count(),
        history.overflow,
        history.delete,
    ]
    for _ in range(500):
        pick(moves)(pick(NAMES))
        history.exports_agree()
    assert history.seen == {
        *("opened", "reset", "resumed", "deleted", "expired", "repeat kept", "repeat computed"),
        *("stream_not_found", "stream_exists", "wrong_position", "too_many_streams", "non_finite_output"),
    }
