"""Version 1 of the container. Files in it must stay readable: add a version, and never change this one."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnserve.errors import LoadError
from rnnserve.formats.files import MAX_FILE_BYTES, sibling_file
from rnnserve.formats.messages import error_context, unknown
from rnnserve.model.tensors import Array

FORMAT = "rlx-rnn"
KEYS = ("format", "version", "params", "arena")
MAX_JSON_BYTES = 32 << 20
MAX_DISPATCHES = 256


class RnnParams(NamedTuple):
    """rlx's 15-word layout, as in rlx-wgpu at 2682901. Offsets count float32 elements."""

    batch: int
    seq: int
    input_size: int
    hidden: int
    x_off: int
    wih_off: int
    whh_off: int
    bias_off: int
    out_off: int
    seq_stride: int
    relu: int
    h0_off: int
    out_width: int
    dir_off: int
    reverse: int


_COMMON = RnnParams._fields[:11]
_PADDING = ("_p1", "_p2", "_p3", "_p4", "_p5")  # the 16-word layout (rlx-wgpu at 9af2a60) ends in these


def read_container(path: Path) -> tuple[list[RnnParams], Array, tuple[Path, ...]]:
    """The dispatches, the arena, and the arena's file if it has one."""
    container = _json(path)
    version = container.get("version")
    if type(version) is not int or version != 1:
        raise LoadError(f"`version` is {version!r:.20}, and this release reads 1; correct it, or upgrade rnnserve")
    if strays := container.keys() - KEYS:
        raise unknown("key", min(strays), KEYS)
    listed, arena = container.get("params"), container.get("arena")
    if not isinstance(listed, list) or not 0 < len(listed) <= MAX_DISPATCHES or type(listed[0]) is int:
        raise LoadError(f"`params` must be a list of 1 to {MAX_DISPATCHES} RnnParams; put a single one in [ ]")
    dispatches = []
    for index, entry in enumerate(listed):
        with error_context(f"params[{index}]"):
            dispatches.append(_params(entry))
    if isinstance(arena, str):
        arena_path = sibling_file(path, arena)
        return dispatches, _arena_file(arena_path), (arena_path,)
    if not isinstance(arena, list) or not set(map(type, arena)) <= {int, float}:
        raise LoadError("`arena` must be a flat list of numbers, or the name of a file of little-endian float32")
    with np.errstate(over="ignore"):
        return dispatches, np.array(arena, np.float32), ()


def _json(path: Path) -> dict[str, Any]:
    import orjson

    if path.stat().st_size > MAX_JSON_BYTES:
        raise LoadError(f"it is over the limit of {MAX_JSON_BYTES} bytes; put the arena in a file of its own")
    data = path.read_bytes().removeprefix(BOM_UTF8)
    # Each list, object or string would take many times its size.
    if data.count(b"[") + data.count(b"{") > 2 * MAX_DISPATCHES or data.count(b'"') > 64 * MAX_DISPATCHES:
        raise LoadError("it is nested too deeply, or has too many lists or strings; the arena is one list of numbers")
    try:
        container: dict[str, Any] = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise LoadError(f"its JSON is cut short or not valid ({error}); note that JSON has no NaN") from None
    if container.get("format") != FORMAT:
        raise LoadError(f'`format` must be "{FORMAT}"')
    return container


def _params(entry: object) -> RnnParams:
    if isinstance(entry, list) and len(entry) in (15, 16):
        entry = dict(zip(RnnParams._fields if len(entry) == 15 else _COMMON + _PADDING, entry, strict=True))
    if not isinstance(entry, dict):
        raise LoadError("expected the struct's 15 or 16 words, or an object with its fields")
    for name, value in entry.items():
        if name not in RnnParams._fields + _PADDING:
            raise unknown("field", name, RnnParams._fields)
        if type(value) is not int or not 0 <= value < 1 << 32:
            raise LoadError(f"{name} is {value!r:.20}; expected an unsigned 32-bit integer")
        if name in _PADDING and value:
            raise LoadError(f"the padding {name} is {value}; if this is the 15-word layout, give exactly 15 words")
    if missing := [name for name in _COMMON if name not in entry]:
        raise LoadError(f"it lacks {', '.join(missing)}; give every field of the struct")
    fields = {"h0_off": 0, "out_width": entry["hidden"], "dir_off": 0, "reverse": 0} | entry
    return RnnParams(*(fields[name] for name in RnnParams._fields))


def _arena_file(path: Path) -> Array:
    if not path.is_file():
        raise LoadError(f"its arena file {path.name!r} is missing; keep the two together")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LoadError(f"its arena file is over the limit of {MAX_FILE_BYTES} bytes")
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise LoadError("its arena file is a Git LFS pointer, not the weights; run `git lfs pull`")
    if len(data) % 4:
        raise LoadError(f"its arena file has {len(data)} bytes; expected whole float32 values, so it may be cut short")
    return np.frombuffer(data, "<f4")
