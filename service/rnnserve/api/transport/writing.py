"""What both kinds of connection need of a transport, whether it is TCP or TLS."""

import asyncio

_TLS_SLICE_BYTES = 64 << 10


def is_tls(transport: asyncio.BaseTransport) -> bool:
    return transport.get_extra_info("ssl_object") is not None


async def write_large(
    transport: asyncio.Transport, head: bytes, body: bytes | memoryview, writable: asyncio.Event, seconds: float
) -> None:
    """Returns once nearly all of `body` has left, or drops a client that takes longer than `seconds` to read it."""
    view = memoryview(body)
    # TCP keeps a reference to what it is given, but TLS makes two copies.
    size = _TLS_SLICE_BYTES if is_tls(transport) else len(view)
    timer = asyncio.get_running_loop().call_later(seconds, transport.abort)  # which sets `writable`
    try:
        transport.writelines((head, view[:size]))
        for start in range(size, len(view), size):
            await writable.wait()
            if transport.is_closing():
                return
            transport.write(view[start : start + size])
        await writable.wait()
    finally:
        timer.cancel()
