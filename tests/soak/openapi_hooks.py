"""Loaded by schemathesis. Left to itself, it would hardly ever name a served model or an open stream."""

import os
from copy import deepcopy
from random import Random

import httpx
import schemathesis

_random = Random(0)
_http = httpx.Client(base_url=os.environ["SOAK_URL"], headers={"x-request-id": "hook"}, trust_env=False)
_document = _http.get("/openapi.json").json()
_models = _http.get("/v1/models").json()["models"]


@schemathesis.hook
def before_call(context, case, kwargs):
    """Most cases get a real model. Of those, some get a valid body, and some a blend of that and the generated one."""
    path, parameters = case.operation.path, case.path_parameters or {}
    if "name" not in parameters or _random.random() < 0.2:
        return
    name = parameters["name"] = _random.choice(_models)["name"]
    if "version" in parameters and _random.random() < 0.8:
        parameters["version"] = "1"
    if "id" in parameters and _random.random() < 0.8:
        parameters["id"] = "open"
        _http.put(f"/v1/models/{name}/streams/open", json={"reset": True})
    content = _document["paths"][path].get(case.method.lower(), {}).get("requestBody", {}).get("content", {})
    example = content.get("application/json", {}).get("examples", {}).get(name)
    if example and case.media_type == "application/json" and (choice := _random.random()) < 0.7:
        valid = deepcopy(example["value"])
        case.body = valid if choice < 0.1 else _blend(valid, case.body)


@schemathesis.hook
def after_call(context, case, response):
    if case.operation.path.endswith("/unload") and response.status_code == 200:
        for model in _models:
            _http.post(f"/v2/repository/models/{model['name']}/load")


def _blend(valid, generated):
    """`valid`, with some parts taken from `generated`."""
    if isinstance(valid, dict) and isinstance(generated, dict):
        chosen = [key for key in generated if _random.random() < 0.4]
        return valid | {key: _blend(valid.get(key), generated[key]) for key in chosen}
    if isinstance(valid, list) and isinstance(generated, list) and valid and generated and _random.random() < 0.8:
        return [_blend(valid[0], generated[0]), *valid[1:]]
    return generated
