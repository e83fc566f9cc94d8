"""A hash of what a model computes.

States and streams that users have stored carry it, so it may never change: the names of the model's classes and
fields are part of it, and a field added later must have a default, which is left out.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields

import numpy as np

from rnnserve.model.tensors import Part


def fingerprint(layers: Sequence[Part]) -> str:
    digest = hashlib.sha256()
    for piece in _encode(tuple(layers)):
        digest.update(piece)
    return f"v1-{digest.hexdigest()[:32]}"


def _encode(value: object) -> Iterator[bytes]:
    if isinstance(value, Part):
        yield f"{type(value).__name__}(".encode()
        for field in sorted(fields(value), key=lambda field: field.name):
            pieces = list(_encode(getattr(value, field.name)))
            if field.default is MISSING or pieces != list(_encode(field.default)):
                yield f"{field.name}=".encode()
                yield from pieces
        yield b")"
    elif isinstance(value, tuple):
        yield b"["
        for item in value:
            yield from _encode(item)
        yield b"]"
    elif isinstance(value, np.ndarray):
        yield f"tensor{list(value.shape)}".encode()
        yield (value + np.float32(0)).astype("<f4").tobytes()  # adding 0 turns -0 into 0
    elif isinstance(value, str) or value is None:
        yield f"{value};".encode()
    elif isinstance(value, int | float | np.number | np.bool_):
        # Through float32, since some formats store a setting such as eps that way and others as a double.
        yield f"{float(np.float32(value) + 0).hex()};".encode()
    else:
        raise TypeError(f"no fingerprint for a {type(value).__name__}")
