"""One HTTP request and its reply, as routes see them."""

from typing import Annotated

import orjson
from fastapi import Depends, Request, Response

from rnnserve.errors import STATUS_BY_CODE, Error
from rnnserve.serving.limits import Caller
from rnnserve.serving.registry import Served
from rnnserve.serving.service import Service

Headers = list[tuple[bytes, bytes]]

JSON: Headers = [(b"content-type", b"application/json")]


class Exchange(Caller):
    """By the time a route runs, the body is whole, decompressed and within the limit."""

    __slots__ = ("body", "headers", "id", "method", "model", "path", "query", "received_at", "refusal", "service")

    received_at: float  # time.monotonic() at the last byte
    id: bytes

    def __init__(self, service: Service, method: str, path: str, query: bytes, headers: dict[bytes, bytes]) -> None:
        super().__init__(service.budget)
        self.service = service
        self.method = method
        self.path = path
        self.query = query
        self.headers = headers  # names are in lower case
        self.body = b""
        self.model = ""  # for metrics
        self.refusal: Error | None = None  # set if it was turned away before its body was read

    def served(self, name: str) -> Served:
        served = self.service.registry.get(name)
        self.model = name
        return served


class Reply(Response):
    """A Response that costs nothing to make. The connection adds the length."""

    background = None

    def __init__(self, body: bytes = b"", status: int = 200, headers: Headers = JSON, code: str = "ok") -> None:
        self.body = body
        self.status_code = status
        self.raw_headers = headers
        self.code = code


def error_reply(error: Error, extra_headers: Headers | None = None) -> Reply:
    status = STATUS_BY_CODE.get(error.code, 400)
    headers = JSON + (extra_headers or [])
    if status == 503:
        headers.append((b"retry-after", b"1"))
    elif status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return Reply(error_body(error), status, headers, error.code)


def error_body(error: Error) -> bytes:
    # A message may quote a client's text, which need not be valid Unicode.
    return orjson.dumps(error.to_dict() | {"error": str(error).encode(errors="replace").decode()})


async def _current(request: Request) -> Exchange:
    exchange: Exchange = request.scope["exchange"]
    return exchange


Current = Annotated[Exchange, Depends(_current)]
