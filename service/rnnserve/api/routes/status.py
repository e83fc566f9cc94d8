"""The routes that report: models, health and metrics."""

from typing import Any

import orjson
from prometheus_client import CONTENT_TYPE_LATEST

from rnnserve.api.codec.schemas import Health, ModelInfo, ModelList
from rnnserve.api.exchange import CSV, JSON, Current, Reply
from rnnserve.api.pages.examples import made_up_request
from rnnserve.api.routing import new_router, replies_in
from rnnserve.errors import NotFoundError, UnavailableError

router = new_router("status")


@router.get("/v1/models", response_model=ModelList)
async def list_models(exchange: Current) -> Reply:
    registry = exchange.service.registry
    return Reply(orjson.dumps({"models": list(map(registry.describe, list(registry.models.values())))}))


@router.get("/v1/models/{name}", response_model=ModelInfo)
async def describe_model(exchange: Current, name: str) -> Reply:
    return Reply(orjson.dumps(exchange.service.registry.describe(exchange.served(name))))


@router.get("/v1/models/{name}/example", response_model=dict[str, Any])
async def example_request(exchange: Current, name: str) -> Reply:
    """A body for `infer`, of made-up numbers unless the manifest says that its example is public.

    The header `Rnnserve-Example` says which: `made-up` or `public`.
    """
    served = exchange.served(name)
    sample = served.model.sample
    public = sample.request if sample else None
    body = public or orjson.dumps(made_up_request(served.signature, sample))
    return Reply(body, headers=[*JSON, (b"rnnserve-example", b"public" if public else b"made-up")])


@router.get("/v1/models/{name}/example.csv", **replies_in("text/csv"))
async def example_table(exchange: Current, name: str) -> Reply:
    """A body for `table`, if the manifest names a `public_table`."""
    if (table := exchange.served(name).model.public_table) is None:
        raise NotFoundError(f"the manifest of model {name!r} names no public_table")
    return Reply(table, headers=CSV)


@router.get("/health/live", response_model=Health)
async def live(exchange: Current) -> Reply:
    """Fails only when the process must be restarted."""
    if exchange.service.registry.failure():
        raise UnavailableError("the GPU has failed, and the server must be restarted; its log says why")
    return Reply(b'{"status":"live"}')


@router.get("/health/ready", response_model=Health)
async def ready(exchange: Current) -> Reply:
    """The port opens once every model is loaded and warm. This fails from the moment that shutdown begins."""
    await live(exchange)
    if exchange.service.draining:
        raise UnavailableError("the server is shutting down")
    return Reply(b'{"status":"ready"}')


@router.get("/metrics", **replies_in("text/plain"))
async def metrics(exchange: Current) -> Reply:
    """In Prometheus's text format."""
    return Reply(await exchange.service.scrape(), headers=[(b"content-type", CONTENT_TYPE_LATEST.encode())])
