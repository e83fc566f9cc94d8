"""One stream, as a store holds it.

Replicas of different releases share a store, so this layout is a promise: any change takes a new format. All numbers
are little-endian. Format 2 is written only for a state that has extra vectors.

    u8 format | 16 B opening | u64 position | 16 B chunk digest           <- the version, for compare-and-set
    u8 kept | u8 fingerprint length | u16 hidden vectors | u16 cell vectors | in format 2, u16 extra vectors
    fingerprint | u32 size of each vector | f32 state | f32 kept values, to the end
"""

import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from hashlib import sha256
from typing import Any

import numpy as np

from rnnserve.errors import UnavailableError
from rnnserve.model.result import state_fields
from rnnserve.model.signature import Signature, state_spans
from rnnserve.serving.request import Request

VERSION_BYTES = 41
NO_DIGEST = bytes(16)

_HEAD, _CHUNK = struct.Struct("<B16sQ16sB"), struct.Struct("<3Q?")
_SHAPE_AT = _HEAD.size
_COUNTS = {1: struct.Struct("<BHH"), 2: struct.Struct("<BHHH")}  # by format


class Kept(IntEnum):
    """What an entry keeps so as to answer a repeat of its last chunk."""

    NOTHING = 0  # there has been no chunk
    OUTPUTS = 1
    EARLIER_STATE = 2  # the outputs were too large, and can be computed again from this


_KEPT, _EARLIER_STATE = frozenset(map(int, Kept)), int(Kept.EARLIER_STATE)  # an enum's members are slow to look up


@dataclass(frozen=True, slots=True)
class Shape:
    """What a state is, so that it can be exported after the model has changed."""

    fingerprint: str
    sizes: tuple[Sequence[int], ...]  # hidden, cell and extra
    format: int
    encoded: bytes  # from the fingerprint's length to the last size
    state_bytes: int


@dataclass(slots=True)
class Entry:
    opening: bytes  # random for each open or reset, so that a chunk in flight cannot land on a later stream
    position: int
    shape: Shape
    state: bytes  # float32s, as are the kept values
    digest: bytes = NO_DIGEST  # of the last chunk
    kept: int = Kept.NOTHING
    kept_values: bytes = b""

    @staticmethod
    def opened(signature: Signature, state: bytes, position: int) -> "Entry":
        return Entry(
            secrets.token_bytes(16), position, shape_of(signature.fingerprint, *signature.state_sizes.values()), state
        )

    def encode(self) -> bytes:
        head = _HEAD.pack(self.shape.format, self.opening, self.position, self.digest, self.kept)
        return b"".join((head, self.shape.encoded, self.state, self.kept_values))

    @staticmethod
    def decode(raw: bytes, likely: Shape | None = None) -> "Entry":
        if raw and raw[0] not in _COUNTS:  # a retry may reach a replica that can read it
            raise UnavailableError(
                f"the stream is stored in format {raw[0]}, and this release of rnnserve reads formats 1 and 2; "
                "upgrade it, or reset the stream"
            )
        try:
            version, opening, position, digest, kept = _HEAD.unpack_from(raw)
            is_likely = likely and likely.format == version and raw.startswith(likely.encoded, _SHAPE_AT)
            shape = likely if likely and is_likely else _decode_shape(version, raw)
            start = _SHAPE_AT + len(shape.encoded)
            end = start + shape.state_bytes
            rest = len(raw) - end
            if rest < 0 or rest % 4 or kept not in _KEPT or (kept == _EARLIER_STATE and rest != shape.state_bytes):
                raise ValueError
            return Entry(opening, position, shape, raw[start:end], digest, kept, raw[end:])
        except (struct.error, ValueError):
            raise UnavailableError("the stream's entry in the store is damaged; reset or delete the stream") from None

    def exported(self) -> dict[str, Any]:
        """The state, for `write_json`."""
        values = np.frombuffer(self.state, np.float32)
        return state_fields(state_spans(*self.shape.sizes), values, self.position, self.shape.fingerprint)


def shape_of(fingerprint: str, hidden: Sequence[int], cell: Sequence[int], extra: Sequence[int]) -> Shape:
    version, name, sizes = 2 if extra else 1, fingerprint.encode(), (*hidden, *cell, *extra)
    counts = _COUNTS[version].pack(len(name), *map(len, (hidden, cell, extra)[: version + 1]))
    encoded = counts + name + struct.pack(f"<{len(sizes)}I", *sizes)
    return Shape(fingerprint, (hidden, cell, extra), version, encoded, 4 * sum(sizes))


def _decode_shape(version: int, raw: bytes) -> Shape:
    start = _SHAPE_AT + _COUNTS[version].size
    length, hidden, cell, *extra = _COUNTS[version].unpack_from(raw, _SHAPE_AT)
    sizes = struct.unpack_from(f"<{hidden + cell + sum(extra)}I", raw, start + length)
    fingerprint = raw[start : start + length].decode()
    parts = sizes[:hidden], sizes[hidden : hidden + cell], sizes[hidden + cell :]
    return Shape(fingerprint, parts, version, raw[_SHAPE_AT : start + length + 4 * len(sizes)], 4 * sum(sizes))


def version_of(raw: bytes | None) -> bytes | None:
    """Works on an entry that cannot be decoded too, so that it can be reset or deleted."""
    return None if raw is None else raw[:VERSION_BYTES]


def least_size(raw: bytes) -> int:
    """The bytes that this stream needs to go on: an entry that keeps its earlier state, and no outputs."""
    try:
        entry = Entry.decode(raw)
    except UnavailableError:  # it cannot go on
        return len(raw)
    return len(raw) - len(entry.kept_values) + len(entry.state)


def chunk_digest(request: Request, position: int) -> bytes:
    """Of the numbers, not of their text, so a repeat may be spelled differently. Part of the format."""
    form, timespans = request.form, request.timespans
    digest = sha256(_CHUNK.pack(position, form.lengths[0], form.keep[0], timespans is not None))
    digest.update(request.steps)
    if timespans is not None:
        digest.update(timespans)
    return digest.digest()[:16]
