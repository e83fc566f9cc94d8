"""/docs and /openapi.json, as a browser would ask for them."""

import re
import shutil
import signal
from urllib.parse import urljoin

import numpy as np
import pytest

from tests.support.manifests import save_manifest, save_weights
from tests.support.server import serve, wait_for
from tests.support.zoo import save_gru, save_zoo

KEY = {"Authorization": "Bearer sesame"}
INFER = "/v1/models/{name}/infer"


@pytest.fixture(scope="module")
def demos():
    with serve() as server:
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_zoo(root)
    save_gru(root / "very-wide", inputs=4093)
    save_weights(root / "one-token" / "net.safetensors", **{"words.weight": np.ones((1, 2))})
    positions = '{ type = "positional_encoding", max_sequence_size = 1, max_timescale = 10000 }'
    save_manifest(root / "one-token", "embedding:words", positions)
    return root


@pytest.fixture(scope="module")
def locked(folder):
    with serve(folder, env={"RNNSERVE_API_KEY": "sesame"}) as server:
        yield server


def requests_for(document, model):
    """What the page sends for each operation that offers this model, or needs none, in the page's order."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            content = next(iter(operation.get("requestBody", {}).get("content", {}).values()), {})
            parts = {part["name"]: part for part in operation.get("parameters", [])} | {"body": content}
            offers = [list(part["examples"]) for part in parts.values() if "examples" in part]
            assert all(offer == offers[0] for offer in offers), path
            if (not offers and "{name}" not in path) or (offers and model in offers[0]):
                values = {
                    name: part["examples"][model]["value"] if "examples" in part else part.get("example")
                    for name, part in parts.items()
                }
                yield method, path.format_map(values), values["body"]


def offered(document, path=INFER):
    return list(document["paths"][path]["post"]["parameters"][0]["examples"])


@pytest.mark.parametrize("which", ["demos", "locked"])
def test_every_example_works_for_every_model(request, which):
    http = request.getfixturevalue(which).http
    document = http.get("/openapi.json", headers=KEY).json()
    names = [model["name"] for model in http.get("/v1/models", headers=KEY).json()["models"]]
    assert offered(document) == names
    for name in names:
        sent = set()
        for method, url, body in requests_for(document, name):
            if not url.endswith(("/load", "/unload", "/stream")):  # off by default; the WebSocket
                reply = http.request(method, url, headers=KEY, **{"content" if isinstance(body, str) else "json": body})
                assert reply.status_code == 200, (method, url, reply.text)
                sent.add(url)
        assert {f"/v1/models/{name}/infer", f"/v2/models/{name}/infer"} <= sent


def test_every_failure_is_described_as_json(demos):
    document = demos.http.get("/openapi.json").json()
    responses = [route["responses"] for routes in document["paths"].values() for route in routes.values()]
    assert {kind for each in responses for status in ("4XX", "5XX") for kind in each[status]["content"]} == {
        "application/json"
    }
    table = document["paths"]["/v1/models/{name}/versions/{version}/table"]["post"]
    assert list(table["responses"]["200"]["content"]) == ["text/csv"]


def test_streams_offer_only_models_that_stream(locked):
    document = locked.http.get("/openapi.json", headers=KEY).json()
    assert set(offered(document)) - set(offered(document, "/v1/models/{name}/streams/{id}")) == {"both-ways", "mean"}


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_without_the_key_nothing_depends_on_the_models(locked, headers):
    assert "very-wide" in locked.http.get("/openapi.json", headers=KEY).text
    reply = locked.http.get("/openapi.json", headers=headers)
    assert reply.status_code == 200
    assert reply.headers["cache-control"] == "no-store"
    assert ("key is wrong" in reply.json()["info"]["description"]) == bool(headers)
    assert not re.search(r'very-wide|one-token|4093|"examples?"', reply.text)


def test_the_key_is_asked_for_exactly_where_it_is_needed(locked, demos):
    assert "securitySchemes" not in demos.http.get("/openapi.json").text
    document = locked.http.get("/openapi.json").json()
    assert document["components"]["securitySchemes"] == {"apiKey": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            refused = locked.http.request(method, re.sub(r"{\w+}", "x", path)).status_code == 401
            assert refused == ("security" in operation), path


def test_examples_follow_a_reload(locked, folder):
    shutil.rmtree(folder / "gru")
    save_gru(folder / "new", inputs=2)
    save_gru(folder / "very-wide", inputs=4092)
    locked.process.send_signal(signal.SIGHUP)
    wait_for(lambda: locked.http.get("/v1/models/gru", headers=KEY).status_code == 404)
    document = locked.http.get("/openapi.json", headers=KEY).json()
    assert "gru" not in offered(document)
    for name in ("new", "very-wide"):
        body = document["paths"][INFER]["post"]["requestBody"]["content"]["application/json"]["examples"][name]["value"]
        assert locked.http.post(INFER.format(name=name), json=body, headers=KEY).status_code == 200


def test_the_page_and_its_assets_need_no_key_no_internet_and_no_fixed_prefix(locked):
    page = locked.http.get("/docs")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    links = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', page.text)
    assert len(links) == 3
    for link in links:
        assert urljoin("http://proxy.test/ml/docs", link).startswith("http://proxy.test/ml/docs/")
        asset = locked.http.get(urljoin("/docs", link))
        assert asset.status_code == 200
        assert asset.headers["content-type"].startswith("text/css" if link.endswith(".css") else "text/javascript")
    assert urljoin("/ml/docs/", locked.http.get("/docs/").headers["location"]) == "/ml/docs"


def test_swagger_ui_can_read_openapi_3_1(demos):
    assert demos.http.get("/openapi.json").json()["openapi"].startswith("3.1")
    assert int(re.search(r'PACKAGE_VERSION:"(\d+)', demos.http.get("/docs/swagger-ui-bundle.js").text)[1]) >= 5


@pytest.mark.parametrize("name", ["nothing.js", "docs.py", "..%2Fdocs.py", "..%2Fv1%2Fmodels"])
def test_only_the_assets_are_served_under_docs(locked, name):
    reply = locked.http.get(f"/docs/{name}")
    assert (reply.status_code, reply.json()["code"]) == (404, "not_found")


def test_null_stands_for_any_field_that_may_be_left_out(demos):
    """As generated clients send them."""
    document = demos.http.get("/openapi.json").json()

    def with_nulls(schema, value):
        [schema] = [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"][:1]
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        if isinstance(value, dict) and "properties" in schema:
            return {key: with_nulls(inner, value.get(key)) for key, inner in schema["properties"].items()}
        return (
            [with_nulls(schema["items"], item) for item in value]
            if value and isinstance(value, list) and isinstance(value[0], dict)
            else value
        )

    tensor = {"name": "input", "shape": [1, 1, 1], "datatype": "FP32", "data": [1], "parameters": {}}
    for method, path, body in [
        ("post", INFER, {"sequences": [[[1]]], "initial_states": [{}]}),
        ("put", "/v1/models/{name}/streams/{id}", {"state": {}}),
        ("post", "/v1/models/{name}/streams/{id}", {"steps": [[1]], "position": 0}),
        ("post", "/v2/models/{name}/infer", {"inputs": [tensor], "parameters": {}}),
        ("post", "/v2/repository/index", {}),
    ]:
        full = with_nulls(document["paths"][path][method]["requestBody"]["content"]["application/json"]["schema"], body)
        plain, nulled = (
            demos.http.request(method, path.format(name="co2-gru", id="n"), json=each) for each in (body, full)
        )
        assert full != body and (nulled.status_code, nulled.json()) == (200, plain.json())
