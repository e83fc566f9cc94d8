"""The C++ extension, built from kernels/."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

def first_non_finite(array: _Floats, /) -> int:
    """The flat index of the first NaN or infinity in a C-contiguous array, or -1."""

def counted_body(message: bytes, before: bytes, after: bytes, /) -> bytes | None:
    """The rest of `message`, if that is `before`, a number, `after`, and then just that number of bytes."""

def available_variants() -> list[str]:
    """The kernels that this CPU can run, fastest first."""

class Engine:
    def __init__(
        self, variant: str, threads: int, whole_cores: int, program: object, in_fixed_point: object, /
    ) -> None: ...
    def advance(
        self,
        steps: _Floats | NDArray[np.int32],
        lengths: list[int],
        keep: list[int],
        timespans: _Floats | None,
        states: _Floats,
        positions: list[int],
        accumulators: NDArray[np.float64] | None,
        outputs: _Floats,
        abandoned: bytearray | None,
        /,
    ) -> None: ...

class JsonReader:
    def __init__(self, specs: Sequence[tuple[Sequence[str], int, int, int, bool]], /) -> None: ...
    def read(self, body: bytes | memoryview, max_items: int, /) -> tuple[bytes, bytes, bytes, bytes]:
        """The form, the data, the envelope and the layout. Raises ValueError with a Fault's fields as its args.

        Bodies that differ only in their data have one form, which is empty if it would be long. The data are the
        counters as int64, and then each array. The layout is int64 too: the number of counters, and then for each
        array its offset in the data, its size in bytes, the number of its lengths, and those lengths.
        """

class RequestPlan:
    def __init__(
        self, data_size: int, sizes: Sequence[int], copies: Sequence[Sequence[float]], initial_state: _Floats, /
    ) -> None: ...
    def fill(self, data: bytes, /) -> tuple[bytes, bytes | None, bytes, list[int]] | None:
        """The steps, timespans, states and positions; None if a value, or the data's size, is not as planned."""

class ReplyPlan:
    def __init__(self, fields: Sequence[tuple[bytes, int, int, Sequence[int], bool]], /) -> None: ...
    def write(
        self, outputs: _Floats, first_output: int, states: _Floats, positions: list[int], first_row: int, /
    ) -> bytes: ...

def write_json(value: object, /) -> bytes:
    """Of dicts, lists, strings, ints, booleans, None, C-contiguous finite float32 arrays, and bytes as they are."""
