"""What every group of routes is declared with."""

from collections.abc import Awaitable
from typing import Any

from fastapi import APIRouter, Depends, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

from rnnserve.api.codec.schemas import ErrorReply

# By name, as the replies' are: a generated client then has one class for a state, whichever way it goes.
BODY_SCHEMAS: dict[str, Any] = {}
_REFERENCE = "#/components/schemas/{model}"
_SHARED_BY_VERSIONS = (
    "methods",
    "response_model",
    "response_class",
    "responses",
    "status_code",
    "response_description",
    "openapi_extra",
)


class Route(APIRoute):
    """FastAPI describes and matches it, and the gateway runs it: FastAPI's dispatch costs more than a small request.

    An endpoint is `(exchange: Current, *path parameters as str) -> Awaitable[Reply]`.
    """

    def handle(self, scope: Scope, receive: Receive, send: Send) -> Any:
        return to_gateway(scope, receive, send)


def replies_in(media_type: str) -> dict[str, Any]:
    """The arguments of a route whose reply is text. A response class's media type would describe its failures too."""
    return {"response_class": Response, "responses": {200: {"content": {media_type: {"schema": {"type": "string"}}}}}}


def to_gateway(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
    try:
        adapter: ASGIApp = scope["app"].state.rnnserve
    except AttributeError:  # its dependencies would not run, so a login could be skipped
        raise RuntimeError("rnnserve's routes cannot be included in another app; use its mount()") from None
    return adapter(scope, receive, send)


def new_router(tag: str) -> APIRouter:
    failure: dict[str, Any] = {"model": ErrorReply, "description": "A failure, with its cause and code."}
    return APIRouter(tags=[tag], responses={"4XX": failure, "5XX": failure}, route_class=Route)


def add_versions(router: APIRouter) -> None:
    """Gives each of a model's routes a twin that chooses a version."""
    for route in list(router.routes):
        if isinstance(route, Route) and route.path[3:].startswith("/models/{name}"):
            router.add_api_route(
                route.path.replace("{name}", "{name}/versions/{version}"),
                route.endpoint,
                name=f"{route.name}_by_version",
                dependencies=[Depends(_version)],
                **{key: getattr(route, key) for key in _SHARED_BY_VERSIONS},
            )


def _version(version: str) -> None:
    """Puts the parameter in the description. The gateway gives its value to the exchange."""


def json_body(schema: type[BaseModel], required: bool = True) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    description = schema.model_json_schema(ref_template=_REFERENCE)
    BODY_SCHEMAS.update(description.pop("$defs", {}), **{schema.__name__: description})
    content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=schema.__name__)}}}
    return {"requestBody": {"required": required, "content": content}}
