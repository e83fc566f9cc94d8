"""Decompresses a request's body, within the limits."""

import zlib

from rnnserve.api.exchange import Exchange, body_too_large
from rnnserve.errors import Error, InputError

_INLINE_INFLATED_BYTES = 64 << 10  # well under a millisecond
_COMPRESSED_PIECE_BYTES, _INFLATED_PIECE_BYTES = 256 << 10, 1 << 20
_MAX_GZIP_MEMBERS = 4096  # each costs a hand-off, though it may be empty


async def decompress(exchange: Exchange) -> None:
    encoding = exchange.headers[b"content-encoding"].lower().decode("latin-1")
    if encoding == "identity" or not exchange.body:
        return
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise InputError(f"Content-Encoding is {encoding[:40]!r}; expected gzip or deflate", code="malformed")
    exchange.body = await _inflate(exchange)


async def _inflate(exchange: Exchange) -> bytes:
    """In pieces, so that each counts against the limits as it is made, and other requests get the threads between."""
    service, body = exchange.service, exchange.body
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes a gzip or a zlib header
    pieces: list[bytes] = []
    data, fed, size, members = b"", 0, 0, 1
    while True:
        if exchange.gone:
            raise Error("the caller has gone", code="disconnected")
        if not data:
            data = body[fed : fed + _COMPRESSED_PIECE_BYTES]
            fed += len(data)
        if inflater.eof:
            if not data.startswith(b"\x1f"):  # how a gzip member starts
                break
            inflater, members = zlib.decompressobj(zlib.MAX_WBITS | 16), members + 1
            if members > _MAX_GZIP_MEMBERS:
                raise InputError(
                    f"the body has over {_MAX_GZIP_MEMBERS} gzip members; compress it whole", code="too_large"
                )
        try:
            if pieces:
                piece = await service.off_loop(inflater.decompress, data, _INFLATED_PIECE_BYTES)
            else:
                piece = inflater.decompress(data, _INLINE_INFLATED_BYTES)
        except zlib.error as error:
            raise InputError(f"the body cannot be decompressed: {error}", code="malformed") from None
        if not data and not piece:
            break
        size += len(piece)
        if size > service.settings.max_body_bytes:
            raise body_too_large(service.settings, f"at least {size} decompressed")
        exchange.hold(len(piece))
        pieces.append(piece)
        data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if not inflater.eof or data:
        raise InputError("the compressed body is cut short, or has bytes after its end", code="malformed")
    return await service.sized(size, b"".join, pieces)
