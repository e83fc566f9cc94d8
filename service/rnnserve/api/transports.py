"""What both kinds of connection need of a transport, whether it is TCP or TLS."""

import asyncio


def is_tls(transport: asyncio.BaseTransport) -> bool:
    return transport.get_extra_info("ssl_object") is not None


def write_large(transport: asyncio.Transport, head: bytes, body: bytes | memoryview) -> None:
    """Writes so that the protocol is paused until nearly all of `body` has left."""
    if not is_tls(transport):
        transport.writelines((head, body))
        return
    # TLS hands a write of any size on to TCP, and counts only what it is given after TCP is full.
    view = memoryview(body)
    transport.set_write_buffer_limits(high=1, low=0)
    transport.writelines((head, view[:-1]))
    transport.write(view[-1:])
