"""One stream, as a store holds it.

Replicas of different releases share a store, so this layout is a promise: any change takes a new FORMAT. All numbers
are little-endian.

    u8 format | 16 B opening | u64 position | 16 B chunk digest           <- the version, for compare-and-set
    u8 kept | u8 fingerprint length | u16 hidden vectors | u16 cell vectors
    fingerprint | u32 size of each vector | f32 state | f32 kept values, to the end
"""

import secrets
import struct
from enum import IntEnum
from hashlib import sha256
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from rnnserve.errors import UnavailableError
from rnnserve.model.batch import Batch
from rnnserve.model.chain import Chain
from rnnserve.model.state import State
from rnnserve.model.tensors import Array

FORMAT = 1
VERSION_BYTES = 41
NO_DIGEST = bytes(16)

_HEAD = struct.Struct("<B16sQ16sBBHH")
_FLOAT = np.dtype("<f4")


class Kept(IntEnum):
    """What an entry keeps so as to answer a repeat of its last chunk."""

    NOTHING = 0  # there has been no chunk
    OUTPUTS = 1
    EARLIER_STATE = 2  # the outputs were too large, and can be computed again from this


class Entry(NamedTuple):
    opening: bytes  # random for each open or reset, so that a chunk in flight cannot land on a later stream
    position: int
    fingerprint: str
    hidden_sizes: list[int]  # held here, so that the state can be exported after the model has changed
    cell_sizes: list[int]
    state: Array  # [state_size]
    digest: bytes = NO_DIGEST  # of the last chunk
    kept: Kept = Kept.NOTHING
    kept_values: Array = np.empty(0, np.float32)  # flat

    @staticmethod
    def opened(chain: Chain, state: Array, position: int) -> "Entry":
        return Entry(secrets.token_bytes(16), position, chain.fingerprint, chain.hidden_sizes, chain.cell_sizes, state)

    def encode(self) -> bytes:
        fingerprint, sizes = self.fingerprint.encode(), self.hidden_sizes + self.cell_sizes
        counts = len(fingerprint), len(self.hidden_sizes), len(self.cell_sizes)
        return b"".join(
            (
                _HEAD.pack(FORMAT, self.opening, self.position, self.digest, self.kept, *counts),
                fingerprint,
                struct.pack(f"<{len(sizes)}I", *sizes),
                self.state.astype(_FLOAT, copy=False).tobytes(),
                self.kept_values.astype(_FLOAT, copy=False).tobytes(),
            )
        )

    @staticmethod
    def decode(raw: bytes) -> "Entry":
        """The arrays are read-only."""
        if raw and raw[0] != FORMAT:  # a retry may reach a replica that can read it
            raise UnavailableError(
                f"the stream is stored in format {raw[0]}, and this release of rnnserve reads format {FORMAT}; "
                "upgrade it, or reset the stream"
            )
        try:
            _, opening, position, digest, kept, length, hidden, cell = _HEAD.unpack_from(raw)
            sizes_at = _HEAD.size + length
            sizes = list(struct.unpack_from(f"<{hidden + cell}I", raw, sizes_at))
            values, size = np.frombuffer(raw[sizes_at + 4 * len(sizes) :], _FLOAT), sum(sizes)
            if len(values) < size or (kept == Kept.EARLIER_STATE and len(values) != 2 * size):
                raise ValueError
            shape = raw[_HEAD.size : sizes_at].decode(), sizes[:hidden], sizes[hidden:]
            return Entry(opening, position, *shape, values[:size], digest, Kept(kept), values[size:])
        except (struct.error, ValueError):
            raise UnavailableError("the stream's entry in the store is damaged; reset or delete the stream") from None

    def to_state(self) -> State:
        ends = accumulate(self.hidden_sizes + self.cell_sizes, initial=0)
        vectors = [self.state[start:end] for start, end in pairwise(ends)]
        count = len(self.hidden_sizes)
        return State(vectors[:count], vectors[count:] or None, self.position, self.fingerprint)


def version_of(raw: bytes | None) -> bytes | None:
    """Works on an entry that cannot be decoded too, so that it can be reset or deleted."""
    return None if raw is None else raw[:VERSION_BYTES]


def chunk_digest(batch: Batch, position: int) -> bytes:
    """Of the numbers, not of their text, so a repeat may be spelled differently. Part of the format."""
    digest = sha256(struct.pack("<3Q?", position, batch.lengths[0], batch.keep[0], batch.timespans is not None))
    digest.update(batch.steps.data)
    if batch.timespans is not None:
        digest.update(batch.timespans.data)
    return digest.digest()[:16]
