"""/v1/models/{name}/streams/{id}"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial

from rnnserve.api.codec import wire
from rnnserve.api.codec.body import BodyReader, write_json
from rnnserve.api.codec.chunks import ChunkCodec
from rnnserve.api.codec.stream_schemas import ChunkReply, ChunkRequest, DeleteReply, OpenReply, OpenRequest, StateReply
from rnnserve.api.exchange import Current, Exchange, Reply
from rnnserve.api.routing import json_body, new_router
from rnnserve.api.versions import fingerprints, outline
from rnnserve.errors import NotFoundError
from rnnserve.serving.infer import infer
from rnnserve.serving.streams.rules import check_streamable

router = new_router("streams")

_PATH = "/v1/models/{name}/streams/{id}"
_OPENINGS = BodyReader(OpenRequest, wire.state_fields("state"), max_sequences=1)


@router.put(_PATH, response_model=OpenReply, openapi_extra=json_body(OpenRequest, required=False))
async def open_stream(exchange: Current, name: str, id: str) -> Reply:
    """Open a stream, whose state the server holds. Without `reset`, this never discards a state."""
    service, served, body = exchange.service, exchange.served(name), exchange.body or b"{}"
    if exchange.has_choice:
        served = service.registry.maker_of(fingerprints([(await outline(exchange, body)).get("state")]), served)
    request, arrays = await service.read(exchange, body, False, _OPENINGS.read, body)
    state = None if request.state is None else wire.read_state(request.state, arrays)
    return Reply(
        write_json({"position": await service.streams.open(served, id, state, request.reset), **served.named_version})
    )


@router.post(_PATH, response_model=ChunkReply, openapi_extra=json_body(ChunkRequest))
async def send_chunk(exchange: Current, name: str, id: str) -> Reply:
    """Advance a stream by some steps. Repeating the last chunk gives the same reply, and does not advance it."""
    service, served = exchange.service, exchange.served(name)
    if exchange.has_choice:
        served = service.registry.maker_of([await service.streams.fingerprint(name, id)], served)
    check_streamable(served.signature)
    advance, check_weights = partial(service.streams.advance, id), partial(service.streams.check_weights, id)
    return await infer(service, served, served.codec(ChunkCodec), exchange, advance, check_weights)


@router.get(_PATH, response_model=StateReply)
async def export_stream(exchange: Current, name: str, id: str) -> Reply:
    """A stream's state, to resume with PUT on any server, or to send to `infer`."""
    with _even_if_unloaded(exchange, name):
        state = await exchange.service.streams.export(name, id)
    given = {field.name: value for field in fields(state) if (value := getattr(state, field.name)) is not None}
    return Reply(write_json({"state": given}))


@router.delete(_PATH, response_model=DeleteReply)
async def delete_stream(exchange: Current, name: str, id: str) -> Reply:
    with _even_if_unloaded(exchange, name):
        await exchange.service.streams.delete(name, id)
    return Reply(b"{}")


@contextmanager
def _even_if_unloaded(exchange: Exchange, name: str) -> Iterator[None]:
    """A stream outlives its model. With neither, the model is the one to name."""
    if name in exchange.service.registry.models:
        exchange.model = name
    try:
        yield
    except NotFoundError:
        exchange.served(name)
        raise
