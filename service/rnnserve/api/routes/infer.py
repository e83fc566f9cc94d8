"""POST /v1/models/{name}/infer"""

from collections.abc import Awaitable

from rnnserve.api.codec.schemas import InferReply, InferRequest
from rnnserve.api.codec.sequences import SequencesCodec
from rnnserve.api.exchange import Current, Exchange, Reply
from rnnserve.api.routing import json_body, new_router
from rnnserve.api.versions import fingerprints, outline
from rnnserve.serving import infer as serving
from rnnserve.serving.registry import Served

router = new_router("inference")


@router.post("/v1/models/{name}/infer", response_model=InferReply, openapi_extra=json_body(InferRequest))
def infer(exchange: Current, name: str) -> Awaitable[Reply]:
    """Run sequences through a model, and get their outputs and final states."""
    served = exchange.served(name)
    if exchange.has_choice:
        return _infer_by_states(exchange, served)
    return serving.infer(exchange.service, served, served.codec(SequencesCodec), exchange)


async def _infer_by_states(exchange: Exchange, newest: Served) -> Reply:
    states = (await outline(exchange, exchange.body)).get("initial_states")
    served = exchange.service.registry.maker_of(fingerprints(states), newest)
    return await serving.infer(exchange.service, served, served.codec(SequencesCodec), exchange)
