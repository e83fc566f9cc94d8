"""Finds a request's endpoint among FastAPI's routes."""

from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache

from fastapi.routing import APIRoute
from starlette.routing import BaseRoute

from rnnserve.api.exchange import Exchange, Reply, error_reply
from rnnserve.errors import Error

KEPT_PATH_LETTERS = 512

Found = tuple[Callable[..., Awaitable[Reply]], tuple[str, ...], str | None]  # with its arguments, and a version


class RouteTable:
    def __init__(self, routes: Sequence[BaseRoute]) -> None:
        self._routes = [route for route in routes if isinstance(route, APIRoute)]
        self.find_known = lru_cache(4096)(self.find)  # for paths of up to KEPT_PATH_LETTERS

    def find(self, method: str, path: str) -> Found:
        allowed: set[str] = set()
        for route in self._routes:
            if match := route.path_regex.match(path):
                allowed.update(route.methods or ())
                if ("GET" if method == "HEAD" else method) in allowed:
                    arguments = match.groupdict()
                    version = arguments.pop("version", None)
                    return route.endpoint, tuple(arguments.values()), version
        return _no_route, tuple(sorted(allowed)), None


async def _no_route(exchange: Exchange, *methods: str) -> Reply:
    path, allowed = exchange.path[:200], ", ".join(methods)
    if not methods:
        raise Error(f"there is no route {path!r}; /docs lists them", code="not_found")
    refusal = Error(f"{path!r} takes {allowed}, not {exchange.method}", code="method_not_allowed")
    return error_reply(refusal, [(b"allow", allowed.encode())])
