"""POST /v2/models/{name}/infer"""

from contextlib import suppress

from pydantic import ValidationError

from rnnserve.api.exchange import Current, Exchange, Reply
from rnnserve.api.oip.codec import TensorCodec, json_length
from rnnserve.api.oip.schemas import InferenceReply, InferenceRequest, Parameters
from rnnserve.api.oip.sequences import run_tensors
from rnnserve.api.routing import json_body, new_router
from rnnserve.api.versions import outline
from rnnserve.serving.infer import infer
from rnnserve.serving.registry import Served

router = new_router("open inference protocol")


@router.post("/v2/models/{name}/infer", response_model=InferenceReply, openapi_extra=json_body(InferenceRequest))
async def infer_tensors(exchange: Current, name: str) -> Reply:
    """Run padded tensors through a model. Binary ones follow Inference-Header-Content-Length bytes of JSON."""
    served = exchange.served(name)
    if exchange.has_choice:
        served = await _version_for(exchange, served)
    return await infer(exchange.service, served, served.codec(TensorCodec), exchange, run_tensors)


async def _version_for(exchange: Exchange, newest: Served) -> Served:
    """A sequence goes on with the version that began it, and a state with the one that made it."""
    service, parameters = exchange.service, Parameters()
    given = (await outline(exchange, memoryview(exchange.body)[: json_length(exchange)])).get("parameters")
    with suppress(ValidationError):  # the codec says what is wrong
        parameters = Parameters.model_validate(given or {})
    served = service.registry.maker_of([parameters.fingerprint or ""], newest)
    if not parameters.sequence_id or parameters.sequence_start:
        return served
    return service.registry.maker_of([await service.streams.fingerprint(newest.name, parameters.sequence_id)], served)
