"""HTTP written byte by byte, for what a well-behaved client cannot send."""

import socket
from contextlib import contextmanager

import httpx


def post(path, body, *headers, length=True):
    lines = [f"POST {path} HTTP/1.1", "Host: test", *headers, *([f"Content-Length: {len(body)}"] * length)]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


class RawConnection:
    def __init__(self, connection):
        self.send = connection.sendall
        self.incoming = connection.makefile("rb")

    def reply(self):
        status = int(self.incoming.readline().split()[1])
        headers = httpx.Headers([tuple(line.strip().split(b": ", 1)) for line in iter(self.incoming.readline, b"\r\n")])
        return httpx.Response(
            status, headers=headers, content=self.incoming.read(int(headers.get("content-length", 0)))
        )

    def is_closed(self):
        return self.incoming.read(1) == b""


@contextmanager
def connect(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        raw = RawConnection(connection)
        with raw.incoming:
            yield raw
