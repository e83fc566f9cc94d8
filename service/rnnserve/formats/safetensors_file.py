"""The safetensors container, which several tools write."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnserve.errors import LoadError

_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
    "BOOL": "?",
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER_BYTES


def widen_bfloat16(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    """A bfloat16 is the upper half of a float32."""
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def read_safetensors(path: Path) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The tensors, in the order of their data, with bf16 as float32; and the metadata."""
    from safetensors import SafetensorError, deserialize

    data = path.read_bytes()
    try:
        entries = dict(deserialize(data))  # type: ignore[no-untyped-call, unused-ignore]
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        names = sorted(entries, key=lambda name: (header[name]["data_offsets"], name))
        return {name: _array(name, entries[name]) for name in names}, header.get("__metadata__") or {}
    except (SafetensorError, ValueError, TypeError) as error:
        raise LoadError(f"this safetensors file is cut short or damaged ({error}); save or copy it again") from None


def _array(name: str, entry: dict[str, Any]) -> NDArray[Any]:
    dtype = entry["dtype"]
    if dtype not in _DTYPES:
        raise LoadError(f"tensor {name!r} is of type {dtype}; save the model as float32, float16, bfloat16 or float64")
    array = np.frombuffer(entry["data"], _DTYPES[dtype]).reshape(entry["shape"])
    return widen_bfloat16(array) if dtype == "BF16" else array
