"""Replicas of different releases share a store. If these bytes must change, the format must too."""

from hashlib import sha256

import numpy as np
import pytest

from rnnserve.errors import UnavailableError
from rnnserve.formats.builder import chain
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.state import State
from rnnserve.serving.request import Request
from rnnserve.serving.streams.entry import Entry, Kept, chunk_digest, shape_of, version_of
from tests.support.chains import recurrent

VERSION = bytes.fromhex("01 000102030405060708090a0b0c0d0e0f 0201000000000000") + b"digest of chunk."
GOLDEN = b"".join(
    [
        VERSION,
        bytes.fromhex("01 05 0200 0100"),
        b"v1-ab",
        bytes.fromhex("01000000 02000000 01000000"),
        bytes.fromhex("0000803f 000000c0 0000003f 00004040"),  # 1, -2, 0.5, 3
        bytes.fromhex("00008040"),  # 4
    ]
)


def floats(*values):
    return np.array(values, np.float32)


def test_an_entry_is_written_as_the_golden_bytes():
    shape, state = shape_of("v1-ab", [1, 2], [1], []), floats(1, -2, 0.5, 3).tobytes()
    entry = Entry(bytes(range(16)), 258, shape, state, b"digest of chunk.", Kept.OUTPUTS, floats(4).tobytes())
    assert entry.encode() == GOLDEN
    assert version_of(GOLDEN) == VERSION
    assert dict(Kept.__members__) == {"NOTHING": 0, "OUTPUTS": 1, "EARLIER_STATE": 2}


def test_the_golden_bytes_are_read():
    entry = Entry.decode(GOLDEN)
    assert State(**entry.exported()) == State([[1], [-2, 0.5]], [[3]], 258, "v1-ab")
    assert (entry.digest, entry.kept, entry.kept_values) == (b"digest of chunk.", Kept.OUTPUTS, floats(4).tobytes())


def test_a_state_with_extra_vectors_takes_format_2():
    golden = b"\2" + VERSION[1:] + bytes.fromhex("01 05 0100 0100 0100") + GOLDEN[len(VERSION) + 6 :]
    entry = Entry.decode(golden)
    assert State(**entry.exported()) == State([[1]], [[-2, 0.5]], 258, "v1-ab", [[3]])
    assert entry.encode() == golden


def test_a_likely_shape_is_used_only_if_it_is_the_entrys():
    own = Entry.decode(GOLDEN).shape
    assert Entry.decode(GOLDEN, own).shape is own
    for other in (
        shape_of("v1-ac", [1, 2], [1], []),
        shape_of("v1-ab", [2, 1], [1], []),
        shape_of("v1-ab", [1], [], [3]),
    ):
        assert Entry.decode(GOLDEN, other).shape == own


def test_a_chunk_has_the_golden_digest(rng):
    batch = Batch(floats([1], [-2]), [2], [1], floats(0.5, 3))
    signature = chain([recurrent(rng, "cfc", 1, 2)]).signature
    request = Request.of(signature, batch, Carry.first(signature, 1))
    hashed = "0700000000000000 0200000000000000 0100000000000000 01 0000803f 000000c0 0000003f 00004040"
    assert chunk_digest(request, 7) == sha256(bytes.fromhex(hashed)).digest()[:16]


def test_an_entry_cut_short_of_its_state_is_refused():
    for length in range(len(GOLDEN) - 4):
        with pytest.raises(UnavailableError, match="damaged"):
            Entry.decode(GOLDEN[:length])
