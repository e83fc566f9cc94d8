"""The usual WebSocket frames, for which the websockets library would take longer than a small model does."""

import struct

from websockets.frames import Frame, apply_mask  # type: ignore[attr-defined]

_FINAL, _TEXT, _MASKED = 0x80, 0x01, 0x80
_SHORT, _MEDIUM, _LONG = struct.Struct("!BB"), struct.Struct("!BBH"), struct.Struct("!BBQ")


def frame_of(opcode: int, data: bytes) -> bytes:
    """A whole message from a server."""
    size = len(data)
    if size < 126:
        return _SHORT.pack(_FINAL | opcode, size) + data
    if size < 1 << 16:
        return _MEDIUM.pack(_FINAL | opcode, 126, size) + data
    return _LONG.pack(_FINAL | opcode, 127, size) + data


def whole_text(data: bytearray, limit: int) -> bytes | None:
    """The message, if `data` is just one whole text message from a client, within both `limit` and 64 KiB."""
    if len(data) < 6 or data[0] != _FINAL | _TEXT or not _MASKED <= data[1] <= _MASKED | 126:
        return None
    start, size = (8, data[2] << 8 | data[3]) if data[1] == _MASKED | 126 else (6, data[1] - _MASKED)
    if len(data) != start + size or size > limit:
        return None
    text: bytes = apply_mask(data[start:], data[start - 4 : start])
    return text


def shortest_encoding(frame: Frame) -> int:
    """The fewest bytes in which a client can have sent it."""
    size = len(frame.data)
    return size + (6 if size < 126 else 8 if size < 1 << 16 else 14)
