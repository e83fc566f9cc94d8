"""Burn's recorders (.mpk, .json, .bin and their .gz forms), Burnpack and burn-store safetensors; Rust ncps too."""

import zlib
from pathlib import Path

from rnnserve.errors import LoadError
from rnnserve.formats.burn import bincode, recorder, store
from rnnserve.formats.burn.named import NamedSource
from rnnserve.formats.burn.nameless import NamelessSource
from rnnserve.formats.burn.record import damaged
from rnnserve.formats.files import MAX_FILE_BYTES
from rnnserve.formats.source import Source

_GZIP = b"\x1f\x8b"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
# Tighter than for other formats, because each inflated byte may become a Python object.
_MAX_EXPANSION = 40
_ALWAYS_INFLATED_BYTES = 4 << 20
_RECORDER_STARTS = (recorder.MESSAGEPACK_START, recorder.JSON_START, bincode.START)


def recognises(head: bytes, path: Path) -> bool:
    if head.startswith(_GZIP):
        if path.name.lower().endswith((".mpk.gz", ".bin.gz")):  # only Burn writes these, so `read` names the fault
            return True
        try:
            head = zlib.decompressobj(_GZIP_WINDOW).decompress(head, 256)
        except zlib.error:
            return False
    elif head.startswith(store.BURNPACK_START) or store.is_burn_safetensors(head, path):
        return True
    return any(start.match(head) for start in _RECORDER_STARTS)


def read(path: Path) -> Source:
    data = path.read_bytes()
    if data.startswith(store.BURNPACK_START):
        return NamedSource(store.read_burnpack(data))
    if data.startswith(_GZIP):
        data = _inflate(data)
    if recorder.MESSAGEPACK_START.match(data):
        return NamedSource(recorder.read_messagepack(data))
    if recorder.JSON_START.match(data):
        return NamedSource(recorder.read_json(data))
    if bincode.START.match(data):
        return NamelessSource(bincode.Cursor(data))
    if store.is_burn_safetensors(data, path):
        return NamedSource(store.read_burn_safetensors(path))
    raise LoadError("what this gzip file holds is not a Burn record; unpack it, and serve what is inside")


def _inflate(data: bytes) -> bytes:
    limit = min(MAX_FILE_BYTES, max(_ALWAYS_INFLATED_BYTES, len(data) * _MAX_EXPANSION))
    size, pieces, stream = 0, [], zlib.decompressobj(_GZIP_WINDOW)
    try:
        for at in range(0, len(data), 4096):  # a piece this small inflates to 4 MiB at most
            pieces.append(stream.decompress(data[at : at + 4096]))
            size += len(pieces[-1])
            if size > limit:
                raise LoadError(
                    f"it inflates to over {limit} bytes, which is the limit for a gzip file of its size; "
                    "if it really is a model, unpack it first"
                )
            if stream.unused_data:
                raise damaged("there are bytes after the end of its gzip stream")
    except zlib.error as error:
        raise damaged(f"its gzip stream does not inflate ({error})") from None
    if not stream.eof:
        raise damaged("its gzip stream is cut short")
    return b"".join(pieces)
